"""Operators that lower to Copy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gems_core.operators.halves import MAX_WIDTH, TOO_WIDE, split_elements
from gems_core.operators.memory_formats import cat_strides
from gems_core.operators.registry import operator
from gems_core.plugin import (
    Draw,
    HostScalar,
    Operand,
    bits_of,
    call_device,
    output,
    require,
    solve,
    with_forms,
)
from gems_core.plugin.broadcasting import broadcast_shape
from gems_core.plugin.operands import Number, unwrap_host_scalar
from gems_core.plugin.operators import Arguments
from gems_core.plugin.strides import preserved
from gems_core.problems import Copy, Layout
from gems_core.problems.layout import Axis, Shape, axes_of, in_memory_order, merged, sizes, strides_of
from gems_core.samples import drawn

aten = torch.ops.aten
# Stock rolls one axis at a time and sorts to accumulate, so a kernel repays such calls far sooner.
SEVERAL_PASSES = 1024


def copy(
    out: Operand,
    source: Operand,
    shifts: Sequence[int] = (),
    start: int = 0,
    rotation: int = 0,
) -> Operand:
    """Fill `out` from `source`, which has its shape."""
    if not out.elements:
        return out
    axes = axes_of(out.shape, out.strides, source.strides)
    if shifts:
        axes = [replace(axis, shift=shift) for axis, shift in zip(axes, shifts, strict=True)]
    width = source.dtype.itemsize
    if width > MAX_WIDTH:
        axes, width, start, rotation = split_elements(axes, (1, 1)), width // 2, start * 2, rotation * 2
    axes = merged(in_memory_order(axes), 2)
    if rotation and len(axes) == 1:
        axes, rotation = [replace(axes[0], shift=rotation)], 0
    solve(replace(_problem(axes, width, out, source), start=start, rotation=rotation), out=out, source=source)
    return out


def _problem(axes: list[Axis], width: int, out: Operand, source: Operand) -> Copy:
    return Copy(
        shape=sizes(axes),
        width=width,
        out=Layout(strides_of(axes, 0), out.alignment),
        source=Layout(strides_of(axes, 1), source.alignment),
        shifts=tuple(axis.shift for axis in axes),
    )


def _draw_expand_copy(d: Draw) -> Arguments:
    grown = [axis % len(d.shape) for axis in d.dims()] if d.shape else []
    source = [1 if axis in grown else size for axis, size in enumerate(d.shape)]
    sizes = [size if axis in grown or d.chance() else -1 for axis, size in enumerate(d.shape)]
    return (d.lay_out(d.values(source)), [2] * d.chance(0.3) + sizes), {}


def _expanded_size(call: Mapping[str, Any]) -> int:
    return abs(math.prod(call["size"])) * (call["self"].elements if -1 in call["size"] else 1)


@operator(
    (aten.expand_copy.default, aten.expand_copy.out),
    Copy,
    draw=_draw_expand_copy,
    size=_expanded_size,
    probe_dtypes=False,
)
def expand_copy(
    source: Operand,
    size: Sequence[int],
    *,
    implicit: bool,
) -> Operand:
    added = len(size) - source.rank
    require(added >= 0, "fewer sizes than axes")
    shape = [source.shape[axis - added] if s == -1 and axis >= added else s for axis, s in enumerate(size)]
    require(all(s >= 0 for s in shape), "a size is negative")
    return copy(output(shape, source.dtype), source.broadcast_to(shape))


def _draw_roll(d: Draw) -> Arguments:
    dims = [] if not d.shape or (d.axis is None and d.chance(0.2)) else d.dims()
    dims += dims[:1] * d.chance(0.15)
    shifts = [d.plan.choice((1, -1, 0, 3, -16, 37, 2**33 + 5)) for _ in dims or [0]]
    return (drawn.tensor(d), shifts, dims), {}


def _rolled_size(call: Mapping[str, Any]) -> int:
    return call["self"].elements * (SEVERAL_PASSES if len(call["shifts"]) > 1 else 1)


@operator(aten.roll.default, Copy, draw=_draw_roll, size=_rolled_size)
def roll(source: Operand, shifts: Sequence[int], dims: Sequence[int]) -> Operand:
    require(len(shifts) == max(len(dims), 1), "shifts and dims differ in length")
    # ATen cannot unpack a list of SymInts with less, and raises.
    require(all(shift >= -(2**62) for shift in shifts), "a shift is below -2^62")
    if not source.elements:
        return output(source.shape, source.dtype, preserved(source))
    if not dims:
        out = output(source.shape, source.dtype)
        return copy(out, source, rotation=-shifts[0] % source.elements)
    require(source.rank, "a scalar has no axis to roll")
    totals, like = [0] * source.rank, source
    # ATen's CPU kernel is a cat per axis, which keeps channels_last; its device kernel does not.
    concatenates = call_device().type == "cpu"
    for shift, dim in zip(shifts, dims, strict=True):
        axis = source.axis(dim)
        totals[axis] = (totals[axis] - shift) % source.shape[axis]
        if concatenates:
            like = like.viewed(like.shape, cat_strides(like, axis, -shift % source.shape[axis]))
    out = output(source.shape, source.dtype, like.strides if concatenates else None)
    return copy(out, source, shifts=totals)


def _draw_flip(d: Draw) -> Arguments:
    return (drawn.tensor(d), d.dims()), {}


@operator(aten.flip.default, Copy, draw=_draw_flip)
def flip(source: Operand, dims: Sequence[int]) -> Operand:
    flipped = source.axes(dims) if dims else set()
    out = output(source.shape, source.dtype, preserved(source))
    strides = [-stride if axis in flipped else stride for axis, stride in enumerate(source.strides)]
    start = sum(
        (size - 1) * -stride for size, stride in zip(source.shape, strides, strict=True) if stride < 0
    )
    return copy(out, source.viewed(source.shape, strides), start=start)


def _draw_repeat(d: Draw) -> Arguments:
    counts = [1] * len(d.shape)
    for dim in d.dims()[:2] if d.shape else []:
        counts[dim] = d.plan.choice((2, 2, 3))
    if d.typical:  # A timed call writes about as many elements as were asked for.
        d = replace(d, shape=tuple(-(-size // count) for size, count in zip(d.shape, counts, strict=True)))
    return (drawn.tensor(d), [2] * d.chance(0.3) + counts), {}


def _repeated_size(call: Mapping[str, Any]) -> int:
    return call["self"].elements * math.prod(call["repeats"])


@operator(aten.repeat.default, Copy, draw=_draw_repeat, size=_repeated_size, probe_dtypes=False)
def repeat(source: Operand, repeats: Sequence[int]) -> Operand:
    require(len(repeats) >= source.rank, "fewer counts than axes")
    require(all(count >= 0 for count in repeats), "a count is negative")
    source = source.broadcast_to((1,) * (len(repeats) - source.rank) + source.shape)
    out = output([count * size for count, size in zip(repeats, source.shape, strict=True)], source.dtype)
    shape, out_strides, source_strides = [], [], []
    for count, size, out_stride, stride in zip(
        repeats, source.shape, out.strides, source.strides, strict=True
    ):
        shape += [count, size]
        out_strides += [size * out_stride, out_stride]
        source_strides += [0, stride]
    copy(out.viewed(shape, out_strides), source.viewed(shape, source_strides))
    return out


def _draw_masked_fill(d: Draw) -> Arguments:
    shape = [1 if d.chance(0.25) else size for size in d.shape][d.chance(0.25) :]
    return (drawn.target(d), d.lay_out(d.mask(shape, 0.4)), drawn.fill_value(d)), {}


@operator(
    with_forms(aten.masked_fill.Scalar, aten.masked_fill.Tensor),
    Copy,
    draw=_draw_masked_fill,
    reductions=("assign",),
    host_scalars=("value",),
)
def masked_fill(source: Operand, mask: Operand, value: Operand | HostScalar | Number) -> Operand:
    require(mask.dtype == torch.bool, "the mask is not bool")
    require(source.dtype.itemsize <= MAX_WIDTH, TOO_WIDE)
    shape = broadcast_shape((source, mask))
    return fill_where(source.broadcast_to(shape), mask.broadcast_to(shape), value)


def fill_where(
    source: Operand, mask: Operand, value: Operand | HostScalar | Number, strides: Shape | None = None
) -> Operand:
    """The call's result: `value` where `mask` is true, and elsewhere `source`, which has the mask's shape."""
    shape = source.shape
    operands, fill = {"source": source, "mask": mask}, None
    if isinstance(value, Operand):
        require(not value.rank and value.dtype == source.dtype, "the value is not a scalar of the same dtype")
        operands["fill"] = value
    else:
        fill = bits_of(unwrap_host_scalar(value), source.dtype)
    out = output(shape, source.dtype, strides)
    if out.elements:
        axes = merged(in_memory_order(axes_of(shape, out.strides, source.strides, mask.strides)), 3)
        problem = _problem(axes, source.dtype.itemsize, out, source)
        mask_layout = Layout(strides_of(axes, 2), mask.alignment)
        solve(replace(problem, mask=mask_layout, fill=fill), out=out, **operands)
    return out
