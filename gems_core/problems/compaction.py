"""Count and Compaction: find the elements that a mask selects, and then pack them together in order."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from gems_core.problems.layout import Layout, Shape, needs_64_bits, offset_dtype
from gems_core.problems.view import View


@dataclass(frozen=True)
class Selection:
    """What a `Count` leaves for a `Compaction`, about the row-major positions below `elements`.

    Bit ``p % WORD`` of the int16 ``bits[p // WORD]`` says whether position ``p`` is selected. ``starts[s]``
    is the number selected before position ``s * segment``. Both cover whole segments.
    """

    elements: int
    segment: int
    """A multiple of `GRAIN`, so that a kernel's tiles divide it."""

    WORD = 16
    GRAIN = 4096

    @property
    def segments(self) -> int:
        """The length of ``starts``."""
        return (self.elements + self.segment - 1) // self.segment

    @property
    def dtype(self) -> torch.dtype:
        """Of ``starts`` and ``total``."""
        return offset_dtype(self.segments * self.segment)


@dataclass(frozen=True)
class Count:
    """Select each element of ``mask`` that is not zero. Fill ``bits``, ``starts`` and the one ``total``."""

    selection: Selection
    shape: Shape
    mask: Layout
    width: int
    """Bytes in an element: 1, 2, 4 or 8."""
    magnitude: int
    """As `Truth.magnitude`."""

    writes = ("bits", "starts", "total")
    fills = writes

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def wide(self) -> bool:
        """Whether positions or offsets need 64 bits."""
        return self.selection.dtype == torch.int64 or needs_64_bits(self.mask.reach(self.shape))


@dataclass(frozen=True)
class Column:
    """What a `Compaction` writes to one column of its output."""

    shape: Shape
    """Its own way to split a position into axes."""
    source: View
    """Over `shape`: elements to move, as integers of their width, or a coordinate."""


@dataclass(frozen=True)
class Compaction:
    """For the ``n``-th selected position ``p``, and each column ``c``: ``out[n, c] = columns[c].source[p]``.

    It reads ``bits`` and ``starts``. The output has room for all that are selected, and may have more.
    """

    selection: Selection
    columns: tuple[Column, ...]
    out: View

    writes = ("out",)

    @property
    def elements(self) -> int:
        return self.selection.elements

    @property
    def wide(self) -> bool:
        """Whether positions or offsets need 64 bits."""
        sources = (column.source.reach(column.shape) for column in self.columns)
        out = self.out.reach((self.elements, len(self.columns)))
        return self.selection.dtype == torch.int64 or needs_64_bits(out, *sources)
