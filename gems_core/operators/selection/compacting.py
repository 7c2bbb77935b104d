"""Building the Count and the Compaction for a mask, whichever operator it came from."""

from __future__ import annotations

from typing import NamedTuple

import torch

from gems_core.operators.halves import MAX_WIDTH, TOO_WIDE
from gems_core.operators.truths import magnitude
from gems_core.plugin import Operand, ceil_div, empty, read_back, require, solve, word_dtype
from gems_core.problems import Layout, View
from gems_core.problems.compaction import Column, Compaction, Count, Selection
from gems_core.problems.layout import Shape, axes_of, merged, sizes, strides_of

# Enough to fill any chip, and few enough for one program to add their counts up.
_MOST_SEGMENTS = 4096
READ_BACK_FACTOR = 16
"""A call that waits for a count passes through Python, so it must be this many times as large to gain."""


class Selected(NamedTuple):
    """The elements of a mask that are not zero, as the device knows them."""

    shape: Shape
    selection: Selection
    bits: Operand
    starts: Operand
    total: Operand

    def count(self, guess: int | None = None) -> int:
        """How many there are. The host waits for it, as in `read_back`."""
        return read_back(self.total, [self.selection.elements if guess is None else guess])[0]

    def compact(self, out: Operand, *sources: Operand | Shape) -> Operand:
        """Fill a column of `out` from each source: an operand like the mask, or a coordinate's strides."""
        require(out.dtype.itemsize <= MAX_WIDTH, TOO_WIDE)
        dtype, columns = word_dtype(out.dtype.itemsize), []
        operands = {"bits": self.bits, "starts": self.starts, "out": out}
        for number, source in enumerate(sources):
            axes = merged(axes_of(self.shape, source.strides if isinstance(source, Operand) else source), 1)
            view = View(None, dtype, Layout(strides_of(axes, 0)))
            if isinstance(source, Operand):
                operands[name := f"source{number}"] = source
                view = View(name, dtype, Layout(strides_of(axes, 0), source.alignment))
            columns.append(Column(sizes(axes), view))
        if out.elements:
            target = View("out", dtype, Layout((*out.strides, 0)[:2], out.alignment))
            solve(Compaction(self.selection, tuple(columns), target), **operands)
        return out


def select(mask: Operand) -> Selected:
    """`mask` must have elements."""
    width = mask.dtype.itemsize
    require(width <= MAX_WIDTH, TOO_WIDE)
    grains = ceil_div(mask.elements, Selection.GRAIN * _MOST_SEGMENTS)
    selection = Selection(mask.elements, grains * Selection.GRAIN)
    bits = empty([selection.segments * (selection.segment // Selection.WORD)], torch.int16)
    starts, total = empty([selection.segments], selection.dtype), empty([1], selection.dtype)
    axes = merged(axes_of(mask.shape, mask.strides), 1)
    layout = Layout(strides_of(axes, 0), mask.alignment)
    problem = Count(selection, sizes(axes), layout, width, magnitude(mask.dtype, width))
    solve(problem, mask=mask, bits=bits, starts=starts, total=total)
    return Selected(mask.shape, selection, bits, starts, total)
