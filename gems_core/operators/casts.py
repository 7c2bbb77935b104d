"""Casts and changes of layout within one device."""

from __future__ import annotations

from typing import Any

import torch

from gems_core.operators.memory_formats import in_format
from gems_core.operators.moves import assign, fill
from gems_core.operators.registry import operator
from gems_core.plugin import Copy, Draw, Map, Operand, output, require
from gems_core.plugin.operands import Number
from gems_core.plugin.operators import Arguments
from gems_core.plugin.strides import preserved
from gems_core.samples import drawn

aten = torch.ops.aten
_FIELDS: dict[str, Any] = {"family": "layout", "transfers": True}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_OTHERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def _like(source: Operand, dtype: torch.dtype, memory_format: torch.memory_format | None) -> Operand:
    if memory_format in (None, torch.preserve_format):
        return output(source.shape, dtype, preserved(source))
    return output(source.shape, dtype, in_format(source.shape, memory_format))


def _draw_format(d: Draw) -> torch.memory_format:
    by_rank = {4: [torch.channels_last] * 2, 5: [torch.channels_last_3d] * 2}
    return d.plan.choice([torch.contiguous_format, torch.preserve_format, *by_rank.get(len(d.shape), [])])


def _draw_cast(d: Draw, shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.dtype]:
    """A tensor, and a dtype into which C defines the conversion of its values."""
    choices = _FLOATS[:2] if d.typical else _FLOATS + _OTHERS
    others = [dtype for dtype in choices if dtype != d.dtype]
    dtype = d.dtype if d.dtype.is_complex or d.differentiable or d.chance(0.2) else d.plan.choice(others)
    values = d.values(shape)
    if d.dtype.is_floating_point and dtype in _OTHERS[:-1]:
        values = values.nan_to_num().clamp(-120, 120)
    return d.lay_out(values), dtype


def _draw_to_copy(d: Draw) -> Arguments:
    source, dtype = _draw_cast(d, d.shape)
    return (source,), {"dtype": dtype, "memory_format": _draw_format(d)}


@operator(aten._to_copy.default, Map, draw=_draw_to_copy, **_FIELDS)
def to_copy(
    source: Operand,
    *,
    dtype: torch.dtype | None,
    layout: torch.layout | None,
    memory_format: torch.memory_format | None,
    **transfer_options: Any,
) -> Operand:
    require(layout in (None, torch.strided), "the layout is not strided")
    return assign(_like(source, dtype or source.dtype, memory_format), source)


def _draw_clone(d: Draw) -> Arguments:
    return (drawn.tensor(d),), {"memory_format": _draw_format(d)}


@operator(aten.clone.default, Copy, draw=_draw_clone, **_FIELDS)
def clone(source: Operand, *, memory_format: torch.memory_format | None) -> Operand:
    return assign(_like(source, source.dtype, memory_format), source)


def _draw_copy(d: Draw) -> Arguments:
    source, dtype = _draw_cast(d, tuple(1 if d.chance(0.15) else size for size in d.shape)[d.chance(0.15) :])
    return (d.lay_out(d.integers(1, 100, d.shape).to(dtype), written=True), source), {}


@operator(aten.copy_.default, Map, draw=_draw_copy, **_FIELDS)
def copy_(target: Operand, source: Operand | Number, non_blocking: bool) -> Operand:
    require(isinstance(target, Operand), "the destination is a number")
    out = output(target.shape, target.dtype)
    if isinstance(source, Operand):
        return assign(out, source)
    require(out.dtype.is_complex or not isinstance(source, complex), "the imaginary part would be lost")
    return fill(out, source)
