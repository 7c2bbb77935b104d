"""Portable plans for Map and Reduce."""

from __future__ import annotations

from gems_core.plugin import (
    Config,
    Decline,
    Hardware,
    Launch,
    Map,
    Plan,
    Reduce,
    body_options,
    body_scalars,
    ceil_div,
    split_rows,
    strided,
)
from gems_core.portable.kernels import loops
from gems_core.portable.tiling import grid, grid_stride_launch, is_wide, parts_to_fill, row_tile


def plan_map(problem: Map, hardware: Hardware, config: Config) -> Plan:
    return Plan([_mapping(problem, hardware, config)])


def _mapping(problem: Map, hardware: Hardware, config: Config) -> Launch:
    args = {
        "inputs": tuple(map(strided, problem.inputs)),
        "outputs": tuple(map(strided, problem.outputs)),
        "scalars": body_scalars(problem),
        "shape": problem.shape,
        "BODY": problem.body,
        "WIDE": is_wide(problem, hardware),
    }
    return grid_stride_launch(
        problem.elements, loops.map_elements, args, hardware, config, body_options(problem, hardware)
    )


def plan_reduce(problem: Reduce, hardware: Hardware, config: Config) -> Plan | Decline:
    if problem.column_sums:
        return Decline("it sums no columns beside its rows")
    rows, terms = _tile(problem, hardware)
    parts = parts_to_fill(ceil_div(problem.rows, rows), problem.length // terms, hardware)
    if parts == 1 or not problem.formula.terms:
        return Plan([_reducing(problem, 1, hardware, config)])
    partial, final, elements = split_rows(problem, parts)
    steps = [_reducing(partial, parts, hardware, config), _reducing(final, 1, hardware, config)]
    return Plan([*steps, _mapping(elements, hardware, config)] if elements else steps)


def _tile(problem: Reduce, hardware: Hardware) -> tuple[int, int]:
    last_strides = (view.layout.strides[-1] for view in problem.views if view.width)
    return row_tile(problem, next(last_strides, 1), hardware)


def _reducing(problem: Reduce, parts: int, hardware: Hardware, config: Config) -> Launch:
    rows, terms = _tile(problem, hardware)
    args = {
        "inputs": tuple(map(strided, problem.inputs)),
        "row_inputs": tuple(map(strided, problem.row_inputs)),
        "outputs": tuple(map(strided, problem.outputs)),
        "row_outputs": tuple(map(strided, problem.row_outputs)),
        "scalars": body_scalars(problem),
        "rows": problem.rows,
        "length": problem.length,
        "parts": parts,
        "kept": problem.kept,
        "reduced": problem.reduced,
        "STEPS": problem.steps(1),
        "WIDE": is_wide(problem, hardware),
        "ROWS": rows,
        "TERMS": terms,
    }
    programs = grid(ceil_div(problem.rows, rows) * parts, hardware, config)
    return Launch(loops.reduce_rows, programs, args, body_options(problem, hardware))
