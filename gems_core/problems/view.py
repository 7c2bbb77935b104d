"""How an input or an output lies over its problem's axes, with its name and dtype."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from gems_core.problems.layout import Layout, Shape, axes_of, in_memory_order, merged, sizes, strides_of


@dataclass(frozen=True)
class View:
    """An operand's elements, or else a coordinate: the integer ``start + offset``, which needs no memory."""

    operand: Hashable
    """Its name, or a `Scratch`. None for a coordinate."""
    dtype: torch.dtype
    """As it is loaded and stored. A bool is an int8."""
    layout: Layout
    """Its strides are zero where an input is broadcast. Only a coordinate's may be negative."""
    start: int = 0
    """A coordinate's value at the first element, or the elements that `Matmul.narrow` has skipped."""

    @property
    def width(self) -> int:
        """The bytes of memory in an element."""
        return 0 if self.operand is None else self.dtype.itemsize

    def reach(self, shape: Shape) -> int:
        """A bound on the size of ``start + offset``."""
        return abs(self.start) + self.layout.reach(shape)

    def transposed(self) -> View:
        """With its last two axes exchanged."""
        *outer, row, column = self.layout.strides
        return replace(self, layout=Layout((*outer, column, row), self.layout.alignment))


@dataclass(frozen=True)
class Table:
    """An operand that the body reads for itself, at offsets that it computes."""

    operand: str
    dtype: torch.dtype


def in_order_of_first(shape: Shape, views: Sequence[View]) -> tuple[Shape, tuple[View, ...]]:
    """The same views over the fewest axes, ordered by the first one's strides."""
    axes = merged(in_memory_order(axes_of(shape, *(view.layout.strides for view in views))), len(views))
    layouts = (Layout(strides_of(axes, n), view.layout.alignment) for n, view in enumerate(views))
    return sizes(axes), tuple(
        replace(view, layout=layout) for view, layout in zip(views, layouts, strict=True)
    )
