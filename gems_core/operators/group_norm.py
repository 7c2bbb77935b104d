"""Group norm and its gradient. Both see the input as samples, groups, a group's channels, and the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gems_core.operators.memory_formats import has_strides, suggested_strides
from gems_core.operators.normalizing import (
    Results,
    affine,
    draw_affine,
    draw_channels,
    inverse_std,
    parameter_dtype,
    read,
    require_like,
    row_mean,
    slope,
    statistics_of,
)
from gems_core.operators.reducing import finite_values, normalization, row_output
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
    prefer_stock,
    require,
)
from gems_core.plugin import expression as ex
from gems_core.plugin.operators import Arguments
from gems_core.problems.layout import Shape

aten = torch.ops.aten

_GROUPS, _CHANNELS = (0, 1), (1, 2)


def _draw(d: Draw) -> Arguments:
    x = draw_channels(d, 2).contiguous()
    samples, channels, area = *x.shape[:2], math.prod(x.shape[2:])
    groups = d.plan.choice([*(n for n in (32, 4, 3, 2) if channels % n == 0 and channels * area > n), 1])
    parameters = (None if each is None else each.contiguous() for each in draw_affine(d, (channels,)))
    return (x, *parameters, samples, channels, area, groups, 1e-5), {}


def _draw_backward(d: Draw) -> Arguments:
    (x, weight, _, samples, channels, area, groups, _), _ = _draw(d)
    rows = x.view(samples, groups, channels // groups * area)
    saved = (each.squeeze(2) for each in statistics_of(rows, [2], x.dtype))
    mask = [wanted is not None and (d.typical or not d.chance(0.2)) for wanted in (x, weight, weight)]
    mask[0] |= not any(mask)
    return (finite_values(d, x.shape), x, *saved, weight, samples, channels, area, groups, mask), {}


def _result_strides(source: Operand, sizes: Shape, groups: int, *others: Operand) -> Shape:
    """Some releases of stock demand the same strides of the input and the gradient."""
    is_described = source.rank >= 2 and (*source.shape[:2], math.prod(source.shape[2:])) == sizes
    require(is_described, "N, C and HxW are not the input's")
    require(source.elements, "the input is empty")
    require(groups > 0 and sizes[1] % groups == 0, "the groups do not divide the channels")
    require(sizes[1] * sizes[2] > groups, "a group has one element, and its gradient is only rounding error")
    strides = contiguous_strides(source.shape) if call_device().type == "cuda" else suggested_strides(source)
    are_dense = all(has_strides(each, strides) for each in (source, *others))
    require(are_dense, "an operand is not contiguous in the result's memory format")
    return strides


def _grouped(operand: Operand, groups: int) -> Operand:
    """With two axes in place of the channels', which are a vector's only axis."""
    axis, shape, strides = min(operand.rank - 1, 1), list(operand.shape), list(operand.strides)
    width = shape[axis] // groups
    shape[axis : axis + 1], strides[axis:axis] = (groups, width), [strides[axis] * width]
    return operand.viewed(shape, strides)


def _read_channels(loop: MapBuilder, parameter: Operand | None) -> ex.Expr | None:
    if parameter is None:
        return None
    require(is_contiguous(parameter.shape, parameter.strides), "stock ignores a parameter's stride")
    return read(loop, _grouped(parameter, loop.shape[1]), _CHANNELS)


@normalization(aten.native_group_norm.default, draw=_draw)
def native_group_norm(
    source: Operand,
    weight: Operand | None,
    bias: Operand | None,
    samples: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Results:
    dtype = parameter_dtype(source, (channels,), weight, bias, may_be_wider=call_device().type == "cpu")
    out = output(source.shape, source.dtype, _result_strides(source, (samples, channels, area), groups))
    grouped = _grouped(source, groups)
    loop = ReduceBuilder(grouped.shape, range(2, grouped.rank))
    x = read(loop, grouped)
    mean, squares = loop.moments(x)
    rstd = inverse_std(loop, row_mean(loop, squares), eps)
    y = affine((x - mean) * rstd, _read_channels(loop, weight), _read_channels(loop, bias))
    loop.write(_grouped(out, groups), y)
    saved = [loop.write_row(row_output(loop, False, dtype), value) for value in (mean, rstd)]
    loop.solve()
    return out, *saved


@normalization(aten.native_group_norm_backward.default, draw=_draw_backward)
def native_group_norm_backward(
    grad: Operand,
    source: Operand,
    mean: Operand,
    rstd: Operand,
    weight: Operand | None,
    samples: int,
    channels: int,
    area: int,
    groups: int,
    mask: Sequence[bool],
) -> Results:
    require_like(grad, source)
    if area == 1:
        prefer_stock("the sums for each sample and channel would be as large as the input")
    may_be_wider = call_device().type == "cpu"
    dtype = parameter_dtype(source, (samples, groups), mean, rstd, may_be_wider=may_be_wider)
    require(not weight or (weight.shape, weight.dtype) == ((channels,), dtype), "the weight does not fit")
    require(weight or not any(mask[1:]), "a gradient is wanted for an absent parameter")
    require(all(is_contiguous(each.shape, each.strides) for each in (mean, rstd)), "a statistic is strided")
    strides = _result_strides(source, (samples, channels, area), groups, grad)
    grad_input = output(source.shape, source.dtype, strides) if mask[0] else None
    grad_parameters = [output((channels,), dtype) if wanted else None for wanted in mask[1:]]
    x, g, wide = _grouped(source, groups), _grouped(grad, groups), ex.opmath(dtype)

    planes = ReduceBuilder(x.shape, range(3, x.rank))
    centred, upstream = read(planes, x) - read(planes, mean, _GROUPS), read(planes, g)
    products, sums = (
        planes.write_row(empty(x.shape[:3], wide), planes.sum(term))
        for term in (upstream * centred, upstream)
    )
    planes.solve()

    batch = ReduceBuilder(sums.shape, [0])
    terms = read(batch, products) * read(batch, rstd, _GROUPS), read(batch, sums)
    for out, term in zip(grad_parameters, terms, strict=True):
        if out:
            batch.write_row(_grouped(out, groups), batch.sum(term))
    batch.solve()

    if grad_input:
        group = ReduceBuilder(sums.shape, [2])
        count, scale = group.scalar(group.length * area, wide), _read_channels(group, weight)
        product, level = (
            group.sum(affine(read(group, each), scale, None)) / count for each in (products, sums)
        )
        slopes = group.write_row(empty(mean.shape, wide), slope(product, read(group, rstd, _GROUPS)))
        levels = group.write_row(empty(mean.shape, wide), -level)
        group.solve()

        loop = MapBuilder(x.shape)
        centred = read(loop, x) - read(loop, mean, _GROUPS)
        levelled = affine(read(loop, g), _read_channels(loop, weight), read(loop, levels, _GROUPS))
        value = ex.fma(centred, read(loop, slopes, _GROUPS), levelled) * read(loop, rstd, _GROUPS)
        loop.write(_grouped(grad_input, groups), value)
        loop.solve()
    return grad_input, *grad_parameters
