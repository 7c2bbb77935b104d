"""What every planner of a Map or a Reduce needs: its kernel's arguments, and splitting long rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gems_core import expression as ex
from gems_core.expression.body import LIVE, Body
from gems_core.expression.combiners import Sum
from gems_core.expression.nodes import parameter, substitute
from gems_core.plugin.hardware import Hardware
from gems_core.plugin.plans import Pointer, Scratch
from gems_core.problems import Layout, Map, Matmul, Reduce, Scan, Sorting
from gems_core.problems.layout import Shape, contiguous_strides
from gems_core.problems.reduce import Formula, formula
from gems_core.problems.view import Table, View, in_order_of_first

# Without these, a compiler fuses a product into a sum, and its libdevice flushes subnormals.
_AS_WRITTEN = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "allow_flush_denorm": False}


class Strided(NamedTuple):
    """A `View` as a kernel's argument, for `language.read`."""

    kind: str
    """``"memory"`` or ``"coordinate"``."""
    base: Pointer | Scratch | int
    """What an offset is added to."""
    strides: Shape


def strided(view: View) -> Strided:
    """`view` as a kernel's argument."""
    if view.operand is None:
        return Strided("coordinate", view.start, view.layout.strides)
    base = view.operand if isinstance(view.operand, Scratch) else Pointer(str(view.operand), view.dtype)
    return Strided("memory", base, view.layout.strides)


def body_scalars(problem: Map | Reduce | Matmul) -> tuple[Any, ...]:
    """The problem's `scalars` as a kernel's argument."""
    return tuple(Pointer(x.operand, x.dtype) if type(x) is Table else x for x in problem.scalars)


def body_options(problem: Map | Reduce | Scan | Sorting | Matmul, hardware: Hardware) -> dict[str, Any]:
    """The launch options under which the problem's formulas are computed as written, asserts included."""
    options = {name: value for name, value in _AS_WRITTEN.items() if name in hardware.options}
    checks = any(value.op == "checked" for body in problem.bodies for value in body.values)
    return options | wrapping_options(hardware) | (hardware.assert_options() if checks else {})


def wrapping_options(hardware: Hardware) -> dict[str, bool]:
    """For a kernel whose integers wrap on purpose, which TRITON_DEBUG would otherwise assert on."""
    return {"sanitize_overflow": False} if "sanitize_overflow" in hardware.options else {}


class Split(NamedTuple):
    """A Reduce as problems to solve in order, which pass values through scratch."""

    partial: Reduce
    """Its rows' outputs are totals. Part ``p`` of a row stores them ``p * rows`` elements further on."""
    final: Reduce
    """Joins the parts, and writes the rows' outputs."""
    elements: Map | None
    """Writes the other outputs, if there are any."""


def split_rows(problem: Reduce, parts: int) -> Split:
    """For few long rows, which then fill the chip. The planner chooses which terms go to which part."""
    partial, final, element = _split(problem.formula, len(problem.row_outputs))
    rows, dense = problem.rows, contiguous_strides(problem.kept)

    def scratch(name: str, dtype: torch.dtype, count: int) -> View:
        return View(Scratch(name, dtype, count * rows), dtype, Layout(dense))

    def along(view: View, *strides: int) -> View:
        return replace(view, layout=Layout((*dense, *strides)))

    totals = tuple(scratch(f"total{n}", value.dtype, parts) for n, value in enumerate(partial.row))
    passed_on = final.row[len(problem.row_outputs) :]
    carried = tuple(scratch(f"row{n}", value.dtype, 1) for n, value in enumerate(passed_on))
    elements = None
    if problem.outputs:
        inputs = (*(along(view, *[0] * len(problem.reduced)) for view in carried), *problem.inputs)
        shape, views = in_order_of_first(problem.shape, problem.outputs + inputs)
        count = len(problem.outputs)
        elements = Map(shape, views[count:], views[:count], problem.scalars, element)
    return Split(
        replace(problem, outputs=(), row_outputs=totals, formula=partial),
        replace(
            problem,
            reduced=(parts,),
            inputs=tuple(along(view, rows) for view in totals),
            outputs=(),
            row_outputs=problem.row_outputs + carried,
            formula=final,
        ),
        elements,
    )


def join_columns(problem: Reduce, parts: int) -> tuple[tuple[View, ...], Reduce]:
    """Scratch for each of `Reduce.column_sums` over some rows, and the Reduce that adds those `parts` up.

    Part ``p`` stores the sums, in a row's order, ``p * length`` elements on.
    """
    length, dense = problem.length, contiguous_strides(problem.reduced)
    terms = problem.formula.element[len(problem.outputs) :]
    sums = tuple(
        View(Scratch(f"column{n}", term.dtype, parts * length), term.dtype, Layout((*dense, length)))
        for n, term in enumerate(terms)
    )
    values, totals = (tuple(parameter((label, n), x.dtype) for n, x in enumerate(terms)) for label in "vt")
    row = tuple(ex.cast(total, out.dtype) for total, out in zip(totals, problem.column_sums, strict=True))
    summed = tuple((Sum(), (value,)) for value in values)
    added = formula(
        values, (), (), summed, totals, row, carried_parameters(row), (), problem.formula.primitives
    )
    return sums, Reduce(problem.reduced, (parts,), sums, (), (), problem.column_sums, (), added)


def carried_parameters(row: Sequence[ex.Expr]) -> tuple[ex.Expr, ...]:
    """The parameters that stand for `row`, as `Formula.carried`."""
    return tuple(parameter(("row", n), value.dtype) for n, value in enumerate(row))


@functools.lru_cache(maxsize=4096)
def _split(f: Formula, row_outputs: int) -> tuple[Formula, Formula, Body]:
    def variant(**changes: Any) -> Formula:
        return formula(*({**vars(f), "carried": (), "element": ()} | changes).values())

    parts = tuple(parameter(("part", n), total.dtype) for n, total in enumerate(f.totals))
    remaining = iter(parts)
    terms = tuple((combiner, tuple(next(remaining) for _ in term)) for combiner, term in f.terms)
    # Scratch holds no bools.
    stored = tuple(ex.cast(x, torch.int8) if x.dtype == torch.bool else x for x in f.row[row_outputs:])
    loaded, row = carried_parameters(stored), f.row[:row_outputs] + stored
    carried = {old: ex.cast(new, old.dtype) for old, new in zip(f.carried[row_outputs:], loaded, strict=True)}
    return (
        variant(row=f.totals, carried=carried_parameters(f.totals)),
        variant(values=parts, terms=terms, row=row, carried=carried_parameters(row)),
        f.body((*loaded, *f.values, *f.scalars, LIVE), substitute(f.element, carried)),
    )
