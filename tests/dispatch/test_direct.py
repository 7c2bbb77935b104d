"""gems.ops, explain and prepare."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad

import gems_core as gems
from gems_core.plugin import Copy, Decline

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

NEGATIVE = torch.tensor([[-1, 0, -6]])
WRAPPED = torch.tensor([[5, 0, 0]])


@pytest.fixture(autouse=True)
def on_the_interpreter(fresh_settings, monkeypatch):
    monkeypatch.setenv("GEMS_BACKEND", "interpreter")


def test_direct_calls_need_no_enable_and_install_nothing(x, outcomes):
    assert torch.equal(gems.ops.roll(input=x, shifts=1, dims=0), x.roll(1, 0))
    assert torch.equal(gems.ops.repeat(x, 2, 1), x.repeat(2, 1))
    assert outcomes() == [("roll", "served"), ("repeat", "served")]


def test_direct_calls_follow_the_enabled_backend_but_not_its_choice_of_calls(acme, log):
    with gems.use("acme", exclude="roll"):
        gems.ops.roll(torch.ones(2), 1)
    with gems.use("acme", routing="fastest"):
        gems.ops.roll(torch.ones(2), 1)
    assert [call.backend for call in log.calls] == ["acme", None]


def test_direct_calls_raise_torchs_errors(x):
    with pytest.raises(TypeError, match="wrap_negative"):
        gems.ops.index_select(x, 0, WRAPPED[0], wrap_negative=True)
    with pytest.raises(RuntimeError, match="index -1 is out of bounds"):
        gems.ops.gather(x, 1, NEGATIVE, wrap_negative=False)
    with pytest.raises(RuntimeError, match="out of bounds"):
        gems.ops.gather(x, 1, NEGATIVE - 1, wrap_negative=True)


def test_wrap_negative_wraps_by_the_inputs_extent(acme, x, outcomes):
    out = torch.empty(0)
    assert gems.ops.gather(x, 1, NEGATIVE, wrap_negative=True).tolist() == [[5, 0, 0]]
    assert gems.ops.gather(x, dim=-1, index=NEGATIVE, wrap_negative=True, out=out) is out
    assert out.tolist() == [[5, 0, 0]]
    with gems.use("acme", routing="fastest"):
        assert gems.ops.gather(x, 1, NEGATIVE, wrap_negative=True).tolist() == [[5, 0, 0]]
    assert [outcome for _, outcome in outcomes()] == ["served", "served", "slower"]


def backward(function, x):
    return torch.autograd.grad(function(x.requires_grad_()).square().sum(), x)[0]


def forward(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1))).tangent


def backward_through_vmap(function, x):
    return backward(torch.vmap(function), torch.stack([x, -x]))


@pytest.mark.parametrize("derivative", [backward, forward, backward_through_vmap])
def test_wrap_negative_is_differentiable(derivative, x, outcomes):
    ours = derivative(lambda x: gems.ops.gather(x, 1, NEGATIVE, wrap_negative=True), x.clone())
    assert torch.equal(ours, derivative(lambda x: x.gather(1, WRAPPED), x.clone()))
    assert set(outcomes()) == {("gather", "served")}


@pytest.mark.parametrize("reduce", ["prod", "mean", "amax"])
def test_unique_indices_skip_the_atomics_and_keep_gradients(reduce, x, log):
    index, source = torch.tensor([3, 0]), torch.rand(2, 6)
    ours = backward(lambda s: gems.ops.index_reduce(x, 0, index, s, reduce, unique_indices=True), source)
    torch.testing.assert_close(ours, backward(lambda s: x.index_reduce(0, index, s, reduce), source))
    assert [call.kernel for call in log.calls] == ["portable.copy+portable.scatter_plain"]


def test_in_place_forms_return_their_input_and_bump_its_version(x, outcomes):
    assert gems.ops.index_fill_(x, 0, torch.tensor([1]), -1) is x
    assert (x._version, x[1, 0]) == (1, -1)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        gems.ops.index_fill_(torch.ones(2, requires_grad=True), 0, torch.tensor([1]), -1)
    assert outcomes() == [("index_fill", "served")]


def test_explain_gives_every_verdict_and_launches_nothing(acme, x, log):
    acme.add(Copy, lambda *question: Decline("only on Tuesdays"))
    before = x.clone()
    with gems.use("acme"):
        answer = gems.explain(torch.Tensor.masked_fill_, x, x > 0, 0)
    assert (answer.op, answer.backend, answer.kernel) == ("masked_fill", "acme", "portable.copy")
    assert "acme.copy: declined (only on Tuesdays)\n  portable.copy: chosen" in str(answer)
    assert torch.equal(x, before) and not (acme.compiled or log.calls)


def test_explain_looks_into_the_composites_that_record_sees_through(acme, x, log):
    rows = torch.tensor([2, 0, 1])
    with gems.use("acme", ops=["embedding", "index_select"], routing="always"):
        explanation = gems.explain(torch.nn.functional.embedding, rows, x)
        torch.nn.functional.embedding(rows, x)
        with pytest.raises(gems.GemsError, match="reaches no operator"):
            gems.explain(torch.Tensor.detach, x)
    assert [(explanation.op, explanation.kernel)] == [(call.op, call.kernel) for call in log.calls]
    assert explanation.kernel == "portable.gather"


def test_explain_says_why_stock_would_run(acme, x):
    with gems.use("acme", exclude="flip"):
        assert "small enough" in gems.explain(torch.roll, x[0], 1).reason
        assert "exclude" in gems.explain(torch.flip, x, [0]).reason
        assert "no threshold" in gems.explain(torch.Tensor.__getitem__, x, x > 0).reason
        assert "dim is out of range" in gems.explain(torch.roll, x, 1, 5).reason
        assert gems.explain(gems.ops.roll, x[0], 1).backend == "acme"
    with pytest.raises(gems.GemsError, match="t reaches no operator"):
        gems.explain(torch.t, x)


@pytest.mark.parametrize("op", [torch.gather, gems.ops.gather, " Gather "])
def test_prepare_repeats_the_launch_on_new_tensors(op, x, outcomes):
    prepared = gems.prepare(op, x, 1, WRAPPED)
    assert not outcomes()
    assert prepared(x + 1, 1, WRAPPED.clone()).tolist() == prepared(x + 1, WRAPPED).tolist() == [[6, 1, 1]]
    assert outcomes() == [("gather", "served")] * 2


def test_prepare_refuses_other_layouts_and_arguments(x, log):
    prepared = gems.prepare(torch.roll, x, 1, 0)
    for arguments in [(x[:2],), (x.t().contiguous().t(),), (x.double(),), (x, 2, 0), (x, x), ()]:
        with pytest.raises(ValueError, match="prepared for"):
            prepared(*arguments)
    assert not log.calls


def test_prepare_refuses_what_no_kernel_serves(x):
    with pytest.raises(gems.FallbackError, match="wider"):
        gems.prepare("all", x.to(torch.complex128))
    with pytest.raises(gems.ConfigError, match="did you mean 'flip'"):
        gems.prepare("flipp", x)


def test_prepared_calls_keep_autograd_and_not_their_examples(x, outcomes):
    example = x.clone().requires_grad_()
    prepared, alive = gems.prepare("gather", example, 1, NEGATIVE, wrap_negative=True), weakref.ref(example)
    del example
    gc.collect()
    assert alive() is None
    ours = backward(lambda x: prepared(x, NEGATIVE), x.clone())
    assert torch.equal(ours, backward(lambda x: x.gather(1, WRAPPED), x.clone()))
    assert outcomes() == [("gather", "served")]


def test_a_prepared_update_changes_only_the_tensors_that_it_is_given(x, outcomes):
    index, other = torch.tensor([1]), torch.zeros(4, 6)
    prepared = gems.prepare(torch.Tensor.index_fill_, x, 0, index, -1)
    assert prepared(other, index) is other
    assert (other._version, other.sum(), x.min()) == (1, -6, 0)
    assert outcomes() == [("index_fill", "served")]


@pytest.mark.parametrize(
    ("function", "others", "named"),
    [
        (torch.nn.functional.cross_entropy, [torch.tensor([0, 5, 2, 1])], {}),
        (torch.nn.functional.layer_norm, [[6]], {}),
        (lambda x: (x * 2).flip(0), [], {}),
        (lambda x: x.flip(0).view(-1), [], {}),
        (torch.max, [1], {}),
        (torch.nonzero, [], {"as_tuple": True}),
        (torch.repeat_interleave, [torch.tensor([1, 0, 2, 1]), 0], {}),
    ],
)
def test_a_prepared_function_that_is_more_than_its_operator_runs_whole(function, others, named, x, log):
    expected = function(x, *others, **named)
    actual = gems.prepare(function, x, *others, **named)(x, *others, **named)
    assert type(actual) is type(expected) and log.calls[0].outcome == "served"
    torch.testing.assert_close(actual, expected)


def mapped(function, x):
    return torch.vmap(function)(torch.stack([x, -x]))


def under_autocast(function, x):
    with torch.autocast("cpu"):
        return function(x)


class DoublingProducts(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return 2 * result if func.__name__ == "mm" else result


def under_a_function_mode(function, x):
    with DoublingProducts():
        return function(x)


@pytest.mark.parametrize(
    "context", [forward, mapped, backward_through_vmap, under_autocast, under_a_function_mode]
)
def test_a_prepared_call_keeps_what_pytorch_does_above_the_kernel(context, x, outcomes):
    weight = torch.ones(6, 3)
    prepared = gems.prepare(torch.mm, x, weight)
    actual = context(lambda x: prepared(x, weight), x.clone())
    torch.testing.assert_close(actual, context(lambda x: x.mm(weight), x.clone()))
    assert ("mm", "served") in outcomes()


def test_a_prepared_update_refuses_an_inference_tensor_as_stock_does(x):
    prepared = gems.prepare(torch.Tensor.add_, x.clone(), x)
    with torch.inference_mode():
        frozen = x.clone()
        assert torch.equal(prepared(frozen, x), 2 * x)
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        prepared(frozen, x)


def test_prepare_checks_the_arguments_beside_a_list_of_tensors(x):
    prepared = gems.prepare(torch.cat, [x, x], 0)
    assert prepared([x, x], 0).shape == prepared(x, x).shape == (8, 6)
    with pytest.raises(ValueError, match="prepared for"):
        prepared([x, x], 1)


def test_a_prepared_function_gets_a_tuple_as_a_tuple(x):
    prepared = gems.prepare(lambda x, at: x.flip(0)[at], x, (0, 1))
    assert prepared(x).tolist() == prepared(x, (0, 1)).tolist() == x[3, 1].item()


def test_a_prepared_call_takes_its_keyword_tensors_after_the_others(x, outcomes):
    out = torch.empty(4, 6)
    assert gems.prepare(torch.neg, x, out=out)(x, out) is out
    assert out.sum() == -276 and outcomes() == [("neg", "served")]
