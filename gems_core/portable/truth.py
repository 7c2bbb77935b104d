"""The portable plan for Truth: one launch, or two when there are too few rows to fill the chip."""

from __future__ import annotations

from dataclasses import replace

import torch

from gems_core.plugin import (
    Config,
    Decline,
    Hardware,
    Launch,
    Layout,
    Plan,
    Pointer,
    Scratch,
    Truth,
    ceil_div,
    contiguous_strides,
    word_dtype,
)
from gems_core.portable.kernels import truth
from gems_core.portable.tiling import grid, is_wide, lacking, reducible

_NARROW = 16
_PROGRAMS_PER_UNIT = 4


def plan(problem: Truth, hardware: Hardware, config: Config) -> Plan | Decline:
    out, source = Pointer("out", torch.int8), Pointer("source", word_dtype(problem.width))
    if declined := lacking(hardware, source.dtype):
        return declined
    rows, columns = _tile(problem, hardware)
    wanted = ceil_div(hardware.compute_units * _PROGRAMS_PER_UNIT, ceil_div(problem.rows, rows))
    parts = min(wanted, ceil_div(problem.length, columns))
    if parts == 1:
        return Plan([_launch(problem, out, source, 1, hardware, config)])
    partial = Scratch("partial", torch.int8, problem.rows * parts)
    by_row = Layout((*(stride * parts for stride in contiguous_strides(problem.kept)), 1))
    first = replace(problem, out=Layout(by_row.strides[:-1]))
    second = Truth(problem.kept, (parts,), 1, -1, problem.every, problem.out, by_row)
    return Plan(
        [
            _launch(first, partial, source, parts, hardware, config),
            _launch(second, out, partial, 1, hardware, config),
        ]
    )


def _tile(problem: Truth, hardware: Hardware) -> tuple[int, int]:
    """Rows and columns, from a few choices so that a new size seldom compiles again."""
    widest = reducible(hardware.preferred_tile, hardware)
    across_rows = problem.rows > 1 and problem.kept_strides[-1] < problem.reduced_strides[-1]
    columns = min(widest, _NARROW) if across_rows or problem.length < widest // 4 else widest
    return hardware.preferred_tile // columns, columns


def _launch(
    problem: Truth,
    out: Pointer | Scratch,
    source: Pointer | Scratch,
    parts: int,
    hardware: Hardware,
    config: Config,
) -> Launch:
    rows, columns = _tile(problem, hardware)
    args = {
        "out": out,
        "source": source,
        "rows": problem.rows,
        "length": problem.length,
        "parts": parts,
        "kept": problem.kept,
        "reduced": problem.reduced,
        "out_strides": problem.out.strides,
        "kept_strides": problem.kept_strides,
        "reduced_strides": problem.reduced_strides,
        "MAGNITUDE": problem.magnitude,
        "EVERY": problem.every,
        "WIDE": is_wide(problem, hardware),
        "ROWS": rows,
        "COLUMNS": columns,
    }
    return Launch(truth.truth, grid(ceil_div(problem.rows, rows) * parts, hardware, config), args)
