"""A checkpoint pairs the tensors of its two runs by order, and here they all have one shape."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gems_core as gems

from .tiny import Block, Tiny, fused_calls, step

X = torch.linspace(-1, 1, 12).view(3, 4)
recomputed = functools.partial(checkpoint, use_reentrant=False)


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls = nn.Identity(), 0

    def forward(self, x):
        return self.inner(x * 2 + 1).sin()


def unchanged(part):
    return contextlib.nullcontext()


MODES = {
    "dispatch mode": lambda part: FlopCounterMode(display=False),
    "forward-mode AD": lambda part: forward_ad.dual_level(),
}
SETTINGS = {
    "hook": lambda part: part.inner.register_forward_hook(lambda *_: None),
    "exclude": lambda part: gems.use("interpreter", exclude="fused"),
}


def gradient(part, first=unchanged, second=unchanged, call=recomputed):
    x = X.clone().requires_grad_()
    with first(part):
        loss = call(part, x).sum()
    with second(part):
        loss.backward(retain_graph=True)
        loss.backward()
    return x.grad


@pytest.mark.parametrize("change", [*MODES, *SETTINGS])
def test_a_part_that_ran_unfused_is_recomputed_unfused(change, calls):
    part = gems.fuse(Part())
    assert_close(gradient(part), gradient(Part()))
    assert fused_calls(calls)
    assert_close(gradient(part, first=(MODES | SETTINGS)[change]), gradient(Part()))


@pytest.mark.parametrize("change", SETTINGS)
def test_a_part_that_ran_fused_is_recomputed_fused(change, calls):
    assert_close(gradient(gems.fuse(Part()), second=SETTINGS[change]), gradient(Part()))
    assert fused_calls(calls)


@pytest.mark.gpu
@pytest.mark.parametrize("hooked", ["first", "second", None])
@pytest.mark.parametrize("fuse", [gems.fuse, torch.compile(backend="gems")], ids=["fuse", "compile"])
def test_a_gpu_recomputes_in_a_thread_of_its_own(fuse, hooked):
    def on_a_gpu(part, x):
        return recomputed(part, x.cuda())

    torch.compiler.reset()
    expected, changes = gradient(Part(), call=on_a_gpu), {hooked: SETTINGS["hook"]} if hooked else {}
    with gems.use("cuda", routing="always"), gems.record() as log:
        assert_close(gradient(fuse(Part()), call=on_a_gpu, **changes), expected)
    assert fused_calls(log.calls) or (hooked == "first" and fuse is gems.fuse)


def test_the_backward_pass_may_come_after_gems_is_off():
    with gems.record() as log:
        found = gradient(gems.fuse(Part()), first=lambda part: gems.use("interpreter"))
    assert_close(found, gradient(Part()))
    assert fused_calls(log.calls)


@pytest.mark.parametrize("when", ["first", "second"])
def test_a_part_without_gradients_may_be_fused_in_one_run_alone(when, calls):
    def frozen(part, x):
        def body(x):
            with torch.no_grad():
                scale = part(x)
            return (x.exp() * scale).tanh()

        return recomputed(body, x)

    too_small = {when: lambda part: gems.use("interpreter", routing="fastest")}
    assert_close(gradient(gems.fuse(Part()), call=frozen, **too_small), gradient(Part(), call=frozen))
    assert bool(fused_calls(calls)) == (when == "second")


def test_a_model_may_be_fused_between_the_passes(calls):
    part = Part()
    assert_close(gradient(part, second=lambda part: unchanged(gems.fuse(part))), gradient(Part()))
    assert_close(gradient(part), gradient(Part()))
    assert fused_calls(calls)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fuse", [gems.fuse, torch.compile(backend="gems")], ids=["fuse", "compile"])
def test_a_mode_that_keeps_the_recomputation_unfused_is_refused(fuse, mode, calls):
    torch.compiler.reset()
    with pytest.raises(CheckpointError, match="would give wrong gradients"):
        gradient(fuse(Part()), second=MODES[mode])


def test_another_trace_that_saves_the_same_values_is_accepted(calls):
    class Counting(Part):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    assert_close(gradient(gems.fuse(Counting())), gradient(Part()))
    assert fused_calls(calls)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="Dynamo always tries its last trace first")
def test_a_later_size_does_not_change_the_trace_of_an_earlier_one(calls):
    def at_two_sizes(part, x):
        return sum(recomputed(part, x.repeat(2, 2, n, n)).flatten(2).sum() for n in (1, 2))

    class Centred(Part):
        def forward(self, x):
            return (x.flatten(2) - x.mean((2, 3)).unsqueeze(-1)).exp() @ x.flatten(2).mT.tanh()

    assert_close(*(gradient(x, call=at_two_sizes) for x in (gems.fuse(Centred()), Centred())))
    assert fused_calls(calls)


@pytest.mark.parametrize(
    "call",
    [
        lambda part, x: recomputed(lambda x: part(part(x).exp()).exp(), x),
        lambda part, x: recomputed(lambda x: part(recomputed(part, part(x))), x),
        lambda part, x: recomputed(lambda x: (part(x), part(x.exp()), part(x.detach()))[1], x),
        lambda part, x: recomputed(lambda x: part(part(x)), x, early_stop=False),
        lambda part, x: checkpoint(part, x, use_reentrant=True),
        pytest.param(
            lambda part, x: recomputed(part, x, context_fn=lambda: create_selective_checkpoint_contexts([])),
            marks=pytest.mark.skipif(torch.__version__ < "2.10", reason="its mode must see each operator"),
        ),
    ],
    ids=["twice", "nested", "unused", "to the end", "reentrant", "selective"],
)
def test_each_kind_of_checkpoint_is_fused(call, calls):
    def once(part):
        x = X.clone().requires_grad_()
        call(part, x).sum().backward()
        return x.grad

    assert_close(once(gems.fuse(Part())), once(Part()))
    assert fused_calls(calls)


def test_a_loss_may_have_a_checkpoint_of_its_own(calls):
    class Chunked(Tiny):
        def forward(self, tokens):
            x = self.embedding(tokens)
            for block in self.blocks:
                x = block(x)
            return sum(recomputed(F.cross_entropy, *pair) for pair in zip(self.head(x), tokens, strict=True))

    assert_close(step(gems.fuse(Chunked())), step(Chunked()))
    assert fused_calls(calls)


def count(block, x):
    block.norm_calls += 1


def branch(block, x):
    block.norm_calls += 1 if x.abs().sum() > 0 else 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("obstacle", [count, branch])
def test_a_checkpoint_that_dynamo_refuses_has_its_modules_fused(obstacle, reentrant, calls):
    class Checkpointed(Block):
        norm_calls = 0

        def body(self, x):
            obstacle(self, x)
            return super().forward(x)

        def forward(self, x, cache=None):
            return checkpoint(self.body, x, use_reentrant=reentrant)

    plain = Tiny()
    plain.blocks = nn.ModuleList(map(Checkpointed, range(3)))
    model, counts = gems.fuse(copy.deepcopy(plain)), []
    for each in (model, copy.deepcopy(model), model):
        calls.clear()
        assert_close(step(each), step(plain))
        counts.append(fused_calls(calls))
    # Each norm runs in the forward pass, again, and backwards.
    assert len(set(counts)) == 1 and counts[0] >= 3 * len(model.blocks)
    assert [block.norm_calls for block in model.blocks] == [4] * 3


def with_hooks_of_its_own(part, x):
    """A checkpoint as another library would write it, with no comparison of the two runs."""
    positions, again = itertools.count(), []

    def unpack(position):
        if not again:
            with torch.enable_grad(), saved_tensors_hooks(lambda y: again.append(y.detach()), lambda _: None):
                part(x)
        return again[position]

    with saved_tensors_hooks(lambda _: next(positions), unpack):
        return part(x)


@pytest.mark.parametrize("when", ["first", "second"])
@pytest.mark.parametrize("fuse", [gems.fuse, torch.compile(backend="gems")], ids=["fuse", "compile"])
def test_another_librarys_checkpoint_runs_unfused_with_the_reason(fuse, when, calls):
    torch.compiler.reset()
    part, expected = fuse(Part()), gradient(Part())
    assert_close(gradient(part, call=with_hooks_of_its_own, **{when: MODES["forward-mode AD"]}), expected)
    assert not fused_calls(calls)
    assert any("saved-tensor hooks" in call.reason for call in calls if call.op == "fuse")
    assert_close(gradient(part, first=lambda part: save_on_cpu()), expected)
    assert fused_calls(calls)
