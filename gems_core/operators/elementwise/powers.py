"""Powers and roots."""

from __future__ import annotations

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.elementwise.conventions import contiguous
from gems_core.operators.registry import INEXACT, pointwise
from gems_core.plugin import PointwiseBuilder, Promotion, require
from gems_core.plugin.promotion import NUMBERS

aten = torch.ops.aten

_SMALL_EXPONENT_BITS = 4


def _integer_power(base: Expr, exponent: Expr, bits: int) -> Expr:
    """By squaring, once for each of the exponent's low `bits`."""
    power = ex.constant(1, base.dtype)
    for bit in range(bits):
        power, base = ex.where(ex.ne((exponent >> bit) & 1, 0), power * base, power), base * base
    return power


def _power(base: Expr, exponent: Expr, loop: PointwiseBuilder) -> Expr:
    if loop.dtype.is_floating_point:
        return ex.pow(base, exponent)
    power = _integer_power(base, exponent, 8 * loop.dtype.itemsize - loop.dtype.is_signed)
    return ex.where((exponent < 0) & ex.ne(ex.abs(base), 1), 0, power)


@pointwise(
    aten.pow.Tensor_Scalar,
    promotion=Promotion.WITH_SCALARS,
    dtypes=NUMBERS,
    tolerance=INEXACT,
    examples={"exponent": (2, 3, 0, 1, 5, 0.5, -0.5, -1.0, -2.0, 1.5)},
)
def pow_by_number(x: Expr, exponent: Expr, *, loop: PointwiseBuilder) -> Expr:
    number = loop.number(exponent)
    are_whole = not any(loop.own_dtype(each).is_floating_point for each in (x, exponent))
    require(not are_whole or number >= 0, "an integer has no negative power")
    if number == 0 or number == 1:
        return x if number else ex.constant(1, x.dtype)
    if number == 2 or number == 3:
        return x * x if number == 2 else loop.rounded(x * x) * x
    if not loop.dtype.is_floating_point:
        is_small = number < 2**_SMALL_EXPONENT_BITS
        return _integer_power(x, exponent, _SMALL_EXPONENT_BITS) if is_small else _power(x, exponent, loop)
    if number == 0.5 or number == -0.5:
        return ex.sqrt(x) if number > 0 else ex.rsqrt(x)
    if number == -1 or number == -2:
        return 1 / (x if number == -1 else loop.rounded(x * x))
    return ex.pow(x, loop.rounded(exponent))


@pointwise(aten.pow.Tensor_Tensor, dtypes=NUMBERS, tolerance=INEXACT)
def pow_by_tensor(x: Expr, exponent: Expr, *, loop: PointwiseBuilder) -> Expr:
    return _power(x, exponent, loop)


@pointwise(
    aten.pow.Scalar, promotion=Promotion.WITH_SCALARS, dtypes=NUMBERS, tolerance=INEXACT, strides=contiguous
)
def pow_of_number(base: Expr, exponent: Expr, *, loop: PointwiseBuilder) -> Expr:
    return _power(loop.rounded(base), exponent, loop)


# This root is correctly rounded, as CUDA's is. The CPU's is not always.
@pointwise(aten.sqrt, promotion=Promotion.INT_TO_FLOAT, tolerance=1)
def sqrt(x: Expr) -> Expr:
    return ex.sqrt(x)
