"""Operators that lower to Scatter with an index entry for each slice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gems_core.operators.copies import SEVERAL_PASSES
from gems_core.operators.indexing import replaced, single_index, size_of, size_of_slices
from gems_core.operators.registry import operator
from gems_core.operators.selection.advanced import advanced_index_put
from gems_core.operators.selection.subscripts import family_of_subscript, is_selection, size_of_any_subscript
from gems_core.operators.updates import (
    REDUCTIONS,
    Update,
    apply_update,
    as_operand,
    flattened,
    spread,
    updated,
)
from gems_core.plugin import (
    Draw,
    HostScalar,
    Operand,
    Scatter,
    bits_of,
    declare_index,
    require,
    with_forms,
)
from gems_core.plugin.operands import Number
from gems_core.plugin.operators import Arguments
from gems_core.plugin.strides import preserved
from gems_core.problems.layout import Shape
from gems_core.samples import drawn
from gems_core.samples.draw import resized

aten = torch.ops.aten


def _draw_operands(d: Draw, index_dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    dim = d.dim()
    index = drawn.vector_index(d, dim, dtype=index_dtype)
    return drawn.target(d), dim, index, drawn.terms(d, resized(d.shape, dim, len(index)))


def _draw_index_reduce(d: Draw) -> Arguments:
    return (*_draw_operands(d), d.reduction), {"include_self": d.chance()}


@operator(
    with_forms(aten.index_reduce.default),
    Scatter,
    draw=_draw_index_reduce,
    reductions=tuple(REDUCTIONS),
    nondeterministic_in_stock=tuple(REDUCTIONS),
    size=size_of("source"),
    flags={"unique_indices": None},
)
def index_reduce(
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    reduce: str,
    *,
    include_self: bool,
    unique_indices: bool = False,
) -> Operand:
    require(reduce in REDUCTIONS, "unknown reduction")
    require(source.rank == base.rank, "the source has another rank")
    return _update_slices(
        base, dim, index, source, Update(REDUCTIONS[reduce], include_self, unique=unique_indices)
    )


def _draw_index_add(d: Draw) -> Arguments:
    return _draw_operands(d), {"alpha": 2} if d.dtype != torch.bool and d.chance(0.4) else {}


@operator(
    with_forms(aten.index_add.default),
    Scatter,
    draw=_draw_index_add,
    reductions=("sum",),
    size=size_of("source"),
)
def index_add(base: Operand, dim: int, index: Operand, source: Operand, *, alpha: Number) -> Operand:
    require(source.rank == base.rank, "the source has another rank")
    inexact = base.dtype.is_floating_point or base.dtype.is_complex
    require(inexact or isinstance(alpha, int), "alpha is not an integer")
    require(base.dtype == torch.bool or not isinstance(alpha, bool), "alpha is a bool")
    require(not isinstance(alpha, complex), "alpha is complex")
    bits_of(alpha, base.dtype)  # Stock refuses an alpha that overflows the tensor's dtype.
    return _update_slices(base, dim, index, source, Update("sum", alpha=alpha))


def _draw_index_copy(d: Draw) -> Arguments:
    return _draw_operands(d, torch.int64), {}


@operator(
    with_forms(aten.index_copy.default),
    Scatter,
    draw=_draw_index_copy,
    reductions=("assign",),
    size=size_of("source"),
)
def index_copy(base: Operand, dim: int, index: Operand, source: Operand) -> Operand:
    require(index.dtype == torch.int64, "the index is not int64")
    return _update_slices(base, dim, index, source, Update("assign"))


def _draw_index_fill(d: Draw) -> Arguments:
    dim = d.dim()
    return (
        drawn.target(d),
        dim,
        drawn.vector_index(d, dim, dtype=torch.int64, wrap=not d.differentiable),
        drawn.fill_value(d),
    ), {}


@operator(
    with_forms(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor),
    Scatter,
    draw=_draw_index_fill,
    reductions=("assign",),
    size=size_of_slices,
    host_scalars=("value",),
)
def index_fill(base: Operand, dim: int, index: Operand, value: Operand | HostScalar | Number) -> Operand:
    require(index.dtype == torch.int64, "the index is not int64")
    source = as_operand(value, base.dtype)
    require(not source.rank, "the value is not a scalar")
    source = source.broadcast_to(replaced(base.at_least_1d().shape, base.axis(dim), (index.elements,)))
    return _update_slices(base, dim, index, source, Update("assign", wrap_negative=True), preserved(base))


def _draw_index_put(d: Draw) -> Arguments:
    indices, shape = drawn.subscript(d)
    values = drawn.terms(d, d.plan.choice((shape, shape, shape[-1:], ())))
    return (drawn.target(d), indices, values, d.reduction == "sum"), {}


def _put_size(call: Mapping[str, Any]) -> int:
    is_repaid_sooner = call["accumulate"] and not is_selection(call["indices"])
    return size_of_any_subscript(call) * (SEVERAL_PASSES if is_repaid_sooner else 1)


@operator(
    (*with_forms(aten.index_put.default), aten._index_put_impl_.default),
    Scatter,
    draw=_draw_index_put,
    reductions=("assign", "sum"),
    size=_put_size,
    family_of_call=family_of_subscript,
    host_scalars=("values",),
)
def index_put(
    base: Operand,
    indices: Sequence[Operand | None],
    values: Operand | HostScalar,
    accumulate: bool,
    unsafe: bool = False,
) -> Operand:
    require(getattr(values, "dtype", None) == base.dtype, "the source has another dtype")
    if is_selection(indices):
        return advanced_index_put(base, indices, values, accumulate)
    axis, index = single_index(base, indices)
    source = as_operand(values, base.dtype).broadcast_to(replaced(base.shape, axis, index.shape))
    declare_index(index, base.shape[axis], wrap_negative=True)
    index, source = flattened(index, 0, index.rank), flattened(source, axis, index.rank)
    update = Update("sum" if accumulate else "assign", wrap_negative=True, stock_is_deterministic=accumulate)
    out = updated(base, preserved(base))
    apply_update(out, axis, spread(index, source.shape, axis), source, update)
    return out


def _update_slices(
    base: Operand, dim: int, index: Operand, source: Operand, update: Update, strides: Shape | None = None
) -> Operand:
    axis = base.axis(dim)
    require(index.rank <= 1, "the index is not a vector")
    index, source, shape = index.at_least_1d(), source.at_least_1d(), base.at_least_1d().shape
    require(source.shape == replaced(shape, axis, index.shape), "the source has another shape")
    require(source.dtype == base.dtype, "the source has another dtype")
    declare_index(index, shape[axis], update.wrap_negative)
    out = updated(base, strides)
    apply_update(out.at_least_1d(), axis, spread(index, source.shape, axis), source, update)
    return out
