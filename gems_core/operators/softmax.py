"""Softmax, its logarithm, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from gems_core.expression.nodes import HALVES
from gems_core.operators.reducing import finite_values, normalization, rows_of
from gems_core.plugin import (
    Draw,
    Operand,
    ReduceBuilder,
    call_device,
    gcd,
    is_contiguous,
    output,
    prefer_stock,
    require,
    with_forms,
)
from gems_core.plugin import expression as ex
from gems_core.plugin.lowering import decline_under_autocast
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import require_float
from gems_core.problems.layout import MAX_ALIGNMENT

aten = torch.ops.aten
# Up to these lengths stock is faster on CUDA. The second is for rows of whole, aligned vectors.
_SHORT_ROW, _SHORT_ROW_OF_VECTORS = 160, 8


def _logits(d: Draw) -> torch.Tensor:
    x = finite_values(d, d.shape)
    is_masked = d.dtype.is_floating_point and not d.typical and d.chance(0.3)
    return x.masked_fill(d.mask(d.shape, 0.6), -math.inf) if is_masked else x


def _draw(d: Draw) -> Arguments:
    return (d.lay_out(_logits(d)), d.dim(), False), {}


def _draw_backward(d: Draw, forward: Callable[..., torch.Tensor]) -> Arguments:
    dim = d.dim()
    result = forward(finite_values(d, d.shape).real.float(), dim).to(d.dtype)
    return (d.lay_out(finite_values(d, d.shape)), d.lay_out(result), dim, d.dtype), {}


def _exp_for(dtype: torch.dtype) -> Callable[[ex.Expr], ex.Expr]:
    return ex.fast_exp if dtype in HALVES else ex.exp


def _require_half_to_float(narrow: torch.dtype, wide: torch.dtype) -> None:
    is_taken = (narrow, wide) == (torch.float16, torch.float32) and call_device().type != "cpu"
    require(is_taken, "stock does not convert between these dtypes")


def _result_dtype(source: Operand, half_to_float: bool) -> torch.dtype:
    if half_to_float:
        _require_half_to_float(source.dtype, torch.float32)
    return torch.float32 if half_to_float else source.dtype


def _output(like: Operand, dtype: torch.dtype) -> Operand:
    out = output(like.shape, dtype)
    require(is_contiguous(out.shape, out.strides), "out= is not contiguous, which stock ignores")
    return out


def _rows(x: Operand, dim: int) -> ReduceBuilder:
    loop = rows_of(x, dim)
    is_plain = loop.axes == [x.rank - 1] and is_contiguous(x.shape, x.strides)
    in_vectors = gcd(x.alignment, loop.length * x.dtype.itemsize) == MAX_ALIGNMENT
    short = _SHORT_ROW_OF_VECTORS if in_vectors else _SHORT_ROW
    if is_plain and call_device().type == "cuda" and loop.length <= short:
        prefer_stock("stock PyTorch has a kernel for each length of such short rows")
    return loop


def _forward(source: Operand, dim: int, dtype: torch.dtype, log: bool = False, safe: bool = False) -> Operand:
    require_float(source.dtype)
    loop, exp = (rows_of if safe else _rows)(source, dim), _exp_for(dtype)
    x = ex.cast(loop.read(source), ex.opmath(dtype))
    top, total = loop.sum_of_exponentials(x, exp)
    y = (x - top) - ex.log(total) if log else exp(x - top) * (1 / total)
    out = loop.write(_output(source, dtype), ex.where(ex.eq(top, -math.inf), 0, y) if safe else y)
    loop.solve()
    return out


@normalization(with_forms(aten._softmax.default), draw=_draw)
def softmax(source: Operand, dim: int, half_to_float: bool) -> Operand:
    return _forward(source, dim, _result_dtype(source, half_to_float))


@normalization(with_forms(aten._log_softmax.default), draw=_draw)
def log_softmax(source: Operand, dim: int, half_to_float: bool) -> Operand:
    return _forward(source, dim, _result_dtype(source, half_to_float), log=True)


@normalization(aten._safe_softmax.default, draw=lambda d: (_draw(d)[0][:2], {}))
def safe_softmax(source: Operand, dim: int, dtype: torch.dtype | None) -> Operand:
    if dtype is None and source.dtype in HALVES:
        decline_under_autocast()
    dtype = dtype or source.dtype
    require_float(dtype)
    require(dtype == source.dtype or dtype.itemsize > source.dtype.itemsize, "dtype= would narrow the input")
    return _forward(source, dim, dtype, safe=True)


def _read_backward(
    grad: Operand, result: Operand, dim: int, input_dtype: torch.dtype
) -> tuple[ReduceBuilder, ex.Expr, ex.Expr]:
    require_float(grad.dtype)
    require((grad.shape, grad.dtype) == (result.shape, result.dtype), "the gradient is not like the output")
    if input_dtype != grad.dtype:
        _require_half_to_float(input_dtype, grad.dtype)
    loop = _rows(result, dim)
    # The first to be read orders the axes, and a gradient is often broadcast.
    return loop, ex.widen(loop.read(result)), ex.widen(loop.read(grad))


@normalization(
    with_forms(aten._softmax_backward_data.default), draw=partial(_draw_backward, forward=torch.softmax)
)
def softmax_backward(grad: Operand, result: Operand, dim: int, input_dtype: torch.dtype) -> Operand:
    loop, y, g = _read_backward(grad, result, dim, input_dtype)
    out = loop.write(_output(grad, input_dtype), (g - loop.sum(g * y)) * y)
    loop.solve()
    return out


@normalization(
    with_forms(aten._log_softmax_backward_data.default),
    draw=partial(_draw_backward, forward=torch.log_softmax),
)
def log_softmax_backward(grad: Operand, result: Operand, dim: int, input_dtype: torch.dtype) -> Operand:
    loop, y, g = _read_backward(grad, result, dim, input_dtype)
    out = loop.write(_output(grad, input_dtype), ex.fma(_exp_for(input_dtype)(y), -loop.sum(g), g))
    loop.solve()
    return out
