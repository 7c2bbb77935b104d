"""What a lowering writes a Reduce with: a Map's formulas, and totals over each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.expression.body import LIVE
from gems_core.expression.combiners import (
    Combiner,
    Extreme,
    FirstExtreme,
    Moments,
    Product,
    Sum,
    SumOfExponentials,
    Values,
)
from gems_core.expression.nodes import parameter, substitute, walk
from gems_core.plugin.hardware import Hardware
from gems_core.plugin.loops import carried_parameters
from gems_core.plugin.lowering import solve
from gems_core.plugin.map_builder import (
    MapBuilder,
    Source,
    among,
    axes_over,
    declining_missing_primitives,
    passed_scalars,
    stored,
    supported_values,
    views_of,
)
from gems_core.plugin.operands import Operand
from gems_core.problems import Reduce
from gems_core.problems.layout import (
    contiguous_strides,
    in_memory_order,
    merged,
    sizes,
)
from gems_core.problems.reduce import formula

# Each program leaves a row of partial sums, which must be few beside the rows that it reads.
_LEAST_ROWS_PER_UNIT = 16


class ReduceBuilder(MapBuilder):
    """Collects one Reduce over `shape`, whose rows run along `axes`.

    A total is a value like any other, but the term of one total may not depend on another.
    """

    def __init__(self, shape: Sequence[int], axes: Collection[int]) -> None:
        super().__init__(shape)
        self.axes = sorted(axes)
        self.kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        self.length = math.prod(self.shape[axis] for axis in self.axes)
        """The number of terms in a row."""
        self._totals: list[tuple[Combiner, Values, Values]] = []
        self._row_outputs: list[tuple[Source, Expr]] = []
        self._column_sums: list[tuple[Source, Expr]] = []

    def index(self) -> Expr:
        """An element's row-major position within its row."""
        steps = dict(zip(self.axes, contiguous_strides([self.shape[a] for a in self.axes]), strict=True))
        return self.coordinate([steps.get(axis, 0) for axis in range(len(self.shape))])

    def sum(self, x: Expr) -> Expr:
        """The row's sum."""
        return self._total(Sum(), x)[0]

    def prod(self, x: Expr) -> Expr:
        """The row's product."""
        return self._total(Product(), x)[0]

    def extreme(self, x: Expr, largest: bool) -> Expr:
        """The row's maximum or minimum, or NaN if it has one."""
        return self._total(Extreme(largest), x)[0]

    def first_extreme(self, x: Expr, largest: bool) -> tuple[Expr, Expr]:
        """As `extreme`, and the first `index` that holds it."""
        best, index = self._total(FirstExtreme(largest), x, self.index())
        return best, index

    def moments(self, x: Expr) -> tuple[Expr, Expr]:
        """The row's mean, and the sum of its squared distances from that."""
        mean, squares, _ = self._total(Moments(), x, ex.constant(0, x.dtype), ex.constant(1, x.dtype))
        return mean, squares

    def sum_of_exponentials(self, x: Expr, exp: Callable[..., Expr] | None = None) -> tuple[Expr, Expr]:
        """The row's maximum, and its sum of ``exp(x - maximum)``, which is 0 if the maximum is -inf."""
        top, total = self._total(SumOfExponentials(exp or ex.exp), x, ex.constant(1, x.dtype))
        return top, total

    def write_row(self, out: Operand, value: Expr) -> Operand:
        """Store a `value` that is the same along each row. `out` has the kept axes, or those and ones."""
        strides = dict(
            enumerate(out.strides)
            if out.rank == len(self.shape)
            else zip(self.kept, out.strides, strict=True)
        )
        spread = out.viewed(self.shape, [strides[a] if a in self.kept else 0 for a in range(len(self.shape))])
        self._row_outputs.append(stored(spread, value))
        return out

    @property
    def sums_columns(self) -> bool:
        """Whether the chip takes `write_column_sum`, and the rows are enough for that to save a pass."""
        return sums_columns(self._hardware, math.prod(self.shape[axis] for axis in self.kept), self.length)

    def write_column_sum(self, out: Operand, term: Expr) -> Operand:
        """Store the sum of `term` over all rows, in the same pass. `out` has the axes of a row."""
        strides = dict(zip(self.axes, out.strides, strict=True))
        spread = out.viewed(self.shape, [strides.get(axis, 0) for axis in range(len(self.shape))])
        self._column_sums.append((stored(spread, term)[0], term))
        return out

    def solve(self) -> None:
        """Have a kernel compute what has been written, if there are any rows."""
        if not math.prod(self.shape[axis] for axis in self.kept):
            return
        if self.length:
            return self._solve_rows()
        # Each total is its identity.
        empty = {
            t: i for c, term, total in self._totals for t, i in zip(total, c.identity(term), strict=True)
        }
        values = substitute((value for _, value in self._row_outputs), empty)
        if values:
            shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
            outputs = [(source, value) for (source, _), value in zip(self._row_outputs, values, strict=True)]
            self._solve_map(shape, self._inputs, outputs)

    def _total(self, combiner: Combiner, *term: Expr) -> Values:
        label = "total", len(self._totals)
        total = tuple(parameter((*label, part), value.dtype) for part, value in enumerate(term))
        self._totals.append((combiner, term, total))
        return total

    def _is_of_the_row(self, source: Source) -> bool:
        return all(source.strides[axis] == 0 or self.shape[axis] == 1 for axis in self.axes)

    def _solve_rows(self) -> None:
        row, element = ([value for _, value in outputs] for outputs in (self._row_outputs, self._outputs))
        element += [term for _, term in self._column_sums]
        wanted = set(walk(row + element))
        totals = [each for each in self._totals if not wanted.isdisjoint(each[2])]
        if not (totals or row or self._column_sums):
            return super().solve()
        used = supported_values([*row, *element, *(value for _, term, _ in totals for value in term)])
        scalars, inputs = among(self._scalars, used), among(self._inputs, used)
        row_inputs = {value: source for value, source in inputs.items() if self._is_of_the_row(source)}
        inputs = {value: source for value, source in inputs.items() if value not in row_inputs}
        # What is the same along a row is computed once for it.
        row += _hoisted(
            element, {*inputs, LIVE}, {*row_inputs, *(t for _, _, total in totals for t in total)}
        )
        carried = carried_parameters(row)
        shared = list(zip(row, carried, strict=True))[len(self._row_outputs) :]
        computed = formula(
            tuple(inputs),
            tuple(row_inputs),
            tuple(scalars),
            tuple((combiner, term) for combiner, term, _ in totals),
            tuple(value for _, _, total in totals for value in total),
            tuple(row),
            carried,
            substitute(element, dict(shared)),
            tuple(self._hardware.primitives.items()),
        )
        groups = (
            list(inputs.values()),
            [source for source, _ in self._outputs],
            list(row_inputs.values()),
            [source for source, _ in self._row_outputs],
            [source for source, _ in self._column_sums],
        )
        sources = [source for group in groups for source in group]
        operands: dict[str, Operand] = {}
        lead = next((n for n, source in enumerate(sources) if source.operand), 0)
        kept, reduced = (
            merged(in_memory_order(axes_over(self.shape, axes, sources), lead), len(sources))
            for axes in (self.kept, self.axes)
        )
        first_row = len(groups[0]) + len(groups[1])
        whole = views_of(sources[:first_row], kept + reduced, operands)
        rows = views_of(groups[2] + groups[3], kept, operands, first_row)
        columns = views_of(groups[4], reduced, operands, first_row + len(rows))
        problem = Reduce(
            kept=sizes(kept),
            reduced=sizes(reduced),
            inputs=whole[: len(inputs)],
            row_inputs=rows[: len(row_inputs)],
            outputs=whole[len(inputs) :],
            row_outputs=rows[len(row_inputs) :],
            scalars=passed_scalars(scalars.values(), operands),
            formula=computed,
            column_sums=columns,
        )
        with declining_missing_primitives():
            problem.steps(0)
        solve(problem, **operands)


def sums_columns(hardware: Hardware, rows: int, length: int) -> bool:
    return 1 < length <= hardware.column_sums_up_to and rows >= _LEAST_ROWS_PER_UNIT * hardware.compute_units


def _hoisted(results: Sequence[Expr], varying: set[Expr], of_the_row: set[Expr]) -> list[Expr]:
    """The largest parts of `results` that depend on something `of_the_row`, and on nothing `varying`."""
    for value in walk(results):
        if not varying.isdisjoint(value.args):
            varying.add(value)
        elif not of_the_row.isdisjoint(value.args):
            of_the_row.add(value)
    return [value for value in walk(results, of_the_row.__contains__) if value in of_the_row]
