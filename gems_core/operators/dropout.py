"""Dropout, and its gradient."""

from __future__ import annotations

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators import sampling
from gems_core.operators.memory_formats import suggested_strides
from gems_core.operators.moves import assign, fill
from gems_core.operators.registry import operator
from gems_core.plugin import (
    Draw,
    Map,
    MapBuilder,
    Operand,
    call_device,
    contiguous_strides,
    gcd,
    output,
    prefer_stock,
    require,
    specialize,
)
from gems_core.plugin.lowering import current
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import require_float
from gems_core.plugin.strides import elementwise_strides, is_dense, preserved
from gems_core.problems.layout import MAX_ALIGNMENT
from gems_core.samples import drawn

aten = torch.ops.aten


def _draw_dropout(d: Draw) -> Arguments:
    p = d.plan.choice((0.1, 0.5) if d.typical else (0.1, 0.1, 0.5, 0.9, 0.0, 1.0))
    return (drawn.tensor(d), p, d.typical or not d.chance(0.1)), {}


@operator(aten.native_dropout.default, Map, draw=_draw_dropout, family="random")
def native_dropout(x: Operand, p: float, train: bool | None) -> tuple[Operand, Operand]:
    require_float(x.dtype)
    require(x.elements, "the results for an empty tensor differ by device")
    require(0 <= p <= 1, "the rate is not between 0 and 1")
    like, multiplies = preserved(x), train is not False and call_device().type == "cpu"
    strides = elementwise_strides(x.shape, [x, x.viewed(x.shape, like)]) if multiplies else like
    out, mask = output(x.shape, x.dtype, strides), output(x.shape, torch.bool, like)
    if train is False:
        return assign(out, x), fill(mask, True)
    if p == 1:
        fill(mask, False)
        return _scale(out, x, mask, 0.0) if multiplies else fill(out, 0), mask

    def write(loop: MapBuilder, unit: Expr, out: Operand, mask: Operand, x: Operand) -> None:
        value = ex.widen(loop.read(x))
        chance = loop.scalar(1 - p, value.dtype)
        is_kept = ex.cast(unit, value.dtype) < chance
        loop.write(out, value * ex.cast(is_kept, value.dtype) * (1 / chance))
        loop.write(mask, is_kept)

    operands = (out, mask, x)
    if not current.get().hardware.stock_philox_threads:
        sampling.sample(operands, like, write)
    elif (vector := _stock_vector_size(x)) == 1:
        sampling.sample(operands, contiguous_strides(x.shape), write)
    else:
        if vector * x.dtype.itemsize < MAX_ALIGNMENT:
            prefer_stock(sampling.BLOCK_FOR_EACH)
        sampling.sample_in_vectors(operands, vector, write)
    return out, mask


def _stock_vector_size(x: Operand) -> int:
    """How many neighbours a thread of ATen's CUDA kernel takes at a time."""
    return specialize(gcd(x.alignment // x.dtype.itemsize, x.elements)) if is_dense(x) else 1


def _scale(out: Operand, x: Operand, mask: Operand, scale: float) -> Operand:
    loop = MapBuilder(out.shape)
    value = ex.widen(loop.read(x))
    loop.write(out, ex.cast(loop.read(mask), value.dtype) * value * loop.scalar(scale, value.dtype))
    loop.solve()
    return out


def _draw_backward(d: Draw) -> Arguments:
    return (drawn.tensor(d), d.lay_out(d.mask(d.shape, 0.7)), d.plan.choice((1 / 0.9, 2.0, 0.0))), {}


@operator(aten.native_dropout_backward.default, Map, draw=_draw_backward, family="random")
def native_dropout_backward(grad: Operand, mask: Operand, scale: float) -> Operand:
    require_float(grad.dtype)
    require(mask.dtype == torch.bool, "the mask is not bool")
    if call_device().type == "cpu":
        strides = elementwise_strides(grad.shape, [grad, mask])
    else:
        strides = suggested_strides(grad)
    return _scale(output(grad.shape, grad.dtype, strides), grad, mask, scale)
