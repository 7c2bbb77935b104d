"""Modes, transforms and unusual tensors, through the overrides and through direct calls."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import gems_core as gems

INDEX = torch.tensor([2, 0, 2, 1])


def model(ops, x, index=INDEX):
    picked = ops.index_select(ops.roll(x, 1, 1), 0, index)
    return ops.index_add(picked, 0, index, x) @ x.t()


@pytest.fixture(params=["overrides", "direct"])
def ops(request, monkeypatch, fresh_settings):
    monkeypatch.setenv("GEMS_BACKEND", "interpreter")
    monkeypatch.setenv("GEMS_VERIFY", "on")
    if request.param == "direct":
        return gems.ops
    gems.enable()
    return torch


def on_stock(function, *args):
    with gems.use("interpreter", ops=[]):
        return function(*args)


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["inference", "no_grad", "autocast", "default_device"],
)
def test_contexts_keep_their_meaning(context, ops, x, outcomes):
    with context():
        ours, expected = model(ops, x.requires_grad_()), on_stock(model, torch, x)
    assert torch.equal(ours, expected)
    assert len({(t.dtype, t.requires_grad, t.is_inference()) for t in (ours, expected)}) == 1
    # Only the overrides serve ``@``, and the casts that autocast puts before it.
    product = ["_to_copy"] * (2 * (ours.dtype != x.dtype)) + ["mm"]
    served = ["roll", "index_select", "index_add", *(product if ops is torch else ())]
    assert outcomes() == [(op, "served") for op in served]


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x + 1])),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x + 1,))[1],
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "checkpoint": lambda f, x: torch.autograd.grad(
        checkpoint(f, x.requires_grad_(), use_reentrant=False).sum(), x
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_stocks_results(name, ops, x, outcomes):
    ours = TRANSFORMS[name](lambda x: model(ops, x), x)
    torch.testing.assert_close(ours, on_stock(TRANSFORMS[name], lambda x: model(torch, x), x))
    assert ("roll", "served") in outcomes()


def test_meta_and_fake_tensors_reach_no_kernel(ops, x, outcomes):
    meta = model(ops, x.to("meta"), INDEX.to("meta"))
    with FakeTensorMode() as mode:
        fake = model(ops, mode.from_tensor(x), mode.from_tensor(INDEX))
    assert (meta.shape, meta.is_meta, fake.shape, fake.fake_mode) == ((4, 4), True, (4, 4), mode)
    assert "served" not in {outcome for _, outcome in outcomes()}


def test_a_graph_traced_on_real_tensors_computes_anew(ops, x, outcomes):
    graph = make_fx(lambda x: model(ops, x))(x)
    assert torch.equal(graph(x + 1), on_stock(model, torch, x + 1))
    assert outcomes().count(("roll", "served")) == 2  # While tracing, and in the graph.


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [torch.nn.Parameter, lambda x: x.as_subclass(Tagged)])
def test_plain_subclasses_are_served_and_keep_their_type(wrap, ops, x, outcomes):
    ours, expected = model(ops, wrap(x)), on_stock(model, torch, wrap(x))
    assert type(ours) is type(expected) and torch.equal(ours, expected)
    assert {outcome for _, outcome in outcomes()} == {"served"}


def test_wrapper_subclasses_keep_their_dispatch(ops, x, outcomes):
    ours = model(ops, TwoTensor(x, x + 1))
    assert torch.equal(ours.b, on_stock(model, torch, x + 1))
    # Only the overrides see the calls on the inner tensors.
    assert {outcome for _, outcome in outcomes()} == {"served" if ops is torch else "cannot"}


def test_lazy_conjugates_and_sparse_tensors_keep_their_values(ops, x):
    conjugate, sparse = torch.complex(x, x).conj(), x.to_sparse()
    assert torch.equal(ops.flip(conjugate, [0]), on_stock(torch.flip, conjugate, [0]))
    assert torch.equal(ops.index_select(sparse, 0, INDEX).to_dense(), x[INDEX])
