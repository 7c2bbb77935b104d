"""Scan: the running sums or products along each row."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gems_core.expression import Expr, cast, constant, where
from gems_core.expression.body import LIVE, Body, Primitives
from gems_core.expression.combiners import Product, Sum
from gems_core.expression.nodes import parameter
from gems_core.problems import size_classes
from gems_core.problems.layout import Shape, needs_64_bits
from gems_core.problems.leeway import SUM_NUDGE, ErrorBound, Leeway, Probe
from gems_core.problems.rows import RowProblem
from gems_core.problems.view import View

# What a short run of terms may cost in its worst order. A longer one is held to stock's own error.
_MOST_ROUNDINGS = 32


@dataclass(frozen=True)
class Scan(RowProblem):
    """For each coordinate of `kept`, a row: ``out[i] = term(source[0]) + ... + term(source[i])``.

    ``i`` is a row-major position in `reduced`, and both layouts span `shape`. The order in which terms are
    joined is free, but for floats it must be the same in every run. `out` may be the very memory of `source`.
    """

    kept: Shape
    """Ordered by the source's strides, largest first."""
    reduced: Shape
    source: View
    out: View
    reduce: str
    """``"sum"`` or ``"prod"``."""
    term: Expr
    """A formula of one element of the source, in the `accumulator`."""
    primitives: Primitives = ()

    deterministic = True
    bits_depend_on_plan = True
    allows_exact_alias = True

    @property
    def start(self) -> Body:
        """``start(live)`` gives the identity and a zero in each lane, as `language.accumulate` takes them."""
        values = (constant(number, self.accumulator) for number in (self.reduce == "prod", 0))
        return Body([LIVE], [Expr("broadcast", x.dtype, [x, LIVE]) for x in values], self.primitives)

    @property
    def terms(self) -> Body:
        """``terms(values, live)`` gives the terms, with the identity in each lane that is not live."""
        return Body([element(self.source.dtype), LIVE], [_live(self.term, self.reduce)], self.primitives)

    def tile(self, axis: int) -> Body:
        """``tile(values, live)`` gives the running totals of a tile's terms along `axis`, and their total.

        The total keeps `axis`, with a size of one.
        """
        return _tile(self.term, self.source.dtype, self.reduce, axis, self.primitives)

    def join(self, axis: int) -> Body:
        """``join(totals, live)`` gives the total of the totals of some parts of a row."""
        tile = _tile(element(self.accumulator), self.accumulator, self.reduce, axis, self.primitives)
        return Body(tile.parameters, tile.results[1:], self.primitives)

    @property
    def result(self) -> Body:
        """``result(totals)`` gives what to store."""
        total = parameter("total", self.accumulator)
        return Body([total], [cast(total, self.out.dtype)], self.primitives)

    def of_totals(self, totals: View, parts: int) -> Scan:
        """The scan, in place, of the totals of each row's `parts`, which `totals` holds."""
        term = element(self.accumulator)
        return Scan((self.rows,), (parts,), totals, totals, self.reduce, term, self.primitives)

    @property
    def accumulator(self) -> torch.dtype:
        """The dtype that terms are joined in."""
        return self.term.dtype

    @property
    def width(self) -> int:
        """The bytes in the wider of the two elements."""
        return max(self.source.width, self.out.width)

    @property
    def wide(self) -> bool:
        """Whether positions or offsets need 64 bits."""
        return needs_64_bits(self.elements, self.source.reach(self.shape), self.out.reach(self.shape))

    @property
    def bodies(self) -> tuple[Body, ...]:
        """As `Reduce.bodies`."""
        return self.start, self.tile(0), self.result

    @property
    def writes(self) -> tuple[str, ...]:
        """The name of the output."""
        return (str(self.out.operand),)

    @property
    def leeway(self) -> Leeway:
        """For the judge of results. Planners have no use for it."""
        return _ScanLeeway(self) if self.accumulator.is_floating_point else Leeway()

    @property
    def size_class(self) -> str:
        """The words under which a tuning table keeps its settings."""
        return size_classes.named(
            self,
            "along" if self.source.layout.strides[-1] == 1 else "across",
            size_classes.band(self.length, "deep", shallow=64, middling=2**14),
            size_classes.band(self.rows, "many-rows", few=256),
        )


def element(dtype: torch.dtype) -> Expr:
    """What stands for an element of the source in `Scan.term`."""
    return parameter("element", dtype)


def _live(term: Expr, reduce: str) -> Expr:
    return where(LIVE, term, int(reduce == "prod"))


@functools.lru_cache(maxsize=1024)
def _tile(term: Expr, dtype: torch.dtype, reduce: str, axis: int, primitives: Primitives) -> Body:
    combiner, terms = Sum() if reduce == "sum" else Product(), _live(term, reduce)
    running = Expr(f"scan_{reduce}", terms.dtype, [terms], axis)
    (total,) = combiner.fold((terms,), lambda x, _: x, axis)
    return Body([element(dtype), LIVE], [running, total], primitives)


class _ScanLeeway(Leeway):
    either_zero = True

    def __init__(self, problem: Scan) -> None:
        self._problem, self.accumulator = problem, problem.accumulator

    def error_bound(self, probe: Probe) -> ErrorBound:
        problem, limits = self._problem, torch.finfo(self._problem.accumulator)
        terms, underflow = problem.length, problem.length * limits.tiny * limits.eps
        scale = probe(_size, _size).abs().nan_to_num(torch.finfo(torch.float64).max)
        slack = torch.full_like(scale, underflow)
        if problem.reduce == "prod":
            # Each factor rounds, and some stretch of a row may leave the range although no prefix does.
            highest = probe(lambda x: _size(x).clamp(min=1), _size)
            lowest = probe(lambda x: _size(x).clamp(max=1).masked_fill(x == 0, 1), _size)
            slack[~(highest < limits.max) | (lowest < limits.tiny)] = math.inf
            return ErrorBound(scale, terms / 2 + 2, slack, terms, nudge=limits.eps)
        slack[scale >= limits.max] = math.inf
        # In float64 the reference is just one more order, with errors of its own.
        roundings = terms if problem.accumulator == torch.float64 else min(terms / 2, _MOST_ROUNDINGS)
        return ErrorBound(scale, roundings + 2, slack, terms, nudge=SUM_NUDGE)


def _size(values: Tensor) -> Tensor:
    return values.nan_to_num(1, 1, 1).abs()
