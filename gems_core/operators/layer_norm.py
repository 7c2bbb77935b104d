"""Layer norm and RMS norm, which is layer norm with no mean and no bias, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gems_core.operators.normalizing import (
    Results,
    affine,
    draw_affine,
    inverse_std,
    parameter_dtype,
    read,
    read_optional,
    row_mean,
    saved_dtype,
    statistics_of,
    with_layout_of,
)
from gems_core.operators.reducing import finite_values, normalization, row_output
from gems_core.plugin import (
    Draw,
    Operand,
    ReduceBuilder,
    call_device,
    contiguous_strides,
    is_contiguous,
    output,
    require,
)
from gems_core.plugin import expression as ex
from gems_core.plugin.operators import Arguments

aten = torch.ops.aten


def _draw(d: Draw) -> Arguments:
    x = d.lay_out(finite_values(d, d.shape or (1,)))
    normalized = list(x.shape[-1 if d.axis is None and not d.chance(0.3) else d.dim() :])
    return (x, normalized, *draw_affine(d, normalized), 1e-5), {}


def _draw_backward(d: Draw) -> Arguments:
    (x, normalized, weight, bias, _), _ = _draw(d)
    saved = statistics_of(x, range(-len(normalized), 0), saved_dtype(x.device.type, x.dtype))
    mask = [wanted is not None and (d.typical or not d.chance(0.2)) for wanted in (x, weight, bias)]
    mask[0] |= not any(mask)
    return (d.lay_out(finite_values(d, x.shape)), x, normalized, *saved, weight, bias, mask), {}


def _draw_rms(d: Draw) -> Arguments:
    (x, normalized, weight, _, eps), _ = _draw(d)
    return (x, normalized, weight, None if d.chance(0.3) else eps), {}


def _draw_rms_backward(d: Draw) -> Arguments:
    (grad, x, normalized, _, rstd, weight, _, mask), _ = _draw_backward(d)
    rstd = rstd.to(ex.opmath(x.dtype))
    return (grad, x, normalized, rstd, weight, [mask[0] or not mask[1], mask[1]]), {}


def _rows(source: Operand, normalized: Sequence[int]) -> ReduceBuilder:
    first = source.rank - len(normalized)
    is_suffix = normalized and first >= 0 and source.shape[first:] == tuple(normalized)
    require(is_suffix, "normalized_shape is not the end of the input's shape")
    require(all(normalized), "the rows are empty")
    return ReduceBuilder(source.shape, range(first, source.rank))


def _layer_statistics_dtype(
    source: Operand, normalized: Sequence[int], *parameters: Operand | None
) -> torch.dtype:
    device_type = call_device().type
    dtype = parameter_dtype(source, normalized, *parameters, may_be_wider=device_type == "cpu")
    return saved_dtype(device_type, dtype)


@normalization(aten.native_layer_norm.default, draw=_draw)
def native_layer_norm(
    source: Operand, normalized: Sequence[int], weight: Operand | None, bias: Operand | None, eps: float
) -> Results:
    loop, dtype = _rows(source, normalized), _layer_statistics_dtype(source, normalized, weight, bias)
    x = read(loop, source)
    mean, squares = loop.moments(x)
    rstd = inverse_std(loop, row_mean(loop, squares), eps)
    y = affine((x - mean) * rstd, read_optional(loop, weight), read_optional(loop, bias))
    out = loop.write(output(source.shape, source.dtype), y)
    saved = [loop.write_row(row_output(loop, True, dtype), value) for value in (mean, rstd)]
    loop.solve()
    return out, *saved


@normalization(aten._fused_rms_norm.default, draw=_draw_rms, decomposes=True)
def fused_rms_norm(
    source: Operand, normalized: Sequence[int], weight: Operand | None, eps: float | None
) -> Results:
    loop = _rows(source, normalized)
    dtype = ex.opmath(parameter_dtype(source, normalized, weight, may_be_wider=False))
    x = read(loop, source)
    rstd = inverse_std(loop, row_mean(loop, loop.sum(x * x)), torch.finfo(dtype).eps if eps is None else eps)
    out = loop.write(output(source.shape, source.dtype), affine(x * rstd, read_optional(loop, weight), None))
    saved = loop.write_row(row_output(loop, True, dtype), rstd)
    loop.solve()
    return out, saved


@normalization(aten.native_layer_norm_backward.default, draw=_draw_backward)
def native_layer_norm_backward(
    grad: Operand,
    source: Operand,
    normalized: Sequence[int],
    mean: Operand,
    rstd: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mask: Sequence[bool],
) -> Results:
    dtype = _layer_statistics_dtype(source, normalized, weight, bias)
    require(weight or not bias or bias.dtype == source.dtype, "a lone bias has another dtype")
    return _backward(grad, source, normalized, mean, rstd, dtype, weight, bias, mask)


def _rms_backward_reference(
    grad: torch.Tensor,
    x: torch.Tensor,
    normalized: Sequence[int],
    rstd: torch.Tensor,
    weight: torch.Tensor | None,
    mask: Sequence[bool],
) -> tuple[torch.Tensor | None, ...]:
    """Stock has a kernel only for GPUs."""
    if x.is_cuda:
        return aten._fused_rms_norm_backward(grad, x, normalized, rstd, weight, mask)
    unit, scaled = x * rstd, grad.to(rstd.dtype) * (1 if weight is None else weight)
    grad_input = (scaled - unit * (scaled * unit).mean(tuple(range(-len(normalized), 0)), True)) * rstd
    gradients = grad_input, (grad * unit).sum_to_size(normalized)
    return tuple(each.to(x.dtype) if wanted else None for each, wanted in zip(gradients, mask, strict=True))


@normalization(
    aten._fused_rms_norm_backward.default, draw=_draw_rms_backward, reference=_rms_backward_reference
)
def fused_rms_norm_backward(
    grad: Operand,
    source: Operand,
    normalized: Sequence[int],
    rstd: Operand,
    weight: Operand | None,
    mask: Sequence[bool],
) -> Results:
    dtype = ex.opmath(parameter_dtype(source, normalized, weight, may_be_wider=False))
    return _backward(grad, source, normalized, None, rstd, dtype, weight, None, (*mask, False))[:2]


def _backward(
    grad: Operand,
    source: Operand,
    normalized: Sequence[int],
    mean: Operand | None,
    rstd: Operand,
    saved_as: torch.dtype,
    weight: Operand | None,
    bias: Operand | None,
    mask: Sequence[bool],
) -> Results:
    grad = with_layout_of(source, grad)
    rows = _rows(source, normalized)
    kept_shape = source.shape[: len(rows.kept)]

    def read_saved(loop: ReduceBuilder, saved: Operand) -> ex.Expr:
        fits = saved.elements * rows.length == source.elements and is_contiguous(saved.shape, saved.strides)
        require(fits and saved.dtype == saved_as, "a statistic is not as the forward pass saves it")
        return read(loop, saved.viewed(kept_shape, contiguous_strides(kept_shape)), rows.kept)

    def read_all(loop: ReduceBuilder) -> tuple[ex.Expr, ex.Expr, ex.Expr]:
        x, scale = read(loop, source), read_saved(loop, rstd)
        return (x - read_saved(loop, mean) if mean else x) * scale, read(loop, grad), scale

    results: list[Operand | None] = [None]
    if mask[0]:
        unit, g, scale = values = read_all(rows)
        # Scaled first, or `rstd` would magnify the rounding of a subnormal gradient's mean.
        g = affine(g * scale, read_optional(rows, weight), None)
        along = -row_mean(rows, rows.sum(g * unit))
        level = g - row_mean(rows, rows.sum(g)) if mean else g
        results[0] = rows.write(output(source.shape, source.dtype), ex.fma(unit, along, level))

    shares_the_pass = mask[0] and rows.sums_columns and source.strides[-1] == grad.strides[-1] == 1
    columns = rows if shares_the_pass else ReduceBuilder(source.shape, rows.kept)
    unit, g, _ = values if shares_the_pass else read_all(columns)
    for wanted, parameter, term in zip(mask[1:], (weight, bias), (g * unit, g), strict=True):
        require(parameter or not wanted, "a gradient is wanted for an absent parameter")
        if not (parameter and wanted):
            results.append(None)
        elif shares_the_pass:
            results.append(rows.write_column_sum(output(normalized, parameter.dtype), term))
        else:
            results.append(columns.write_row(row_output(columns, False, parameter.dtype), columns.sum(term)))
    rows.solve()
    if not shares_the_pass:
        columns.solve()
    return tuple(results)
