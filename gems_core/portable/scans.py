"""Portable plans for Scan. Few long rows are cut into parts, whose totals are found and scanned first."""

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
    Scan,
    Scratch,
    View,
    body_options,
    ceil_div,
    strided,
)
from gems_core.portable.kernels import scans
from gems_core.portable.tiling import grid, grid_stride_launch, is_wide, parts_to_fill, row_tile

# Some chips scan a tile term by term, so a float's error grows with the tile.
_MOST_FLOAT_TERMS = 256
_TERMS_OF_A_LANE = 32


def plan(problem: Scan, hardware: Hardware, config: Config) -> Plan | Decline:
    if refusal := _refusal(problem, hardware):
        return refusal
    rows, terms = _tile(problem, hardware)
    parts = parts_to_fill(ceil_div(problem.rows, rows), problem.length // terms, hardware)
    if parts == 1:
        return Plan([_launch(problem, problem.out, None, 1, hardware, config)])
    totals = Scratch("totals", problem.accumulator, problem.rows * parts)
    middle = problem.of_totals(View(totals, totals.dtype, Layout((parts, 1))), parts)
    steps = [
        _launch(problem, None, totals, parts, hardware, config),
        _launch(middle, middle.out, None, 1, hardware, config),
        _launch(problem, problem.out, totals, parts, hardware, config),
    ]
    return Plan(steps)


def _refusal(problem: Scan, hardware: Hardware) -> Decline | None:
    if torch.bfloat16 in (problem.source.dtype, problem.out.dtype) and not hardware.exact_bfloat16_access:
        return Decline("the compiler's own conversion of bfloat16 changes some values")
    return None


def _tile(problem: Scan, hardware: Hardware) -> tuple[int, int]:
    rows, terms = row_tile(problem, problem.source.layout.strides[-1], hardware)
    return rows, min(terms, _MOST_FLOAT_TERMS) if problem.accumulator.is_floating_point else terms


def _arguments(
    problem: Scan, out: View | None, totals: Scratch | None, parts: int, hardware: Hardware
) -> dict[str, Any]:
    return {
        "source": strided(problem.source),
        "out": out and strided(out),
        "totals": totals,
        "rows": problem.rows,
        "length": problem.length,
        "parts": parts,
        "kept": problem.kept,
        "scanned": problem.reduced,
        "START": problem.start,
        "RESULT": problem.result,
        "REDUCE": problem.reduce,
        "WIDE": is_wide(problem, hardware),
    }


def _launch(
    problem: Scan, out: View | None, totals: Scratch | None, parts: int, hardware: Hardware, config: Config
) -> Launch:
    rows, terms = _tile(problem, hardware)
    args = _arguments(problem, out, totals, parts, hardware)
    args |= {
        "tiles": ceil_div(problem.length, terms * parts),
        "TILE": problem.tile(1),
        "ROWS": rows,
        "TERMS": terms,
    }
    programs = grid(ceil_div(problem.rows, rows) * parts, hardware, config)
    return Launch(scans.scan_rows, programs, args, body_options(problem, hardware))


def plan_lanes(problem: Scan, hardware: Hardware, config: Config) -> Plan | Decline:
    """For a compiler whose own scan cannot be trusted: nothing passes between lanes but through memory."""
    return _refusal(problem, hardware) or Plan(_levels(problem, hardware, config))


def _levels(problem: Scan, hardware: Hardware, config: Config) -> list[Launch]:
    parts = ceil_div(problem.length, _TERMS_OF_A_LANE)
    if parts == 1:
        return [_in_lanes(problem, problem.out, None, 1, hardware, config)]
    level = problem.source.operand
    name = f"{level.name}'" if isinstance(level, Scratch) else "totals"
    totals = Scratch(name, problem.accumulator, problem.rows * parts)
    middle = problem.of_totals(View(totals, totals.dtype, Layout((1, problem.rows))), parts)
    first, last = (_in_lanes(problem, out, totals, parts, hardware, config) for out in (None, problem.out))
    return [first, *_levels(middle, hardware, config), last]


def _in_lanes(
    problem: Scan, out: View | None, totals: Scratch | None, parts: int, hardware: Hardware, config: Config
) -> Launch:
    depth = min(problem.length, _TERMS_OF_A_LANE)
    args = _arguments(problem, out, totals, parts, hardware) | {"depth": depth, "TERM": problem.terms}
    return grid_stride_launch(
        problem.rows * parts, scans.scan_lanes, args, hardware, config, body_options(problem, hardware)
    )
