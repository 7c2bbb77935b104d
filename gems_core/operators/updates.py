"""Building a Scatter problem from checked operands, whichever operator they came from."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from gems_core.expression import opmath
from gems_core.operators.copies import copy
from gems_core.operators.halves import MAX_WIDTH, split_elements
from gems_core.operators.indexing import replaced
from gems_core.operators.moves import fill
from gems_core.plugin import HostScalar, Operand, empty, output, require, scalar_tensor, solve, word_dtype
from gems_core.plugin.lowering import current
from gems_core.plugin.operands import Number, unwrap_host_scalar
from gems_core.plugin.promotion import NUMBERS
from gems_core.problems import Layout, Scatter
from gems_core.problems.layout import Axis, Shape, axes_of, in_memory_order, merged, sizes, strides_of
from gems_core.problems.scatter import Reduction

REDUCTIONS: dict[str, Reduction] = {"prod": "prod", "mean": "mean", "amax": "amax", "amin": "amin"}
_ON_BOOLS: dict[Reduction, Reduction] = {"sum": "amax", "amax": "amax", "prod": "amin", "amin": "amin"}
# A complex mean is a complex division, which mixes the parts and whose bits differ between devices.
COMPLEX_ARITHMETIC = "complex numbers are only assigned or summed"


@dataclass(frozen=True)
class Update:
    """How values meet the destination."""

    reduce: Reduction
    include_self: bool = True
    alpha: Number = 1
    wrap_negative: bool = False
    unique: bool = False
    stock_is_deterministic: bool = False
    """Stock PyTorch gives the same bits on every run, even on a device whose other scatters race."""
    zeroed: bool = False
    """As `Scatter.zeroed`."""


def as_operand(value: Operand | HostScalar | Number, dtype: torch.dtype) -> Operand:
    """A number becomes a tensor of one element."""
    if isinstance(value, Operand):
        return value
    number = unwrap_host_scalar(value)
    require(dtype.is_complex or not isinstance(number, complex), "the value is complex")
    return scalar_tensor(number, dtype)


def updated(base: Operand, strides: Shape | None = None) -> Operand:
    """The tensor to update in place: `base` itself, or a copy of it."""
    out = output(base.shape, base.dtype, strides)
    return out if out is base else copy(out, base)


def apply_update(out: Operand, axis: int, index: Operand, source: Operand, update: Update) -> None:
    """Update `out` along `axis` from `index` and `source`, which have one shape."""
    if not source.elements:
        return
    call = current.get()
    dtype, reduce = _arithmetic(out.dtype, update)
    axes = axes_of(source.shape, out.strides, source.strides, index.strides)
    halved = dtype.itemsize < out.dtype.itemsize
    if halved:
        axes = split_elements(axes, (1, 1, 0))
    along = axes.pop(axis)
    groups = merged(in_memory_order(other for other in axes if other.strides[2]), 3)
    columns = merged(in_memory_order(other for other in axes if not other.strides[2]), 3)
    axes = [*groups, Axis(along.size, (0, *along.strides[1:])), *columns]
    same_value = reduce == "assign" and not source.strides[axis]
    operands = {"out": out, "source": source, "index": index}
    if update.alpha != 1:
        operands["alpha"] = scalar_tensor(update.alpha, opmath(dtype))
    problem = Scatter(
        groups=sizes(groups),
        count=along.size,
        columns=sizes(columns),
        dtype=dtype,
        reduce=reduce,
        out=Layout(strides_of(axes, 0), out.alignment),
        source=Layout(strides_of(axes, 1), source.alignment),
        index=Layout(strides_of(axes, 2), index.alignment),
        index_dtype=index.dtype,
        extent=out.shape[axis],
        stride=along.strides[0] if out.shape[axis] > 1 else 0,
        include_self=update.include_self,
        scaled="alpha" in operands,
        wrap_negative=update.wrap_negative,
        zeroed=update.zeroed,
        unique=update.unique or along.size == 1,
        # Racing writes could leave an element with its two halves from different updates.
        deterministic=not same_value and (call.deterministic or (halved and reduce == "assign")),
    )
    stock_races = None if update.stock_is_deterministic else call.hardware.stock_scatter_races
    if problem.order_shows and not (stock_races and stock_races(problem)):
        problem = replace(problem, deterministic=True)
    solve(problem, **operands)


def occurrences(index: Operand, extent: int) -> Operand:
    """How often each position below `extent` is in the vector `index`."""
    dtype = torch.int32 if index.elements < 2**31 else torch.int64
    counts, one = fill(empty((extent,), dtype), 0), fill(empty((), dtype), 1)
    apply_update(counts, 0, index, one.broadcast_to(index.shape), Update("sum"))
    return counts


def _arithmetic(dtype: torch.dtype, update: Update) -> tuple[torch.dtype, Reduction]:
    """The real dtype and the reduction that give `update` on elements of `dtype`."""
    if update.reduce == "assign":
        return word_dtype(min(dtype.itemsize, MAX_WIDTH)), "assign"
    if dtype == torch.bool:
        require(update.reduce in _ON_BOOLS and update.alpha == 1, "a mean or a scaled sum of bools")
        return torch.uint8, _ON_BOOLS[update.reduce]
    if dtype.is_complex:
        require(update.reduce == "sum", COMPLEX_ARITHMETIC)
        return dtype.to_real(), update.reduce
    require(dtype in NUMBERS, f"no arithmetic on {dtype}")
    return dtype, update.reduce


def flattened(operand: Operand, first: int, count: int) -> Operand:
    """`operand` with `count` axes from `first` as one, copied only if its strides forbid a view."""
    span = slice(first, first + count)
    axes = merged(axes_of(operand.shape[span], operand.strides[span]), 1)
    if len(axes) > 1 and operand.elements:
        return flattened(copy(empty(operand.shape, operand.dtype), operand), first, count)
    shape = (*operand.shape[:first], math.prod(operand.shape[span]), *operand.shape[span.stop :])
    return operand.viewed(shape, (*operand.strides[:first], *axes[0].strides, *operand.strides[span.stop :]))


def spread(index: Operand, shape: Shape, axis: int) -> Operand:
    """The vector `index` laid along `axis` of `shape`."""
    return index.viewed(shape, replaced((0,) * len(shape), axis, index.strides))
