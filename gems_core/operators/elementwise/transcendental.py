"""Exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.registry import INEXACT, pointwise
from gems_core.plugin import Promotion
from gems_core.plugin.pointwise_operators import Pointwise

aten = torch.ops.aten


def _of_primitive(name: str) -> Pointwise:
    @pointwise(getattr(aten, name), promotion=Promotion.INT_TO_FLOAT, tolerance=INEXACT)
    def formula(x: Expr) -> Expr:
        return getattr(ex, name)(x)

    return formula


_NAMES = (
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1",
    "log", "log10", "log1p", "log2", "rsqrt", "sin", "sinh", "tan", "tanh",
)  # fmt: skip
BY_NAME = {name: _of_primitive(name) for name in _NAMES}


@pointwise(aten.atan2, promotion=Promotion.INT_TO_FLOAT, tolerance=INEXACT)
def atan2(y: Expr, x: Expr) -> Expr:
    return ex.atan2(y, x)


@pointwise(aten.angle, promotion=Promotion.INT_TO_FLOAT, dtypes=(torch.float32, torch.float64))
def angle(x: Expr) -> Expr:
    return ex.where(ex.isnan(x), x, ex.where(x < 0, ex.constant(math.pi, x.dtype), 0))


@pointwise(aten.sinc, promotion=Promotion.INT_TO_FLOAT, tolerance=INEXACT)
def sinc(x: Expr) -> Expr:
    return ex.where(ex.eq(x, 0), 1, ex.sin(math.pi * x) / (math.pi * x))


@pointwise(aten.hypot, tolerance=INEXACT)
def hypot(x: Expr, y: Expr) -> Expr:
    return ex.hypot(x, y)


@pointwise(aten.xlogy, promotion=Promotion.INT_TO_FLOAT, tolerance=INEXACT)
def xlogy(x: Expr, y: Expr) -> Expr:
    return ex.where(ex.eq(x, 0) & ~ex.isnan(y), 0, x * ex.log(y))


@pointwise(aten.logaddexp, tolerance=INEXACT)
def logaddexp(x: Expr, y: Expr) -> Expr:
    return ex.where(ex.isinf(x) & ex.eq(x, y), x, ex.maximum(x, y) + ex.log1p(ex.exp(-ex.abs(x - y))))


@pointwise(aten.logaddexp2, tolerance=INEXACT)
def logaddexp2(x: Expr, y: Expr) -> Expr:
    total = ex.fma(ex.log1p(ex.exp2(-ex.abs(x - y))), 1 / math.log(2), ex.maximum(x, y))
    return ex.where(ex.isinf(x) & ex.eq(x, y), x, total)
