"""The negative log-likelihood and mean squared error losses, and their gradients."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from gems_core.operators.normalizing import draw_parameter, read, row_mean
from gems_core.operators.reducing import finite_values, normalization, rows_of
from gems_core.plugin import (
    Draw,
    Map,
    MapBuilder,
    Operand,
    ReduceBuilder,
    call_device,
    declare_index,
    is_contiguous,
    output,
    prefer_stock,
    require,
    with_forms,
)
from gems_core.plugin import expression as ex
from gems_core.plugin.lowering import current
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import require_float
from gems_core.plugin.strides import elementwise_strides
from gems_core.problems.layout import needs_64_bits, offset_dtype

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)


def _draw_nll(d: Draw, rank: int) -> Arguments:
    shape = (*[1] * (rank - len(d.shape)), *d.shape)
    shape = (math.prod(shape[: 1 - rank]), shape[1 - rank] or 1, *shape[len(shape) + 2 - rank :])
    ignored = d.plan.choice((-100, 0))
    target = d.integers(0, shape[1], (shape[0], *shape[2:]))
    target = d.lay_out(target.masked_fill(d.mask(target.shape, 0.2), ignored))
    weight = draw_parameter(d, shape[1:2]) if not d.differentiable and d.chance(0.4) else None
    return (d.lay_out(finite_values(d, shape)), target, weight, d.plan.choice((MEAN, NONE, SUM)), ignored), {}


def _draw_nll_backward(d: Draw, rank: int) -> Arguments:
    (x, target, weight, reduction, ignored), _ = _draw_nll(d, rank)
    grad = d.lay_out(finite_values(d, target.shape if reduction == NONE else ()))
    x = x.contiguous() if rank == 4 else x
    return (grad, x, target, weight, reduction, ignored, draw_parameter(d, ())), {}


def _check_nll(source: Operand, target: Operand, weight: Operand | None, reduction: int, ignored: int) -> int:
    """The axis of the classes."""
    require_float(source.dtype)
    require(reduction in (NONE, MEAN, SUM), "the reduction is not valid")
    axis = min(source.rank - 1, 1)
    classes, samples = source.shape[axis], source.shape[:axis] + source.shape[axis + 1 :]
    require(
        (target.shape, target.dtype) == (samples, torch.int64), "the target is not an int64 for each sample"
    )
    require(
        not weight or (weight.shape, weight.dtype) == ((classes,), source.dtype), "the weight does not fit"
    )
    require(classes and not needs_64_bits(classes), "there are no classes, or too many")
    declare_index(target, classes, ignored=ignored)
    return axis


def _class_of(loop: MapBuilder, target: ex.Expr, classes: int, ignored: int) -> tuple[ex.Expr, ex.Expr]:
    """The class as an int32, and whether it counts. One that is out of range does not."""
    is_ignored = ex.eq(target, loop.scalar(ignored, torch.int64))
    is_valid = (target >= 0) & (target < loop.scalar(classes, torch.int64))
    return ex.cast(target, torch.int32), loop.checked(is_valid & ~is_ignored, is_valid | is_ignored)


def _element(loop: MapBuilder, operand: Operand, axis: int, index: ex.Expr, inside: ex.Expr) -> ex.Expr:
    """Of `operand` at `index` along `axis`. Its other axes are the loop's, if it has any."""
    dtype = offset_dtype(operand.span // operand.dtype.itemsize)
    offset = ex.cast(index, dtype) * loop.scalar(operand.strides[axis], dtype)
    if operand.rank > 1:
        offset += ex.cast(loop.coordinate(operand.strides[:axis] + operand.strides[axis + 1 :]), dtype)
    return ex.widen(loop.load(operand, offset, inside))


def _nll(
    source: Operand, target: Operand, weight: Operand | None, reduction: int, ignored: int
) -> tuple[Operand, Operand]:
    axis = _check_nll(source, target, weight, reduction, ignored)
    if call_device().type == "cuda":
        require(source.rank > 1 or reduction != MEAN, "devices differ on the mean of one ignored sample")
        is_refused = source.rank == 4 and reduction != NONE and current.get().deterministic
        require(not is_refused, "stock has no deterministic kernel")
    keeps_samples = reduction == NONE and source.rank > 1
    out, total_weight = output(target.shape if keeps_samples else (), source.dtype), output((), source.dtype)
    loop = rows_of(target, None)
    index, counts = _class_of(loop, loop.read(target), source.shape[axis], ignored)
    x = _element(loop, source, axis, index, counts)
    share = _element(loop, weight, 0, index, counts) if weight else ex.cast(counts, x.dtype)
    loss = ex.where(counts, -x * share, 0)
    if keeps_samples:
        loop.write(out, loss)
        nothing = MapBuilder(())
        nothing.write(total_weight, ex.constant(0, x.dtype))
        nothing.solve()
    else:
        total, shares = loop.sum(loss), loop.sum(share)
        loop.write_row(out, total / shares if reduction == MEAN else total)
        loop.write_row(total_weight, shares)
    loop.solve()
    return out, total_weight


def _nll_backward(
    grad: Operand,
    source: Operand,
    target: Operand,
    weight: Operand | None,
    reduction: int,
    ignored: int,
    total_weight: Operand,
) -> Operand:
    prefer_stock("stock PyTorch clears the gradient at the speed of memory, and then writes one value a row")
    axis = _check_nll(source, target, weight, reduction, ignored)
    samples = [other for other in range(source.rank) if other != axis]
    require(grad.shape == (target.shape if reduction == NONE else ()), "the gradient is not like the loss")
    require(not total_weight.rank, "the total weight is not a scalar")
    require(grad.dtype == total_weight.dtype == source.dtype, "an operand has another dtype")
    loop = MapBuilder(source.shape)
    index, counts = _class_of(loop, read(loop, target, samples), source.shape[axis], ignored)
    value = -read(loop, grad, samples if reduction == NONE else None)
    value = value / read(loop, total_weight) if reduction == MEAN else value
    value = value * _element(loop, weight, 0, index, counts) if weight else value
    is_target = ex.eq(loop.position(axis), ex.where(counts, index, -1))
    out = loop.write(output(source.shape, source.dtype), ex.where(is_target, value, 0))
    loop.solve()
    return out


_forward = partial(normalization, size=lambda arguments: arguments["target"].elements)
_backward = partial(normalization, problem=Map, size=lambda arguments: arguments["self"].elements)
_nll_gradient = partial(_backward, stock_checks_indices=False)


@_forward(with_forms(aten.nll_loss_forward.default), draw=partial(_draw_nll, rank=2))
def nll_loss_forward(source: Operand, *others: Any) -> tuple[Operand, Operand]:
    require(source.rank in (1, 2), "the input has another rank")
    return _nll(source, *others)


@_forward(with_forms(aten.nll_loss2d_forward.default), draw=partial(_draw_nll, rank=4))
def nll_loss2d_forward(source: Operand, *others: Any) -> tuple[Operand, Operand]:
    require(source.rank == 4, "the input has another rank")
    return _nll(source, *others)


@_nll_gradient(with_forms(aten.nll_loss_backward.default), draw=partial(_draw_nll_backward, rank=2))
def nll_loss_backward(grad: Operand, source: Operand, *others: Any) -> Operand:
    require(source.rank in (1, 2), "the input has another rank")
    return _nll_backward(grad, source, *others)


@_nll_gradient(with_forms(aten.nll_loss2d_backward.default), draw=partial(_draw_nll_backward, rank=4))
def nll_loss2d_backward(grad: Operand, source: Operand, *others: Any) -> Operand:
    require(source.rank == 4, "the input has another rank")
    out = _nll_backward(grad, source, *others)
    require(all(is_contiguous(x.shape, x.strides) for x in (source, out)), "an operand is not contiguous")
    return out


def _draw_mse(d: Draw) -> Arguments:
    return (*(d.lay_out(finite_values(d, d.shape)) for _ in range(2)), d.plan.choice((MEAN, NONE, SUM))), {}


def _draw_mse_backward(d: Draw) -> Arguments:
    (x, target, reduction), _ = _draw_mse(d)
    return (d.lay_out(finite_values(d, d.shape if reduction == NONE else ())), x, target, reduction), {}


def _difference(source: Operand, target: Operand, reduction: int) -> tuple[ReduceBuilder, ex.Expr]:
    require_float(source.dtype)
    require((target.shape, target.dtype) == (source.shape, source.dtype), "the target is not like the input")
    require(reduction in (NONE, MEAN, SUM), "the reduction is not valid")
    loop = rows_of(source, None)
    return loop, read(loop, source) - read(loop, target)


@normalization(with_forms(aten.mse_loss.default), draw=_draw_mse)
def mse_loss(source: Operand, target: Operand, reduction: int) -> Operand:
    loop, error = _difference(source, target, reduction)
    if reduction == NONE:
        strides = elementwise_strides(source.shape, (source, target))
        out = loop.write(output(source.shape, source.dtype, strides), error * error)
    else:
        total = loop.sum(error * error)
        out = loop.write_row(output((), source.dtype), row_mean(loop, total) if reduction == MEAN else total)
    loop.solve()
    return out


@_backward(with_forms(aten.mse_loss_backward.default), draw=_draw_mse_backward)
def mse_loss_backward(grad: Operand, source: Operand, target: Operand, reduction: int) -> Operand:
    loop, error = _difference(source, target, reduction)
    require(grad.dtype == source.dtype, "the gradient has another dtype")
    factor = loop.scalar(2 / loop.length if reduction == MEAN and loop.length else 2.0, error.dtype)
    out = loop.write(output(source.shape, source.dtype), factor * error * read(loop, grad))
    loop.solve()
    return out
