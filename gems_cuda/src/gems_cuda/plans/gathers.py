"""Plans for Gather."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from gems_core.plugin import (
    Config,
    Decline,
    Gather,
    Hardware,
    Launch,
    Layout,
    Plan,
    Pointer,
    ceil_div,
    next_power_of_2,
    word_dtype,
)
from gems_cuda.kernels import gathers
from gems_cuda.plans import tiling
from gems_cuda.plans.copies import in_wider_words, ragged_stream, ragged_vector, stream
from gems_cuda.plans.tiling import VECTOR_BYTES, WORD_BYTES, Space

STAGED = "cuda.gather_staged"
_MOST_STAGED_BYTES = 64 * 2**10
_LEAST_LINE_BYTES = 64
_LONG_ROW_BYTES = 2**15
_SLICE_BYTES = 4096
_LEAST_SLICE_BYTES = 256
_MOST_STAGED_PER_TAKEN = 4
_SHORT_ROW = 6
_L1_BYTES = 2**18
_LEAST_STAGED_BYTES = 512
_LEAST_STAGED_ROWS = 8


def direct_space(problem: Gather, hardware: Hardware) -> Space:
    space = {"warps": (4, 8, 16, 32), "unroll": (1, 2, 4), "policy": ("", "evict_first")}
    return (
        space
        if problem.index.strides[-1]
        else {**space, "slice_bytes": (0, _LEAST_SLICE_BYTES, _SLICE_BYTES)}
    )


def plan_direct(problem: Gather, hardware: Hardware, config: Config) -> Plan:
    problem = in_wider_words(problem, hardware)
    width, by_rows = problem.width, problem.index.strides[-1] == 0
    indexing = {
        "index": Pointer("index", problem.index_dtype),
        "extent": problem.extent,
        "stride": problem.stride,
        "WRAP": problem.wrap_negative,
    }
    # The output is written once, whereas the source's rows may be wanted again.
    policy = "evict_first" if by_rows and problem.shape[-1] * width >= _LEAST_LINE_BYTES else ""
    large = tiling.fills_the_chip(problem.elements, hardware)
    lone = large and _picks_at_random(problem)
    runs = by_rows and not lone and problem.source.strides[-1] == 1
    if runs and (ragged := ragged_vector(problem, hardware, problem.shape[-1])):
        grid, args, warps = ragged_stream(problem, ragged, config, policy)
        args |= {**indexing, "index_strides": problem.index.strides}
        return Plan([Launch(gathers.gather_ragged, grid, args, tiling.checked_options(hardware, warps))])

    problem = _in_slices(problem, _slice_length(problem, hardware, config))
    if large and (not by_rows or problem.source.strides[-1] > 1):
        # Large programs keep a multiprocessor on one stretch of the source, which its L1 cache then holds.
        config = {"warps": 16, "unroll": 1 if width < WORD_BYTES and not lone else 2, **config}
    elif not (policy or lone):
        config = {"unroll": 1, **config}
    vector = 1 if lone else tiling.whole_vector(width, problem.shape[-1], problem.out.run_divisor(width))
    grid, args, warps = stream(problem, vector, config, policy, lone)
    source = tiling.access(problem.source, width, vector, problem.stride)
    args |= {
        **indexing,
        "index_step": problem.index.strides[-1],
        "index_strides": tiling.vector_strides(problem.index.strides, vector),
        "SOURCE": "each" if source == "run" and not by_rows else source,
        "INDEX": tiling.access(problem.index, problem.index_dtype.itemsize, vector),
    }
    return Plan([Launch(gathers.gather, grid, args, tiling.checked_options(hardware, warps))])


def _picks_at_random(problem: Gather) -> bool:
    """Whether lanes should take lone elements: loads that miss the L1 cache are quicker side by side."""
    far = problem.extent * problem.stride * problem.width > _L1_BYTES
    if problem.index.strides[-1]:
        return far or all(problem.index.strides)
    row = problem.shape[-1]
    return far and row < _SHORT_ROW and row * problem.width % VECTOR_BYTES != 0


def _slice_length(problem: Gather, hardware: Hardware, config: Config) -> int | None:
    row, width = problem.shape[-1], problem.width
    if not problem.index.strides[-1]:
        return tiling.slice_length(
            row, config.get("slice_bytes", _slice_bytes(problem, hardware)) // width, width
        )
    across = problem.source.strides[-1] == 1 and problem.out.strides[-1] == 1
    length = tiling.cached_slice(problem.extent, row, width, hardware) if across else None
    # The output's sectors that two slices share are read back from memory to be completed.
    whole = length and (length * width % tiling.SECTOR_BYTES == 0 or length * width >= _LEAST_SLICE_BYTES)
    return length if whole else None


def _slice_bytes(problem: Gather, hardware: Hardware) -> int:
    row_bytes = problem.shape[-1] * problem.width
    if row_bytes >= _LONG_ROW_BYTES:
        return _SLICE_BYTES
    repeated = len(problem.shape) == 2 and problem.shape[0] >= 4 * problem.extent
    # A narrower slice would waste DRAM bursts, and one that overflows the cache would gain nothing.
    helps = problem.extent * _LEAST_SLICE_BYTES <= (hardware.cache_bytes or 0) < problem.extent * row_bytes
    return _LEAST_SLICE_BYTES if repeated and helps else 0


def _in_slices(problem: Gather, length: int | None) -> Gather:
    """Take one slice of every row before the next, so that a row picked twice is still in the cache."""
    *outer, row = problem.shape
    if not length:
        return problem

    def sliced(layout: Layout) -> Layout:
        return replace(layout, strides=(layout.strides[-1] * length, *layout.strides))

    out, source, index = map(sliced, (problem.out, problem.source, problem.index))
    return replace(problem, shape=(row // length, *outer, length), out=out, source=source, index=index)


@dataclass(frozen=True)
class _Axis:
    size: int = 1
    out: int = 0
    source: int = 0
    index: int = 0

    def tiled(self, share: int) -> _Axis:
        return _Axis(ceil_div(self.size, share), self.out * share, self.source * share, self.index * share)


def _take_last(axes: list[_Axis], candidates: list[_Axis]) -> _Axis:
    if not candidates:
        return _Axis()
    return axes.pop(axes.index(candidates[-1]))


def _suits_the_l1_cache(problem: Gather, across: _Axis | None) -> bool:
    """A warp's picks touch few of its lines, or are wide, or come from one small table."""
    if across:
        return problem.extent < _LEAST_STAGED_ROWS or across.size * problem.width < _LEAST_LINE_BYTES
    short = problem.extent * problem.width < _LEAST_STAGED_BYTES
    return short or problem.width > WORD_BYTES or not any(problem.source.strides)


def staged_space(problem: Gather, hardware: Hardware) -> Space:
    return {"warps": (4, 8, 16), "taken": (1024, 2048, 4096, 8192), "rounds": (4, 16)}


def plan_staged(problem: Gather, hardware: Hardware, config: Config) -> Plan | Decline:
    layouts = (problem.out, problem.source, problem.index)
    axes = [
        _Axis(*values) for values in zip(problem.shape, *(layout.strides for layout in layouts), strict=True)
    ]
    last, width, extent = axes[-1], problem.width, problem.extent
    across = last.source == 1
    if (last.out, last.index) != (1, 1) or not (across or (last.source == 0 and problem.stride == 1)):
        return Decline("the output, the index and the source do not run along one axis")
    lane = axes.pop() if across else None
    count = _take_last(axes, [axis for axis in axes if axis.index and not axis.source])
    repeat = _take_last(axes, [axis for axis in axes if not axis.index])
    lane = lane or _take_last(axes, axes)

    taken = config.get("taken", 4096 if width * extent > 4096 else 2048)
    least_lanes = min(_LEAST_LINE_BYTES // width, next_power_of_2(lane.size)) if across else 1
    staged = max(taken, next_power_of_2(extent * least_lanes))
    if staged * width > _MOST_STAGED_BYTES:
        return Decline("the indexed axis is too long for shared memory")
    if across:
        lanes = min(staged // next_power_of_2(extent), next_power_of_2(lane.size), taken)
        picks = min(taken // lanes, count.size)
    else:
        picks = min(taken, count.size)
        lanes = min(staged // extent, taken // picks, lane.size)
    line = count if across else lane
    lengths = (lanes, lanes) if across else (extent, picks)
    source_line = problem.stride if across else lane.source
    outer = (step for axis in (*axes, repeat, line) for step in (axis.out, axis.source, axis.index))
    starts = (layout.alignment * (VECTOR_BYTES // width) // VECTOR_BYTES or 1 for layout in layouts)
    vector = tiling.whole_vector(width, last.size, source_line, *lengths, *outer, *starts)

    # A long line with an index of its own would be staged several times over, where `lines` holds it once.
    cheap = vector > 1 and (across or repeat.size > 1 or count.size <= taken)
    dense_enough = (
        picks * (_MOST_STAGED_PER_TAKEN if cheap else 1) >= extent
        and picks * min(lanes, lane.size) * _MOST_STAGED_PER_TAKEN >= taken
    )
    if not tiling.asked_for(STAGED, config):
        if not (dense_enough and tiling.fills_the_chip(problem.elements, hardware)):
            return Decline("too little would be picked from what is staged")
        if width * vector == 1 or _suits_the_l1_cache(problem, lane if across else None):
            return Decline("the L1 cache serves these picks as quickly")

    tile = (picks, lanes, min(repeat.size, config.get("rounds", 8)))
    grid = [*axes, repeat.tiled(tile[2]), lane.tiled(lanes), count.tiled(picks)]
    line_magics, line_shifts = tiling.divisors(lengths)
    args = {
        "out": Pointer("out", word_dtype(width)),
        "source": Pointer("source", word_dtype(width)),
        "index": Pointer("index", problem.index_dtype),
        "extent": extent,
        "count": count.size,
        "width": lane.size,
        "repeats": repeat.size,
        "tile": tile,
        "lengths": lengths,
        "line_magics": line_magics,
        "line_shifts": line_shifts,
        "source_steps": (source_line, repeat.source),
        "out_steps": (line.out, repeat.out),
        "index_steps": (line.index,),
        **tiling.shape_args(tuple(axis.size for axis in grid)),
        "out_strides": tuple(axis.out for axis in grid),
        "source_strides": tuple(axis.source for axis in grid),
        "index_strides": tuple(axis.index for axis in grid),
        "ACROSS": across,
        "WRAP": problem.wrap_negative,
        "WIDE": problem.wide,
        "STAGED": staged,
        "TAKEN": taken,
        "VECTOR": vector,
    }
    programs = math.prod(axis.size for axis in grid)
    options = tiling.checked_options(hardware, config.get("warps", 8))
    return Plan([Launch(gathers.gather_staged, (programs,), args, options)])
