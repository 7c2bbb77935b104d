"""Plans for Copy. Every layout moves in blocks: none takes a division or an address for each element."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from gems_ascend import tuning
from gems_ascend.kernels import copies
from gems_ascend.tiling import WIDEST_WORD, Buffer, Footprint, choose_tiling, innermost, long_axes
from gems_core.plugin import (
    Config,
    Copy,
    Decline,
    Hardware,
    Launch,
    Plan,
    Pointer,
    ceil_div,
    contiguous_strides,
    is_contiguous,
    word_dtype,
)

# On-chip bytes for each element, to choose between the fill and the source under a mask.
_SELECT_BYTES = 8


def plan(problem: Copy, hardware: Hardware, config: Config) -> Plan | Decline:
    problem = problem.in_words(WIDEST_WORD)
    if not problem.rotation:
        return Plan([_launch(problem, 0, hardware, config)])
    if not is_contiguous(problem.shape, problem.out.strides):
        return Decline("a flat rotation needs a contiguous output")
    return Plan([_launch(box, position, hardware, config) for box, position in _boxes(problem)])


def _boxes(problem: Copy) -> Iterator[tuple[Copy, int]]:
    """A flat rotation as plain copies, each with its flat position in the output.

    Each axis gives the box before the rotation's coordinate and the box after it.
    """
    shape, start, position = problem.shape, problem.start, -problem.rotation
    axes = zip(shape, problem.source.strides, contiguous_strides(shape), strict=True)
    for axis, (size, stride, volume) in enumerate(axes):
        cut = problem.rotation // volume % size
        resume = cut if axis == len(shape) - 1 else cut + 1
        for first, length in ((0, cut), (resume, size - resume)):
            if length:
                box = (*(1,) * axis, length, *shape[axis + 1 :])
                part = replace(problem, shape=box, start=start + first * stride, rotation=0)
                yield part, (position + first * volume) % problem.elements
        start, position = start + cut * stride, position + cut * volume


def _launch(problem: Copy, out_start: int, hardware: Hardware, config: Config) -> Launch:
    word, mask, axes = word_dtype(problem.width), problem.mask, long_axes(problem.shape)
    buffers = [Buffer(problem.out.strides, problem.width), Buffer(problem.source.strides, problem.width)]
    if mask:
        buffers.append(Buffer(mask.strides, 1))
    footprint = Footprint(buffers, _SELECT_BYTES if mask else 0)
    column_axis = innermost(axes, problem.out.strides)
    tiling = choose_tiling(problem.shape, column_axis, axes, footprint, hardware, config)
    shape, shifts = tiling.arrange(problem.shape, 1), tiling.arrange(problem.shifts)
    # No tile crosses the point where an axis wraps.
    inner = (
        ceil_div(size - shift, block) + ceil_div(shift, block)
        for size, shift, block in zip(shape[-2:], shifts[-2:], (tiling.rows, tiling.columns), strict=True)
    )
    counts = (*shape[:-2], *inner)
    args = {
        "out": Pointer("out", word),
        "source": Pointer("source", word),
        "mask": mask and Pointer("mask", word_dtype(1)),
        "fill": Pointer("fill", word) if mask and problem.fill is None else None,
        "fill_bits": problem.fill or 0,
        "out_start": out_start,
        "source_start": problem.start,
        "counts": counts,
        "shifts": shifts,
        **tiling.args,
        **tiling.operand("out", problem.out.strides),
        **tiling.operand("source", problem.source.strides),
        **tiling.operand("mask", (mask or problem.out).strides),
    }
    return tuning.persistent(copies.copy_tiles, math.prod(counts), args, hardware, config)
