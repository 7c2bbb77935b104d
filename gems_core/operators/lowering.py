"""The terms in which an operator describes a call: operands in, problems and allocations out."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from gems_core.problems.layout import MAX_ALIGNMENT, Layout, Shape, contiguous_strides

Number = bool | int | float | complex
INDEX_DTYPES = (torch.int32, torch.int64)


class Unsupported(Exception):
    """The call is left to stock PyTorch, which serves it or raises its own error."""


def require(condition: object, reason: str) -> None:
    """Decline the call unless `condition` holds. Reports group by `reason`, so keep sizes out of it."""
    if not condition:
        raise Unsupported(reason)


@dataclass(frozen=True)
class Operand:
    """A tensor's metadata. `slot` numbers it among the call's tensors and then its allocations."""

    slot: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    alignment: int = MAX_ALIGNMENT

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        return (Layout(self.strides).reach(self.shape) + 1) * self.dtype.itemsize if self.elements else 0

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> Operand:
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def at_least_1d(self) -> Operand:
        return self if self.shape else self.viewed((1,), (1,))

    def broadcast_to(self, shape: Sequence[int]) -> Operand:
        added = len(shape) - self.rank
        require(added >= 0, "shapes do not broadcast")
        strides = [0] * added
        for wanted, size, stride in zip(shape[added:], self.shape, self.strides, strict=True):
            require(size in (1, wanted), "shapes do not broadcast")
            strides.append(stride if size == wanted else 0)
        return self.viewed(shape, strides)

    def axis(self, dim: int) -> int:
        """`dim` counted from the front; a scalar has the axes 0 and -1."""
        rank = max(self.rank, 1)
        require(-rank <= dim < rank, "dim is out of range")
        return dim % rank

    def axes(self, dims: Sequence[int]) -> set[int]:
        axes = {self.axis(dim) for dim in dims}
        require(len(axes) == len(dims), "a dim is repeated")
        return axes

    def overlaps_itself(self) -> bool:
        """Whether two coordinates may share an address."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return self.elements > 0
            reach += (size - 1) * stride
        return False


@dataclass(frozen=True)
class HostScalar:
    """A 0-d CPU tensor passed as the value of a call on another device."""

    value: Number
    dtype: torch.dtype


@dataclass(frozen=True)
class Allocation:
    operand: Operand
    value: Number | None = None


@dataclass(frozen=True)
class Task:
    """One problem, and the slot that holds each of its operands."""

    problem: Hashable
    slots: dict[str, int]


@dataclass(frozen=True)
class IndexRange:
    """The values that the index tensor in `slot` may hold: ``low <= value < high``."""

    slot: int
    low: int
    high: int


@dataclass
class Lowering:
    """Collects what one call needs, while its operator lowers it."""

    device_type: str
    deterministic: bool
    operands: list[Operand]
    stock_scatter_races: Callable[..., bool] | None = None
    """As `Hardware` has it."""
    allocations: list[Allocation] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    index_ranges: list[IndexRange] = field(default_factory=list)
    resized: Operand | None = None
    """An empty ``out=`` tensor, as it must be laid out before the call can run."""

    def allocate(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Shape | None = None,
        value: Number | None = None,
    ) -> Operand:
        """A new tensor, contiguous unless `strides` are given, and filled if `value` is."""
        require(math.prod(max(size, 1) for size in shape) * dtype.itemsize < 2**63, "the size overflows")
        operand = Operand(len(self.operands), tuple(shape), strides or contiguous_strides(shape), dtype)
        self.operands.append(operand)
        self.allocations.append(Allocation(operand, value))
        return operand

    def output(
        self, out: Operand | None, shape: Sequence[int], dtype: torch.dtype, strides: Shape | None = None
    ) -> Operand:
        """The tensor that receives the result: `out` if the caller gave one, or else a new one."""
        if out is None:
            return self.allocate(shape, dtype, strides)
        require(out.dtype == dtype, "out= has another dtype")
        if out.shape != tuple(shape):
            require(not out.elements, "out= has another shape and is not empty")
            out = self.resized = out.viewed(shape, strides or contiguous_strides(shape))
        require(not out.overlaps_itself(), "the destination overlaps itself")
        return out

    def solve(self, problem: Hashable, /, **operands: Operand) -> None:
        """Run `problem` on the named operands, after the problems given before it."""
        self.tasks.append(Task(problem, {role: operand.slot for role, operand in operands.items()}))

    def follow(self, index: Operand, extent: int, wrap_negative: bool) -> None:
        """Declare that `index` addresses an axis of size `extent`."""
        require(index.dtype in INDEX_DTYPES, "the index is not int32 or int64")
        if index.elements:
            require(extent, "the indexed axis is empty")
            self.index_ranges.append(IndexRange(index.slot, -extent if wrap_negative else 0, extent))
