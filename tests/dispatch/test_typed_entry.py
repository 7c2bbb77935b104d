"""The gate's typed entry, built for an overload of each C++ signature that is out of the ordinary."""

from types import SimpleNamespace

import pytest
import torch

import gems_core as gems
from gems_core._compat import torch_dispatcher
from gems_core.dispatch import gate
from gems_core.plugin import Copy, output, solve

from .declarations import WIDE, declared, decline, patch_in

aten = torch.ops.aten
library = torch.library.Library("gems_typed", "FRAGMENT")
library.define("not_in_the_headers(Tensor x) -> Tensor")


def rows(n=3):
    return torch.linspace(-2, 3, n * 8).sin().view(n, 8)


def updated(function, *tensors):
    function(list(tensors))
    return tensors


DECLINED = {
    aten.mul.Tensor: lambda: (rows() * 0.5, rows() * 3, rows().half() * torch.tensor(0.1)),
    aten.stack.default: lambda: torch.stack([rows(), rows()], 1),
    aten.sum.dim_IntList: lambda: (rows().sum(None, dtype=torch.float64), rows().sum([1], True)),
    aten.constant_pad_nd.default: lambda: aten.constant_pad_nd(rows(), [1, 2], 0.5),
    aten.full.default: lambda: torch.full((2, 3), 7, dtype=torch.int8, device="cpu"),
    aten.gelu.default: lambda: torch.nn.functional.gelu(rows(), approximate="tanh"),
    aten.uniform_.default: lambda: [rows().uniform_(generator=g) for g in (None, torch.manual_seed(1))],
    aten._foreach_mul_.ScalarList: lambda: updated(
        lambda x: torch._foreach_mul_(x, [2, 0.5]), rows(), rows()
    ),
    aten._foreach_neg.default: lambda: torch._foreach_neg([rows(), rows(2)]),
    aten.min.dim_min: lambda: tuple(torch.min(rows(), 1, out=(torch.empty(3), torch.empty(3).long()))),
    aten.native_layer_norm_backward.default: lambda: aten.native_layer_norm_backward(
        rows(), rows(), [8], rows()[:, :1] * 0, rows()[:, :1] + 2, None, None, [True, False, False]
    ),
}


def add_in_turn(tensors, scalar):
    for tensor in tensors:
        WIDE.lower_add_(tensor, scalar, alpha=1)


def copy_each(tensors, sources, non_blocking):
    outs = [output(source.shape, source.dtype) for source in sources]
    for out, source in zip(outs, sources, strict=True):
        layouts = (WIDE.Layout(each.strides, each.alignment) for each in (out, source))
        solve(Copy(source.shape, 4, *layouts, (0, 0)), out=out, source=source)
    return outs


SERVED = {
    aten.max.dim: (WIDE.lower_max, lambda n: tuple(rows(n).max(1))),
    aten.max.dim_max: (
        WIDE.lower_max,
        lambda n: tuple(torch.max(rows(n), 1, out=(torch.empty(n), torch.empty(n, dtype=torch.int64)))),
    ),
    aten._foreach_add_.Scalar: (
        add_in_turn,
        lambda n: updated(lambda x: torch._foreach_add_(x, 0.5), rows(n), rows(n + 1)),
    ),
    aten._foreach_copy.default: (copy_each, lambda n: aten._foreach_copy([rows(n) * 0] * 2, [rows(n)] * 2)),
}
_built = {}


@pytest.fixture
def declare(acme, driver, monkeypatch):
    """Gives a function that declares one of the overloads above, in place of any that the core has."""
    listed = SimpleNamespace(functions=[*DECLINED, *SERVED, torch.ops.gems_typed.not_in_the_headers.default])
    monkeypatch.setattr(gate, "built_in", lambda: [listed])
    build = gate._gate.__wrapped__
    monkeypatch.setattr(gate, "_gate", lambda *ask: _built.get(ask) or _built.setdefault(ask, build(*ask)))
    monkeypatch.setattr(gate, "_libraries", gate._libraries.__wrapped__)
    acme.kernels += WIDE.gems_kernels("acme")

    def install(function, lower):
        overload = patch_in(monkeypatch, declared(function, lower))
        gems.enable("acme", ops=overload.operator.name, routing="always")
        # The dispatcher does not list an entry that takes symbolic integers.
        line = torch_dispatcher.registrations(overload.qualified_name, "CPU")[0]
        assert " unboxed " in line or "SymInt" in str(function._schema)

    return install


@pytest.mark.parametrize("function", DECLINED, ids=str)
def test_a_declined_call_gives_stocks_result_and_then_stays_out_of_python(function, declare, python_entries):
    def call():
        torch.manual_seed(0)
        return DECLINED[function]()

    expected = call()
    declare(function, decline)
    with python_entries() as entries:
        results = [call()]
        first = len(entries)
        results += [call(), call()]
    assert len(entries) == first > 0
    torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("function", SERVED, ids=str)
def test_it_launches_for_results_of_every_kind(function, declare, driver, python_entries):
    lower, call = SERVED[function]
    expected = [call(n) for n in range(3, 7)]
    declare(function, lower)
    results = [call(3), call(4)]
    with python_entries() as entries:
        results += [call(5), call(6)]
    assert not entries and driver.launches >= 2
    torch.testing.assert_close(results, expected)
