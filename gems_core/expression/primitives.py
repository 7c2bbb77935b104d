"""The functions that formulas are written in. Each is one primitive, or a few."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from gems_core.expression.nodes import HALVES, Expr, Value, alike, arithmetic, comparison, constant


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The dtype that `dtype` is computed in: itself, or float32 or int32 if it is narrower than those."""
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32


def widen(x: Expr) -> Expr:
    """`x` in its `opmath` dtype. Only `cast`, `bitcast`, `where` and logic on bools take narrower values."""
    return cast(x, opmath(x.dtype))


def cast(x: Value, dtype: torch.dtype) -> Expr:
    """`x` as PyTorch converts it."""
    if not isinstance(x, Expr):
        return constant(x, dtype)
    if x.dtype == dtype:
        return x
    if dtype == torch.bool:
        return ne(widen(x), 0)
    if x.dtype == torch.bool and dtype.is_floating_point:
        return where(x, constant(1, dtype), 0)
    # PyTorch reaches its 16-bit floats through float32, and the narrow integers through wider ones.
    if torch.float32 not in (x.dtype, dtype) and (x.dtype in HALVES or dtype in HALVES):
        single = cast(x, torch.float32)
        # A compiler would join an integer's two roundings into one, which the sum keeps it from.
        return cast(single if x.dtype.is_floating_point or x.dtype.itemsize < 4 else single + 0.0, dtype)
    if x.dtype.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
        x = cast(x, torch.int64 if dtype == torch.uint8 else torch.int32)
    return Expr("cast", dtype, [x])


def bitcast(x: Expr, dtype: torch.dtype) -> Expr:
    """The same bits as another dtype of the same width."""
    return x if x.dtype == dtype else Expr("bitcast", dtype, [x])


def as_bits(x: Expr) -> Expr:
    """A float32 as an int32, or a float64 as an int64."""
    return bitcast(x, torch.int32 if x.dtype.itemsize == 4 else torch.int64)


def where(condition: Expr, x: Value, y: Value) -> Expr:
    """`x` where the bool `condition` holds, and elsewhere `y`."""
    if condition.dtype != torch.bool:
        raise TypeError(f"where needs a bool condition, not {condition.dtype}")
    x, y = alike("where", x, y)
    return x if x is y else Expr("where", x.dtype, [condition, x, y])


def eq(x: Value, y: Value) -> Expr:
    """Whether the values are equal."""
    return comparison("eq", x, y)


def ne(x: Value, y: Value) -> Expr:
    """Whether the values differ, as NaN does from itself."""
    return comparison("ne", x, y)


def isnan(x: Expr) -> Expr:
    """False for every integer."""
    return Expr("isnan", torch.bool, [widen(x)]) if x.dtype.is_floating_point else constant(False, torch.bool)


def isinf(x: Expr) -> Expr:
    """False for every integer."""
    return eq(abs(widen(x)), math.inf) if x.dtype.is_floating_point else constant(False, torch.bool)


def signbit(x: Expr) -> Expr:
    """True for a negative number, and for -0.0."""
    return (as_bits(x) if x.dtype.is_floating_point else x) < 0


def copysign(x: Value, y: Value) -> Expr:
    """The size of the float `x`, with the sign of `y`."""
    x, y = alike("copysign", x, y)
    size = 2 ** (8 * x.dtype.itemsize - 1) - 1
    return bitcast((as_bits(x) & size) | (as_bits(y) & ~size), x.dtype)


def multiple_of(x: Expr, factor: int) -> Expr:
    """The integer `x`, which is a multiple of the constant `factor`, so that a compiler can tell."""
    return x if factor == 1 else trunc_divide(x, factor) * factor


def unsigned_to_float(x: Expr) -> Expr:
    """The float32 that is nearest to the int32 `x`, read as unsigned."""
    return Expr("unsigned_to_float", torch.float32, [x])


def _primitive(op: str, summary: str) -> Callable[..., Expr]:
    def apply(*values: Value) -> Expr:
        return arithmetic(op, *values)

    apply.__name__, apply.__doc__ = op, summary
    return apply


abs = _primitive("abs", "The size of a number.")
maximum = _primitive("maximum", "The larger of two numbers, or NaN if either is.")
minimum = _primitive("minimum", "The smaller of two numbers, or NaN if either is.")
trunc_divide = _primitive("trunc_divide", "The quotient of integers, as in C. The divisor must not be 0.")
trunc_remainder = _primitive("trunc_remainder", "The remainder of integers, with the dividend's sign.")
mulhi = _primitive("mulhi", "The high half of the product of two int32 values, read as unsigned.")
mullo = _primitive("mullo", "The low half of that product, which a chip may compute along with `mulhi`.")
fma = _primitive("fma", "``x * y + z``, rounded once where the chip can. Nothing else is ever fused.")
fast_divide = _primitive("fast_divide", "A quotient within two units in the last place.")
fast_reciprocal = _primitive("fast_reciprocal", "``fast_divide(1, x)``, for x from 2**-126 to 2**126.")
fast_exp = _primitive("fast_exp", "An exponential that is accurate enough for a 16-bit result.")
fast_log = _primitive("fast_log", "CUDA's ``__logf``, whose error is small beside 1 and not beside itself.")
fast_sin = _primitive("fast_sin", "CUDA's ``__sinf``, which is as accurate as `fast_log` within one turn.")
fast_cos = _primitive("fast_cos", "CUDA's ``__cosf``, which is as accurate as `fast_log` within one turn.")
nearbyint = _primitive("nearbyint", "The nearest whole number, and at a tie the even one.")

_AS_IN_C = "As the function of this name in C."
acos = _primitive("acos", _AS_IN_C)
acosh = _primitive("acosh", _AS_IN_C)
asin = _primitive("asin", _AS_IN_C)
asinh = _primitive("asinh", _AS_IN_C)
atan = _primitive("atan", _AS_IN_C)
atan2 = _primitive("atan2", _AS_IN_C)
atanh = _primitive("atanh", _AS_IN_C)
ceil = _primitive("ceil", _AS_IN_C)
cos = _primitive("cos", _AS_IN_C)
cosh = _primitive("cosh", _AS_IN_C)
erf = _primitive("erf", _AS_IN_C)
erfc = _primitive("erfc", _AS_IN_C)
exp = _primitive("exp", _AS_IN_C)
exp2 = _primitive("exp2", _AS_IN_C)
expm1 = _primitive("expm1", _AS_IN_C)
floor = _primitive("floor", _AS_IN_C)
fmod = _primitive("fmod", _AS_IN_C)
hypot = _primitive("hypot", _AS_IN_C)
log = _primitive("log", _AS_IN_C)
log10 = _primitive("log10", _AS_IN_C)
log1p = _primitive("log1p", _AS_IN_C)
log2 = _primitive("log2", _AS_IN_C)
pow = _primitive("pow", _AS_IN_C)
rsqrt = _primitive("rsqrt", "The reciprocal of the square root.")
sin = _primitive("sin", _AS_IN_C)
sinh = _primitive("sinh", _AS_IN_C)
sqrt = _primitive("sqrt", _AS_IN_C)
tan = _primitive("tan", _AS_IN_C)
tanh = _primitive("tanh", _AS_IN_C)
trunc = _primitive("trunc", _AS_IN_C)
