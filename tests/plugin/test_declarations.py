from dataclasses import fields, replace

import pytest
import torch

import gems_core as gems
from gems_core.backends.interpreter import BACKEND
from gems_core.plugin import Copy, Hardware, Kernel, Operator, Task

aten = torch.ops.aten
HARDWARE = Hardware(name="chip", compute_units=2)
KERNEL = Kernel("acme.copy", Copy, print)
OPERATOR = Operator(function=aten.tril.default, problem=tuple, lower=print, samples=print)
TASK = Task((), (2, 3), torch.float32)


@pytest.mark.parametrize(
    ("declaration", "field"),
    [(each, field.name) for each in (BACKEND, HARDWARE, KERNEL, OPERATOR, TASK) for field in fields(each)],
)
def test_every_field_refuses_a_value_of_another_type(declaration, field):
    with pytest.raises(
        gems.BackendError, match=rf"^{type(declaration).__name__}\.{field} must be .*, not \[1\]"
    ):
        replace(declaration, **{field: [1]})


@pytest.mark.parametrize(
    ("declaration", "field", "value"),
    [
        (BACKEND, "name", "Acme"),
        (BACKEND, "name", "acme one"),
        (BACKEND, "name", "auto"),
        (BACKEND, "device_type", "cuda:0"),
        (BACKEND, "dispatch_key", "npu"),
        (BACKEND, "dispatch_key", ""),
        (BACKEND, "profiles", {}),
        (BACKEND, "profiles", {"X100": HARDWARE}),
        (BACKEND, "profiles", {"x100": "x100"}),
        (BACKEND, "stock_wins_below", {"roll": 1e6}),
        (BACKEND, "expected_failures", {"*/far/*": " "}),
        (HARDWARE, "name", ""),
        (HARDWARE, "compute_units", 0),
        (HARDWARE, "compute_units", True),
        (HARDWARE, "max_programs", -1),
        (HARDWARE, "preferred_tile", 1000),
        (HARDWARE, "triton_version", (3, 1, 0)),
        (HARDWARE, "dtypes", frozenset({"float32"})),
        (HARDWARE, "atomics", frozenset({("sum", torch.float32)})),
        (HARDWARE, "atomics", frozenset({(torch.float32, "add")})),
        (KERNEL, "name", "acme.copy+fill"),
        (KERNEL, "name", ""),
        (OPERATOR, "problem", Copy),
        (TASK, "shape", (2, -1)),
    ],
)
def test_a_malformed_value_is_refused_naming_its_field(declaration, field, value):
    with pytest.raises(gems.BackendError, match=rf"^{type(declaration).__name__}\.{field} must be "):
        replace(declaration, **{field: value})


@torch.library.custom_op("gems_tests::on_one_device", mutates_args=(), device_types="cpu")
def on_one_device(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("function", "need"),
    [
        (torch.tril, "one overload"),
        (aten.tril, "one overload"),
        (aten.tril_.default, "returns one new tensor"),
        (aten.tril.out, "returns one new tensor"),
        (aten.t.default, "returns one new tensor"),
        (aten.sort.default, "returns one new tensor"),
        (aten.cat.default, "takes a tensor first"),
        (aten._unsafe_index.Tensor, "no list of tensors"),
        (aten.matmul.default, "does not decompose"),
        (torch.ops.gems_tests.on_one_device.default, "for every device"),
    ],
)
def test_an_operator_that_cannot_be_routed_is_refused(function, need):
    with pytest.raises(gems.BackendError, match=rf"^Operator\.function must be .*{need}"):
        replace(OPERATOR, function=function)
