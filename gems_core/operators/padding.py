"""A tensor placed in a larger one: constant padding, and the gradients of slices."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from operator import and_
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.operators.indexing import replaced
from gems_core.operators.memory_formats import suggested_strides
from gems_core.operators.moves import as_words, assign, distance_from, fill, load_placed, word_of
from gems_core.operators.registry import operator
from gems_core.plugin import Draw, Map, MapBuilder, Operand, bits_of, ceil_div, output, require
from gems_core.plugin.lowering import current
from gems_core.plugin.operands import Number
from gems_core.plugin.operators import Arguments
from gems_core.plugin.strides import preserved
from gems_core.problems.layout import Shape
from gems_core.samples import drawn
from gems_core.samples.draw import resized

aten = torch.ops.aten


def _place(out: Operand, source: Operand, corner: dict[int, int], value: Number) -> None:
    """Write `source` from the `corner`'s position on each of these axes, and `value` everywhere else."""
    if not source.elements:
        fill(out, value)
        return
    if current.get().in_pieces:
        for axis, start in corner.items():
            end = start + source.shape[axis]
            fill(out.narrow(axis, 0, start), value)
            fill(out.narrow(axis, end, out.shape[axis] - end), value)
            out = out.narrow(axis, start, source.shape[axis])
        assign(out, source)
        return
    loop, tests = MapBuilder(out.shape), []
    for axis, start in corner.items():
        distance, end = distance_from(loop, out, axis), start + source.shape[axis]
        tests += [distance(start) >= 0] if start else []
        tests += [distance(end) < 0] if end < out.shape[axis] else []
    if not tests:
        assign(out, source)
        return
    inside = functools.reduce(and_, tests)
    element = load_placed(loop, out, as_words(source), corner, inside)
    if bits_of(value, out.dtype):
        element = ex.where(inside, element, word_of(loop, value, out))
    loop.write(as_words(out), element)
    loop.solve()


def _draw_pad(d: Draw) -> Arguments:
    widths: list[int] = []
    for size in reversed(d.shape[d.dim() :]):
        choices = (1, 0, 8, 2, *[-1] * (size > 2 and not d.typical)) if len(widths) < 4 else (0,)
        widths += [d.plan.choice(choices) or int(not size), d.plan.choice(choices)]
    return (drawn.tensor(d), widths, drawn.scalar(d) if d.chance() else 0), {}


@operator(aten.constant_pad_nd.default, Map, draw=_draw_pad, family="layout")
def constant_pad_nd(source: Operand, pad: Sequence[int], value: Number) -> Operand:
    require(len(pad) % 2 == 0 and len(pad) <= 2 * source.rank, "the widths are not a pair for each last axis")
    kept, shape, corner = source, list(source.shape), {}
    for pair in range(len(pad) // 2):
        axis, before, after = source.rank - 1 - pair, pad[2 * pair], pad[2 * pair + 1]
        if before < 0 or after < 0:
            length = shape[axis] + min(before, 0) + min(after, 0)
            require(length >= 0, "more is cropped than there is")
            kept = kept.narrow(axis, max(-before, 0), length)
        shape[axis] += before + after
        if before > 0 or after > 0:
            corner[axis] = max(before, 0)
    if not corner:
        return assign(output(shape, source.dtype, preserved(kept)), kept)
    require(all(shape[source.rank - len(pad) // 2 :]), "a padded axis is empty")
    out = output(shape, source.dtype, suggested_strides(source, tuple(shape)))
    _place(out, kept, corner, value)
    return out


def _input_size(call: Mapping[str, Any]) -> int:
    return math.prod(call["input_sizes"])


def _gradient_of_input(grad: Operand, sizes: Sequence[int], dim: int) -> tuple[Operand, int]:
    require(sizes and all(size >= 0 for size in sizes), "the input is a scalar, or a size is negative")
    out = output(sizes, grad.dtype)
    return out, out.axis(dim)


def _draw_slice_backward(d: Draw) -> Arguments:
    shape, dim = d.shape or (1,), d.dim()
    half = shape[dim] // 2
    start, end = d.plan.choice(((half, 2**63 - 1), (0, half), (1, -1), (-3, shape[dim]), (0, shape[dim])))
    step = d.plan.choice((1, 1, 1, 2, 3))
    length = len(range(shape[dim])[start:end:step])
    return (d.lay_out(d.values(resized(shape, dim, length))), list(shape), dim, start, end, step), {}


@operator(aten.slice_backward.default, Map, draw=_draw_slice_backward, size=_input_size, family="layout")
def slice_backward(grad: Operand, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Operand:
    out, axis = _gradient_of_input(grad, sizes, dim)
    require(step > 0, "the step is not positive")
    size, stride = out.shape[axis], out.strides[axis]
    start, end = (max(bound + size, 0) if bound < 0 else min(bound, size) for bound in (start, end))
    length = ceil_div(max(end - start, 0), step)
    grad = grad.broadcast_to(resized(out.shape, axis, length))
    if step == 1 or length <= 1:
        _place(out, grad, {axis: start}, 0)
    elif size % step == 0:
        # In groups of `step`, the slice is a range of the groups, and one place in each.
        groups = _with_axis_as(out, axis, (size // step, step), (stride * step, stride))
        grad = _with_axis_as(grad, axis, (length, 1), (grad.strides[axis], 0))
        _place(groups, grad, {axis: start // step, axis + 1: start % step}, 0)
    else:
        tail = fill(out, 0).narrow(axis, start, size - start)
        assign(_with_axis_as(tail, axis, (length,), (stride * step,)).narrow(axis, 0, length), grad)
    return out


def _with_axis_as(x: Operand, axis: int, sizes: Shape, strides: Shape) -> Operand:
    return x.viewed(replaced(x.shape, axis, sizes), replaced(x.strides, axis, strides))


def _draw_select_backward(d: Draw) -> Arguments:
    dim = d.dim()
    shape = resized(d.shape, dim, d.shape[dim] or 1) if d.shape else (1,)
    kept = [size for axis, size in enumerate(shape) if axis != dim % len(shape)]
    return (d.lay_out(d.values(kept)), list(shape), dim, d.plan.choice((0, -1, shape[dim] // 2))), {}


@operator(aten.select_backward.default, Map, draw=_draw_select_backward, size=_input_size, family="layout")
def select_backward(grad: Operand, sizes: Sequence[int], dim: int, index: int) -> Operand:
    out, axis = _gradient_of_input(grad, sizes, dim)
    size = out.shape[axis]
    require(-size <= index < size, "the index is out of range")
    grad = grad.broadcast_to(out.shape[:axis] + out.shape[axis + 1 :])
    grad = grad.viewed(resized(out.shape, axis, 1), (*grad.strides[:axis], 0, *grad.strides[axis:]))
    _place(out, grad, {axis: index % size}, 0)
    return out
