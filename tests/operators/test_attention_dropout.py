"""Attention with dropout: both passes drop the same weights, whatever runs each of them."""

import contextlib
import dataclasses
import math
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import gems_core as gems
from gems_core._compat import torch_dispatcher, torch_private
from gems_core.conformance.compiling import compile_all
from gems_core.conformance.models.census import Census
from gems_core.direct.explain import chosen_plans
from gems_core.dispatch import overrides
from gems_core.operators.attention.dropout import BACKWARD, FORWARD

from .backends import DEVICES, chip_without_dot

RATE = 0.3
PAIR = ["attention_with_dropout", "attention_with_dropout_backward"]
SEED = torch.tensor([5, -7], dtype=torch.int32)


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("fused_on_the_cpu")
    return request.param


@pytest.fixture
def fused_on_the_cpu(monkeypatch):
    """The CPU takes math for any dropout, so it is asked what it would take without."""
    real = torch_private.fused_attention_choice

    def choice(query, key, value, mask, rate, *args, **kwargs):
        return real(
            query,
            key,
            query.new_empty(key.shape),
            mask if mask is None else mask.detach(),
            0.0,
            *args,
            **kwargs,
        )

    monkeypatch.setattr(torch_private, "fused_attention_choice", choice)


def always(device, ops="attention", **settings):
    pytest.importorskip("gems_cuda")
    return gems.use("cuda", simulate=device == "cpu", ops=ops, **{"routing": "always"} | settings)


def served(log):
    return [call.op for call in log.calls if call.outcome == "served"]


def heads(device, length=9, count=2, depth=16, dtype=torch.bfloat16, batch=2):
    return torch.randn(batch, length, count, depth).to(device, dtype).transpose(1, 2).requires_grad_()


def attend(x):
    return scaled_dot_product_attention(x, x, x, None, RATE)


def kept_weights(device, batch, count, queries, keys):
    """Under the generator's present state. Equal scores and an identity for the values show the mask."""
    side = keys + -keys % 8
    query, key = (
        torch.zeros(batch, count, length, side, dtype=torch.float16, device=device)
        for length in (queries, keys)
    )
    value = torch.eye(keys, side, dtype=torch.float16, device=device).repeat(batch, count, 1, 1)
    with always(device), gems.record() as log:
        out = scaled_dot_product_attention(query, key, value, dropout_p=RATE)
    assert served(log) == PAIR[:1]
    return out[..., :keys] != 0


@dataclasses.dataclass
class Example:
    queries: int
    keys: int
    group: int = 1
    is_causal: bool = False
    mask: str | None = None
    dtype: torch.dtype = torch.bfloat16
    depth: int = 24
    value_depth: int = 24

    def operands(self, device):
        sizes = (self.queries, 2 * self.group, self.depth), (self.keys, 2, self.depth)
        found = [heads(device, *each, self.dtype) for each in (*sizes, (self.keys, 2, self.value_depth))]
        if self.mask == "bias":
            found.append(torch.randn(1, 2, self.queries, self.keys).to(device, self.dtype).requires_grad_())
        elif self.mask == "bool":
            found.append((torch.rand(2, 1, self.queries, self.keys) < 0.7).to(device))
        return found

    def exact(self, kept, query, key, value, mask=None):
        key, value = (x.double().repeat_interleave(self.group, 1) for x in (key, value))
        scores = query.double() @ key.mT / math.sqrt(self.depth)
        if self.is_causal:
            mask = torch.ones_like(kept).tril()
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        return (scores.softmax(3) * kept / (1 - RATE)) @ value


EXAMPLES = {
    "causal and grouped": Example(70, 70, group=2, is_causal=True),
    "bias": Example(19, 72, mask="bias", dtype=torch.float16),
    "bool mask": Example(37, 21, mask="bool", value_depth=8),
    "one query": Example(1, 35, group=3),
    "float32": Example(18, 33, dtype=torch.float32),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_gradients_are_of_the_same_mask_even_if_gems_is_off_by_then(name, device):
    torch.manual_seed(0)
    example = EXAMPLES[name]
    operands = example.operands(device)
    tracked = [x for x in operands if x.requires_grad]
    torch.manual_seed(1)
    kept = kept_weights(device, 2, 2 * example.group, example.queries, example.keys)
    torch.manual_seed(1)
    with always(device), gems.record() as log:
        out = scaled_dot_product_attention(
            *operands, dropout_p=RATE, is_causal=example.is_causal, enable_gqa=example.group > 1
        )
        weights = torch.randn_like(out)
        on_kernels = torch.autograd.grad(out, tracked, weights, retain_graph=True)
    assert served(log) == PAIR and out.transpose(1, 2).is_contiguous()
    exact = example.exact(kept, *operands)
    truths = torch.autograd.grad(exact, tracked, weights.double())
    for grads in (on_kernels, torch.autograd.grad(out, tracked, weights)):
        for ours, truth in zip((out, *grads), (exact, *truths), strict=True):
            assert (ours - truth).abs().max() <= max(4 * torch.finfo(out.dtype).eps, 1e-5) * truth.abs().max()


def test_weights_are_dropped_independently_at_the_rate(device):
    torch.manual_seed(0)
    first, second = (kept_weights(device, 2, 2, 64, 64).float() - (1 - RATE) for _ in range(2))
    assert first.mean().abs() < 0.015
    shifted = [
        first.roll(1, 0),
        first.roll(1, 1),
        *(first.roll(n, axis) for n in (1, 8, 16) for axis in (2, 3)),
    ]
    assert max((first * other).mean().abs() for other in (second, first.mT.roll(1, 0), *shifted)) < 0.008


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_on", [(True, True), (True, False), (False, True)], ids=str)
def test_checkpointing_drops_the_same_weights_in_whichever_pass_gems_is_on(is_on, reentrant, device):
    first, second = (always(device) if each else contextlib.nullcontext() for each in is_on)
    query, value = heads(device, dtype=torch.float32).detach(), heads(device, dtype=torch.float32)
    with first:
        out = checkpoint(
            scaled_dot_product_attention, query, query, value, None, RATE, use_reentrant=reentrant
        )
    with second:
        out.sum().backward()
    # The result is linear in the values.
    torch.testing.assert_close((value.grad * value).sum(), out.sum(), atol=1e-3, rtol=1e-4)


def test_no_call_is_left_to_stock(device):
    x, census = heads(device, dtype=torch.float32), Census()
    mask, weights = torch.ones(9, 9, dtype=torch.bool, device=device).tril(), torch.ones_like(x).bfloat16()
    with always(device, ops=None), census.counting(device), torch.autocast(device, torch.bfloat16):
        scaled_dot_product_attention(x, x, x, mask, RATE).backward(weights)
    assert (
        not census.left and census.served["cuda.attention"] == census.served["cuda.attention_backward"] == 1
    )


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_replay_of_a_graph_drops_other_weights(device):
    x, graph = heads(device).detach(), torch.cuda.CUDAGraph()
    with always(device, ops="attention random"):
        attend(x)
        with gems.record() as log, torch.cuda.graph(graph):
            out = attend(x)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert PAIR[0] in served(log) and first.isfinite().all() and not torch.equal(first, out)


def test_derivatives_that_no_fused_attention_has_are_errors(device):
    x = heads(device)
    with always(device):
        (grad,) = torch.autograd.grad(attend(x).sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            grad.sum().backward()
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            scaled_dot_product_attention(forward_ad.make_dual(x.detach(), x.detach()), x, x, None, RATE)


def _under_math(x):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(x)


PASSED_THROUGH = {
    "math": _under_math,
    "three axes": lambda x: attend(x[0]),
    "a rate of one": lambda x: scaled_dot_product_attention(x, x, x, None, 1.0),
    "vmap": lambda x: torch.vmap(attend, randomness="different")(x[None]),
    "a trace": lambda x: make_fx(attend)(x)(x),
    "compiled": lambda x: torch.compile(attend, backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("name", PASSED_THROUGH)
def test_any_other_call_is_stocks(name, fused_on_the_cpu):
    def result():
        torch.manual_seed(0)
        return PASSED_THROUGH[name](heads("cpu"))

    with always("cpu"), gems.record() as log:
        ours = result()
    assert torch.equal(ours, result()) and not log.calls


def test_an_exported_program_has_atens_operator(fused_on_the_cpu):
    class Model(torch.nn.Module):
        forward = staticmethod(attend)

    with always("cpu"):
        graph = torch.export.export(Model(), (heads("cpu"),)).run_decompositions({}).graph
    assert graph.find_nodes(op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default)


def test_stocks_errors_and_warnings_come_through():
    def outcome(*args):
        with warnings.catch_warnings(record=True) as given, pytest.raises(RuntimeError) as error:
            warnings.simplefilter("always")
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                scaled_dot_product_attention(*args)
        return str(error.value), [str(warning.message) for warning in given]

    x = heads("cpu")
    for args in ((x, x, x, None, RATE), (x, x.float(), x, None, RATE), (x, x, x, x.long(), RATE)):
        with always("cpu"):
            ours = outcome(*args)
        assert ours == outcome(*args)


def test_a_chip_without_philox_leaves_the_call_and_the_generator_to_stock(fused_on_the_cpu):
    pytest.importorskip("gems_ascend")
    x = heads("cpu")
    with gems.use("ascend", simulate=True, ops="attention"):
        assert "not Philox's" in str(gems.explain(FORWARD, x, x, x, None, SEED, RATE, False, None))
        torch.manual_seed(0)
        ours = attend(x)
    torch.manual_seed(0)
    assert torch.equal(ours, attend(x))


def test_only_always_has_a_kernel_above_autograd(monkeypatch, fused_on_the_cpu):
    def kernels():
        return len(torch_dispatcher.registrations("aten::scaled_dot_product_attention", "AutogradCPU"))

    monkeypatch.setattr(overrides, "_other_threads_busy", lambda: False)
    with always("cpu"):
        assert kernels() == 1
        for settings in ({"routing": "fastest"}, {"exclude": PAIR[1]}):
            with always("cpu", **settings):
                assert kernels() == 0
    assert kernels() == 0
    with monkeypatch.context() as patch, always("cpu"):
        patch.setattr(overrides, "_other_threads_busy", lambda: True)
        with always("cpu", routing="fastest"):
            assert kernels() == 1 and "_Attention" not in attend(heads("cpu")).grad_fn.name()


def test_a_programs_own_kernel_stays_in_force(monkeypatch, fused_on_the_cpu):
    monkeypatch.setattr(overrides, "_other_threads_busy", lambda: False)
    gems.disable()
    with torch.library._scoped_library("aten", "IMPL") as theirs:
        theirs.impl("scaled_dot_product_attention", lambda query, *_: query * 2, "AutogradCPU")
        with always("cpu"):
            assert torch.equal(attend(x := heads("cpu")), x * 2)


@pytest.mark.parametrize("rank", [2, 3, None], ids=["one query at a time", "no tl.dot", "split keys"])
def test_the_mask_does_not_depend_on_the_tiles(rank, monkeypatch):
    query, key = (heads("cpu", length, 1, batch=1).detach() for length in (11, 19 if rank else 600))
    backend = (
        chip_without_dot(monkeypatch, max_tile_rank=rank) if rank else {"backend": "cuda", "simulate": True}
    )
    inputs = query, key, key, None, SEED, RATE, False, None
    with gems.use(**backend, ops="attention", verify=True), gems.record() as log:
        BACKWARD(query, *FORWARD(*inputs), *inputs, False)
    assert served(log) == PAIR and all(call.verified for call in log.calls)


@pytest.mark.parametrize(("seed", "rate"), [(SEED, 1.0), (SEED, -0.1), (SEED.long(), RATE), (SEED[:1], RATE)])
def test_a_bad_seed_or_rate_is_named(seed, rate):
    x = heads("cpu")
    with always("cpu"), pytest.raises(ValueError, match="seed" if rate == RATE else "dropout_p"):
        FORWARD(x, x, x, None, seed, rate, False, None)


def test_tracers_can_take_the_operator():
    bias = torch.randn(9, 9, dtype=torch.bfloat16, requires_grad=True)
    inputs = heads("cpu"), heads("cpu"), heads("cpu"), bias, SEED, RATE, True, None
    checks = ("test_schema", "test_faketensor", "test_aot_dispatch_static")
    results = torch.library.opcheck(FORWARD, inputs, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("backend", "target"), [("cuda", ("cuda", 90, 32)), ("rocm", ("hip", "gfx942", 64))])
def test_both_passes_compile_and_fit(backend, target):
    pytest.importorskip(f"gems_{backend}")
    x = torch.empty(8, 32, 256, 16, dtype=torch.bfloat16)
    inputs = x, x, x, None, SEED, RATE, True, None
    with gems.use(backend, simulate=True, ops="attention"):
        plans = [
            *chosen_plans(gems.explain(FORWARD, *inputs)),
            *chosen_plans(gems.explain(BACKWARD, x, x, torch.empty(8, 32, 256), *inputs, False)),
        ]
    assert [kernel.metadata.shared <= 2**16 for kernel in compile_all(plans, target)] == [True] * 3
