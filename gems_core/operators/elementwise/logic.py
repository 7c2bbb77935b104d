"""Logic, bit operations and shifts."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.elementwise.conventions import SELF_AND_OTHER
from gems_core.operators.registry import pointwise
from gems_core.plugin import PointwiseBuilder, Promotion
from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.promotion import BITS, INTEGERS

aten = torch.ops.aten


def _connective(name: str, join: Callable[[Expr, Expr], Expr]) -> None:
    @pointwise(getattr(aten, f"bitwise_{name}"), dtypes=BITS)
    def bitwise(x: Expr, y: Expr) -> Expr:
        return join(x, y)

    truths = getattr(aten, f"logical_{name}")

    @pointwise(truths, promotion=Promotion.ALWAYS_BOOL, dtypes=REAL_DTYPES, host_scalars=SELF_AND_OTHER)
    def logical(x: Expr, y: Expr) -> Expr:
        return join(ex.ne(x, 0), ex.ne(y, 0))


_connective("and", operator.and_)
_connective("or", operator.or_)
_connective("xor", operator.xor)


@pointwise(aten.logical_not, promotion=Promotion.ALWAYS_BOOL, dtypes=REAL_DTYPES)
def logical_not(x: Expr) -> Expr:
    return ex.eq(x, 0)


@pointwise(aten.bitwise_not, promotion=Promotion.SAME_DTYPE, dtypes=BITS)
def bitwise_not(x: Expr, *, loop: PointwiseBuilder) -> Expr:
    return ex.eq(x, 0) if loop.dtype == torch.bool else ~x


def _shift(count: Expr, dtype: torch.dtype) -> tuple[Expr, Expr]:
    """Whether `count` is within the dtype's width, and a count that every chip can shift by."""
    fits = (count >= 0) & (count < 8 * dtype.itemsize)
    return fits, ex.where(fits, count, 8 * count.dtype.itemsize - 1)


@pointwise(aten.bitwise_left_shift, dtypes=INTEGERS)
def left_shift(x: Expr, count: Expr, *, loop: PointwiseBuilder) -> Expr:
    fits, count = _shift(count, loop.dtype)
    return ex.where(fits, x << count, 0)


@pointwise(aten.bitwise_right_shift, dtypes=INTEGERS)
def right_shift(x: Expr, count: Expr, *, loop: PointwiseBuilder) -> Expr:
    return x >> _shift(count, loop.dtype)[1]


# Python's << and >> have kernels of their own.
pointwise(aten.__lshift__, dtypes=INTEGERS)(left_shift.formula)
pointwise(aten.__rshift__, dtypes=INTEGERS)(right_shift.formula)
