"""A copy between devices, or of a lazy view, shares its operator with gems' own copies, and is left alone."""

import warnings

import pytest
import torch

import gems_core as gems
from gems_core.operators.registry import Overload
from gems_core.planning.calls import Call, is_transfer

from .declarations import declared, patch_in

aten = torch.ops.aten
STRICT = {"ops": "copy_,_to_copy,clone", "routing": "always", "fallback": "error", "check_indices": True}


def declining(function):
    return Overload(declared(function, transfers=True), function)


@pytest.fixture(autouse=True)
def copies(acme, removable, monkeypatch):
    for function in (aten.copy_.default, aten._to_copy.default, aten.clone.default):
        patch_in(monkeypatch, declared(function, transfers=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dtype": torch.int8, "device": torch.device("cpu"), "pin_memory": False}, False),
        ({"device": torch.device("cuda", 0)}, True),
        ({"pin_memory": True}, True),
    ],
)
def test_a_cast_is_a_transfer_if_it_names_other_memory(options, expected, x):
    call = Call(declining(aten._to_copy.default), None, [x], options).read("cpu")
    assert is_transfer(call.signature) == expected


def test_a_copy_is_a_transfer_if_its_tensors_are_on_two_devices(x):
    calls = (Call(declining(aten.copy_.default), None, [x, y], {}) for y in (x, x.to("meta")))
    assert [is_transfer(call.read("cpu").signature) for call in calls] == [False, True]


@pytest.mark.parametrize("lazy", [torch.conj, torch._neg_view, lambda x: aten._efficientzerotensor(x.shape)])
def test_a_lazy_view_goes_quietly_to_stock(lazy, either_runner, x, outcomes):
    source, out = lazy(x * 1j), torch.empty(x.shape, dtype=torch.complex64)
    expected = out.clone().copy_(source)
    with gems.use("acme", verify=True, **STRICT), warnings.catch_warnings():
        warnings.simplefilter("error")
        out.copy_(source)
    assert torch.equal(out, expected) and outcomes() == []


def test_a_copy_within_the_device_is_still_the_policys(x):
    with gems.use("acme", **STRICT), pytest.raises(gems.FallbackError):
        torch.empty_like(x).copy_(x)


def test_the_gate_keeps_a_transfers_route_for_every_size(driver, needs_python):
    sources = [torch.ones(size, dtype=torch.complex64).conj() for size in range(2, 7)]
    with gems.use("acme", **STRICT):
        entered = [needs_python(source.resolve_conj) for source in sources]
    assert entered == [True, True, False, False, False]


@pytest.mark.gpu
def test_values_go_to_the_device_and_back(built, x, outcomes):
    with gems.use("cuda", **STRICT):
        back = torch.empty_like(x).copy_(x.pin_memory().to("cuda", non_blocking=True))
        assert torch.equal(back.cuda().cpu(), x)
    assert outcomes() == []
