"""Variances, standard deviations and vector norms."""

from __future__ import annotations

import math
from typing import Any

import torch

from gems_core.operators.reducing import (
    Dims,
    finite_values,
    over_dims,
    reduction,
    row_output,
    rows_of,
)
from gems_core.plugin import Draw, Operand, ReduceBuilder, require, with_forms
from gems_core.plugin import expression as ex
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import require_float

aten = torch.ops.aten


def _draw_variance(d: Draw) -> Arguments:
    x, dims = d.lay_out(finite_values(d, d.shape)), d.dims()
    has_several = bool(d.shape) and math.prod(d.shape[dim] for dim in dims) > 1
    return (x, dims), {"correction": d.plan.choice((1, 0, 0.5)) if has_several else 0, "keepdim": d.chance()}


def _variance(
    source: Operand, dim: Dims, correction: Any, keepdim: bool, *, root: bool, with_mean: bool
) -> list[Operand]:
    require_float(source.dtype)
    require(not isinstance(correction, complex), "the correction is complex")
    loop = rows_of(source, dim)
    freedom = loop.length - (1 if correction is None else correction)
    require(source.elements and freedom > 0, "there are no degrees of freedom, which PyTorch warns of")
    mean, squares = loop.moments(ex.widen(loop.read(source)))
    variance = squares / loop.scalar(freedom, squares.dtype)
    values = [ex.sqrt(variance) if root else variance, *[mean] * with_mean]
    results = [loop.write_row(row_output(loop, keepdim, source.dtype), value) for value in values]
    loop.solve()
    return results


@reduction(with_forms(aten.var.correction), draw=_draw_variance)
def var(source: Operand, dim: Dims, *, correction: Any, keepdim: bool) -> Operand:
    return _variance(source, dim, correction, keepdim, root=False, with_mean=False)[0]


@reduction(with_forms(aten.std.correction), draw=_draw_variance)
def std(source: Operand, dim: Dims, *, correction: Any, keepdim: bool) -> Operand:
    return _variance(source, dim, correction, keepdim, root=True, with_mean=False)[0]


@reduction(with_forms(aten.var_mean.correction), draw=_draw_variance)
def var_mean(source: Operand, dim: Dims, *, correction: Any, keepdim: bool) -> list[Operand]:
    return _variance(source, dim, correction, keepdim, root=False, with_mean=True)


@reduction(with_forms(aten.std_mean.correction), draw=_draw_variance)
def std_mean(source: Operand, dim: Dims, *, correction: Any, keepdim: bool) -> list[Operand]:
    return _variance(source, dim, correction, keepdim, root=True, with_mean=True)


def _draw_norm(d: Draw) -> Arguments:
    (x, *rest), _ = over_dims(d, d.lay_out(finite_values(d, d.shape)))
    orders = (2, 2, 1, math.inf) if d.typical or d.hazard else (2, 1, 0, math.inf, -math.inf, 3, 0.5, -1)
    return (x, 2 if d.differentiable else d.plan.choice(orders), *rest), {}


@reduction(with_forms(aten.linalg_vector_norm.default), draw=_draw_norm)
def linalg_vector_norm(
    source: Operand, order: Any, dim: Dims, keepdim: bool, *, dtype: torch.dtype | None
) -> Operand:
    dtype = dtype or source.dtype
    require_float(source.dtype)
    require_float(dtype)
    require(dtype == source.dtype or dtype.itemsize > source.dtype.itemsize, "dtype= would narrow the input")
    require(not isinstance(order, complex), "the order is complex")
    loop = rows_of(source, dim)
    require(loop.length or 0 <= order < math.inf, "an empty row has no norm of this order")
    out = row_output(loop, keepdim, dtype)
    loop.write_row(out, _norm(loop, ex.cast(loop.read(source), ex.opmath(dtype)), order))
    loop.solve()
    return out


def _norm(loop: ReduceBuilder, x: ex.Expr, order: float) -> ex.Expr:
    if order == 0:
        return loop.sum(ex.cast(ex.ne(x, 0), x.dtype))
    # The power of a lone element could overflow, where stock's result does not.
    if order == 1 or loop.length == 1:
        return loop.sum(ex.abs(x))
    if order == 2:
        return ex.sqrt(loop.sum(x * x))
    if abs(order) == math.inf:
        return loop.extreme(ex.abs(x), largest=order > 0)
    powers = loop.sum(ex.pow(ex.abs(x), loop.scalar(order, x.dtype)))
    return ex.pow(powers, loop.scalar(1 / order, x.dtype))
