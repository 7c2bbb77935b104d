"""What a call may return: stock PyTorch's result on the CPU, give or take the order of its updates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gems_core.checking.comparison import (
    accumulation_error,
    beyond,
    comparable,
    difference,
    far_apart,
    magnitudes,
    unequal,
    widened,
)
from gems_core.checking.snapshot import Snapshot
from gems_core.operators.elements import converted
from gems_core.operators.lowering import Task
from gems_core.operators.registry import Overload, operators
from gems_core.planning.arguments import Args, Kwargs, map_tensors
from gems_core.planning.stock import call_stock, torch_operator
from gems_core.problems import Layout, Scatter


@dataclass(frozen=True)
class HeldCall:
    """A call as it was before it ran, with a `Snapshot` for each tensor."""

    overload: Overload
    args: Args
    kwargs: Kwargs
    deterministic: bool

    def on_stock(self, convert: Callable[[Tensor], Tensor], **changes: object) -> Tensor:
        """Stock PyTorch's result, on new tensors that `convert` makes from the operands' values."""

        def operand(snapshot: Snapshot) -> Tensor:
            values = snapshot.values().clone(memory_format=torch.contiguous_format)
            return convert(values) if values.is_floating_point() or values.is_complex() else values

        args, kwargs = map_tensors(operand, self.args, {**self.kwargs, **changes}, kind=Snapshot)
        if "reduce" in kwargs and not isinstance(args[-1], Tensor):
            # A number to scatter is rounded to the tensor's dtype before any arithmetic.
            value = converted(args[-1], self.args[0].stored.dtype)
            args[-1] = operand(Snapshot.of(value, value.device))[0].item()
        return call_stock(torch_operator(self.overload), args, kwargs)


def fault(call: HeldCall, last: Task | None, tensors: list[Tensor], result: Tensor) -> str | None:
    """How `result` is wrong, or None. `last` is the call's final problem, over `tensors`."""
    actual = result.as_subclass(Tensor).detach().cpu()
    updates = _Updates(last, tensors, result) if last and isinstance(last.problem, Scatter) else None
    inexact = actual.is_floating_point() or actual.is_complex()
    if updates and inexact and updates.problem.reduce in ("sum", "mean", "prod"):
        exact = call.on_stock(widened)
        return difference(_beyond_any_order(call, updates, exact, actual), exact, actual)

    try:
        expected = call.on_stock(lambda values: values)
    except NotImplementedError:
        # The CPU lacks some operators for the narrowest floats, each of which widens exactly.
        expected = call.on_stock(widened).to(actual.dtype)
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"expected {expected.dtype}{list(expected.shape)}, got {actual.dtype}{list(actual.shape)}"
    if inexact and call.overload.operator.name not in operators():
        # A plugin's operator may round each step as stock PyTorch does, or only its result.
        exact = call.on_stock(widened).to(actual.dtype)
        return difference(far_apart(expected, actual) & far_apart(exact, actual), expected, actual)
    wrong = unequal(expected, actual)
    if updates and updates.problem.reduce != "assign":
        wrong &= comparable(expected) != comparable(actual)  # Either zero may be the larger.
    elif updates and not call.deterministic and wrong.count_nonzero():
        wrong &= ~updates.holds_an_update()
    return difference(wrong, expected, actual)


def _beyond_any_order(call: HeldCall, updates: _Updates, exact: Tensor, actual: Tensor) -> Tensor:
    """Each update costs at most one rounding in the accumulator, of a total no larger than all the terms."""
    limits, roundings = torch.finfo(updates.problem.accumulator), updates.counts() + 2

    def on_sizes(limit: Callable[[Tensor], Tensor] = torch.abs, **changes: object) -> Tensor:
        def sizes(values: Tensor) -> Tensor:
            limited = magnitudes(values)
            comparable(limited).copy_(limit(comparable(limited)))
            return limited

        return comparable(call.on_stock(sizes, **changes))

    if updates.problem.reduce == "prod":
        scale = comparable(magnitudes(exact))
        largest = on_sizes(lambda size: size.clamp(min=1))
        underflows = on_sizes(lambda size: size.clamp(max=1).masked_fill(size == 0, 1)) < limits.tiny
    else:
        scale = on_sizes(**{name: abs(value) for name, value in call.kwargs.items() if name == "alpha"})
        largest = scale * roundings if updates.problem.reduce == "mean" else scale
        underflows = torch.zeros_like(scale, dtype=torch.bool)
    error = accumulation_error(scale, roundings, updates.problem.accumulator)
    # Past the accumulator's range, the order decides the result.
    return beyond(exact, actual, error) & ~underflows & (largest <= limits.max)


class _Updates:
    """Where in the result each update of a Scatter problem lands."""

    def __init__(self, task: Task, tensors: list[Tensor], result: Tensor) -> None:
        assert isinstance(task.problem, Scatter)
        self.problem, self._result = task.problem, result
        self._operands = {role: tensors[slot] for role, slot in task.slots.items()}

    def counts(self) -> Tensor:
        """The number of updates to each element."""
        return self._per_element(torch.ones((), dtype=torch.float64, device="cpu").expand(self.problem.shape))

    def holds_an_update(self) -> Tensor:
        """Where the result is one of the values assigned there. Any of several may win a race."""
        problem = self.problem
        source = self._read("source", problem.dtype, problem.shape, problem.source.strides)
        out = self._read("out", problem.dtype, (self._span,), (1,))
        return self._per_element((out[self._offsets] == source).double()) > 0

    @functools.cached_property
    def _offsets(self) -> Tensor:
        problem = self.problem
        index = self._read("index", problem.index_dtype, problem.shape, problem.index.strides).long()
        return _offsets(problem.shape, problem.out.strides) + index % problem.extent * problem.stride

    @property
    def _span(self) -> int:
        result = self._result
        elements = Layout(result.stride()).reach(result.shape) + 1
        return elements * result.element_size() // self.problem.width

    def _read(
        self, role: str, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Tensor:
        tensor = self._operands[role]
        start = tensor.storage_offset() * tensor.element_size() // dtype.itemsize
        words = torch.empty(0, dtype=dtype, device=tensor.device)
        return words.set_(tensor.untyped_storage(), start, shape, strides).cpu()

    def _per_element(self, values: Tensor) -> Tensor:
        """The sum of `values`, one for each update, over the updates of each element of the result."""
        sums = torch.bincount(self._offsets.flatten(), values.flatten(), minlength=self._span)
        parts = comparable(self._result)
        # A complex number is assigned as one word if it fits in one, and otherwise updated in two parts.
        offsets = _offsets(tuple(parts.shape), parts.stride()) * parts.element_size() // self.problem.width
        return sums[offsets]


def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets.unsqueeze(-1) + torch.arange(size, device="cpu") * stride
    return offsets
