"""What the plans that hold their output or source in shared memory have in common."""

from __future__ import annotations

from typing import Any

from gems_core.plugin import Decline, Gather, Hardware, Pointer, Scatter
from gems_cuda.plans import tiling
from gems_cuda.plans.tiling import WARP, WORD_BYTES
from gems_cuda.plans.traits import is_float_sum, needs_fixed_order

KIB = 2**10
MEDIUM_BLOCK_BYTES = 47 * KIB
MOST_WARPS = 32
NO_BLOCK = Decline("this Triton cannot be asked for more shared memory")
NO_ATOMIC = Decline("no atomic on one word gives this result")
_TRITONS_OWN_BYTES = 3 * KIB
# Few sizes of block, since each is a variant, and the fewest warps that keep a multiprocessor busy with each.
_WARPS = {4 * KIB: 2, 16 * KIB: 4, MEDIUM_BLOCK_BYTES: 16, 96 * KIB: 16, 130 * KIB: 32}
_WARPS_PER_UNIT = 64
_LEAST_WARPS_PER_UNIT = 24
_LEAST_INDICES_PER_THREAD = 4


def largest_block(hardware: Hardware) -> int:
    return (hardware.local_memory_bytes or 0) - _TRITONS_OWN_BYTES


def block_for(held_bytes: int, hardware: Hardware) -> int:
    return min([largest_block(hardware), *(size for size in _WARPS if size >= held_bytes)])


def warps_for(block_bytes: int, programs: int, indices: int, hardware: Hardware) -> tuple[int, bool]:
    """The warps of a program that goes through so many `indices`, and whether the chip is then busy."""
    fewest = _WARPS.get(block_bytes, MOST_WARPS)
    # Where programs are few, each needs more warps to keep enough loads in flight.
    fed = indices // (WARP * _LEAST_INDICES_PER_THREAD)
    useful = min(hardware.compute_units * _WARPS_PER_UNIT // programs, fed, MOST_WARPS)
    warps = max(tiling.power_of_2_within(useful), fewest)
    return warps, fed >= fewest and programs * warps >= hardware.compute_units * _LEAST_WARPS_PER_UNIT


def block_args(problem: Gather | Scatter, cell_bytes: int, block_bytes: int) -> dict[str, Any]:
    """The arguments with which a kernel finds the cell that an index names."""
    return {
        "index": Pointer("index", problem.index_dtype),
        "BITS": 8 * cell_bytes,
        "WRAP": problem.wrap_negative,
        "WIDE": problem.wide,
        "BYTES": block_bytes,
    }


def options(hardware: Hardware, warps: int, block_bytes: int) -> dict[str, Any]:
    return {**tiling.checked_options(hardware, warps), "shared_bytes": block_bytes}


def fits_a_word(problem: Scatter) -> bool:
    return problem.width <= WORD_BYTES and problem.reduce != "prod" and not needs_fixed_order(problem)


def needs_counts(problem: Scatter) -> bool:
    """Without the output's own value, a cell must show that it was reached, as a float's extreme does."""
    shows = problem.dtype.is_floating_point and problem.reduce != "sum"
    return problem.reduce == "mean" or not (problem.reduce == "assign" or problem.include_self or shows)


def cell_bytes(problem: Scatter) -> int:
    return problem.width if problem.reduce == "assign" else WORD_BYTES


def scatter_args(problem: Scatter) -> dict[str, Any]:
    add = "add.f32" if problem.dtype.is_floating_point else "add.s32"
    return {
        "out": Pointer("out", problem.dtype),
        "source": Pointer("source", problem.dtype),
        "alpha": Pointer("alpha", problem.accumulator) if problem.scaled else None,
        "REDUCE": problem.reduce,
        "SELF": problem.include_self,
        # A float sum starts from the output's own value, without which its terms could overflow.
        "HELD": problem.reduce == "assign" or (problem.include_self and is_float_sum(problem)),
        "ATOMIC": {"sum": add, "mean": add, "amax": "max.s32", "amin": "min.s32"}.get(problem.reduce),
    }
