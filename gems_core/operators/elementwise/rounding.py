"""Rounding, and stepping from one float to the next."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.registry import pointwise
from gems_core.plugin import PointwiseBuilder, Promotion, require, specialize, word_dtype
from gems_core.plugin.pointwise_operators import Pointwise
from gems_core.plugin.promotion import NUMBERS

aten = torch.ops.aten

_MOST_DECIMALS = 22
"""Past this, a power of ten is not exact in float64."""


def _rounding(function: object, whole: Callable[[Expr], Expr]) -> Pointwise:
    @pointwise(function, promotion=Promotion.SAME_DTYPE, dtypes=NUMBERS)
    def formula(x: Expr) -> Expr:
        return whole(x) if x.dtype.is_floating_point else x

    return formula


ceil = _rounding(aten.ceil, ex.ceil)
floor = _rounding(aten.floor, ex.floor)
trunc = _rounding(aten.trunc, ex.trunc)
round_ = _rounding(aten.round.default, ex.nearbyint)


@pointwise(aten.round.decimals, promotion=Promotion.SAME_DTYPE, examples={"decimals": (2, 0, -1, 3)})
def round_to_decimals(x: Expr, decimals: int, *, loop: PointwiseBuilder) -> Expr:
    require(abs(decimals) <= _MOST_DECIMALS, "there are too many decimals")
    # CUDA rounds each step to the dtype.
    step = loop.rounded if loop.device_type == "cuda" else ex.widen
    scale = step(loop.scalar(10.0 ** specialize(abs(decimals)), x.dtype))
    return ex.nearbyint(step(x / scale)) * scale if decimals < 0 else ex.nearbyint(step(x * scale)) / scale


@pointwise(aten.frac, promotion=Promotion.SAME_DTYPE)
def frac(x: Expr) -> Expr:
    return x - ex.trunc(x)


@pointwise(aten.nextafter)
def nextafter(x: Expr, goal: Expr, *, loop: PointwiseBuilder) -> Expr:
    word = word_dtype(loop.dtype.itemsize)
    bits = ex.widen(ex.bitcast(ex.cast(ex.where(ex.eq(x, 0), ex.copysign(0, goal), x), loop.dtype), word))
    grows = ex.eq(x, 0) | ((x < goal) ^ (x < 0))
    stepped = ex.bitcast(ex.cast(ex.where(grows, bits + 1, bits - 1), word), loop.dtype)
    unmoved = ex.cast(ex.where(ex.isnan(x), x, goal), loop.dtype)
    return ex.where((x < goal) | (x > goal), stepped, unmoved)
