"""``cat`` and ``stack``."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.operators.halves import MAX_WIDTH
from gems_core.operators.memory_formats import in_format, suggested_format
from gems_core.operators.moves import (
    COMMON_DTYPES,
    MOVABLE_DTYPES,
    RARE_DTYPE,
    as_words,
    assign,
    distance_from,
    inner_steps,
    load_placed,
    retyped,
)
from gems_core.operators.registry import operator
from gems_core.plugin import (
    Draw,
    Map,
    MapBuilder,
    Operand,
    call_device,
    is_contiguous,
    output,
    output_dtype,
    prefer_stock,
    require,
    with_forms,
)
from gems_core.plugin.lowering import current
from gems_core.plugin.operators import Arguments
from gems_core.problems.layout import MAX_ALIGNMENT, Shape
from gems_core.samples.draw import resized

aten = torch.ops.aten
# Every element of one Map tests every part, and every part that is copied alone costs a launch.
_MOST_SELECTED = 8
# A part that is copied alone leaves shorter runs of the result half written in the cache.
_LONG_RUN_BYTES = 512
_FIELDS: dict[str, Any] = {"family": "layout", "longest_list": _MOST_SELECTED}


def _result_dtype(parts: Sequence[Operand]) -> torch.dtype:
    dtypes = {part.dtype for part in parts}
    require(dtypes <= (MOVABLE_DTYPES if len(dtypes) == 1 else COMMON_DTYPES), RARE_DTYPE)
    promoted = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    dtype = output_dtype(promoted)
    require(torch.can_cast(promoted, dtype), "out= cannot hold the promoted dtype")
    return dtype


def _result_strides(shape: Shape, parts: Sequence[Operand]) -> Shape:
    formats = {suggested_format(part) for part in parts}
    return in_format(shape, formats.pop() if len(formats) == 1 else torch.contiguous_format)


def _join(out: Operand, parts: Sequence[Operand], axis: int) -> Operand:
    parts = [part for part in parts if part.shape[axis]]
    if not out.elements:
        return out
    target, alike = out, all(part.dtype == out.dtype for part in parts)
    if alike and out.dtype == torch.bool and call_device().type != "cpu":
        # ATen's device kernel moves bytes, whatever they hold.
        target, *parts = (retyped(operand, torch.uint8) for operand in (out, *parts))
    step = inner_steps(out, axis)[axis]
    runs = [part.shape[axis] * step * out.dtype.itemsize for part in parts]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts[:-1]), initial=0))
    has_short_runs = step * out.shape[axis] < out.elements and any(run < _LONG_RUN_BYTES for run in runs)
    selects = has_short_runs and not current.get().in_pieces
    if selects and 1 < len(parts) <= _MOST_SELECTED and out.dtype.itemsize <= MAX_WIDTH:
        if alike:
            target, *parts = map(as_words, (target, *parts))
        _select(target, parts, starts, axis)
        return out
    if len(parts) > _MOST_SELECTED:
        prefer_stock("stock PyTorch copies many parts in one launch")
    elif (
        alike
        and all(map(_is_plain, (out, *parts)))
        and (out.dtype.itemsize >= 4 or not any(run % MAX_ALIGNMENT for run in runs))
    ):
        prefer_stock("stock PyTorch copies these contiguous parts as fast")
    for part, start in zip(parts, starts, strict=True):
        assign(target.narrow(axis, start, part.shape[axis]), part)
    return out


def _is_plain(operand: Operand) -> bool:
    return operand.alignment == MAX_ALIGNMENT and is_contiguous(operand.shape, operand.strides)


def _select(out: Operand, parts: Sequence[Operand], starts: Sequence[int], axis: int) -> None:
    loop = MapBuilder(out.shape)
    cuts = list(map(distance_from(loop, out, axis), starts[1:]))
    insides = [
        cuts[0] < 0,
        *((low >= 0) & (high < 0) for low, high in itertools.pairwise(cuts)),
        cuts[-1] >= 0,
    ]
    value, *others = (
        ex.cast(load_placed(loop, out, part, {axis: start}, inside), out.dtype)
        for part, start, inside in zip(parts, starts, insides, strict=True)
    )
    for cut, other in zip(cuts, others, strict=True):
        value = ex.where(cut < 0, value, other)
    loop.write(out, value)
    loop.solve()


def _draw_parts(d: Draw, shapes: Sequence[Shape]) -> list[torch.Tensor]:
    parts = [d.lay_out(d.values(shape)) for shape in shapes]
    if d.chance(0.2) and not (d.typical or d.differentiable or d.dtype.is_complex):
        parts[-1] = d.lay_out(d.integers(0, 100, shapes[-1]).to(torch.uint8))
    return parts


def _draw_count(d: Draw) -> int:
    return d.plan.choice((2, 2, 3) if d.typical else (2, 2, 3, 1, _MOST_SELECTED + 1))


def _draw_cat(d: Draw) -> Arguments:
    shape, dim, count = d.shape or (1,), d.dim(), _draw_count(d)
    cuts = [shape[dim] * number // count for number in range(count + 1)]
    return (_draw_parts(d, [resized(shape, dim, b - a) for a, b in itertools.pairwise(cuts)]), dim), {}


@operator(with_forms(aten.cat.default), Map, draw=_draw_cat, **_FIELDS)
def cat(tensors: Sequence[Operand], dim: int) -> Operand:
    require(tensors and all(part.rank for part in tensors), "there is no part, or one is a scalar")
    # A part of shape (0,) fits any other.
    parts = [part for part in tensors if part.rank > 1 or part.shape[0]] or tensors
    first, axis = parts[0], parts[0].axis(dim)
    fitting = (
        part.rank == first.rank and resized(part.shape, axis, 0) == resized(first.shape, axis, 0)
        for part in parts
    )
    require(all(fitting), "the parts differ along another axis")
    shape = resized(first.shape, axis, sum(part.shape[axis] for part in parts))
    return _join(output(shape, _result_dtype(tensors), _result_strides(shape, tensors)), parts, axis)


def _draw_stack(d: Draw) -> Arguments:
    dim, count = d.dim() if d.shape else 0, _draw_count(d)
    # A timed call writes about as many elements as were asked for.
    shape = resized(d.shape, 0, -(-d.shape[0] // count)) if d.typical else d.shape
    return (_draw_parts(d, [shape] * count), dim), {}


def _inserted(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis:])


@operator(with_forms(aten.stack.default), Map, draw=_draw_stack, **_FIELDS)
def stack(tensors: Sequence[Operand], dim: int) -> Operand:
    require(tensors and all(part.shape == tensors[0].shape for part in tensors), "the parts differ in shape")
    first = tensors[0]
    axis = first.viewed((*first.shape, 1), (*first.strides, 1)).axis(dim)
    parts = [x.viewed(_inserted(x.shape, axis, 1), _inserted(x.strides, axis, 1)) for x in tensors]
    shape, strides = _inserted(first.shape, axis, len(parts)), None
    if axis == first.rank:
        strides = _result_strides(shape, parts)
    elif not current.get().destinations:
        # ATen concatenates along the axis that is there, and then splits it.
        joined = _result_strides(resized(first.shape, axis, first.shape[axis] * len(parts)), tensors)
        strides = _inserted(joined, axis, joined[axis] * (first.shape[axis] or 1))
    return _join(output(shape, _result_dtype(tensors), strides), parts, axis)
