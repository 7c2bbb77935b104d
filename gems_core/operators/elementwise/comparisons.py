"""Comparisons, tests, and choosing between values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.elementwise.conventions import SELF_AND_OTHER, like_first
from gems_core.operators.registry import pointwise
from gems_core.plugin import Operand, PointwiseBuilder, Promotion, require
from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.promotion import NUMBERS
from gems_core.plugin.strides import elementwise_strides
from gems_core.problems.layout import Shape

aten = torch.ops.aten


def _comparison(name: str, compare: Callable[[Expr, Expr], Expr]) -> None:
    @pointwise(
        getattr(aten, name), promotion=Promotion.ALWAYS_BOOL, dtypes=REAL_DTYPES, host_scalars=SELF_AND_OTHER
    )
    def formula(x: Expr, y: Expr) -> Expr:
        return compare(x, y)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name, getattr(ex if _name in ("eq", "ne") else operator, _name))


@pointwise(aten.isnan, promotion=Promotion.PREDICATE, dtypes=REAL_DTYPES)
def isnan(x: Expr) -> Expr:
    return ex.isnan(x)


@pointwise(aten.isposinf, promotion=Promotion.PREDICATE, dtypes=REAL_DTYPES)
def isposinf(x: Expr) -> Expr:
    return ex.eq(x, math.inf) if x.dtype.is_floating_point else ex.constant(False, torch.bool)


@pointwise(aten.isneginf, promotion=Promotion.PREDICATE, dtypes=REAL_DTYPES)
def isneginf(x: Expr) -> Expr:
    return isposinf.formula(-x)


def _isinf_strides(shape: Shape, operands: Sequence[Operand]) -> Shape:
    """Stock compares the absolute values of floats with a number, and gives integers ``zeros_like``."""
    (x,) = operands
    if not x.dtype.is_floating_point:
        return like_first(shape, operands)
    return elementwise_strides(shape, [x.viewed(shape, elementwise_strides(shape, [x])), x.viewed((), ())])


@pointwise(aten.isinf, promotion=Promotion.PREDICATE, dtypes=REAL_DTYPES, strides=_isinf_strides)
def isinf(x: Expr) -> Expr:
    return ex.isinf(x)


@pointwise(aten.signbit, promotion=Promotion.PREDICATE, dtypes=REAL_DTYPES)
def signbit(x: Expr) -> Expr:
    return ex.signbit(x)


@pointwise(
    aten.where.self,
    promotion=Promotion.NO_OPMATH,
    dtypes=REAL_DTYPES,
    masks=("condition",),
    host_scalars=SELF_AND_OTHER,
)
def where(condition: Expr, x: Expr, y: Expr) -> Expr:
    return ex.where(condition, x, y)


@pointwise(aten.maximum, dtypes=REAL_DTYPES, host_scalars=SELF_AND_OTHER)
def maximum(x: Expr, y: Expr) -> Expr:
    return ex.maximum(x, y)


@pointwise(aten.minimum, dtypes=REAL_DTYPES, host_scalars=SELF_AND_OTHER)
def minimum(x: Expr, y: Expr) -> Expr:
    return ex.minimum(x, y)


@pointwise(aten.fmax, dtypes=REAL_DTYPES)
def fmax(x: Expr, y: Expr) -> Expr:
    return ex.where(ex.isnan(x), y, ex.where(ex.isnan(y), x, ex.maximum(x, y)))


@pointwise(aten.fmin, dtypes=REAL_DTYPES)
def fmin(x: Expr, y: Expr) -> Expr:
    return ex.where(ex.isnan(x), y, ex.where(ex.isnan(y), x, ex.minimum(x, y)))


def _clamped(x: Expr, low: Expr | None, high: Expr | None, *, loop: PointwiseBuilder) -> Expr:
    bounds = [loop.number(bound) for bound in (low, high) if bound is not None]
    require(bounds, "there is no bound")
    is_unsigned = loop.dtype == torch.uint8
    require(not is_unsigned or all(n is None or n >= 0 for n in bounds), "an unsigned bound is negative")
    x = x if low is None else ex.maximum(x, low)
    return x if high is None else ex.minimum(x, high)


def _at_least(x: Expr, low: Expr, *, loop: PointwiseBuilder) -> Expr:
    return _clamped(x, low, None, loop=loop)


def _at_most(x: Expr, high: Expr, *, loop: PointwiseBuilder) -> Expr:
    return _clamped(x, None, high, loop=loop)


_BY_NUMBERS: dict[str, Any] = {"promotion": Promotion.WITH_SCALARS, "dtypes": NUMBERS}
pointwise(aten.clamp.default, **_BY_NUMBERS, examples={"min": (0, 1, None), "max": (2, 0)})(_clamped)
clamp_min = pointwise(aten.clamp_min.default, **_BY_NUMBERS)(_at_least)
clamp_max = pointwise(aten.clamp_max.default, **_BY_NUMBERS)(_at_most)
pointwise(aten.clamp.Tensor, dtypes=NUMBERS)(_clamped)
clamp_min_by_tensor = pointwise(aten.clamp_min.Tensor, dtypes=NUMBERS)(_at_least)
clamp_max_by_tensor = pointwise(aten.clamp_max.Tensor, dtypes=NUMBERS)(_at_most)
pointwise(aten.hardtanh, promotion=Promotion.SAME_DTYPE, dtypes=NUMBERS, strides=like_first)(_clamped)


@pointwise(aten.heaviside, promotion=Promotion.SAME_DTYPE, dtypes=REAL_DTYPES)
def heaviside(x: Expr, at_zero: Expr) -> Expr:
    return ex.where(ex.eq(x, 0), at_zero, ex.cast(x > 0, x.dtype))


@pointwise(aten.nan_to_num, promotion=Promotion.SAME_DTYPE, dtypes=REAL_DTYPES, strides=like_first)
def nan_to_num(
    x: Expr, nan: Expr | None, high: Expr | None, low: Expr | None, *, loop: PointwiseBuilder
) -> Expr:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(loop.dtype).max
    finite = ex.where(ex.eq(x, math.inf), largest if high is None else high, x)
    finite = ex.where(ex.eq(x, -math.inf), -largest if low is None else low, finite)
    return ex.where(ex.isnan(x), 0 if nan is None else nan, finite)
