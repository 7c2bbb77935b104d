"""How an operand lies over a problem's axes, and the arithmetic that simplifies those axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from gems_core.symbolic import gcd

Shape = tuple[int, ...]

MAX_ALIGNMENT = 16

# Leaves room for the lanes of a last tile, which count past the end before they are masked.
_INT32_REACH = 2**31 - 2**24


@dataclass(frozen=True)
class Layout:
    """An operand's stride on each axis, in elements, and the alignment of its address, in bytes."""

    strides: Shape
    alignment: int = MAX_ALIGNMENT

    def reach(self, shape: Shape) -> int:
        """The distance in elements between the lowest and the highest address over `shape`."""
        return sum((size - 1) * abs(stride) for size, stride in zip(shape, self.strides, strict=True))

    def run_divisor(self, width: int, *offsets: int) -> int:
        """The largest power of two, in elements, that every run along the last axis starts on."""
        if self.strides[-1] != 1:
            return 1
        return gcd(max(self.alignment // width, 1), *self.strides[:-1], *offsets)

    def coarsened(self, factor: int) -> Layout:
        """The same memory, with `factor` neighbours on the last axis counted as one element."""
        outer = (stride // factor for stride in self.strides[:-1])
        return Layout((*outer, self.strides[-1]), self.alignment)


def needs_64_bits(*largest: int) -> bool:
    return any(number >= _INT32_REACH for number in largest)


def offset_dtype(largest: int) -> torch.dtype:
    """The integer that holds positions or offsets up to `largest`."""
    return torch.int64 if needs_64_bits(largest) else torch.int32


def contiguous_strides(shape: Sequence[int]) -> Shape:
    """The strides of a row-major tensor of `shape`."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Whether flat position ``p`` of `shape` lies at offset ``p``."""
    axes = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in axes)


@dataclass(frozen=True)
class Axis:
    """One axis while a call is lowered: its size, and one stride for each operand."""

    size: int
    strides: Shape
    shift: int = 0


def axes_of(shape: Sequence[int], *strides: Sequence[int]) -> list[Axis]:
    return [Axis(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=True)]


def in_memory_order(axes: Iterable[Axis], operand: int = 0) -> list[Axis]:
    return sorted(axes, key=lambda axis: -abs(axis.strides[operand]))


def merged(axes: Iterable[Axis], operands: int) -> list[Axis]:
    """Drop axes of size one and join neighbours that every operand steps through evenly.

    At least one axis remains, so that kernels need no case for rank zero.
    """
    result: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and not axis.shift and result[-1].strides == tuple(s * axis.size for s in axis.strides):
            outer = result.pop()
            axis = Axis(outer.size * axis.size, axis.strides, outer.shift * axis.size)
        result.append(axis)
    return result or [Axis(1, (0,) * operands)]


def sizes(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.size for axis in axes)


def strides_of(axes: Iterable[Axis], operand: int) -> Shape:
    return tuple(axis.strides[operand] for axis in axes)
