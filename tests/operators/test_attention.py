"""Attention and its gradients are as close to float64 as stock's, whichever of the two passes gems serves."""

import contextlib
import dataclasses
import math
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import gems_core as gems
from gems_core.conformance.compiling import compile_all
from gems_core.direct.explain import chosen_plans

from .backends import DEVICES, chip_without_dot, cuda_kernels

aten = torch.ops.aten
FLASH, EFFICIENT, CUDNN = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
)


@dataclasses.dataclass
class Example:
    queries: int
    keys: int
    group: int = 1
    is_causal: bool = False
    is_masked: bool = False
    dtype: torch.dtype = torch.bfloat16
    depth: int = 24

    def results(
        self, device, backend, dtype, forward=contextlib.nullcontext, backward=contextlib.nullcontext
    ):
        generator = torch.Generator().manual_seed(0)

        def noise(heads, length, depth=self.depth):
            values = torch.randn(1, length, heads, depth, generator=generator)
            return values.to(self.dtype).to(device, dtype).transpose(1, 2)

        tracked = [noise(2 * self.group, self.queries), noise(2, self.keys), noise(2, self.keys)]
        weights, mask = noise(2 * self.group, self.queries), None
        if self.is_masked:
            mask = noise(2 * self.group, self.queries, self.keys).contiguous()
            mask[0, 0, 0], mask[0, 1, :, :-3] = -math.inf, -math.inf
        tracked = [x.requires_grad_() for x in tracked]
        with sdpa_kernel(backend), forward():
            out = scaled_dot_product_attention(
                *tracked, mask, is_causal=self.is_causal, enable_gqa=self.group > 1
            )
        with backward():
            return out.detach(), *torch.autograd.grad(out, tracked, weights)

    def check(self, device, backend, **served):
        """Gives the kernels that ran."""
        exact, stock = (
            self.results(device, SDPBackend.MATH, torch.float64),
            self.results(device, backend, self.dtype),
        )
        with gems.record() as log:
            actual = self.results(device, backend, self.dtype, **served)
        for ours, theirs, truth in zip(actual, stock, exact, strict=True):
            least = torch.finfo(self.dtype).eps * truth.abs().max()
            assert (ours - truth).abs().max() <= 3 * max((theirs - truth).abs().max(), least)
        assert actual[0].stride() == stock[0].stride()
        assert [call.outcome for call in log.calls] == ["served"] * len(served)
        return [call.kernel for call in log.calls]


serving = partial(cuda_kernels, profile=None, ops="attention")
CAUSAL, MASKED = Example(133, 133, group=2, is_causal=True), Example(37, 136, is_masked=True)
DECODING = Example(1, 600, group=3, dtype=torch.float16)


@pytest.mark.parametrize("passes", [("forward", "backward"), ("forward",), ("backward",)], ids="+".join)
@pytest.mark.parametrize(
    ("device", "backend", "example"),
    [
        *(("cpu", FLASH, example) for example in (CAUSAL, MASKED)),
        *(pytest.param("cuda", backend, CAUSAL, marks=pytest.mark.gpu) for backend in (FLASH, CUDNN)),
        *(pytest.param("cuda", backend, MASKED, marks=pytest.mark.gpu) for backend in (EFFICIENT, CUDNN)),
        pytest.param(
            "cuda", EFFICIENT, Example(70, 33, is_causal=True, dtype=torch.float32), marks=pytest.mark.gpu
        ),
    ],
)
def test_either_pass_may_be_stocks(device, backend, example, passes):
    example.check(device, backend, **dict.fromkeys(passes, partial(serving, device)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_masked", [False, True])
def test_decoding_splits_the_keys(is_masked, device):
    example, kernels = dataclasses.replace(DECODING, is_masked=is_masked), partial(serving, device)
    backend = FLASH
    if is_masked and device == "cuda":
        example, backend = dataclasses.replace(example, group=1), EFFICIENT
    query, key = (
        torch.empty(1, *sizes, 24, dtype=torch.float16, device=device) for sizes in ((6, 1), (2, 600))
    )
    with kernels():
        ((plan, _),) = chosen_plans(gems.explain(aten._scaled_dot_product_flash_attention, query, key, key))
    assert [step.kernel.__name__ for step in plan.steps] == ["attend", "join_parts"]
    assert plan.steps[0].args["call"].queries == 3
    example.check(device, backend, forward=kernels)


@pytest.mark.parametrize("rank", [2, 3])
def test_a_chip_without_tl_dot_has_attention_too(rank, monkeypatch):
    kernels = partial(gems.use, **chip_without_dot(monkeypatch, max_tile_rank=rank), ops="attention")
    ran = Example(4, 19, is_causal=True).check("cpu", FLASH, forward=kernels, backward=kernels)
    assert ran == ["portable.attention", "portable.attention_backward"]


def test_stocks_own_dropout_is_left_to_stock():
    x = torch.empty(1, 1, 8, 8, dtype=torch.bfloat16)
    with serving("cpu"):
        explanation = gems.explain(aten._scaled_dot_product_flash_attention, x, x, x, 0.1)
    assert not list(chosen_plans(explanation)) and "dropout" in str(explanation)


@pytest.mark.parametrize(("backend", "target"), [("cuda", ("cuda", 90, 32)), ("rocm", ("hip", "gfx942", 64))])
def test_both_passes_compile_and_fit(backend, target):
    pytest.importorskip(f"gems_{backend}")
    x, bias = torch.empty(8, 32, 256, 16, dtype=torch.bfloat16), torch.empty(256, 256, dtype=torch.bfloat16)
    forward, backward = (
        getattr(aten, f"_scaled_dot_product_flash_attention_for_cpu{end}") for end in ("", "_backward")
    )
    with gems.use(backend, simulate=True, ops="attention"):
        plans = [
            *chosen_plans(gems.explain(forward, x, x, x, attn_mask=bias)),
            *chosen_plans(gems.explain(backward, x, x, x, x, x, torch.empty(8, 32, 256), 0.0, True)),
        ]
    assert [kernel.metadata.shared <= 2**16 for kernel in compile_all(plans, target)] == [True] * 3
