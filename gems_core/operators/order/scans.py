"""Operators that lower to Scan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from gems_core import expression as ex
from gems_core.operators.registry import INEXACT, operator
from gems_core.plugin import Draw, Operand, Scan, output, output_dtype, require, solve, with_forms
from gems_core.plugin.lowering import current
from gems_core.plugin.map_builder import REAL_DTYPES, declining_missing_primitives, supported_values
from gems_core.plugin.operators import Arguments
from gems_core.problems import Layout, View
from gems_core.problems.layout import axes_of, in_memory_order, merged, sizes, strides_of
from gems_core.problems.scan import element

aten = torch.ops.aten


def scan(out: Operand, source: Operand, axes: Sequence[int], reduce: str = "sum") -> Operand:
    """Fill `out` with the running totals of `source` over `axes`, which count as one in the order given.

    Each element is first converted to the dtype of `out`, so a mask counts as ones and zeros. The totals
    include the element itself: the last one of a row is that row's total.
    """
    require({source.dtype, out.dtype} <= REAL_DTYPES and out.dtype != torch.bool, "a scan takes real numbers")
    if not source.elements:
        return out
    hardware, stored = current.get().hardware, torch.int8 if source.dtype == torch.bool else source.dtype
    term = ex.widen(ex.cast(ex.cast(element(stored), source.dtype), out.dtype))
    supported_values([term])
    every = axes_of(source.shape, source.strides, out.strides)
    kept = merged(in_memory_order(axis for n, axis in enumerate(every) if n not in axes), 2)
    scanned = merged((every[n] for n in axes), 2)
    problem = Scan(
        kept=sizes(kept),
        reduced=sizes(scanned),
        source=View("source", stored, Layout(strides_of(kept + scanned, 0), source.alignment)),
        out=View("out", out.dtype, Layout(strides_of(kept + scanned, 1), out.alignment)),
        reduce=reduce,
        term=term,
        primitives=tuple(hardware.primitives.items()),
    )
    with declining_missing_primitives():
        _ = problem.bodies
    solve(problem, source=source, out=out)
    return out


def _draw(d: Draw, reduce: str) -> Arguments:
    return (d.lay_out(d.terms(d.shape, reduce), written=True), d.dim()), {}


def _cumulative(source: Operand, dim: int, dtype: torch.dtype | None, reduce: str) -> Operand:
    axis, widened = source.axis(dim), source.dtype if source.dtype.is_floating_point else torch.int64
    out = output(source.shape, dtype or output_dtype(widened))
    # Stock fills a 0-d result with a number, which must then fit.
    require(source.rank or out.dtype in (source.dtype, widened), "a 0-d tensor changes its dtype")
    scan(out.at_least_1d(), source.at_least_1d(), [axis], reduce)
    return out


_declare = partial(operator, problem=Scan, family="order", tolerance=INEXACT)


@_declare(with_forms(aten.cumsum.default), draw=partial(_draw, reduce="sum"))
def cumsum(source: Operand, dim: int, *, dtype: torch.dtype | None = None) -> Operand:
    return _cumulative(source, dim, dtype, "sum")


@_declare(with_forms(aten.cumprod.default), draw=partial(_draw, reduce="prod"))
def cumprod(source: Operand, dim: int, *, dtype: torch.dtype | None = None) -> Operand:
    return _cumulative(source, dim, dtype, "prod")
