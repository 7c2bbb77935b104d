"""The primitives that the XPU compiler spells differently, or gets wrong.

Its float comparisons take NaN for equal to itself and -0.0 for non-zero, so these compare bit patterns.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from gems_core.plugin import expression as ex
from gems_core.plugin import formulas

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_BFLOAT16_NAN = 0x7FC0


def _isnan(x: ex.Expr) -> ex.Expr:
    return (ex.as_bits(x) & _MAGNITUDE) > _INFINITY


def _ordered(x: ex.Expr) -> ex.Expr:
    """An integer that orders as the number `x` does, and is the same for both zeros."""
    magnitude = ex.as_bits(x) & _MAGNITUDE
    return ex.where(ex.signbit(x), -magnitude, magnitude)


def _comparison(holds: Callable[[ex.Expr, ex.Expr], ex.Expr]) -> Callable[[ex.Expr, ex.Expr], ex.Expr]:
    return lambda x, y: holds(_ordered(x), _ordered(y)) & ~(_isnan(x) | _isnan(y))


def _flipped(bits: ex.Expr) -> ex.Expr:
    """A float's bits as an integer that orders as it does, and back."""
    return bits ^ ((bits >> 31) & _MAGNITUDE)


def _fold_floats(fold: str, nan_key: int) -> Callable[[ex.Expr, int], ex.Expr]:
    """The extreme of floats, as `fold` of integers. NaN gets `nan_key`, which beats every other."""

    def formula(x: ex.Expr, axis: int) -> ex.Expr:
        keys = ex.where(_isnan(x), nan_key, _flipped(ex.as_bits(x)))
        return ex.bitcast(_flipped(ex.Expr(fold, keys.dtype, [keys], axis)), x.dtype)

    return formula


def _from_bfloat16(x: ex.Expr) -> ex.Expr:
    return ex.bitcast(ex.widen(ex.bitcast(x, torch.int16)) << 16, torch.float32)


def _to_bfloat16(x: ex.Expr) -> ex.Expr:
    bits = ex.as_bits(x)
    to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return ex.bitcast(ex.cast(ex.where(_isnan(x), _BFLOAT16_NAN, to_even), torch.int16), torch.bfloat16)


PRIMITIVES: dict[str, str | Callable[..., ex.Expr]] = {
    # Its libdevice has none of these three.
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "hypot": formulas.hypot,
    # Its own is a quotient of exponentials, which cancels near zero and overflows.
    "tanh": formulas.tanh,
    # It compiles `tl.div_rn` as an ordinary division.
    "div": "libdevice.div_rn({0}, {1})",
    "fast_sin": ex.sin,
    "fast_cos": ex.cos,
    "isnan": _isnan,
    **{f"{name}.float32": _comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "eq.float32": _comparison(ex.eq),
    "ne.float32": lambda x, y: ~ex.eq(x, y),
    "maximum.float32": lambda x, y: ex.where(_isnan(x) | (x > y), x, y),
    "minimum.float32": lambda x, y: ex.where(_isnan(x) | (x < y), x, y),
    # Its extremes of floats start from finite numbers, and its maximum of integers from above the least.
    "fold_max.float32": _fold_floats("fold_max", _MAGNITUDE),
    "fold_min.float32": _fold_floats("fold_min", ~_MAGNITUDE),
    "fold_max": lambda x, axis: ~ex.Expr("fold_min", x.dtype, [~x], axis),
    # Its conversions lose infinities and NaN.
    "cast.bfloat16": _from_bfloat16,
    "cast.float32.bfloat16": _to_bfloat16,
}
