"""Making up tensors for a recorded call, so that it can be run and its result checked."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gems_core.backends.target import Target
from gems_core.bench import calls
from gems_core.planning.calls import Call, map_tensors
from gems_core.planning.lowering import described, lower
from gems_core.plugin import HostScalar, Operand
from gems_core.plugin.lowering import BoundProblem
from gems_core.problems import Scatter, Truth
from gems_core.problems.layout import MAX_ALIGNMENT
from gems_core.tuning.recorded import RecordedCall


def synthesise(target: Target, recorded: RecordedCall, skewed: bool = False) -> Call:
    """The call on the default device, with random values and indices in range, uniform or `skewed`."""
    args, kwargs = map_tensors(_random, recorded.args, recorded.kwargs, kind=Operand)
    args, kwargs = map_tensors(_host_scalar, args, kwargs, kind=HostScalar)
    args, kwargs = map_tensors(lambda _: torch.get_default_device(), args, kwargs, kind=torch.device)
    call = Call(recorded.overload, recorded.overload.function, args, kwargs).read(target.device_type)
    lowering, tensors = lower(target, call.signature, described(call)).lowering, call.tensors
    for allowed in lowering.index_ranges:
        index = _storage(tensors[allowed.slot])
        index.copy_((calls.skewed if skewed else calls.uniform)(allowed.high, len(index)))
    indices = {allowed.slot for allowed in lowering.index_ranges}
    values = [tensor for slot, tensor in enumerate(tensors) if slot and slot not in indices]
    for bound in lowering.problems:
        _make_checkable(bound, tensors, values)
    return call


def _host_scalar(scalar: Any) -> Tensor:
    return torch.ones((), dtype=scalar.dtype, device="cpu")


def _random(operand: Any) -> Tensor:
    dtype = operand.dtype
    offset = operand.alignment % MAX_ALIGNMENT // dtype.itemsize
    count = offset + operand.span // dtype.itemsize
    if dtype.is_complex:
        values = torch.randn(count, dtype=torch.complex64)
    elif dtype.is_floating_point:
        values = torch.randn(count)
    else:
        values = torch.randint(2 if dtype == torch.bool else 100, (count,), dtype=torch.uint8)
    return values.to(dtype).as_strided(operand.shape, operand.strides, offset)


def _storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _make_checkable(bound: BoundProblem, tensors: list[Tensor], values: list[Tensor]) -> None:
    """Change the inputs so that only one result is right, and a wrong one is unlikely to equal it."""
    problem = bound.problem
    inputs = {role: tensors[x.slot] for role, x in bound.operands.items() if x.slot < len(tensors)}
    if isinstance(problem, Truth) and "source" in inputs:
        source = _storage(inputs["source"])
        # A third of the rows decide early, and a lone row is read to its end.
        deciding = calls.rare(len(source), rate=0.4 / problem.length if problem.rows > 1 else 0.0)
        source.copy_(deciding != problem.every)
    if not isinstance(problem, Scatter):
        return
    if problem.reduce == "prod" and "source" in inputs and problem.dtype.is_floating_point:
        _storage(inputs["source"]).div_(512).add_(1)
    if problem.unique or problem.reduce == "assign":
        distinct = "index" in inputs and _make_distinct(problem, inputs["index"])
        if not distinct and problem.reduce == "assign":
            for tensor in values:  # All equal, so that it does not matter which update wins.
                _storage(tensor).fill_(1)


def _make_distinct(problem: Scatter, index: Tensor) -> bool:
    shape = (*problem.groups, problem.count)
    entries = Operand(shape, problem.index.strides[: len(shape)], index.dtype)
    if problem.count > problem.extent or entries.overlaps_itself():
        return False
    positions = torch.arange(problem.count) + calls.uniform(problem.extent, *problem.groups, 1)
    index.as_strided(shape, entries.strides).copy_(torch.randperm(problem.extent)[positions % problem.extent])
    return True
