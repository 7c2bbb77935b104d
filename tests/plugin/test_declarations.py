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
        (OPERATOR, "tolerance", -1),
        (OPERATOR, "samples", None),
        (OPERATOR, "host_scalars", ("absent",)),
        (TASK, "shape", (2, -1)),
    ],
)
def test_a_malformed_value_is_refused_naming_its_field(declaration, field, value):
    with pytest.raises(gems.BackendError, match=rf"^{type(declaration).__name__}\.{field} must be "):
        replace(declaration, **{field: value})


@pytest.mark.parametrize(
    ("function", "need"),
    [
        (torch.tril, "one overload"),
        (aten.tril, "one overload"),
        (aten.t.default, "returns no view"),
        (aten.equal.default, "returns or writes a tensor"),
        (aten.matmul.default, "does not decompose"),
    ],
)
def test_an_operator_that_cannot_be_routed_is_refused(function, need):
    with pytest.raises(gems.BackendError, match=rf"^Operator\.function must be .*{need}"):
        replace(OPERATOR, function=function)
