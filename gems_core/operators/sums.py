"""Sums, products, means and counts."""

from __future__ import annotations

import math
from functools import partial

import torch

from gems_core.expression.nodes import HALVES
from gems_core.operators.reducing import (
    Dims,
    finite_values,
    over_dims,
    reduction,
    row_output,
    rows_of,
)
from gems_core.plugin import Draw, Operand, ReduceBuilder, call_device, output_dtype, require, with_forms
from gems_core.plugin import expression as ex
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import require_float

aten = torch.ops.aten


def _draw(d: Draw, how: str = "sum") -> Arguments:
    # Broadcasting would repeat a factor until the product overflows.
    args, _ = over_dims(d, d.lay_out(d.terms(d.shape, how), written=how == "prod"), several=how != "prod")
    widens = d.dtype in HALVES and not d.differentiable and d.chance(0.2)
    return args, {"dtype": torch.float32} if widens else {}


def _result_dtype(source: Operand, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or output_dtype(source.dtype if source.dtype.is_floating_point else torch.int64)


def _summed(loop: ReduceBuilder, x: ex.Expr, dtype: torch.dtype) -> ex.Expr:
    """The row's sum of `x` as a `dtype`. Integers are added in 32 bits where that gives the same result."""
    if dtype in (torch.int64, torch.bool):
        x = ex.cast(x, dtype) if dtype == torch.bool or x.dtype.is_floating_point else x
        largest = 1 if x.dtype == torch.bool else 2 ** (8 * x.dtype.itemsize)
        fits = largest < 2**31 and loop.length < 2**31 // largest
        return loop.sum(ex.cast(x, torch.int32 if fits else torch.int64))
    return loop.sum(ex.widen(ex.cast(x, dtype)))


@reduction(with_forms(aten.sum.default, aten.sum.dim_IntList), draw=_draw)
def sum_(
    source: Operand, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Operand:
    loop, dtype = rows_of(source, dim), _result_dtype(source, dtype)
    out = loop.write_row(row_output(loop, keepdim, dtype), _summed(loop, loop.read(source), dtype))
    loop.solve()
    return out


@reduction(with_forms(aten.nansum.default), draw=_draw)
def nansum(source: Operand, dim: Dims, keepdim: bool, *, dtype: torch.dtype | None) -> Operand:
    if not source.dtype.is_floating_point:
        return sum_(source, dim, keepdim, dtype=dtype)
    loop, dtype = rows_of(source, dim), _result_dtype(source, dtype)
    require_float(dtype)
    x = ex.widen(ex.cast(loop.read(source), dtype))
    out = loop.write_row(row_output(loop, keepdim, dtype), loop.sum(ex.where(ex.isnan(x), 0, x)))
    loop.solve()
    return out


@reduction(with_forms(aten.prod.default, aten.prod.dim_int), draw=partial(_draw, how="prod"))
def prod(
    source: Operand, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Operand:
    loop, dtype = rows_of(source, dim), _result_dtype(source, dtype)
    out = row_output(loop, keepdim, dtype)
    loop.write_row(out, loop.prod(ex.widen(ex.cast(loop.read(source), dtype))))
    loop.solve()
    return out


@reduction(with_forms(aten.mean.default, aten.mean.dim), draw=_draw)
def mean(
    source: Operand, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Operand:
    require_float(dtype or source.dtype)
    loop, dtype = rows_of(source, dim), _result_dtype(source, dtype)
    require_float(dtype)
    # The CPU alone does not round each term to a 16-bit result's dtype.
    total = _summed(loop, loop.read(source), ex.opmath(dtype) if call_device().type == "cpu" else dtype)
    out = loop.write_row(row_output(loop, keepdim, dtype), total / loop.scalar(loop.length, total.dtype))
    loop.solve()
    return out


def _draw_count(d: Draw) -> Arguments:
    args, _ = over_dims(d, d.lay_out(d.truths(d.shape, (), usual=False)))
    return args[:2], {}


@reduction(
    with_forms(aten.count_nonzero.default, aten.count_nonzero.dim_IntList), draw=_draw_count, tolerance=0
)
def count_nonzero(source: Operand, dim: Dims) -> Operand:
    loop = rows_of(source, dim)
    count = _summed(loop, ex.cast(loop.read(source), torch.bool), torch.int64)
    out = loop.write_row(row_output(loop, False, torch.int64), count)
    loop.solve()
    return out


def _draw_logsumexp(d: Draw) -> Arguments:
    return over_dims(d, d.lay_out(finite_values(d, d.shape)), whole=False)


@reduction(with_forms(aten.logsumexp.default), draw=_draw_logsumexp)
def logsumexp(source: Operand, dim: Dims, keepdim: bool) -> Operand:
    require(dim, "the list of dims is empty")
    dtype = source.dtype if source.dtype.is_floating_point else torch.get_default_dtype()
    loop = rows_of(source, dim)
    top, total = loop.sum_of_exponentials(ex.widen(ex.cast(loop.read(source), dtype)))
    out = row_output(loop, keepdim, dtype)
    loop.write_row(out, ex.where(ex.eq(top, math.inf), top, top + ex.log(total)))
    loop.solve()
    return out
