"""Plans for Reduce."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gems_core.plugin import (
    Config,
    Hardware,
    Launch,
    Plan,
    Reduce,
    Steps,
    View,
    at_most,
    body_scalars,
    ceil_div,
    join_columns,
    split_rows,
)
from gems_cuda.kernels import reductions
from gems_cuda.plans import maps, reduction_tiles, stored, tiling, views
from gems_cuda.plans.reduction_tiles import Tile, joining
from gems_cuda.plans.tiling import Shape, Space

# So few take no longer than the launch that would join the parts.
_MOST_TURNS_UNSPLIT = 4


def space(problem: Reduce, hardware: Hardware) -> Space:
    return {"loads": (2, 4, 8)}


def plan(problem: Reduce, hardware: Hardware, config: Config) -> Plan:
    tile = reduction_tiles.choose(problem, hardware, config)
    if problem.column_sums:
        programs = at_most(ceil_div(problem.rows, 4 * tile.rows), tile.programs_at_once(hardware))
        sums, final = join_columns(problem, programs)
        args = _arguments(problem, tile) | {"sums": tuple(view.operand for view in sums)}
        first = Launch(reductions.reduce_with_columns, (programs,), args, _options(problem, tile, hardware))
        return Plan(tiling.with_pdl([first, _launch(final, joining(final), 1, hardware)], hardware))
    if _parts(problem, tile, hardware) == 1 and not _writes_better_as_a_map(problem, tile):
        return Plan([_launch(problem, tile, 1, hardware)])
    tile = reduction_tiles.choose(replace(problem, outputs=()), hardware, config)
    parts = _parts(problem, tile, hardware)
    partial, final, elements = split_rows(problem, parts)
    steps = [_launch(partial, tile, parts, hardware), _launch(final, joining(final), 1, hardware)]
    steps += [maps.streaming(elements, hardware, {})] if elements else []
    return Plan(tiling.with_pdl(steps, hardware))


def _parts(problem: Reduce, tile: Tile, hardware: Hardware) -> int:
    if not (tile.registers and problem.formula.terms):
        return 1
    wanted = tile.programs_at_once(hardware) // ceil_div(problem.rows, tile.rows)
    turns = ceil_div(problem.length, tile.terms * tile.depth)
    return at_most(wanted, turns // 2) if wanted > 1 and turns > _MOST_TURNS_UNSPLIT else 1


def _writes_better_as_a_map(problem: Reduce, tile: Tile) -> bool:
    """A Map reads an input that is the same along a vector once, as a group norm's weights are."""
    if not (tile.registers and tile.axis and tile.vector > 1 and problem.outputs and problem.formula.terms):
        return False
    return any(view.width and view.layout.strides[-1] == 0 for view in problem.inputs)


def _launch(problem: Reduce, tile: Tile, parts: int, hardware: Hardware) -> Launch:
    args, kernel = _arguments(problem, tile), reductions.reduce_held
    if tile.registers:
        leads = [n for n, view in enumerate(problem.inputs) if view.width and tile.peels]
        args |= {"parts": parts, "PEELS": tuple(leads[:1])}
        kernel = reductions.reduce_looping
    return Launch(
        kernel, (ceil_div(problem.rows, tile.rows) * parts,), args, _options(problem, tile, hardware)
    )


def _options(problem: Reduce, tile: Tile, hardware: Hardware) -> dict[str, Any]:
    return views.options(problem, hardware, tile.warps) | (
        {"maxnreg": tile.registers} if tile.registers else {}
    )


def access(view: View, along: int, group: Shape, strides: Shape, is_fast: bool, vector: int) -> str:
    """How an operand lies over a `group` of axes, which `is_fast` if memory runs `along` one of them."""
    if is_fast and not any(strides):
        return "same"
    if not (view.width and views.runs_along(view, along, vector)):
        return "apart"
    return "aligned" if not is_fast else "unit" if len(group) == 1 else "run"


def _steps(problem: Reduce, tile: Tile) -> Steps:
    steps = problem.steps(tile.axis, tile.depth if problem.column_sums or not tile.registers else 1)
    return steps._replace(
        row=stored.through_copies(steps.row, len(problem.row_outputs)),
        element=stored.through_copies(steps.element, len(problem.outputs), steps.row),
    )


def _arguments(problem: Reduce, tile: Tile) -> dict[str, Any]:
    split = len(problem.kept)
    along = -1 if tile.axis else split - 1

    def accessed(view: View) -> views.Accessed:
        if tile.peels:
            return views.accessed(view, ("apart", "peeled" if view.width else "apart"))
        strides = view.layout.strides
        rows = access(view, along, problem.kept, strides[:split], not tile.axis, tile.vector)
        terms = access(view, along, problem.reduced, strides[split:], bool(tile.axis), tile.vector)
        return views.accessed(view, (rows, terms))

    def of_rows(view: View) -> views.Accessed:
        how = "apart" if tile.axis else access(view, -1, problem.kept, view.layout.strides, True, tile.vector)
        return views.accessed(view, (how, "same"))

    return {
        "inputs": tuple(map(accessed, problem.inputs)),
        "outputs": tuple(map(accessed, problem.outputs)),
        "row_inputs": tuple(map(of_rows, problem.row_inputs)),
        "row_outputs": tuple(map(of_rows, problem.row_outputs)),
        "scalars": body_scalars(problem),
        "row_count": problem.rows,
        "length": problem.length,
        "kept": views.axes(problem.kept),
        "reduced": views.axes(problem.reduced),
        "STEPS": _steps(problem, tile),
        "AXIS": tile.axis,
        "VECTOR": tile.vector,
        "WIDE": problem.wide,
        "ROWS": tile.rows,
        "TERMS": tile.terms,
        "TILES": tuple(range(tile.depth)),
    }
