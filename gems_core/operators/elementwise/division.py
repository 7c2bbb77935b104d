"""Quotients and remainders."""

from __future__ import annotations

from typing import Any

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.expression.nodes import HALVES
from gems_core.operators.elementwise.conventions import SELF_AND_OTHER, is_scalar, moderate, second_factor
from gems_core.operators.registry import pointwise
from gems_core.plugin import Operand, PointwiseBuilder, Promotion, bits_of, require
from gems_core.plugin.lowering import declare_divisor
from gems_core.plugin.promotion import NUMBERS

aten = torch.ops.aten

_FLOOR_DTYPES = NUMBERS.difference(HALVES)


def _divisors(values: torch.Tensor) -> torch.Tensor:
    """For `examples`. The CPU's remainder is NaN where the quotient overflows."""
    if values.is_floating_point():
        return values.masked_fill((values != 0) & (values.abs() < 1e-20), 1)
    return values.masked_fill(values == 0, 1)


_DIVISORS: dict[str, Any] = {"other": _divisors}


def _reciprocal_on_host(y: Expr, loop: PointwiseBuilder) -> Expr | None:
    """What CUDA multiplies by, in place of dividing by a host's number."""
    number = loop.number(y)
    if loop.device_type != "cuda" or number is None:
        return None
    return loop.scalar(1.0 / number, y.dtype) if number else 1 / y


@pointwise((aten.div.Tensor, aten.div.Scalar), promotion=Promotion.INT_TO_FLOAT, host_scalars=SELF_AND_OTHER)
def div(x: Expr, y: Expr, *, loop: PointwiseBuilder) -> Expr:
    reciprocal = _reciprocal_on_host(y, loop)
    return x / second_factor(y, loop) if reciprocal is None else x * reciprocal


def _divide_integers(x: Expr, y: Expr, loop: PointwiseBuilder) -> tuple[Expr, Expr]:
    """The quotient and the remainder, as in C. On a device, a divisor of zero gives any value."""
    divisor = loop.argument(y)
    if isinstance(divisor, Operand):
        require(torch.promote_types(divisor.dtype, loop.dtype) == loop.dtype, "the divisor would be narrowed")
        declare_divisor(divisor)
    else:
        require(bits_of(loop.number(y), loop.dtype), "the divisor is zero")
    # Some chips trap on a divisor of zero, and on the least integer over -1.
    safe = ex.where(ex.eq(y, 0) | ex.eq(y, -1), 1, y)
    quotient = ex.trunc_divide(x, safe)
    return ex.where(ex.eq(y, -1), -x, quotient), x - quotient * safe


def _is_past_floor(rest: Expr, y: Expr) -> Expr:
    """Whether a quotient that was rounded towards zero, leaving `rest`, was rounded up."""
    return ex.ne(rest, 0) & ((rest < 0) ^ (y < 0))


def _trunc_divide(x: Expr, y: Expr, loop: PointwiseBuilder) -> Expr:
    if not loop.dtype.is_floating_point:
        return _divide_integers(x, y, loop)[0]
    if loop.device_type == "cuda" and loop.number(y) is not None:
        return ex.trunc(x * (1 / loop.unrounded(y)))
    is_one_number = loop.number(y) is not None or (loop.device_type == "cpu" and is_scalar(loop.argument(y)))
    return ex.trunc(x / loop.unrounded(y) if is_one_number else loop.rounded(x / y))


@pointwise(aten.floor_divide, dtypes=_FLOOR_DTYPES, host_scalars=SELF_AND_OTHER, examples=_DIVISORS)
def floor_divide(x: Expr, y: Expr, *, loop: PointwiseBuilder) -> Expr:
    require(loop.dtype in _FLOOR_DTYPES, "stock's kernels differ in how they round 16-bit floats here")
    if not loop.dtype.is_floating_point:
        quotient, rest = _divide_integers(x, y, loop)
        return ex.where(_is_past_floor(rest, y), quotient - 1, quotient)
    # As Python does it, so that the quotient agrees with the remainder.
    number, rest = loop.number(y), ex.fmod(x, y)
    multiplies = loop.device_type == "cuda" and number is not None
    require(not multiplies or 1e-30 < abs(number) < 1e30, "the divisor's reciprocal may be out of range")
    quotient = (x - rest) * (1 / y) if multiplies else (x - rest) / y
    quotient = ex.where(_is_past_floor(rest, y), quotient - 1, quotient)
    whole = ex.floor(quotient)
    whole = ex.where(quotient - whole > 0.5, whole + 1, whole)
    return ex.where(ex.eq(y, 0), x / y, ex.where(ex.eq(quotient, 0), ex.copysign(0, x / y), whole))


@pointwise(
    (aten.div.Tensor_mode, aten.div.Scalar_mode),
    dtypes=NUMBERS,
    host_scalars=SELF_AND_OTHER,
    examples=_DIVISORS | {"rounding_mode": ("floor", "trunc")},
)
def div_and_round(x: Expr, y: Expr, mode: str | None, *, loop: PointwiseBuilder) -> Expr:
    if mode is None:
        require(loop.dtype.is_floating_point, "integers are divided with rounding_mode=None")
        return div.formula(x, y, loop=loop)
    require(mode in ("floor", "trunc"), "rounding_mode is not floor or trunc")
    return floor_divide.formula(x, y, loop=loop) if mode == "floor" else _trunc_divide(x, y, loop)


@pointwise(aten.fmod, dtypes=NUMBERS, examples=_DIVISORS | {"self": moderate})
def fmod(x: Expr, y: Expr, *, loop: PointwiseBuilder) -> Expr:
    return ex.fmod(x, y) if loop.dtype.is_floating_point else _divide_integers(x, y, loop)[1]


@pointwise(aten.remainder, dtypes=NUMBERS, examples=_DIVISORS | {"self": moderate})
def remainder(x: Expr, y: Expr, *, loop: PointwiseBuilder) -> Expr:
    rest = fmod.formula(x, y, loop=loop)
    return ex.where(_is_past_floor(rest, y), rest + y, rest)


@pointwise(aten.reciprocal, promotion=Promotion.INT_TO_FLOAT)
def reciprocal(x: Expr) -> Expr:
    return 1 / x
