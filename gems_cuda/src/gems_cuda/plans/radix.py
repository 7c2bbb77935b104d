"""The plan for Sorting that takes rows of any length, and keys of any width."""

from __future__ import annotations

from typing import Any

import torch

from gems_core.plugin import (
    Config,
    Decline,
    Hardware,
    Launch,
    Layout,
    Plan,
    Scratch,
    Sorting,
    View,
    at_most,
    ceil_div,
    contiguous_strides,
    strided,
)
from gems_cuda.kernels import radix
from gems_cuda.plans import shared_memory, tiling, views
from gems_cuda.plans.sorts import LONG_ROW, OTHER_TIES
from gems_cuda.plans.tiling import INT32_LIMIT, WARP, WORD_BYTES, Space

NAME = "cuda.sort_radix"

_DIGITS, _DIGIT_BITS = 256, 8
_WARPS = _DIGITS // WARP
_LONGEST_IN_STOCKS_REGISTERS = 4096
# By the width of keys that need every pass.
_LONGEST_FASTER_THAN_STOCK = {4: 2**24, 8: 2**22}
# The most programs that look for the least and the largest key, and the keys that each takes at a time.
_EXTREMES_PROGRAMS, _EXTREMES_TILE = 512, 2048
_FEW_TILES = 64


def space(problem: Sorting, hardware: Hardware) -> Space:
    return {"items": (8, 12, 16)}


def plan(problem: Sorting, hardware: Hardware, config: Config) -> Plan | Decline:
    if "shared_bytes" not in hardware.options:
        return shared_memory.NO_BLOCK
    if problem.source.dtype.is_floating_point or problem.length >= INT32_LIMIT:
        return Decline("it moves integers, and counts in 32 bits")
    items, bits = config.get("items", 16 if problem.width < 8 else 12), 8 * problem.width
    tiles = ceil_div(problem.length, _DIGITS * items)
    steps, extremes = (
        _find_extremes(problem) if bits >= 32 and not problem.dtype.is_floating_point else ([], None)
    )
    counts = Scratch("counts", torch.int32, problem.rows * tiles * _DIGITS)
    shared: dict[str, Any] = {"counts": counts, "extremes": extremes, "BITS": bits}
    walking = {
        "length": problem.length,
        "kept": views.axes(problem.kept),
        "KEY": problem.key(problem.selects),
        "WIDE": problem.wide,
        "ITEMS": tuple(range(items)),
    }
    depth, digits = (16, _DIGITS) if tiles <= _FEW_TILES else (512, 8)
    block = WORD_BYTES * _DIGITS * (_WARPS + 1 + items * (2 if problem.width < 8 else 3))
    dense = Layout(contiguous_strides((*problem.kept, problem.length)))
    source, grid = problem.source, (problem.rows * tiles,)
    positions: tuple[Scratch, ...] = ()
    for number in range(problem.width):
        # Passes take two buffers in turn. The last writes the result, so a buffer that only it has is unused.
        turn = number % 2
        size = problem.elements if problem.width > 1 + turn else 1
        moved = Scratch(f"bits{turn}", source.dtype, size)
        moved_positions = Scratch(f"positions{turn}", torch.int32, size)
        common = shared | {"shift": _DIGIT_BITS * number}
        reading = common | walking | {"source": strided(source)}
        moving = {
            "positions": positions,
            "moved": moved,
            "moved_positions": moved_positions,
            "values": strided(problem.values),
            "indices": strided(problem.indices),
            "count": problem.count,
            "WARPS": tuple(range(_WARPS)),
        }
        totalling = common | {"tiles": tiles, "TILES": depth, "DIGITS": digits}
        steps += [
            _with_shared_memory(radix.count_digits, grid, reading, WORD_BYTES * _DIGITS),
            Launch(
                radix.total_counts, (problem.rows * _DIGITS // digits,), totalling, tiling.options(_WARPS)
            ),
            _with_shared_memory(radix.move_tiles, grid, reading | moving, block),
        ]
        source, positions = View(moved, source.dtype, dense), (moved_positions,)
    return Plan(tiling.with_pdl(steps, hardware), slower=_why_slower(problem))


def _why_slower(problem: Sorting) -> str | None:
    if problem.selects:
        return OTHER_TIES
    if problem.length <= _LONGEST_IN_STOCKS_REGISTERS:
        return LONG_ROW
    is_huge = problem.length > _LONGEST_FASTER_THAN_STOCK.get(problem.width, INT32_LIMIT)
    return "stock PyTorch reads a row once in each pass, and not twice" if is_huge else None


def _with_shared_memory(kernel: Any, grid: tuple[int], args: dict[str, Any], size: int) -> Launch:
    return Launch(kernel, grid, args | {"BYTES": size}, tiling.options(_WARPS) | {"shared_bytes": size})


def _find_extremes(problem: Sorting) -> tuple[list[Launch], Scratch]:
    """Find the least and the largest key. Wide integers are often indices, whose high bytes need no pass."""
    dtype = problem.source.dtype
    programs = at_most(problem.rows * ceil_div(problem.length, _EXTREMES_TILE), _EXTREMES_PROGRAMS)
    partial, extremes = Scratch("partial_extremes", dtype, 2 * programs), Scratch("extremes", dtype, 2)
    found = View(partial, dtype, Layout((0, 1)))
    joining = Sorting((1,), 2 * programs, 2 * programs, dtype, found, found, found)

    def launch(of: Sorting, out: Scratch) -> Launch:
        args = {
            "source": strided(of.source),
            "extremes": out,
            "rows": of.rows,
            "length": of.length,
            "kept": views.axes(of.kept),
            "KEY": of.key(),
            "WIDE": of.wide,
            "TILE": _EXTREMES_TILE,
        }
        return Launch(radix.find_extremes, (out.elements // 2,), args, tiling.options(_WARPS))

    return [launch(problem, partial), launch(joining, extremes)], extremes
