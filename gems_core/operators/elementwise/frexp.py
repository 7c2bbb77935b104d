"""Splitting a float into its mantissa and its exponent, which is an integer."""

from __future__ import annotations

import math

import torch

from gems_core import expression as ex
from gems_core.expression.nodes import mantissa_bits
from gems_core.operators.registry import operator
from gems_core.plugin import Draw, Map, Operand, PointwiseBuilder, output, require, with_forms
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import FLOATS
from gems_core.plugin.strides import preserved
from gems_core.samples import drawn

aten = torch.ops.aten


def _draw(d: Draw) -> Arguments:
    return (drawn.tensor(d),), {}


def _split(x: ex.Expr) -> tuple[ex.Expr, ex.Expr]:
    """As C's ``frexp``, which gives a zero, an infinity or a NaN back with an exponent of 0."""
    limits = torch.finfo(x.dtype)
    # The mantissa lies in [0.5, 1), so its stored exponent is that of 0.5.
    fraction_bits, half_exponent = mantissa_bits(x.dtype), round(-math.log2(limits.tiny))
    size = ex.as_bits(x) & (2 ** (limits.bits - 1) - 1)
    # A subnormal's bits, read as an integer, are its value times a power of two, which no chip flushes.
    is_subnormal = size < 2**fraction_bits
    normal = ex.where(is_subnormal, ex.as_bits(ex.cast(size, x.dtype)), size)
    exponent = (normal >> fraction_bits) - half_exponent
    exponent = ex.where(is_subnormal, exponent - (half_exponent + fraction_bits), exponent)
    mantissa = ex.bitcast((normal & (2**fraction_bits - 1)) | (half_exponent << fraction_bits), x.dtype)
    is_plain = (size > 0) & ((size >> fraction_bits) <= 2 * half_exponent + 2)
    return ex.where(is_plain, ex.copysign(mantissa, x), x), ex.where(is_plain, exponent, 0)


@operator(with_forms(aten.frexp.Tensor), Map, draw=_draw, family="pointwise")
def frexp(source: Operand) -> tuple[Operand, Operand]:
    require(source.dtype in FLOATS, "the operator does not take this dtype")
    loop = PointwiseBuilder(source.shape, source.dtype)
    results = [output(source.shape, dtype, preserved(source)) for dtype in (source.dtype, torch.int32)]
    for out, value in zip(results, _split(loop.operand(source)), strict=True):
        loop.write(out, value)
    loop.solve()
    return results[0], results[1]
