"""The checks and the measures of size that the gathers and the scatters share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gems_core.plugin import Operand, require
from gems_core.plugin.lowering import INDEX_DTYPES
from gems_core.problems.layout import Shape
from gems_core.symbolic import specialize


def single_index(indexed: Operand, indices: Sequence[Operand | None]) -> tuple[int, Operand]:
    """The one integer tensor among `indices`, and the axis that it applies to."""
    given = [(axis, picks) for axis, picks in enumerate(indices) if picks is not None]
    require(all(picks.dtype not in (torch.bool, torch.uint8) for _, picks in given), "the index is a mask")
    require(len(given) == 1, "there is not exactly one index tensor")
    require(len(indices) <= indexed.rank, "more indices than axes")
    require(given[0][1].dtype in INDEX_DTYPES, "the index is not int32 or int64")
    require(indexed.shape[given[0][0]] or 0 in given[0][1].shape, "the indexed axis is empty")
    return given[0]


def require_within(index: Operand, other: Operand, except_axis: int | None = None) -> None:
    require(index.rank == other.rank, "the index has another rank")
    fits = (axis == except_axis or size <= other.shape[axis] for axis, size in enumerate(index.shape))
    require(all(fits), "the index is larger than the tensor that it goes with")


def replaced(values: Shape, axis: int, new: Shape) -> Shape:
    return values[:axis] + new + values[axis + 1 :]


def size_of(parameter: str) -> Callable[[Mapping[str, Any]], int]:
    return lambda call: call[parameter].elements


def size_of_slices(call: Mapping[str, Any]) -> int:
    """The elements in the slices of ``self`` that ``index`` picks along ``dim``."""
    indexed, dim = call["self"], specialize(call["dim"])
    extent = indexed.shape[dim] if -indexed.rank <= dim < indexed.rank else 1
    return indexed.elements // (extent or 1) * call["index"].elements


def size_of_subscript(call: Mapping[str, Any]) -> int:
    """`size_of_slices` for the first tensor among ``indices``."""
    for dim, index in enumerate(call["indices"]):
        if index is not None:
            return size_of_slices({"self": call["self"], "dim": dim, "index": index})
    return 0
