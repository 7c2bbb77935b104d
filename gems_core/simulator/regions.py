"""The memory behind one operand or scratch buffer, and which program last wrote each byte of it."""

from __future__ import annotations

import functools
import math

import numpy as np

from gems_core.plugin import Operand
from gems_core.problems.layout import Axis, axes_of, in_memory_order, merged
from gems_core.simulator.rules import Violation


class Region:
    """Offsets count bytes from `start`. Writes are recorded by element, so gaps cost no memory."""

    def __init__(self, name: str, start: int, operand: Operand, writable: bool) -> None:
        self.name, self.start, self.span, self.writable = name, start, operand.span, writable
        self._width = operand.dtype.itemsize
        self._axes = _byte_axes(operand) if writable else [Axis(self.span, (1,))]

    @functools.cached_property
    def _writers(self) -> np.ndarray:
        """For each byte, the number of the program that wrote it last: negated for an atomic, 0 for none."""
        return np.zeros(math.prod(axis.size for axis in self._axes), np.int32)

    def holds(self, offsets: np.ndarray, width: int) -> np.ndarray:
        return (offsets >= 0) & (offsets <= self.span - width)

    def locate(self, kind: str, offsets: np.ndarray, width: int) -> np.ndarray:
        """Check accesses of `width` bytes, and number them among the bytes that belong to the tensor."""
        inside = self.holds(offsets, width)
        if not inside.all():
            where = f"byte {offsets[~inside][0]} of {self.name}, which spans {self.span}"
            raise Violation("bounds", f"{kind} outside a tensor, at {where}")
        if ((offsets + self.start) & (width - 1)).any():
            raise Violation("alignment", f"{kind} of {width} bytes in {self.name} is misaligned")
        *outer, run = self._axes
        if not outer:
            return offsets
        position, rest = np.zeros_like(offsets), offsets
        for axis in outer:
            coordinate, rest = np.divmod(rest, axis.strides[0])
            inside &= coordinate < axis.size
            position = position * axis.size + coordinate
        inside &= rest <= run.size - width
        if not inside.all():
            where = f"byte {offsets[~inside][0]} of {self.name}"
            raise Violation("bounds", f"{kind} outside a tensor, between its elements at {where}")
        return position * run.size + rest

    def write(self, positions: np.ndarray, width: int, writer: int, rivals: range) -> None:
        """Record a write by the program `writer`, which must not meet one by a program among `rivals`."""
        if not self.writable:
            raise Violation("read-only", f"a write to {self.name}, which is an input")
        touched = (positions[:, None] + np.arange(width)).ravel()
        if rivals:
            earlier = self._writers[touched]
            # Atomics may meet each other, and their negative numbers are in no range.
            programs = earlier if writer < 0 else np.abs(earlier)
            if ((programs >= rivals.start) & (programs < rivals.stop)).any():
                raise Violation("race", f"two programs write one element of {self.name} without an atomic")
        self._writers[touched] = writer

    def check_all_written(self) -> None:
        if not self._writers.all():
            missed = ~self._writers.reshape(-1, self._width).all(axis=1)
            counts = f"{missed.sum()} of the {missed.size} elements of {self.name}"
            raise Violation("unwritten", f"{counts} got no value, first number {missed.argmax()} in memory")


def _byte_axes(operand: Operand) -> list[Axis]:
    """The tensor as bytes, outermost axis first. The last axis is a run without gaps."""
    if operand.overlaps_itself() or not operand.elements:
        return [Axis(operand.span, (1,))]
    width = operand.dtype.itemsize
    axes = in_memory_order(axes_of(operand.shape, [stride * width for stride in operand.strides]))
    axes = merged([*axes, Axis(width, (1,))], 1)
    return axes if axes[-1].strides[0] <= 1 else [*axes, Axis(1, (1,))]
