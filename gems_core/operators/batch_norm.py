"""Batch norm and its gradient. A row is one channel of the whole batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from gems_core.expression.nodes import HALVES
from gems_core.operators.memory_formats import dense_format_strides, suggested_strides
from gems_core.operators.normalizing import (
    Results,
    affine,
    draw_affine,
    draw_channels,
    draw_parameter,
    inverse_std,
    parameter_dtype,
    read,
    read_optional,
    row_mean,
    saved_dtype,
    slope,
    statistics_of,
    with_layout_of,
)
from gems_core.operators.reducing import finite_values, normalization
from gems_core.plugin import (
    Draw,
    MapBuilder,
    Operand,
    ReduceBuilder,
    call_device,
    contiguous_strides,
    empty,
    is_contiguous,
    output,
    require,
)
from gems_core.plugin import expression as ex
from gems_core.plugin.operators import Arguments
from gems_core.plugin.strides import preserved
from gems_core.problems.layout import Shape

aten = torch.ops.aten

_CHANNELS = (1,)


class Parameters(NamedTuple):
    weight: Operand | None
    bias: Operand | None
    running_mean: Operand | None
    running_var: Operand | None

    @property
    def running(self) -> list[Operand]:
        """The running mean and variance, as far as they are given."""
        return [each for each in (self.running_mean, self.running_var) if each]

    def dtype_for(self, source: Operand, training: bool) -> torch.dtype:
        """The dtype that they share. It declines the call if they do not fit `source`."""
        require(source.rank >= 2 and source.elements, "the input has no channels, or is empty")
        require(len(self.running) == 2 or (training and not self.running), "a running statistic is absent")
        return parameter_dtype(source, source.shape[1:2], *self, may_be_wider=True)


def _channel_rows(source: Operand) -> ReduceBuilder:
    return ReduceBuilder(source.shape, [0, *range(2, source.rank)])


def normalize_by_batch(
    source: Operand,
    p: Parameters,
    momentum: float,
    eps: float,
    out: Operand,
    saved: Sequence[Operand],
    updated: Sequence[Operand] = (),
) -> None:
    """Training. `saved` receive the mean and the inverse standard deviation.

    The running statistics change in place, unless `updated` are to receive them.
    """
    require(eps != 0, "devices differ on a variance of zero with no eps")
    loop = _channel_rows(source)
    x = read(loop, source)
    mean, squares = loop.moments(x)
    rstd = inverse_std(loop, row_mean(loop, squares), eps)
    weight, bias = (read_optional(loop, each, _CHANNELS) for each in (p.weight, p.bias))
    loop.write(out, affine(x - mean, affine(rstd, weight, None), bias))
    for each, value in zip(saved, (mean, rstd), strict=True):
        loop.write_row(each, value)
    if p.running:
        new, old, freedom = (loop.scalar(n, x.dtype) for n in (momentum, 1 - momentum, loop.length - 1))
        values = mean, squares / freedom
        for running, result, value in zip(p.running, updated or p.running, values, strict=True):
            require(not running.overlaps_itself(), "a running statistic overlaps itself")
            loop.write_row(result, ex.fma(value, new, read(loop, running, _CHANNELS) * old))
    loop.solve()


def normalize_by_running(
    source: Operand, p: Parameters, eps: float, out: Operand, saved: Sequence[Operand] = ()
) -> None:
    """Evaluation. Each channel's scale is computed first, so that no element needs a root."""
    assert p.running_mean and p.running_var
    channels = MapBuilder(source.shape[1:2])
    rstd = inverse_std(channels, read(channels, p.running_var), eps)
    scale = affine(rstd, read_optional(channels, p.weight), None)
    scales = channels.write(empty(channels.shape, scale.dtype), scale)
    for each, value in zip(saved, (read(channels, p.running_mean), rstd), strict=False):
        channels.write(each, value)
    channels.solve()
    loop = MapBuilder(source.shape)
    centred = read(loop, source) - read(loop, p.running_mean, _CHANNELS)
    bias = read_optional(loop, p.bias, _CHANNELS)
    loop.write(out, affine(centred, read(loop, scales, _CHANNELS), bias))
    loop.solve()


def gradients(
    grad: Operand,
    source: Operand,
    weight: Operand | None,
    statistics: Sequence[Operand],
    eps: float | None,
    strides: Shape,
    mask: Sequence[bool],
) -> Results:
    """`statistics` are the saved ones, or with an `eps`, the running mean and variance."""
    grad = with_layout_of(source, grad)
    require(weight or not any(mask[1:]), "a gradient is wanted for an absent parameter")
    loop = _channel_rows(source)
    x, g = read(loop, source), read(loop, grad)
    mean, spread = (read(loop, each, _CHANNELS) for each in statistics)
    rstd = spread if eps is None else inverse_std(loop, spread, eps)
    product, total = loop.sum(g * (x - mean)), loop.sum(g)
    if eps is None:
        g = ex.fma(x - mean, slope(row_mean(loop, product), rstd), g - row_mean(loop, total))
    scale = affine(rstd, read_optional(loop, weight, _CHANNELS), None)
    results = [loop.write(output(source.shape, source.dtype, strides), g * scale) if mask[0] else None]
    for wanted, value in zip(mask[1:], (product * rstd, total), strict=True):
        results.append(
            loop.write_row(output(weight.shape, weight.dtype), value) if weight and wanted else None
        )
    loop.solve()
    return tuple(results)


def _draw(d: Draw, has_running: bool = False) -> Arguments:
    x = draw_channels(d, 2)
    dtype = torch.float32 if d.dtype in HALVES and not d.chance(0.3) else d.dtype
    has_running |= not d.differentiable and not d.chance(0.2)
    running = [draw_parameter(d, x.shape[1:2], dtype) if has_running else None for _ in range(2)]
    training = not (has_running and d.chance(0.3))
    return (x, *draw_affine(d, x.shape[1:2], dtype), *running, training, 0.1, 1e-5), {}


def _draw_without_running(d: Draw) -> Arguments:
    (x, weight, bias, *_, momentum, eps), _ = _draw(d)
    return (x, weight, bias, True, momentum, eps), {}


def without_empty_axes(d: Draw) -> Draw:
    """Stock's backward pass on the CPU divides by zero for an empty batch, which ends the process."""
    return replace(d, shape=tuple(size or 1 for size in d.shape))


def _draw_backward(d: Draw) -> Arguments:
    (x, _, _, mean, variance, training, _, eps), _ = _draw(without_empty_axes(d))
    weight = draw_parameter(d, x.shape[1:2], None if mean is None else mean.dtype)
    statistics = statistics_of(x, [0, *range(2, x.dim())], saved_dtype(x.device.type, weight.dtype))
    saved = (each.flatten()[: None if training else 0] for each in statistics)
    # For adjacent channels, CUDA returns the parameters' gradients even if they are not wanted.
    is_whole = d.typical or x.stride(1) == 1 or 1 in x.shape or not d.chance(0.4)
    mask = [True] * 3 if is_whole else d.plan.sample([True, False, d.chance()], 3)
    return (d.lay_out(finite_values(d, x.shape)), x, weight, mean, variance, *saved, training, eps, mask), {}


@normalization(aten.native_batch_norm.default, draw=_draw)
@normalization(aten._native_batch_norm_legit.default, draw=lambda d: _draw(d, has_running=True))
def native_batch_norm(
    source: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
    updated: Sequence[Operand] = (),
) -> Results:
    p, device_type = Parameters(weight, bias, running_mean, running_var), call_device().type
    dtype = saved_dtype(device_type, p.dtype_for(source, training))
    if device_type == "cpu":
        are_dense = all(is_contiguous(each.shape, each.strides) for each in p if each)
        strides = (dense_format_strides(source) if are_dense else None) or suggested_strides(source)
    else:
        strides = preserved(source)
    out, saves = output(source.shape, source.dtype, strides), training or device_type != "cpu"
    saved = [output(source.shape[1:2] if saves else (0,), dtype) for _ in range(2)]
    if training:
        normalize_by_batch(source, p, momentum, eps, out, saved, updated)
    else:
        normalize_by_running(source, p, eps, out, saved if saves else ())
    return out, *saved


@normalization(aten._native_batch_norm_legit.no_stats, draw=_draw_without_running)
def batch_norm_without_running(
    source: Operand, weight: Operand | None, bias: Operand | None, training: bool, momentum: float, eps: float
) -> Results:
    return native_batch_norm(source, weight, bias, None, None, training, momentum, eps)


@normalization(aten.native_batch_norm_backward.default, draw=_draw_backward)
def native_batch_norm_backward(
    grad: Operand,
    source: Operand,
    weight: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    saved_mean: Operand | None,
    saved_rstd: Operand | None,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> Results:
    device_type, p = call_device().type, Parameters(weight, None, running_mean, running_var)
    dtype = saved_dtype(device_type, p.dtype_for(source, training))
    saved = [each for each in (saved_mean, saved_rstd) if each and each.dtype == dtype]
    fits = len(saved) == 2 and (not training or all(each.shape == source.shape[1:2] for each in saved))
    require(fits, "a statistic is not as the forward pass saves it")
    statistics = saved if training else p.running
    strides = _gradient_strides(grad, source, training, device_type)
    return gradients(grad, source, weight, statistics, None if training else eps, strides, mask)


def _gradient_strides(grad: Operand, source: Operand, training: bool, device_type: str) -> Shape:
    dense, plain = dense_format_strides(source), contiguous_strides(source.shape)
    if device_type == "cuda":
        return suggested_strides(source) if training and dense else plain
    is_alike = dense and dense_format_strides(grad) and suggested_strides(grad) == suggested_strides(source)
    return dense if dense and is_alike else suggested_strides(source)
