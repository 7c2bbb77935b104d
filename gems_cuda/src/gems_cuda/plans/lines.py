"""Plans that keep each line of the indexed axis in shared memory, where a random access is cheap."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gems_core.plugin import (
    Config,
    Decline,
    Gather,
    Hardware,
    Launch,
    Plan,
    Pointer,
    Scatter,
    ceil_div,
    next_power_of_2,
    word_dtype,
)
from gems_cuda.kernels import lines
from gems_cuda.plans import tiling
from gems_cuda.plans.elementwise import needs_fixed_order
from gems_cuda.plans.tiling import WARP, WORD_BYTES, Shape, Space

GATHER = "cuda.gather_lines"
SCATTER = "cuda.scatter_lines"
_KIB = 2**10
_TRITONS_OWN_BYTES = 3 * _KIB
_MOST_WARPS = 32
# Few sizes of block, since each is a variant, and the fewest warps that keep a multiprocessor busy with each.
_WARPS = {4 * _KIB: 2, 16 * _KIB: 4, 47 * _KIB: 16, 96 * _KIB: 16, 130 * _KIB: 32}
_WARPS_PER_UNIT = 64
_LEAST_WARPS_PER_UNIT = 24
_MOST_PARTS = 3
_MOST_SHARES = 4
_LEAST_INDICES_PER_THREAD = 4
_NOT_ALONG = "the output, the index and the source do not run along the indexed axis"


def space(problem: Gather | Scatter, hardware: Hardware) -> Space:
    return {"warps": (2, 4, 8, 16, 32), "unroll": (2, 4, 8)}


@dataclass(frozen=True)
class _Lines:
    """Lines of `count` indices each, held as cells of `cell_bytes` by at most `most_parts` programs."""

    shape: Shape
    strides: list[Shape]
    """The output's, the source's and the index's."""
    count: int
    cell_bytes: int
    most_parts: int
    cells_per_index: int
    """Above this, holding a line costs more than it saves."""
    unroll: int


def _plan(
    name: str,
    kernel: Any,
    args: dict[str, Any],
    held: _Lines,
    problem: Gather | Scatter,
    hardware: Hardware,
    config: Config,
) -> Plan | Decline:
    if "shared_bytes" not in hardware.options:
        return Decline("this Triton cannot be asked for more shared memory")
    largest = (hardware.local_memory_bytes or 0) - _TRITONS_OWN_BYTES
    parts = ceil_div(problem.extent * held.cell_bytes, largest)
    if parts > held.most_parts or held.count * 2 >= tiling.INT32_LIMIT:
        return Decline("a line is too long for shared memory")
    span, programs = ceil_div(problem.extent, parts), math.prod(held.shape) * parts
    block_bytes = min([largest, *(size for size in _WARPS if size >= span * held.cell_bytes)])
    fewest = _WARPS.get(block_bytes, _MOST_WARPS)
    # Where programs are few, each needs more warps to keep enough loads in flight.
    fed = held.count // (WARP * _LEAST_INDICES_PER_THREAD)
    useful = min(hardware.compute_units * _WARPS_PER_UNIT // programs, fed, _MOST_WARPS)
    warps = max(next_power_of_2(useful + 1) // 2, fewest)
    suits = (
        held.count * held.cells_per_index >= problem.extent
        and fed >= fewest
        and programs * warps >= hardware.compute_units * _LEAST_WARPS_PER_UNIT
        and tiling.fills_the_chip(problem.elements, hardware)
    )
    if not (suits or tiling.asked_for(name, config)):
        return Decline("the lines are too few, or too little of each is used")

    warps = config.get("warps", warps)
    # Where the block allows few programs, registers are spare for more loads in flight.
    unroll = config.get("unroll", held.unroll * (2 if block_bytes > 64 * _KIB else 1))
    axes = [axis for axis, size in enumerate(held.shape) if size > 1] or [0]
    names = ("lines", "out_strides", "source_strides", "index_strides")
    for argument, values in zip(names, (held.shape, *held.strides), strict=True):
        args[argument] = tuple(values[axis] for axis in axes)
    args |= {
        "index": Pointer("index", problem.index_dtype),
        "extent": problem.extent,
        "count": held.count,
        "BITS": 8 * held.cell_bytes,
        "WRAP": problem.wrap_negative,
        "WIDE": problem.wide,
        "BYTES": block_bytes,
        "BLOCK": warps * WARP * unroll,
    }
    if isinstance(problem, Scatter):
        args["span"] = span
    else:
        programs, args["whole"], args["share"] = _last_wave_shared(programs, held.count, warps, hardware)
    options = {**tiling.checked_options(hardware, warps), "shared_bytes": block_bytes}
    return Plan([Launch(kernel, (programs,), args, options)])


def _last_wave_shared(total: int, count: int, warps: int, hardware: Hardware) -> tuple[int, int, int]:
    """The programs, the lines that get one each, and the picks for each program of the other lines.

    One multiprocessor cannot go faster for the rest being idle, so a last wave's few lines are spread out.
    """
    wave = hardware.compute_units * max(_MOST_WARPS // warps, 1)
    rest = total % wave
    share = ceil_div(count, min(wave // rest, _MOST_SHARES) if rest else 1)
    return total - rest + rest * ceil_div(count, share), total - rest, share


def plan_gather(problem: Gather, hardware: Hardware, config: Config) -> Plan | Decline:
    layouts = (problem.out, problem.source, problem.index)
    if (*(layout.strides[-1] for layout in layouts), problem.stride) != (1, 0, 1, 1):
        return Decline(_NOT_ALONG)
    if problem.width > WORD_BYTES:
        return Decline("a cell holds at most 32 bits")
    strides = [layout.strides[:-1] or (0,) for layout in layouts]
    shape, count = problem.shape[:-1] or (1,), problem.shape[-1]
    held = _Lines(shape, strides, count, problem.width, most_parts=1, cells_per_index=2, unroll=4)
    args = {role: Pointer(role, word_dtype(problem.width)) for role in ("out", "source")}
    return _plan(GATHER, lines.gather_lines, args, held, problem, hardware, config)


def plan_scatter(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    assigns, floats = problem.reduce == "assign", problem.dtype.is_floating_point
    atomics = {"sum": "add.f32" if floats else "add.s32", "amax": "max.s32", "amin": "min.s32"}
    # Without the output's own value, a cell must show whether an update reached it.
    knows_enough = problem.include_self or (floats and problem.reduce != "sum")
    reduces = problem.reduce in atomics and knows_enough
    if problem.width > WORD_BYTES or needs_fixed_order(problem) or not (assigns or reduces):
        return Decline("no atomic on one word gives this result")
    layouts = [problem.split(layout) for layout in (problem.out, problem.source, problem.index)]
    source_step, index_step = layouts[1][1], layouts[2][1]
    if problem.stride != 1 or index_step != 1 or source_step not in (0, 1):
        return Decline(_NOT_ALONG)
    strides = [(*groups, *columns) for groups, _, columns in layouts]
    cell_bytes = problem.width if assigns else WORD_BYTES
    # Every part goes through all of a line's updates, which a float sum's slower atomic does not repay.
    parts = 1 if floats and problem.reduce == "sum" else _MOST_PARTS
    shape = (*problem.groups, *problem.columns)
    held = _Lines(shape, strides, problem.count, cell_bytes, parts, cells_per_index=4, unroll=2)
    args = {
        "out": Pointer("out", problem.dtype),
        "source": Pointer("source", problem.dtype),
        "alpha": Pointer("alpha", problem.accumulator) if problem.scaled else None,
        "REDUCE": problem.reduce,
        "SELF": problem.include_self,
        "ATOMIC": atomics.get(problem.reduce),
        "STEP": source_step,
    }
    return _plan(SCATTER, lines.scatter_lines, args, held, problem, hardware, config)
