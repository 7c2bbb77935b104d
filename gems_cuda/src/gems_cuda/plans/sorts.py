"""Plans for Sorting whose networks run in registers: short rows, and the first few of rows of any length."""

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
    ceil_div,
    next_power_of_2,
    specialize,
    strided,
)
from gems_cuda.kernels import sorts
from gems_cuda.plans import tiling, views
from gems_cuda.plans.tiling import VECTOR_BYTES, WARP, Space

OTHER_TIES = "it keeps equal elements in their order, and stock PyTorch does not"
LONG_ROW = "stock PyTorch sorts a row of this length by radix, without leaving the chip"

# Rows in registers: the shortest network, the longest that beats stock's sort, and the longest of all.
_SHORTEST, _LONGEST_FAST, _LONGEST = 16, 1024, 2048
# Few counts, so that few kernels are compiled.
_COUNTS = (8, 32, 64, 256)
# Stock sorts up to so many elements with a bitonic network, which is not stable.
_LONGEST_UNSTABLE = 32
_GROUP, _GROUPS_IN_A_TILE = 16, 256
_FEW_ROWS = 512
_SHORTEST_FOR_THE_LARGEST_COUNT = 2**15
# A word has 30 bits for a position.
_LONGEST_PACKED = 2**30 - 1
# Other cards compare doubles many times more slowly than integers.
_FAST_DOUBLES = ("80", "90")


def space(problem: Sorting, hardware: Hardware) -> Space:
    return {"items": (8, 16, 32)}


def plan(problem: Sorting, hardware: Hardware, config: Config) -> Plan | Decline:
    if problem.length > _LONGEST_PACKED:
        return Decline("a key and its position do not fit in one word")
    # Only a narrow key can be taken from a group, or share a word with its place in stock's order.
    count = next((count for count in _COUNTS if problem.count <= count and problem.width <= 4), None)
    if count is None and problem.length > _LONGEST:
        return Decline("a row does not fit in registers")
    steps = _stable(problem, count, hardware, config)
    if problem.stable or problem.count == 1 or not (problem.selects or problem.length <= _LONGEST_UNSTABLE):
        is_long = not problem.selects and problem.length > _LONGEST_FAST
        return Plan(tiling.with_pdl(steps, hardware), slower=LONG_ROW if is_long else None)
    if count is None:
        return Plan(steps, slower=OTHER_TIES)
    is_costly = count == _COUNTS[-1] and _LONGEST_FAST < problem.length < _SHORTEST_FOR_THE_LARGEST_COUNT
    slower = (
        "stock PyTorch's selection by radix is quicker for so large a share of a row" if is_costly else None
    )
    return Plan(tiling.with_pdl([*steps, _ties(problem, count)], hardware), slower=slower)


def _stable(problem: Sorting, count: int | None, hardware: Hardware, config: Config) -> list[Launch]:
    """The first `count` elements of a row all lie in the `count` groups whose least keys come first."""
    if count is None or problem.length <= max(count * _GROUP, _LONGEST_FAST):
        terms = specialize(next_power_of_2(max(problem.length, _SHORTEST)))
        kept = min(count or terms, terms) if problem.selects else terms
        return [_holding(problem, None, terms, kept, hardware, config)]
    if problem.rows <= _FEW_ROWS and count < _COUNTS[-1]:
        config = {"items": 8, **config}
    groups, level = ceil_div(problem.length, _GROUP), problem.length.bit_length()

    def scratch(name: str, dtype: torch.dtype, length: int) -> View:
        held = Scratch(f"{name}{specialize(level)}", dtype, problem.rows * length)
        return View(held, dtype, Layout((length, 1)))

    least, chosen = scratch("least", torch.int32, groups), scratch("chosen", torch.int64, problem.count)
    unused = scratch("chosen_keys", torch.int32, problem.count)
    choosing = Sorting(
        (problem.rows,), groups, problem.count, torch.int32, least, unused, chosen, selects=True
    )
    return [
        _grouping(problem, least, groups),
        *_stable(choosing, count, hardware, config),
        _holding(problem, chosen, count * _GROUP, count, hardware, config),
    ]


def _operands(problem: Sorting) -> dict[str, Any]:
    return {
        "source": strided(problem.source),
        "values": strided(problem.values),
        "indices": strided(problem.indices),
        "rows": problem.rows,
        "count": problem.count,
        "kept": views.axes(problem.kept),
        "WIDE": problem.wide,
    }


def _holding(
    problem: Sorting, groups: View | None, terms: int, count: int, hardware: Hardware, config: Config
) -> Launch:
    lanes = max(terms // config.get("items", 32 if terms <= 128 and count <= 8 else 16), 2)
    threads = max(lanes, 4 * WARP)
    word = "float64" if hardware.arch in _FAST_DOUBLES else "int64"
    args = {
        **_operands(problem),
        "groups": groups and groups.operand,
        "length": problem.length,
        "KEY": problem.key(problem.selects),
        "WORD": "int32" if problem.width <= 2 and groups is None else word,
        "ROWS": threads // lanes,
        "LANES": lanes,
        "TERMS": terms,
        "COUNT": count,
    }
    grid = (ceil_div(problem.rows, threads // lanes),)
    return Launch(sorts.sort_held, grid, args, tiling.options(threads // WARP))


def _grouping(problem: Sorting, least: View, groups: int) -> Launch:
    vector = VECTOR_BYTES // problem.width
    runs = problem.length % vector == 0 and views.runs_along(problem.source, -1, vector)
    args = {
        "source": strided(problem.source),
        "least": least.operand,
        "length": problem.length,
        "groups": groups,
        "kept": views.axes(problem.kept),
        "KEY": problem.key(problem.selects),
        "WIDE": problem.wide,
        "VECTOR": vector if runs else 1,
        "GROUPS": _GROUPS_IN_A_TILE,
        "GROUP": _GROUP,
    }
    return Launch(
        sorts.least_of_groups, (problem.rows * ceil_div(groups, _GROUPS_IN_A_TILE),), args, tiling.options(8)
    )


def _ties(problem: Sorting, count: int) -> Launch:
    rows = max(256 // count, 1)
    args = {
        **_operands(problem),
        "KEY": problem.key(),
        "SELECTING_KEY": problem.key(selecting=True),
        "SELECTS": problem.selects,
        "ORDERED": problem.ordered,
        "ROWS": rows,
        "COUNT": count,
    }
    return Launch(sorts.order_ties, (ceil_div(problem.rows, rows),), args, tiling.options(2))
