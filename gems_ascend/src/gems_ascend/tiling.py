"""Cutting a problem into two-dimensional tiles that fit the unified buffer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gems_ascend import tuning, walks
from gems_core.plugin import Config, Hardware, ceil_div, next_power_of_2

Shape = tuple[int, ...]

# The vector unit has few instructions for 8-byte integers.
WIDEST_WORD = 4
# Few shapes, so that a new size seldom compiles again. Among equally good ones the first wins.
_WIDTHS = (256, 32, 2048)
_SHORT_ROW = 256
# Ranks up to this one share a kernel.
_PADDED_RANK = 4


@dataclass(frozen=True)
class Buffer:
    """An operand's strides, and the bytes in one of its elements."""

    strides: Shape
    width: int


@dataclass(frozen=True)
class Footprint:
    """What a kernel keeps in the unified buffer."""

    buffers: Sequence[Buffer]
    """One for each block transfer."""
    working_bytes: int = 0
    """What it computes for each element."""
    most_elements: int = 2**20
    """The largest tile to take, however much would fit, unless a wider block is asked for."""


@dataclass(frozen=True)
class Tiling:
    """Tiles of `rows` by `columns` over two axes of `shape`. None stands for an axis of one element."""

    shape: Shape
    row_axis: int | None
    column_axis: int | None
    rows: int = 1
    columns: int = 1

    def arrange(self, values: Sequence[int], filler: int = 0) -> Shape:
        """One value for each axis, in the kernels' order: the outer axes, the rows, the columns."""
        inner = (self.row_axis, self.column_axis)
        outer = [axis for axis in long_axes(self.shape) if axis not in inner]
        axes = [*[None] * (_PADDED_RANK - len(inner) - len(outer)), *outer, *inner]
        return tuple(filler if axis is None else values[axis] for axis in axes)

    def counts(self, shape: Shape | None = None) -> Shape:
        """How many tiles lie along each arranged axis of `shape`, or else of the problem."""
        *outer, height, width = self.arrange(shape or self.shape, 1)
        return (*outer, ceil_div(height, self.rows), ceil_div(width, self.columns))

    def kept_and_reduced_counts(self, kept: int) -> tuple[Shape, Shape]:
        """The `counts` along the first `kept` axes alone, and those along the others alone."""
        ones = (1,) * len(self.shape)
        return self.counts(self.shape[:kept] + ones[kept:]), self.counts(ones[:kept] + self.shape[kept:])

    def parts(self, kept: int, hardware: Hardware) -> int:
        """How many cores can share each tile of results, where the first `kept` axes are not reduced."""
        results, steps = map(math.prod, self.kept_and_reduced_counts(kept))
        return min(steps, hardware.compute_units // results)

    @property
    def tiles(self) -> int:
        return math.prod(self.counts())

    @property
    def args(self) -> dict[str, Any]:
        return {"shape": self.arrange(self.shape, 1), "ROWS": self.rows, "COLUMNS": self.columns}

    def walk(self, strides: Shape) -> int:
        down, across = (None if axis is None else strides[axis] for axis in (self.row_axis, self.column_axis))
        return walks.walk(down, across)

    def operand(self, name: str, strides: Shape) -> dict[str, Any]:
        """The arguments that tell a kernel how the operand `name` lies."""
        return {f"{name}_strides": self.arrange(strides), f"{name.upper()}_WALK": self.walk(strides)}


def long_axes(shape: Shape) -> list[int]:
    """Those of more than one element."""
    return [axis for axis, size in enumerate(shape) if size > 1]


def innermost(axes: Iterable[int], strides: Shape) -> int | None:
    """Among `axes`, the one with the shortest step in memory; a broadcast axis only if all are."""
    return min(axes, key=lambda axis: abs(strides[axis]) or math.inf, default=None)


def choose_tiling(
    shape: Shape,
    column_axis: int | None,
    row_axes: Iterable[int],
    footprint: Footprint,
    hardware: Hardware,
    config: Config,
) -> Tiling:
    """The tiling with the fewest tiles. Rows run along `column_axis`, and pile up along one of `row_axes`."""
    tuning.check(config, hardware)
    others = [axis for axis in row_axes if axis != column_axis]
    candidates = (
        tiling
        for row_axis in (*reversed(others), None)
        for tiling in _candidates(Tiling(shape, row_axis, column_axis), footprint, hardware, config)
    )
    # Narrow rows make for short bursts, so they must halve the tiles to be worth it.
    return min(candidates, key=lambda tiling: tiling.tiles * (2 if tiling.columns < _SHORT_ROW else 1))


def _candidates(base: Tiling, footprint: Footprint, hardware: Hardware, config: Config) -> Iterator[Tiling]:
    """`base`, whose axes are chosen, with each size of tile that is worth trying."""
    flags = [base.walk(buffer.strides) for buffer in footprint.buffers]
    block, flat = config.get("block"), base.row_axis is None
    capacity = min(_capacity(flags, footprint, hardware), max(footprint.most_elements, block or 0))
    for width in (block,) if block else (_SHORT_ROW, capacity) if flat else _WIDTHS:
        columns = min(width, capacity)
        rows = 1 if flat else capacity // columns
        # A transposed operand's rows on chip are the tile's columns, and must fill a block too.
        if rows >= hardware.vector_bytes or walks.TRANSPOSED not in flags:
            yield replace(base, rows=rows, columns=columns)


def _capacity(flags: Sequence[int], footprint: Footprint, hardware: Hardware) -> int:
    """The most elements, as a power of two, that a tile can hold with every transfer double-buffered."""
    assert hardware.local_memory_bytes is not None
    element, padding = footprint.working_bytes, 1
    for walk, buffer in zip(flags, footprint.buffers, strict=True):
        # Each rearrangement needs room for its result; bytes are rearranged as 16-bit numbers.
        element += 2 * buffer.width + walk.bit_count() * max(buffer.width, 2)
        if walk & walks.STRIDED:
            # Such a transfer gives each element a block, and what is computed from it keeps the gaps.
            padding = max(padding, hardware.vector_bytes // min(buffer.width, 4))
    return next_power_of_2(hardware.local_memory_bytes // (element * padding) + 1) // 2
