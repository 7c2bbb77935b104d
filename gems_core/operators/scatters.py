"""Operators that lower to Scatter: the scatter and index families, and index_put."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from gems_core.operators.copies import copy
from gems_core.operators.elements import converted
from gems_core.operators.gathers import replaced, require_within, single_index
from gems_core.operators.lowering import HostScalar, Lowering, Number, Operand, require
from gems_core.operators.strides import preserved
from gems_core.operators.updates import Update, apply_update
from gems_core.problems.layout import Shape, axes_of, merged
from gems_core.problems.scatter import Reduction

_LEGACY_REDUCTIONS: dict[str | None, Reduction] = {None: "assign", "add": "sum", "multiply": "prod"}
_INDEX_REDUCTIONS: dict[str, Reduction] = {"prod": "prod", "mean": "mean", "amax": "amax", "amin": "amin"}
_SCATTER_REDUCTIONS: dict[str, Reduction] = {**_INDEX_REDUCTIONS, "sum": "sum", "max": "amax", "min": "amin"}

Value = Operand | HostScalar | Number


def scatter(
    call: Lowering,
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand | Number,
    *,
    reduce: str | None = None,
    out: Operand | None = None,
) -> Operand:
    require(reduce in _LEGACY_REDUCTIONS, "unknown reduction")
    if not isinstance(source, Operand):
        source = _constant(call, source, base.dtype).broadcast_to(index.shape)
    return _elementwise(call, base, dim, index, source, Update(_LEGACY_REDUCTIONS[reduce]), out)


def scatter_add(
    call: Lowering, base: Operand, dim: int, index: Operand, source: Operand, *, out: Operand | None = None
) -> Operand:
    return _elementwise(call, base, dim, index, source, Update("sum"), out)


def scatter_reduce(
    call: Lowering,
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    reduce: str,
    *,
    include_self: bool = True,
    out: Operand | None = None,
) -> Operand:
    require(reduce in _SCATTER_REDUCTIONS, "unknown reduction")
    return _elementwise(
        call, base, dim, index, source, Update(_SCATTER_REDUCTIONS[reduce], include_self), out
    )


def index_reduce(
    call: Lowering,
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    reduce: str,
    *,
    include_self: bool = True,
    unique_indices: bool = False,
    out: Operand | None = None,
) -> Operand:
    require(reduce in _INDEX_REDUCTIONS, "unknown reduction")
    require(source.rank == base.rank, "the source has another rank")
    update = Update(_INDEX_REDUCTIONS[reduce], include_self, unique=unique_indices)
    return _slices(call, base, dim, index, source, update, out)


def index_add(
    call: Lowering,
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    *,
    alpha: Number = 1,
    out: Operand | None = None,
) -> Operand:
    require(source.rank == base.rank, "the source has another rank")
    inexact = base.dtype.is_floating_point or base.dtype.is_complex
    require(inexact or isinstance(alpha, int), "alpha is not an integer")
    require(base.dtype == torch.bool or not isinstance(alpha, bool), "alpha is a bool")
    require(not isinstance(alpha, complex), "alpha is complex")
    converted(alpha, base.dtype)
    return _slices(call, base, dim, index, source, Update("sum", alpha=alpha), out)


def index_copy(
    call: Lowering, base: Operand, dim: int, index: Operand, source: Operand, *, out: Operand | None = None
) -> Operand:
    require(index.dtype == torch.int64, "the index is not int64")
    return _slices(call, base, dim, index, source, Update("assign"), out)


def index_fill(
    call: Lowering, base: Operand, dim: int, index: Operand, value: Value, *, out: Operand | None = None
) -> Operand:
    require(index.dtype == torch.int64, "the index is not int64")
    source = _constant(call, value, base.dtype)
    require(not source.rank, "the value is not a scalar")
    source = source.broadcast_to(replaced(base.at_least_1d().shape, base.axis(dim), (index.elements,)))
    return _slices(call, base, dim, index, source, Update("assign", wrap_negative=True), out, preserved(base))


def index_put(
    call: Lowering,
    base: Operand,
    indices: Sequence[Operand | None],
    values: Operand | HostScalar,
    accumulate: bool = False,
    unsafe: bool = False,
    *,
    out: Operand | None = None,
) -> Operand:
    axis, index = single_index(base, indices)
    require(values.dtype == base.dtype, "the source has another dtype")
    source = _constant(call, values, base.dtype).broadcast_to(replaced(base.shape, axis, index.shape))
    call.follow(index, base.shape[axis], wrap_negative=True)
    index, source = _flattened(call, index, 0, index.rank), _flattened(call, source, axis, index.rank)
    update = Update("sum" if accumulate else "assign", wrap_negative=True, repeats=accumulate)
    out = _destination(call, base, out, preserved(base))
    apply_update(call, out, axis, _spread(index, source.shape, axis), source, update)
    return out


def _constant(call: Lowering, value: Value, dtype: torch.dtype) -> Operand:
    """`value` as an operand; a scalar becomes a tensor of one element."""
    if isinstance(value, Operand):
        return value
    number = value.value if isinstance(value, HostScalar) else value
    require(dtype.is_complex or not isinstance(number, complex), "the value is complex")
    return call.allocate((), dtype, value=converted(number, dtype)[0].item())


def _flattened(call: Lowering, operand: Operand, first: int, count: int) -> Operand:
    """`operand` with `count` axes from `first` as one, copied only if its strides forbid a view."""
    span = slice(first, first + count)
    axes = merged(axes_of(operand.shape[span], operand.strides[span]), 1)
    if len(axes) > 1 and operand.elements:
        return _flattened(
            call, copy(call, call.allocate(operand.shape, operand.dtype), operand), first, count
        )
    size = operand.viewed(operand.shape[span], operand.strides[span]).elements
    shape = (*operand.shape[:first], size, *operand.shape[span.stop :])
    return operand.viewed(shape, (*operand.strides[:first], *axes[0].strides, *operand.strides[span.stop :]))


def _spread(index: Operand, shape: Shape, axis: int) -> Operand:
    """The vector `index` laid along `axis` of `shape`."""
    return index.viewed(shape, replaced((0,) * len(shape), axis, index.strides))


def _destination(call: Lowering, base: Operand, out: Operand | None, strides: Shape | None = None) -> Operand:
    """The tensor to update in place: `base` itself, or a copy of it."""
    destination = call.output(out, base.shape, base.dtype, strides)
    return destination if out is base else copy(call, destination, base)


def _elementwise(
    call: Lowering,
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    update: Update,
    out: Operand | None,
) -> Operand:
    axis = base.axis(dim)
    require(source.dtype == base.dtype, "the source has another dtype")
    out = _destination(call, base, out)
    if index.elements:
        target, index, source = out.at_least_1d(), index.at_least_1d(), source.at_least_1d()
        require_within(index, target, except_axis=axis)
        require_within(index, source)
        call.follow(index, target.shape[axis], wrap_negative=False)
        apply_update(call, target, axis, index, replace(source, shape=index.shape), update)
    return out


def _slices(
    call: Lowering,
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    update: Update,
    out: Operand | None,
    strides: Shape | None = None,
) -> Operand:
    axis = base.axis(dim)
    require(index.rank <= 1, "the index is not a vector")
    index, source, shape = index.at_least_1d(), source.at_least_1d(), base.at_least_1d().shape
    require(source.shape == replaced(shape, axis, index.shape), "the source has another shape")
    require(source.dtype == base.dtype, "the source has another dtype")
    call.follow(index, shape[axis], update.wrap_negative)
    out = _destination(call, base, out, strides)
    apply_update(call, out.at_least_1d(), axis, _spread(index, source.shape, axis), source, update)
    return out
