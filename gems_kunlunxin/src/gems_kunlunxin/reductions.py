"""The plan for Reduce: stages that each leave a smaller Reduce over partial totals, until one is left."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gems_core.plugin import (
    Config,
    Decline,
    Hardware,
    Kernel,
    Launch,
    Plan,
    Reduce,
    ceil_div,
    split_rows,
)
from gems_kunlunxin import maps, operands, tiling
from gems_kunlunxin.chip import CORES, ELEMENT_OPTIONS
from gems_kunlunxin.kernels import loops
from gems_kunlunxin.tiling import SHORT_COLUMNS, Shape, Space, outer, outer_and_last


class Stage(NamedTuple):
    parts: int
    """The totals that it leaves for each row."""
    launch: Callable[[Reduce], Launch]
    """Takes the problem, or its partial form."""
    holds_rows: bool = False
    """With one part, it writes the outputs for each element too."""


def plan(problem: Reduce, hardware: Hardware, config: Config) -> Plan | Decline:
    return tiling.plan_of(_launches(problem, hardware, config), hardware)


def _launches(problem: Reduce, hardware: Hardware, config: Config) -> list[Launch]:
    stage = _method(problem)(problem, hardware, config)
    if stage.parts == 1 and (stage.holds_rows or not problem.outputs):
        return [stage.launch(problem)]
    has_totals = bool(problem.formula.terms)
    partial, final, elements = split_rows(problem, stage.parts if has_totals else 1)
    return [
        *([stage.launch(partial)] if has_totals else []),
        *_launches(final, hardware, config),
        *([maps.launch(elements, hardware, config)] if elements else []),
    ]


def _method(problem: Reduce) -> Callable[[Reduce, Hardware, Config], Stage]:
    steps = (x.layout.strides[len(problem.kept) - 1] for x in problem.inputs if x.width)
    if next(steps, 0) == 1 and problem.kept[-1] >= CORES:
        return _across
    return _short if problem.reduced[-1] <= SHORT_COLUMNS[-1] else _long


def _common_args(problem: Reduce) -> dict[str, Any]:
    return {"scalars": operands.scalars(problem), "WIDE": problem.wide}


def _long(problem: Reduce, hardware: Hardware, config: Config) -> Stage:
    """A program for each chunk of each run along the last axis."""
    layers, length = math.prod(problem.reduced[:-1]), problem.reduced[-1]
    runs = problem.rows * layers
    lanes = tiling.block("reduced_lanes", CORES, runs, length, hardware, config)

    def launch(part: Reduce) -> Launch:
        inputs, outputs = operands.forms(part.inputs), operands.output_forms(part.outputs)
        args = {
            **_common_args(part),
            "inputs": operands.arguments(part.inputs),
            "row_inputs": operands.arguments(part.row_inputs),
            "outputs": operands.arguments(part.outputs),
            "row_outputs": operands.arguments(part.row_outputs),
            "rows": part.rows,
            "layers": layers,
            "kept": part.kept,
            "shape": part.shape[:-1],
            "STEPS": operands.steps(part, 0),
            "INPUTS": inputs,
            "OUTPUTS": outputs,
        }
        forms = (*inputs, *outputs, *("same" for _ in part.row_inputs), *operands.table_forms(part))
        return tiling.over_rows(loops.reduce_long, runs, length, lanes, forms, args)

    return Stage(layers * ceil_div(length, lanes), launch, holds_rows=True)


def _short(problem: Reduce, hardware: Hardware, config: Config) -> Stage:
    """Tiles of several rows, or parts of rows. Every load is clamped, and none is masked."""
    height, columns = tiling.short_tile(problem.length)
    parts = ceil_div(problem.length, columns)

    def launch(part: Reduce) -> Launch:
        args = {
            **_common_args(part),
            "inputs": operands.arguments(part.inputs),
            "row_inputs": operands.arguments(part.row_inputs),
            "row_outputs": operands.arguments(part.row_outputs),
            "total": parts * part.rows,
            "rows": part.rows,
            "length": part.length,
            "kept": part.kept,
            "reduced": part.reduced,
            "STEPS": operands.steps(part, 1),
            "DENSE": operands.dense(part.row_outputs, part.kept),
            "ROWS": height,
            "COLUMNS": columns,
        }
        grid = tiling.grid(ceil_div(parts * part.rows, height))
        return Launch(loops.reduce_short, grid, args, ELEMENT_OPTIONS)

    return Stage(parts, launch)


def _across(problem: Reduce, hardware: Hardware, config: Config) -> Stage:
    """The results are neighbours in memory: join runs of them lane by lane, with no reduction at all."""
    rank, runs, length = len(problem.kept), math.prod(problem.kept[:-1]), problem.kept[-1]
    lanes, parts = tiling.lanes_and_parts(problem, hardware, config)

    def last_kept_axis_last(strides: Shape) -> Shape:
        return (*outer(strides[:rank]), *strides[rank:], strides[rank - 1])

    def launch(part: Reduce) -> Launch:
        inputs, row_inputs = operands.forms(part.inputs, rank - 1), operands.forms(part.row_inputs)
        row_outputs = operands.output_forms(part.row_outputs)
        args = {
            **_common_args(part),
            "inputs": operands.arguments(part.inputs, last_kept_axis_last),
            "row_inputs": operands.arguments(part.row_inputs, outer_and_last),
            "row_outputs": operands.arguments(part.row_outputs, outer_and_last),
            "runs": runs,
            "depth": part.length,
            "parts": parts,
            "shape": outer(part.kept, 1),
            "reduced": part.reduced,
            "STEPS": operands.steps(part, None),
            "INPUTS": inputs,
            "ROW_INPUTS": row_inputs,
            "ROW_OUTPUTS": row_outputs,
        }
        forms = (*inputs, *row_inputs, *row_outputs, *operands.table_forms(part))
        return tiling.over_rows(loops.reduce_across, parts * runs, length, lanes, forms, args)

    return Stage(parts, launch)


def _space(problem: Reduce, hardware: Hardware) -> Space:
    choices: dict[object, list[str]] = {_across: ["vectors"], _long: ["reduced_lanes"], _short: []}
    return tiling.space(*choices[_method(problem)])


KERNELS = (Kernel("kunlunxin.reduce", Reduce, plan, space=_space),)
