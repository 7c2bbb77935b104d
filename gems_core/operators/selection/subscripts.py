"""A subscript with masks or several index tensors, as picks along axes of the indexed tensor."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gems_core import expression as ex
from gems_core.operators.indexing import size_of_subscript
from gems_core.operators.selection.compacting import READ_BACK_FACTOR, select
from gems_core.plugin import MapBuilder, Operand, declare_index, empty, require
from gems_core.plugin.broadcasting import broadcast_shape, broadcast_size
from gems_core.plugin.lowering import INDEX_DTYPES
from gems_core.problems.layout import Shape, axes_of, contiguous_strides, merged, offset_dtype

Indices = Sequence[Operand | None]

_MASKS = (torch.bool, torch.uint8)
# With slices this long, a position for every element of the mask takes little memory beside them.
_LONG_SLICE = 64


def is_selection(indices: Indices) -> bool:
    """Whether it has a mask, or several index tensors."""
    given = [index for index in indices if index is not None]
    return len(given) > 1 or any(index.dtype in _MASKS for index in given)


def family_of_subscript(call: Mapping[str, Any]) -> str | None:
    return "selection" if is_selection(call["indices"]) else None


def size_of_any_subscript(call: Mapping[str, Any]) -> int:
    """The elements that it picks. A mask is taken to be true throughout."""
    indices, base = call["indices"], call["self"]
    if not is_selection(indices):
        return size_of_subscript(call)
    given = {str(axis): index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in _MASKS for index in given.values()):
        return base.elements // READ_BACK_FACTOR
    sliced = (size for axis, size in enumerate(base.shape) if str(axis) not in given)
    return math.prod(sliced) * broadcast_size(given)


def placed(base: Operand, indices: Indices) -> list[tuple[range, Operand]]:
    """For each tensor among `indices`: the axes of `base` that it covers, and the tensor."""
    found, axis = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in _MASKS
        axes = range(axis, axis := axis + (index.rank if index and is_mask else 1))
        require(axis <= base.rank, "more indices than axes")
        if index is not None:
            require(index.dtype != torch.uint8, "PyTorch warns of a mask of bytes")
            require(axes, "the mask is a scalar")
            require(not is_mask or index.shape == base.shape[axes.start : axis], "the mask has another shape")
            require(all(base.shape[axes.start : axis]), "the indexed axis is empty")
            found.append((axes, index))
    return found


class Pick(NamedTuple):
    indices: Operand
    extent: int
    stride: int
    is_from_mask: bool = False
    """It holds a mask's positions, which are in range."""


class Subscript(NamedTuple):
    """The result's axes are those of the indexed tensor in `before`, then `shape`, then those in `after`."""

    picks: list[Pick]
    shape: Shape
    """What the indices broadcast to."""
    before: list[int]
    after: list[int]

    def spanning(self, values: Shape, picked: Shape) -> Shape:
        """For each of the result's axes, the indexed tensor's among `values` or else one of `picked`."""
        return (*(values[a] for a in self.before), *picked, *(values[a] for a in self.after))

    def offset(self, loop: MapBuilder, unit: int, dtype: torch.dtype) -> tuple[ex.Expr, ex.Expr]:
        """The offset that the indices name, in steps of `unit` elements, and whether all are in range."""
        total, valid = ex.constant(0, dtype), ex.constant(True, torch.bool)
        for pick in self.picks:
            index = loop.read(pick.indices)
            if not pick.is_from_mask:
                index, extent = ex.cast(index, torch.int64), loop.scalar(pick.extent, torch.int64)
                index = ex.where(index < 0, index + extent, index)
                valid = valid & (index >= 0) & (index < extent)
            total = total + ex.cast(index, dtype) * loop.scalar(pick.stride // unit, dtype)
        return total, valid


def resolve(base: Operand, indices: Indices, values_shape: Shape = ()) -> Subscript:
    """The host waits for each mask's count, which it expects to fit the other indices and the values."""
    tensors = placed(base, indices)
    covered = [axis for axes, _ in tensors for axis in axes]
    # Stock moves the indices' axes to the front unless they are neighbours.
    first = covered[0] if covered[-1] - covered[0] < len(covered) else 0
    after = [axis for axis in range(first, base.rank) if axis not in covered]
    lengths = [index.shape[-1] for _, index in tensors if index.dtype != torch.bool and index.rank]
    lengths += values_shape[::-1][len(after) : len(after) + 1]
    picks = []
    for axes, index in tensors:
        strides = base.strides[axes.start : axes.stop]
        if index.dtype == torch.bool:
            guess = next((length for length in lengths if length != 1), index.elements)
            picks += _positions(index, strides, guess, base.elements >= index.elements * _LONG_SLICE)
            lengths.insert(0, picks[-1].indices.elements)
        else:
            picks.append(Pick(index, base.shape[axes.start], strides[0]))
    shape = broadcast_shape(pick.indices for pick in picks)
    for pick in picks:
        require(pick.indices.dtype in INDEX_DTYPES, "the index is not int32 or int64")
        if not pick.is_from_mask and all(shape):
            declare_index(pick.indices, pick.extent, wrap_negative=True)
    return Subscript(picks, shape, list(range(first)), after)


def _positions(mask: Operand, strides: Shape, guess: int, is_early: bool) -> list[Pick]:
    """The mask's true positions. If `is_early`, they are written before the host waits for their count."""
    axes, steps = merged(axes_of(mask.shape, strides), 1), [contiguous_strides(mask.shape)]
    if len(axes) > 1:
        axes = axes_of(mask.shape, strides)
        steps = [tuple(int(a == b) for b in range(mask.rank)) for a in range(mask.rank)]
    selected = select(mask)
    room = mask.elements if is_early else selected.count(guess)
    columns = selected.compact(empty((room, len(axes)), offset_dtype(mask.elements)), *steps)
    count = selected.count(guess) if is_early else room
    vectors = (columns.narrow(1, n, 1).narrow(0, 0, count) for n in range(len(axes)))
    return [
        Pick(vector.viewed((count,), (len(axes),)), axis.size, axis.strides[0], is_from_mask=True)
        for vector, axis in zip(vectors, axes, strict=True)
    ]
