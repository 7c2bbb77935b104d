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
    word_dtype,
)
from gems_cuda.kernels import lines
from gems_cuda.plans import shared_memory, tiling
from gems_cuda.plans.shared_memory import KIB, MOST_WARPS
from gems_cuda.plans.tiling import WARP, WORD_BYTES, Shape, Space

GATHER = "cuda.gather_lines"
SCATTER = "cuda.scatter_lines"
# The most programs that share one line: a scatter's by its cells, and a gather's by its picks.
_MOST_PARTS, _MOST_SHARES = 3, 4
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
    least_bytes: int
    """A shorter line spans so few cache lines that plain accesses are as quick."""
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
        return shared_memory.NO_BLOCK
    parts = ceil_div(problem.extent * held.cell_bytes, shared_memory.largest_block(hardware))
    if parts > held.most_parts or held.count * 2 >= tiling.INT32_LIMIT:
        return Decline("a line is too long for shared memory")
    span, programs = ceil_div(problem.extent, parts), math.prod(held.shape) * parts
    block_bytes = shared_memory.block_for(span * held.cell_bytes, hardware)
    warps, busy = shared_memory.warps_for(block_bytes, programs, held.count, hardware)
    dense = held.count * held.cells_per_index >= problem.extent
    long = problem.extent * held.cell_bytes >= held.least_bytes
    suits = busy and dense and long and tiling.fills_the_chip(problem.elements, hardware)
    if not (suits or tiling.asked_for(name, config)):
        return Decline("the lines are too few, or too little of each is used")

    warps = config.get("warps", warps)
    # Where the block allows few programs, registers are spare for more loads in flight.
    unroll = config.get("unroll", held.unroll * (2 if block_bytes > 64 * KIB else 1))
    axes = [axis for axis, size in enumerate(held.shape) if size > 1] or [0]
    names = ("lines", "out_strides", "source_strides", "index_strides")
    for argument, values in zip(names, (held.shape, *held.strides), strict=True):
        args[argument] = tuple(values[axis] for axis in axes)
    args |= {
        **shared_memory.block_args(problem, held.cell_bytes, block_bytes),
        "extent": problem.extent,
        "count": held.count,
        "BLOCK": warps * WARP * unroll,
    }
    if isinstance(problem, Scatter):
        args["span"] = span
    else:
        programs, args["whole"], args["share"] = _last_wave_shared(programs, held.count, warps, hardware)
    options = shared_memory.options(hardware, warps, block_bytes)
    return Plan([Launch(kernel, (programs,), args, options)])


def _last_wave_shared(total: int, count: int, warps: int, hardware: Hardware) -> tuple[int, int, int]:
    """The programs, the lines that get one each, and the picks for each program of the other lines.

    One multiprocessor cannot go faster for the rest being idle, so a last wave's few lines are spread out.
    """
    wave = hardware.compute_units * max(MOST_WARPS // warps, 1)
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
    held = _Lines(
        shape, strides, count, problem.width, most_parts=1, cells_per_index=2, least_bytes=2 * KIB, unroll=4
    )
    args = {role: Pointer(role, word_dtype(problem.width)) for role in ("out", "source")}
    return _plan(GATHER, lines.gather_lines, args, held, problem, hardware, config)


def plan_scatter(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if not shared_memory.fits_a_word(problem) or shared_memory.needs_counts(problem):
        return shared_memory.NO_ATOMIC
    layouts = [problem.split(layout) for layout in (problem.out, problem.source, problem.index)]
    source_step, index_step = layouts[1][1], layouts[2][1]
    if problem.stride != 1 or index_step != 1 or source_step not in (0, 1):
        return Decline(_NOT_ALONG)
    strides = [(*groups, *columns) for groups, _, columns in layouts]
    cell_bytes = shared_memory.cell_bytes(problem)
    # Every part goes through all of a line's updates, which a float sum's slower atomic does not repay.
    parts = 1 if problem.dtype.is_floating_point and problem.reduce == "sum" else _MOST_PARTS
    shape, least_bytes = (*problem.groups, *problem.columns), KIB * (problem.reduce == "assign")
    held = _Lines(
        shape, strides, problem.count, cell_bytes, parts, cells_per_index=4, least_bytes=least_bytes, unroll=2
    )
    args = {**shared_memory.scatter_args(problem), "STEP": source_step}
    return _plan(SCATTER, lines.scatter_lines, args, held, problem, hardware, config)
