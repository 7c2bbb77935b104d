"""Fills and ``arange``. PyTorch builds ``full``, ``zeros``, ``ones`` and their like from the fills."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.operators.moves import assign, fill
from gems_core.operators.registry import INEXACT, operator
from gems_core.plugin import (
    Draw,
    HostScalar,
    Map,
    MapBuilder,
    Operand,
    call_device,
    output,
    output_dtype,
    require,
)
from gems_core.plugin.operands import Number, Unsupported, unwrap_host_scalar
from gems_core.plugin.operators import Arguments
from gems_core.samples import drawn

aten = torch.ops.aten
_FLOAT32_MAX = torch.finfo(torch.float32).max
# Stock counts in float64, which agrees with integers up to here.
_COUNTED_EXACTLY = 2**52
_EXACT_IN_16_BITS = 256


def _draw_zero(d: Draw) -> Arguments:
    return (d.lay_out(d.values(d.shape), written=True),), {}


@operator(aten.zero_.default, Map, draw=_draw_zero, family="creation")
def zero_(target: Operand) -> Operand:
    return fill(output(target.shape, target.dtype), 0)


def _draw_fill(d: Draw) -> Arguments:
    return (*_draw_zero(d)[0], drawn.fill_value(d)), {}


@operator(
    (aten.fill_.Scalar, aten.fill_.Tensor), Map, draw=_draw_fill, host_scalars=("value",), family="creation"
)
def fill_(target: Operand, value: Operand | HostScalar | Number) -> Operand:
    out = output(target.shape, target.dtype)
    if isinstance(value, Operand):
        require(not value.rank, "the value is not a scalar")
        return assign(out, value)
    return fill(out, unwrap_host_scalar(value))


def _length(start: Any, end: Any, step: Any) -> int:
    numbers = (start, end, step)
    require(not any(isinstance(number, complex) for number in numbers), "a bound is complex")
    in_range = (abs(n) <= (_FLOAT32_MAX if isinstance(n, float) else _COUNTED_EXACTLY) for n in numbers)
    require(all(in_range), "a bound is not finite, or is too large")
    require(end >= start if step > 0 else step < 0 and end <= start, "the step does not lead to the end")
    if all(isinstance(number, int) for number in numbers):
        return -((start - end) // step)
    steps = (end - start) / step
    require(steps <= _COUNTED_EXACTLY, "the size overflows")
    return math.ceil(steps)


def _arange_size(call: Mapping[str, Any]) -> int:
    try:
        return _length(call.get("start", 0), call["end"], call.get("step", 1))
    except Unsupported:
        return 0


def _draw_arange(d: Draw) -> Arguments:
    dtype = torch.int64 if d.dtype == torch.bool else d.dtype.to_real()
    steps = (1, -1, 3, 0.25, -0.1) if dtype in (torch.float32, torch.float64) else (1, -1, 3)
    start, step = d.plan.choice((0, 7, -40)), d.plan.choice(steps)
    return (start, start + math.prod(d.shape) * step, step), {"dtype": dtype}


@operator(
    (aten.arange.start_step, aten.arange.start, aten.arange.default, aten.arange.start_out, aten.arange.out),
    Map,
    draw=_draw_arange,
    size=_arange_size,
    # These are CUDA's bits. The CPU rounds the first value of each of its vectors, and counts on from there.
    tolerance=INEXACT,
    family="creation",
)
def arange(*numbers: Any, dtype: torch.dtype | None = None, **options: Any) -> Operand:
    require(options.get("layout") in (None, torch.strided), "the layout is not strided")
    require(not options.get("pin_memory"), "the result is to be pinned")
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    length, whole = _length(start, end, step), all(isinstance(number, int) for number in numbers)
    dtype = output_dtype(dtype or (torch.int64 if whole else torch.get_default_dtype()))
    require(dtype != torch.bool, "the result is bool")
    require(whole or dtype.is_floating_point, "releases of PyTorch round such bounds differently")
    if dtype.is_floating_point and dtype.itemsize == 2 and call_device().type == "cpu":
        exact = whole and abs(start) <= _EXACT_IN_16_BITS and abs(end) <= _EXACT_IN_16_BITS
        require(exact, "the CPU rounds a range of 16-bit floats twice")
    loop, wide = MapBuilder((length,)), ex.opmath(dtype)
    first, stride, index = loop.scalar(start, wide), loop.scalar(step, wide), ex.cast(loop.position(0), wide)
    value = ex.fma(stride, index, first) if wide.is_floating_point else stride * index + first
    out = loop.write(output((length,), dtype), value)
    loop.solve()
    return out
