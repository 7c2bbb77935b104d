"""Checking a call's indices on the host, where a bad one is an exception and not a device assert."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gems_core._compat.torch_private import is_plain
from gems_core.backends.target import Target
from gems_core.caller import location
from gems_core.errors import IndexRangeError
from gems_core.operators.lowering import INDEX_DTYPES, IndexRange, Unsupported
from gems_core.operators.registry import Overload
from gems_core.planning.arguments import Args, Kwargs, described, tensors_of
from gems_core.planning.kernels import lower
from gems_core.problems import Copy, Truth

Bounded = tuple[Tensor, int, int]
"""An index, the lowest value that it may hold, and the size of the axis that it addresses."""


def capturing(device: torch.device) -> bool:
    """Whether a graph is being captured, which reading a value back from the device would ruin."""
    if device.type == "cpu":
        return False
    return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())


def bounded(ranges: Iterable[IndexRange], tensors: list[Tensor]) -> list[Bounded]:
    return [(tensors[allowed.slot], allowed.low, allowed.high) for allowed in ranges]


def indices_of(target: Target, overload: Overload, args: Args, kwargs: Kwargs) -> list[Bounded]:
    """The indices of a call that has no plan, as far as its arguments make sense."""
    if overload.operator.problem in (Copy, Truth) or not all(map(is_plain, tensors_of(args, kwargs))):
        return []
    if overload.operator.name in ("index", "index_put"):
        return list(_advanced(args[0], args[1]))
    args = described(overload, args)
    with contextlib.suppress(Unsupported):
        return bounded(lower(target, overload, args, kwargs).lowering.index_ranges, tensors_of(args, kwargs))
    return []


def _advanced(indexed: Tensor, indices: list[Tensor | None]) -> Iterator[Bounded]:
    """Covers what has no lowering: several index tensors, masks among them, and indices on the host."""
    masks = (torch.bool, torch.uint8)
    given = [index for index in indices if index is not None]
    if any(not (index.count_nonzero() if index.dtype in masks else index.numel()) for index in given):
        return  # They broadcast to nothing, so none is followed.
    axis = 0
    for index in indices:
        if index is not None and index.dtype in INDEX_DTYPES and axis < indexed.dim():
            yield index, -indexed.shape[axis], indexed.shape[axis]
        axis += index.dim() if index is not None and index.dtype in masks else 1


def first_fault(overload: Overload, indices: Iterable[Bounded]) -> IndexRangeError | None:
    """The error for an index out of range, if there is one. This waits for the device."""
    for index, low, size in indices:
        for value in torch.stack(torch.aminmax(index)).tolist():
            if not low <= value < size:
                return IndexRangeError(
                    f"{overload.operator.name}: index {value} is out of bounds for an axis of size {size} "
                    f"(allowed: {low} to {size - 1})\n  called from {location()}"
                )
    return None
