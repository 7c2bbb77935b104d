"""The strides of results that follow a memory format, as those of casts, norms and pooling do."""

from __future__ import annotations

import torch

from gems_core.plugin import Operand, require
from gems_core.plugin.strides import channels_last_order, dense_in_order
from gems_core.problems.layout import Shape, contiguous_strides

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def suggested_format(operand: Operand) -> torch.memory_format:
    """ATen's ``suggest_memory_format``."""
    if operand.rank in _CHANNELS_LAST and _looks_channels_last(operand.shape, operand.strides):
        return _CHANNELS_LAST[operand.rank]
    return torch.contiguous_format


def in_format(shape: Shape, memory_format: torch.memory_format | None) -> Shape:
    """The strides of ``empty(shape, memory_format=memory_format)``."""
    if memory_format == torch.contiguous_format:
        return contiguous_strides(shape)
    require(memory_format == _CHANNELS_LAST.get(len(shape)), "the memory format is for another rank")
    return dense_in_order(shape, channels_last_order(len(shape)))


def suggested_strides(source: Operand, shape: Shape | None = None) -> Shape:
    """For `shape`, or else that of `source`, in the memory format that `source` suggests."""
    return in_format(shape or source.shape, suggested_format(source))


def has_strides(source: Operand, strides: Shape) -> bool:
    """Whether `source` has these `strides` on each axis whose size is not one."""
    return all(n == 1 or a == b for n, a, b in zip(source.shape, source.strides, strides, strict=True))


def dense_format_strides(source: Operand) -> Shape | None:
    """The strides of the first memory format in which `source` is contiguous, if there is one."""
    formats = torch.contiguous_format, _CHANNELS_LAST.get(source.rank)
    layouts = (in_format(source.shape, each) for each in formats if each is not None)
    return next((strides for strides in layouts if has_strides(source, strides)), None)


def cat_strides(source: Operand, axis: int, cut: int) -> Shape:
    """The strides that ``cat`` gives the two parts of `source` cut at `cut` along `axis`."""
    lengths = (cut, source.shape[axis] - cut)
    parts = [(*source.shape[:axis], length, *source.shape[axis + 1 :]) for length in lengths]
    if source.rank in _CHANNELS_LAST and all(_looks_channels_last(part, source.strides) for part in parts):
        return dense_in_order(source.shape, channels_last_order(source.rank))
    return contiguous_strides(source.shape)


def _looks_channels_last(shape: Shape, strides: Shape) -> bool:
    if not strides[1] or not all(shape):
        return False
    least = 0
    for axis in channels_last_order(len(shape)):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True
