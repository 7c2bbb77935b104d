"""Plans for Truth: one launch, or two when there are too few results to occupy the cores."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from gems_ascend import tuning, walks
from gems_ascend.kernels import truths
from gems_ascend.tiling import WIDEST_WORD, Buffer, Footprint, Tiling, choose_tiling, innermost, long_axes
from gems_core.plugin import (
    Config,
    Hardware,
    Launch,
    Layout,
    Plan,
    Pointer,
    Scratch,
    Truth,
    contiguous_strides,
    gcd,
    specialize,
    word_dtype,
)

# For each element on chip: the running result, and an element on its way to float32.
_WORKING_BYTES = 24


def plan(problem: Truth, hardware: Hardware, config: Config) -> Plan:
    problem = _in_words(problem)
    out, source = Pointer("out", torch.int8), Pointer("source", word_dtype(problem.width))
    parts = _tiling(problem, hardware, config).parts(len(problem.kept), hardware)
    if parts <= 1:
        return Plan([_launch(problem, out, source, 1, hardware, config)])
    partial = Scratch("partial", torch.int8, parts * problem.rows)
    dense = contiguous_strides(problem.kept)
    first = replace(problem, out=Layout(dense))
    second = Truth(problem.kept, (parts,), 1, -1, problem.every, problem.out, Layout((*dense, problem.rows)))
    return Plan(
        [
            _launch(first, partial, source, parts, hardware, config),
            _launch(second, out, partial, 1, hardware, config),
        ]
    )


def _in_words(problem: Truth) -> Truth:
    """``any`` over neighbours is ``any`` over the words that hold them."""
    if problem.every:
        return problem
    most = max(WIDEST_WORD // problem.width, 1)
    factor = specialize(gcd(most, problem.reduced[-1], problem.source.run_divisor(problem.width)))
    shifts = range(0, 8 * problem.width * factor, 8 * problem.width)
    return replace(
        problem,
        reduced=(*problem.reduced[:-1], problem.reduced[-1] // factor),
        width=problem.width * factor,
        magnitude=-1 if problem.magnitude == -1 else sum(problem.magnitude << shift for shift in shifts),
        source=problem.source.coarsened(factor),
    )


def _tiling(problem: Truth, hardware: Hardware, config: Config) -> Tiling:
    axes, source = long_axes(problem.shape), problem.source.strides
    column_axis = innermost(axes, source)
    kept = [axis for axis in axes if axis < len(problem.kept)]
    if column_axis is not None and column_axis not in kept and source[column_axis] > 1:
        # A2's device library cannot reduce each of several strided rows by itself.
        if problem.rows > problem.length:
            column_axis = innermost(kept, source)
        else:
            axes = [axis for axis in axes if axis not in kept]
    buffers = [Buffer(source, problem.width)]
    if column_axis in kept:
        buffers.append(Buffer(_out_strides(problem), 1))
    footprint = Footprint(buffers, _WORKING_BYTES)
    return choose_tiling(problem.shape, column_axis, axes, footprint, hardware, config)


def _out_strides(problem: Truth) -> tuple[int, ...]:
    return (*problem.out.strides, *(0 for _ in problem.reduced))


def _launch(
    problem: Truth,
    out: Pointer | Scratch,
    source: Pointer | Scratch,
    parts: int,
    hardware: Hardware,
    config: Config,
) -> Launch:
    tiling = _tiling(problem, hardware, config)
    kept_counts, reduced_counts = tiling.kept_and_reduced_counts(len(problem.kept))
    out_strides = tiling.arrange(_out_strides(problem))
    # The output's stride is zero along just those axes of the tile that fold into one result.
    down, across = (stride or None for stride in out_strides[-2:])
    args = {
        "out": out,
        "source": source,
        "magnitude": problem.magnitude,
        "parts": parts,
        "part_stride": problem.rows,
        "steps": math.prod(reduced_counts),
        "kept_counts": kept_counts,
        "reduced_counts": reduced_counts,
        "out_strides": out_strides,
        "EVERY": problem.every,
        "KEEP_ROWS": down is not None,
        "KEEP_COLUMNS": across is not None,
        "OUT_WALK": walks.walk(down, across) if down and across else walks.walk(None, down or across),
        **tiling.args,
        **tiling.operand("source", problem.source.strides),
    }
    return tuning.persistent(truths.truth_tiles, math.prod(kept_counts) * parts, args, hardware, config)
