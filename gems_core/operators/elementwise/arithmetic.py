"""Sums, products and signs."""

from __future__ import annotations

import math

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.elementwise.conventions import (
    SELF_AND_OTHER,
    like_first,
    moderate,
    operands_reversed,
    second_factor,
)
from gems_core.operators.registry import pointwise
from gems_core.plugin import PointwiseBuilder, Promotion, output_dtype, require
from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.promotion import NUMBERS

aten = torch.ops.aten


def multiply_add(x: Expr, y: Expr, z: Expr) -> Expr:
    return ex.fma(x, y, z) if x.dtype.is_floating_point else x * y + z


def _term(x: Expr, loop: PointwiseBuilder) -> Expr:
    """An operand of a sum or a product. A device keeps a host's number in float32, and the CPU rounds it."""
    return x if loop.device_type == "cpu" or loop.number(x) is None else loop.unrounded(x)


@pointwise(aten.add, promotion=Promotion.ARITHMETIC, dtypes=REAL_DTYPES, host_scalars=SELF_AND_OTHER)
def add(x: Expr, y: Expr, alpha: Expr, *, loop: PointwiseBuilder) -> Expr:
    require(output_dtype(loop.dtype) == torch.bool or loop.own_dtype(alpha) != torch.bool, "alpha is a bool")
    x, y = _term(x, loop), _term(y, loop)
    return x + y if loop.number(alpha) == 1 else multiply_add(alpha, y, x)


@pointwise(aten.sub, promotion=Promotion.ARITHMETIC, dtypes=NUMBERS, host_scalars=SELF_AND_OTHER)
def sub(x: Expr, y: Expr, alpha: Expr, *, loop: PointwiseBuilder) -> Expr:
    require(torch.bool not in map(loop.own_dtype, (x, y, alpha)), "bools cannot be subtracted")
    x, y, factor = _term(x, loop), _term(y, loop), loop.number(alpha)
    return x - y if factor == 1 else multiply_add(loop.parameter(-factor), y, x)


@pointwise(
    aten.rsub,
    promotion=Promotion.ARITHMETIC,
    dtypes=NUMBERS,
    host_scalars=SELF_AND_OTHER,
    strides=operands_reversed,
)
def rsub(x: Expr, y: Expr, alpha: Expr, *, loop: PointwiseBuilder) -> Expr:
    return sub.formula(y, x, alpha, loop=loop)


@pointwise(aten.mul, promotion=Promotion.ARITHMETIC, dtypes=REAL_DTYPES, host_scalars=SELF_AND_OTHER)
def mul(x: Expr, y: Expr, *, loop: PointwiseBuilder) -> Expr:
    return _term(x, loop) * second_factor(y, loop)


@pointwise(aten.neg, promotion=Promotion.SAME_DTYPE, dtypes=NUMBERS)
def neg(x: Expr) -> Expr:
    return -x


@pointwise(aten.abs, promotion=Promotion.SAME_DTYPE, dtypes=NUMBERS)
def abs_(x: Expr) -> Expr:
    return ex.abs(x)


@pointwise(aten.sign, promotion=Promotion.SAME_DTYPE, dtypes=REAL_DTYPES)
def sign(x: Expr) -> Expr:
    return ex.cast(x > 0, x.dtype) - ex.cast(x < 0, x.dtype)


pointwise(aten.sgn, promotion=Promotion.SAME_DTYPE, dtypes=REAL_DTYPES)(sign.formula)


@pointwise(aten.copysign, promotion=Promotion.INT_TO_FLOAT)
def copysign(x: Expr, y: Expr) -> Expr:
    return ex.copysign(x, y)


@pointwise(aten.deg2rad, promotion=Promotion.INT_TO_FLOAT, strides=like_first)
def deg2rad(x: Expr) -> Expr:
    return x * (math.pi / 180)


@pointwise(aten.rad2deg, promotion=Promotion.INT_TO_FLOAT, strides=like_first)
def rad2deg(x: Expr) -> Expr:
    return x * (180 / math.pi)


@pointwise(
    aten.addcmul,
    promotion=Promotion.ARITHMETIC,
    dtypes=NUMBERS,
    examples={"tensor1": moderate, "tensor2": moderate},
)
def addcmul(x: Expr, y: Expr, z: Expr, value: Expr, *, loop: PointwiseBuilder) -> Expr:
    if loop.number(value) == 1:
        return multiply_add(y, z, x)
    return multiply_add(value * y, z, x) if loop.device_type == "cpu" else multiply_add(value, y * z, x)


@pointwise(aten.addcdiv, promotion=Promotion.ARITHMETIC)
def addcdiv(x: Expr, y: Expr, z: Expr, value: Expr, *, loop: PointwiseBuilder) -> Expr:
    require(any(loop.own_dtype(each).is_floating_point for each in (y, z)), "it would divide integers")
    return x + value * y / z if loop.device_type == "cpu" else ex.fma(value, y / z, x)


@pointwise(aten.lerp.Scalar, promotion=Promotion.SAME_DTYPE)
def lerp(start: Expr, end: Expr, weight: Expr, *, loop: PointwiseBuilder) -> Expr:
    # From the nearer end, so that a weight of 1 gives `end` exactly.
    is_near = ex.abs(weight) < 0.5
    back = weight - 1 if loop.device_type == "cpu" else -(1 - weight)  # They differ in the sign of zero.
    return ex.fma(ex.where(is_near, weight, back), end - start, ex.where(is_near, start, end))


lerp_by_tensor = pointwise(aten.lerp.Tensor, promotion=Promotion.SAME_DTYPE)(lerp.formula)
