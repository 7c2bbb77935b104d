"""Plans for Map and Reduce. They take every problem: what the chip cannot compute, its primitives decline."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gems_ascend import tuning, walks
from gems_ascend.footprints import reducing_bytes, working_bytes
from gems_ascend.kernels import loops
from gems_ascend.tiling import Buffer, Footprint, Tiling, choose_tiling, innermost, long_axes
from gems_core.plugin import (
    Config,
    Hardware,
    Launch,
    Layout,
    Map,
    Plan,
    Reduce,
    View,
    body_scalars,
    split_rows,
    strided,
)


def plan_map(problem: Map, hardware: Hardware, config: Config) -> Plan:
    return Plan([_mapping(problem, hardware, config)])


def _mapping(problem: Map, hardware: Hardware, config: Config) -> Launch:
    axes = long_axes(problem.shape)
    footprint = Footprint(_buffers(problem.views), working_bytes(problem.body))
    column_axis = innermost(axes, problem.outputs[0].layout.strides)
    tiling = choose_tiling(problem.shape, column_axis, axes, footprint, hardware, config)
    args = {
        **_operands("input", problem.inputs, tiling),
        **_operands("output", problem.outputs, tiling),
        "scalars": body_scalars(problem),
        "counts": tiling.counts(),
        "BODY": problem.body,
        "WIDE": problem.wide,
        **tiling.args,
    }
    return tuning.persistent(loops.map_tiles, tiling.tiles, args, hardware, config)


def _buffers(views: Iterable[View]) -> list[Buffer]:
    return [Buffer(view.layout.strides, view.width) for view in views if view.width]


def _operands(name: str, views: Sequence[View], tiling: Tiling) -> dict[str, Any]:
    return {
        f"{name}s": tuple(strided(x)._replace(strides=tiling.arrange(x.layout.strides)) for x in views),
        f"{name.upper()}_WALKS": tuple(tiling.walk(x.layout.strides) if x.width else 0 for x in views),
    }


def plan_reduce(problem: Reduce, hardware: Hardware, config: Config) -> Plan:
    """One launch, or up to three when there are too few results to occupy the cores."""
    tiling = _tiling(problem, hardware, config)
    parts = tiling.parts(len(problem.kept), hardware)
    if parts <= 1 or not problem.formula.terms:
        return Plan([_reducing(problem, tiling, 1, hardware, config)])
    partial, final, elements = split_rows(problem, parts)
    launches = [
        _reducing(partial, tiling, parts, hardware, config),
        _reducing(final, _tiling(final, hardware, config), 1, hardware, config),
    ]
    return Plan([*launches, _mapping(elements, hardware, config)] if elements else launches)


def _tiling(problem: Reduce, hardware: Hardware, config: Config) -> Tiling:
    """One axis of a tile is kept and the other is reduced, so that a single fold finishes it."""
    axes, buffers = long_axes(problem.shape), _buffers(problem.views)
    kept = [axis for axis in axes if axis < len(problem.kept)]
    reduced = [axis for axis in axes if axis not in kept]
    lead = buffers[0].strides if buffers else (0,) * len(problem.shape)
    column_axis = innermost(reversed(axes), lead)
    if column_axis in kept:
        buffers += _buffers(_over_all_axes(problem, problem.row_inputs + problem.row_outputs))
        row_axes = reduced
    elif column_axis is not None and any(buffer.strides[column_axis] > 1 for buffer in buffers):
        # A2's device library cannot reduce each of several strided rows by itself.
        row_axes = []
    else:
        row_axes = kept
    footprint = Footprint(buffers, reducing_bytes(problem.steps(0), across=column_axis in kept))
    return choose_tiling(problem.shape, column_axis, row_axes, footprint, hardware, config)


def _over_all_axes(problem: Reduce, views: Iterable[View]) -> list[View]:
    """Views over the kept axes, as views over all."""
    return [replace(x, layout=Layout(x.layout.strides + (0,) * len(problem.reduced))) for x in views]


def _reducing(problem: Reduce, tiling: Tiling, parts: int, hardware: Hardware, config: Config) -> Launch:
    kept_counts, reduced_counts = tiling.kept_and_reduced_counts(len(problem.kept))
    along = tiling.column_axis is None or tiling.column_axis >= len(problem.kept)
    kept_axis = tiling.row_axis if along else tiling.column_axis
    args = {
        **_operands("input", problem.inputs, tiling),
        **_operands("output", problem.outputs, tiling),
        **_operands("row_input", _over_all_axes(problem, problem.row_inputs), tiling),
        **_operands("row_output", _over_all_axes(problem, problem.row_outputs), tiling),
        "ROW_OUTPUT_WALKS": tuple(
            walks.walk(None, None if kept_axis is None else x.layout.strides[kept_axis])
            for x in problem.row_outputs
        ),
        "scalars": body_scalars(problem),
        "parts": parts,
        "part_stride": problem.rows,
        "steps": math.prod(reduced_counts),
        "kept_counts": kept_counts,
        "reduced_counts": reduced_counts,
        "STEPS": problem.steps(int(along)),
        "ALONG": along,
        "WIDE": problem.wide,
        **tiling.args,
    }
    return tuning.persistent(loops.reduce_tiles, math.prod(kept_counts) * parts, args, hardware, config)
