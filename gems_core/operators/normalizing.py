"""What layer, RMS, group and batch norm share: their parameters, their formulas and their sample operands."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gems_core.expression.nodes import HALVES
from gems_core.operators.moves import assign
from gems_core.operators.reducing import finite_values
from gems_core.plugin import Draw, MapBuilder, Operand, ReduceBuilder, empty, require
from gems_core.plugin import expression as ex
from gems_core.plugin.promotion import require_float
from gems_core.plugin.strides import preserved

Results = tuple[Operand | None, ...]


def parameter_dtype(
    source: Operand, shape: Sequence[int], *parameters: Operand | None, may_be_wider: bool
) -> torch.dtype:
    """The dtype that the `parameters`, each of `shape`, share: the input's, or float32 if `may_be_wider`."""
    require_float(source.dtype)
    given = [parameter for parameter in parameters if parameter]
    require(all(parameter.shape == tuple(shape) for parameter in given), "a parameter has another shape")
    dtype = (
        ex.opmath(source.dtype) if may_be_wider and given and given[0].dtype != source.dtype else source.dtype
    )
    require(all(parameter.dtype == dtype for parameter in given), "a parameter has another dtype")
    return dtype


def require_like(grad: Operand, source: Operand) -> None:
    require((grad.shape, grad.dtype) == (source.shape, source.dtype), "the gradient is not like the input")


def with_layout_of(source: Operand, grad: Operand) -> Operand:
    """`grad`, copied if its memory runs along another axis. A Reduce would read one element of each line."""
    require_like(grad, source)
    axes = [axis for axis, size in enumerate(source.shape) if size > 1]
    inner = {next((axis for axis in axes if x.strides[axis] == 1), None) for x in (source, grad)}
    if len(inner) == 1 or None in inner or not all(grad.strides[axis] for axis in axes):
        return grad
    return assign(empty(source.shape, source.dtype, preserved(source)), grad)


def read(loop: MapBuilder, operand: Operand, axes: Sequence[int] | None = None) -> ex.Expr:
    """`operand` in its opmath dtype. Its own axes are the loop's `axes`, or else the last ones."""
    if axes is not None:
        strides = dict(zip(axes, operand.strides, strict=True))
        operand = operand.viewed(loop.shape, [strides.get(axis, 0) for axis in range(len(loop.shape))])
    return ex.widen(loop.read(operand))


def read_optional(
    loop: MapBuilder, operand: Operand | None, axes: Sequence[int] | None = None
) -> ex.Expr | None:
    return read(loop, operand, axes) if operand else None


def row_mean(loop: ReduceBuilder, total: ex.Expr) -> ex.Expr:
    return total / loop.scalar(loop.length, total.dtype)


def inverse_std(loop: MapBuilder, variance: ex.Expr, eps: float) -> ex.Expr:
    return 1 / ex.sqrt(variance + loop.scalar(eps, variance.dtype))


def affine(x: ex.Expr, scale: ex.Expr | None, shift: ex.Expr | None) -> ex.Expr:
    if scale is None:
        return x if shift is None else x + shift
    return x * scale if shift is None else ex.fma(x, scale, shift)


def slope(mean_product: ex.Expr, rstd: ex.Expr) -> ex.Expr:
    """What the input's gradient gains for each unit of ``x - mean``, before it is scaled by `rstd`."""
    return -(mean_product * rstd * rstd)


def draw_parameter(d: Draw, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    values = (1 + d.integers(-64, 64, shape) / 128).to(dtype or d.dtype)
    return values if d.typical else d.lay_out(values, written=True)


def draw_affine(d: Draw, shape: Sequence[int], dtype: torch.dtype | None = None) -> list[torch.Tensor | None]:
    """A weight and a bias, of which either may be absent."""
    return [None if not d.typical and d.chance(0.2) else draw_parameter(d, shape, dtype) for _ in range(2)]


def draw_channels(d: Draw, rank: int) -> torch.Tensor:
    """An input of at least `rank` axes, with `Draw.axis` moved to the channels' place."""
    # Stock's batch norm may crash on an empty input.
    shape = (*(size or 1 for size in d.shape), *[1] * (rank - len(d.shape)))
    x = d.lay_out(finite_values(d, shape))
    # A vector of channels would leave each a single value, which no program normalises.
    if d.axis is None or (d.typical and len(d.shape) == 1):
        return x
    return x.movedim(d.axis % max(len(d.shape), 1), 1)


def statistics_of(
    x: torch.Tensor, dims: Sequence[int], dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and rstd that a forward pass would have saved, with `dims` kept."""
    wide = x.real.to(torch.float64 if x.dtype == torch.float64 else torch.float32)
    mean = wide.mean(tuple(dims), keepdim=True)
    rstd = ((wide - mean).square().mean(tuple(dims), keepdim=True) + 1e-5).rsqrt()
    return mean.to(dtype).contiguous(), rstd.to(dtype).contiguous()


def saved_dtype(device_type: str, parameters: torch.dtype) -> torch.dtype:
    """Of the statistics that layer norm and batch norm save."""
    return torch.float32 if device_type != "cpu" and parameters in HALVES else parameters
