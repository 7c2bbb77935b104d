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
from gems_core.operators.registry import Overload
from gems_core.planning.calls import Call, tensors_of
from gems_core.planning.lowering import describe_call, lower
from gems_core.plugin.lowering import INDEX_DTYPES, IndexRange
from gems_core.plugin.operands import Unsupported

Bounded = tuple[Tensor, int, int]
"""An index, the lowest value that it may hold, and the size of the axis that it addresses."""


def is_capturing(device: torch.device) -> bool:
    """Whether a graph is being captured, which reading a value back from the device would ruin."""
    ask = device.type != "cpu" and getattr(
        torch.get_device_module(device), "is_current_stream_capturing", None
    )
    return bool(ask and ask())


def bounded(ranges: Iterable[IndexRange], tensors: list[Tensor]) -> list[Bounded]:
    def followed(index: Tensor, ignored: int | None) -> Tensor:
        # ``masked_fill`` would start with stock's copy, which a new device may lack.
        return index if ignored is None else index * (index != ignored)

    return [(followed(tensors[slot], ignored), low, high) for slot, low, high, ignored in ranges]


def indices_of(target: Target, call: Call) -> list[Bounded]:
    """The indices of a call that has no plan, as far as its arguments make sense."""
    if not all(map(is_plain, tensors_of(call.args, call.kwargs))):
        return []
    if call.overload.schema.takes_a_subscript:
        return list(_advanced(*call.args[:2]))
    call.read(target.device_type)
    with contextlib.suppress(Unsupported):
        return bounded(lower(target, call.signature, describe_call(call)).lowering.index_ranges, call.tensors)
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
