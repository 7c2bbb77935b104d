"""The batch norm that ``F.batch_norm`` calls on CUDA for most float32 and float16 images."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gems_core.operators.batch_norm import (
    Parameters,
    gradients,
    normalize_by_batch,
    normalize_by_running,
    without_empty_axes,
)
from gems_core.operators.memory_formats import has_strides, suggested_strides
from gems_core.operators.normalizing import Results, draw_channels, draw_parameter, statistics_of
from gems_core.operators.reducing import finite_values, normalization
from gems_core.plugin import Draw, Operand, is_contiguous, output, prefer_stock, require
from gems_core.plugin import expression as ex
from gems_core.plugin.operators import Arguments
from gems_core.problems.layout import Shape, needs_64_bits

aten = torch.ops.aten

# Older releases of cuDNN refuse a smaller eps.
_LEAST_EPS = 1e-5
_MOST_SAMPLES = 65535


def _result_strides(source: Operand, eps: float, *vectors: Operand | None) -> Shape:
    """It declines the call if cuDNN might reject it."""
    require(source.dtype != torch.bfloat16 and 2 <= source.rank <= 5, "cuDNN does not take this input")
    require(source.shape[0] <= _MOST_SAMPLES and not needs_64_bits(source.elements), "the input is too large")
    require(source.elements and eps >= _LEAST_EPS, "the input is empty, or eps is too small")
    wanted = source.shape[1:2], ex.opmath(source.dtype)
    fit = all((v.shape, v.dtype) == wanted and is_contiguous(v.shape, v.strides) for v in vectors if v)
    require(fit and source.dtype.is_floating_point, "a parameter or a statistic does not fit")
    strides = suggested_strides(source)
    require(has_strides(source, strides), "the input is not contiguous in its memory format")
    return strides


def _draw(d: Draw) -> Arguments:
    x = draw_channels(d, 3)
    x = x.flatten(4) if x.dim() > 5 else x
    x = x.transpose(0, -1) if len(x) > _MOST_SAMPLES else x
    parameters = [draw_parameter(d, x.shape[1:2], ex.opmath(d.dtype)).contiguous() for _ in range(4)]
    running = (None, None) if d.differentiable else parameters[2:]
    return (x.contiguous(), *parameters[:2], *running, d.differentiable or not d.chance(0.3), 0.1, 1e-5), {}


def _draw_backward(d: Draw) -> Arguments:
    (x, weight, _, *running, _, _, eps), _ = _draw(without_empty_axes(d))
    saved = (each.flatten() for each in statistics_of(x, [0, *range(2, x.dim())], weight.dtype))
    return (
        x,
        finite_values(d, x.shape),
        weight,
        *running,
        *saved,
        eps,
        torch.empty(0, dtype=torch.uint8),
    ), {}


def _reference(x: Tensor, *others: Any) -> Any:
    if x.is_cuda and torch.version.cuda:
        return aten.cudnn_batch_norm(x, *others)
    out, *saved = aten.native_batch_norm(x, *others)
    training = others[4]
    return out, *(each[: None if training else 0] for each in saved), x.new_empty(0, dtype=torch.uint8)


def _backward_reference(x: Tensor, grad: Tensor, *others: Any) -> Any:
    if x.is_cuda and torch.version.cuda:
        return aten.cudnn_batch_norm_backward(x, grad, *others)
    *vectors, eps, _ = others
    return aten.native_batch_norm_backward(grad, x, *vectors, True, eps, [True] * 3)


@normalization(aten.cudnn_batch_norm.default, draw=_draw, reference=_reference)
def cudnn_batch_norm(
    source: Operand,
    weight: Operand,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    p = Parameters(weight, bias, running_mean, running_var)
    require(weight and bias, "the weight or the bias is absent")
    dtype = p.dtype_for(source, training)
    out = output(source.shape, source.dtype, _result_strides(source, eps, *p))
    saved = [output(weight.shape if training else (0,), dtype) for _ in range(2)]
    if training:
        # Only the kernel for channels-last batches has a reserve space, and stock's backward may run next.
        require(is_contiguous(source.shape, source.strides), "cuDNN may keep state for its own backward pass")
        require(source.elements > source.shape[1], "a channel has one value")
        if source.dtype.itemsize == 2 and source.strides[1] % 8:
            prefer_stock("cuDNN is faster on 16-bit planes that are not whole vectors")
        normalize_by_batch(source, p, momentum, eps, out, saved)
    else:
        normalize_by_running(source, p, eps, out)
    return out, *saved, output((0,), torch.uint8)


@normalization(aten.cudnn_batch_norm_backward.default, draw=_draw_backward, reference=_backward_reference)
def cudnn_batch_norm_backward(
    source: Operand,
    grad: Operand,
    weight: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    saved_mean: Operand | None,
    saved_rstd: Operand | None,
    eps: float,
    reserve: Operand,
) -> Results:
    saved = [each for each in (saved_mean, saved_rstd) if each]
    require(weight and reserve and len(saved) == 2, "an operand is absent")
    return gradients(
        grad, source, weight, saved, None, _result_strides(source, eps, weight, *saved), [True] * 3
    )
