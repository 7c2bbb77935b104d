"""The plan for a 16-bit sum along the last axis whose index many rows share, as in position gradients."""

from __future__ import annotations

import math

from gems_core.plugin import (
    Config,
    Copy,
    Decline,
    Hardware,
    Launch,
    Layout,
    Plan,
    Pointer,
    Scatter,
    Scratch,
    ceil_div,
    contiguous_strides,
)
from gems_cuda.kernels import onehot
from gems_cuda.plans import tiling
from gems_cuda.plans.copies import transposing
from gems_cuda.plans.tiling import Space

NAME = "cuda.scatter_product"
_LONGEST_AXIS = 1024
_LEAST_SIDE = 32
_MANY_UPDATES_PER_TARGET = 16


def space(problem: Scatter, hardware: Hardware) -> Space:
    return {
        "warps": (4, 8),
        "columns": (64, 128),
        "targets": (64, 128),
        "depth": (32, 64),
        "stages": (1, 2, 3),
    }


def plan(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    plain_sum = problem.reduce == "sum" and problem.include_self and not problem.scaled
    if not (plain_sum and problem.dtype.is_floating_point and problem.width == 2):
        return Decline("it only sums 16-bit floats")
    if problem.stride != 1 or len(problem.columns) > 1 or max(problem.count, problem.extent) > _LONGEST_AXIS:
        return Decline("it needs a short, contiguous indexed axis")
    if not tiling.asked_for(NAME, config):
        narrowest = min(problem.row_length, problem.count)
        if narrowest < _LEAST_SIDE or not tiling.fills_the_chip(problem.elements, hardware):
            return Decline("tiles would be mostly empty")
        if not _beats_shared_memory(problem):
            return Decline("one index with few repeats is summed sooner in shared memory")

    steps, axis = [], len(problem.groups)
    source: Pointer | Scratch = Pointer("source", problem.dtype)
    layout = problem.source
    if layout.strides[axis] != 1:
        if 1 not in layout.strides[:axis] or problem.count > problem.extent:
            return Decline("the updates are not contiguous, nor cheaply made so")
        source = Scratch("updates", problem.dtype, problem.elements)
        layout, launch = _made_contiguous(problem, source)
        steps.append(launch)

    out_groups, _, (out_pitch,) = problem.split(problem.out)
    source_groups, _, (source_pitch,) = problem.split(layout)
    index_groups, index_step, _ = problem.split(problem.index)
    multiples = (problem.count, problem.extent, out_pitch, source_pitch, *out_groups, *source_groups)
    columns, targets = config.get("columns", 64), config.get("targets", 64)
    args = {
        "out": Pointer("out", problem.dtype),
        "source": source,
        "index": Pointer("index", problem.index_dtype),
        "count": problem.count,
        "extent": problem.extent,
        "width": problem.row_length,
        "index_step": index_step,
        "out_pitch": out_pitch,
        "source_pitch": source_pitch,
        "groups": problem.groups,
        "out_strides": out_groups,
        "source_strides": source_groups,
        "index_strides": index_groups,
        "WRAP": problem.wrap_negative,
        "WIDE": problem.wide,
        "MOST": _LONGEST_AXIS,
        "COLUMNS": columns,
        "TARGETS": targets,
        "DEPTH": config.get("depth", 64),
        "VECTOR": tiling.whole_vector(problem.width, *multiples),
    }
    programs = (
        math.prod(problem.groups) * ceil_div(problem.extent, targets) * ceil_div(problem.row_length, columns)
    )
    options = {
        **tiling.checked_options(hardware, config.get("warps", 4)),
        "num_stages": config.get("stages", 1),
    }
    return Plan([*steps, Launch(onehot.sum_by_product, (programs,), args, options)])


def _beats_shared_memory(problem: Scatter) -> bool:
    """Repeats slow an atomic but not a product, whose cost grows with the tiles of targets instead."""
    few_tiles = problem.extent <= 4 * _LEAST_SIDE and problem.count >= 2 * _LEAST_SIDE
    return problem.groups != (1,) or problem.count >= problem.extent * _MANY_UPDATES_PER_TARGET or few_tiles


def _made_contiguous(problem: Scatter, scratch: Scratch) -> tuple[Layout, Launch]:
    """Transpose the source into `scratch` as ``[columns, groups, count]``, and say how it then lies."""
    shape, strides = ((values[-1], *values[:-1]) for values in (problem.shape, problem.source.strides))
    dense = contiguous_strides(shape)
    copy = Copy(
        shape, problem.width, Layout(dense), Layout(strides, problem.source.alignment), (0,) * len(shape)
    )
    launch = transposing(copy, strides.index(1, 1), scratch, Pointer("source", problem.dtype), {})
    return Layout((*dense[1:], dense[0])), launch
