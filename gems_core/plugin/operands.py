"""What a lowering sees in place of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gems_core.problems.layout import MAX_ALIGNMENT, Layout, Shape
from gems_core.symbolic import gcd, specialize

Number = bool | int | float | complex


class Unsupported(Exception):
    """The call is left to stock PyTorch, which serves it or raises its own error."""


def require(condition: object, reason: str) -> None:
    """Decline the call that is being lowered, unless `condition` holds.

    Use it for every call that PyTorch rejects, so that stock raises its own error, and for valid forms
    that you leave out. Reports group by `reason`, so keep sizes out of it.
    """
    if not condition:
        raise Unsupported(reason)


@dataclass(frozen=True)
class Operand:
    """A tensor as a lowering sees it: a layout and a dtype, with no data."""

    shape: Shape
    """The size of each axis."""
    strides: Shape
    """In elements."""
    dtype: torch.dtype
    """The type of its elements."""
    alignment: int = MAX_ALIGNMENT
    """Of its address, in bytes: a power of two up to 16."""
    slot: int = field(default=0, repr=False)
    """gems' own number for the tensor, among the call's tensors and then its allocations."""
    offset: int = field(default=0, repr=False)
    """The bytes between the tensor's first element and this operand's, which `narrow` sets."""
    base: Operand | None = field(default=None, repr=False, compare=False)
    """The operand whose memory this one views, if it came from `viewed` or `broadcast_to`."""

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def elements(self) -> int:
        """The product of the sizes."""
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        return (Layout(self.strides).reach(self.shape) + 1) * self.dtype.itemsize if self.elements else 0

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> Operand:
        """The same memory with other sizes and strides."""
        return replace(self, shape=tuple(shape), strides=tuple(strides), base=self.base or self)

    def narrow(self, axis: int, start: int, length: int) -> Operand:
        """The part that ``torch.narrow`` gives. A plan's pointer to it is to its own first element."""
        skipped = start * self.strides[axis] * self.dtype.itemsize
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        alignment = specialize(gcd(self.alignment, skipped))
        return Operand(shape, self.strides, self.dtype, alignment, self.slot, self.offset + skipped)

    def at_least_1d(self) -> Operand:
        """A 0-d operand with one axis, and any other as it is."""
        return self if self.shape else self.viewed((1,), (1,))

    def broadcast_to(self, shape: Sequence[int]) -> Operand:
        """A view with strides of zero where it repeats. It declines the call if there is none."""
        added = len(shape) - self.rank
        require(added >= 0, "shapes do not broadcast")
        strides = [0] * added
        for wanted, size, stride in zip(shape[added:], self.shape, self.strides, strict=True):
            require(size == wanted or size == 1, "shapes do not broadcast")
            strides.append(stride if size == wanted else 0)
        return self.viewed(shape, strides)

    def axis(self, dim: int) -> int:
        """`dim` counted from the front, where a scalar has the axes 0 and -1. It declines any other."""
        rank, dim = max(self.rank, 1), specialize(dim)
        require(-rank <= dim < rank, "dim is out of range")
        return dim % rank

    def axes(self, dims: Sequence[int]) -> set[int]:
        """The `axis` of each of `dims`. It declines the call if one is repeated."""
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
    """A 0-d CPU tensor in a call on another device, at a parameter that `Operator.host_scalars` names."""

    value: Number
    """The number that it holds."""
    dtype: torch.dtype
    """The tensor's, which takes part in type promotion."""


def unwrap_host_scalar(value: Any) -> Any:
    return value.value if isinstance(value, HostScalar) else value
