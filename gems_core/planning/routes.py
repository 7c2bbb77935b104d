"""A route says, as plain data, how one call is served or why it is not. The gate's route.h runs the same."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gems_core._compat.torch_private import const_data_ptr
from gems_core.planning.lowering import Slot
from gems_core.planning.recording import CallRecord
from gems_core.plugin import Operand
from gems_core.plugin.lowering import Allocation, IndexRange, ValueCheck
from gems_core.runtime.steps import Step


class Declined(NamedTuple):
    record: CallRecord
    failed_to_compile: bool = False
    is_transfer: bool = False
    """It is none of gems' work, so no policy applies to it and no listener hears of it."""


class Served(NamedTuple):
    record: CallRecord
    device: torch.device
    allocations: tuple[Allocation, ...]
    """They take the slots after the call's tensors so far. The last is the block of scratch, if any."""
    steps: tuple[Step, ...]
    results: tuple[Any, ...]
    """As `Lowered.results`."""
    written: tuple[int, ...]
    bumps_versions: bool
    """Of the written tensors, where PyTorch leaves that to the kernel."""
    spans: tuple[int, ...]
    """The bytes that each of the call's tensors covers; empty if none is written."""
    allows_exact_alias: bool
    """A written tensor may be, element for element, one that is only read."""
    resized: tuple[Operand, ...]
    """Empty ``out=`` tensors, as they must be laid out. Such a route has no steps."""
    index_ranges: tuple[IndexRange, ...]
    value_checks: tuple[ValueCheck, ...]
    random_offset: int
    """How far a call moves its generator on. Unless it is 0, the steps run only once they are `seeded`."""
    has_stock_stream: bool
    differs_under_autocast: bool
    scratch_bytes: int
    can_start_again: bool
    """If memory runs out, no tensor of the caller's has changed yet, and another plan may take over."""
    reads_back: int | None = None
    """The slot whose values the host then reads, to find the route for the rest of the call."""


Route = Served | Declined


def same_route(first: Route, second: Route) -> bool:
    # By their text too, since a NaN among the scalars equals nothing.
    return first == second or repr(first) == repr(second)


class OutOfScratch(Exception):
    """Memory ran out in time for a plan with less scratch to start again."""


def overlaps(route: Served, tensors: list[Tensor]) -> bool:
    """Whether the bytes of a tensor that is written may be shared with another operand's."""
    spans, written = route.spans, set(route.written)
    for slot in written:
        tensors[slot].data_ptr()  # This ends any sharing until written, which is no overlap.
    # In order of address, since a list may hold hundreds of tensors.
    starts = sorted((const_data_ptr(tensors[slot]), slot) for slot, span in enumerate(spans) if span)
    earlier: list[tuple[int, int]] = []
    for start, slot in starts:
        earlier = [(address, other) for address, other in earlier if start < address + spans[other]]
        for address, other in earlier:
            pair = (slot, other) if slot in written else (other, slot)
            if pair[0] in written and (address != start or not _may_alias(route, tensors, *pair)):
                return True
        earlier.append((start, slot))
    return False


def _may_alias(route: Served, tensors: list[Tensor], written: int, other: int) -> bool:
    # The tensors are compared and not the traced sizes, so that a template needs no guard for it.
    first, second = ((x.shape, x.stride(), x.element_size()) for x in (tensors[written], tensors[other]))
    return route.allows_exact_alias and other not in route.written and first == second


def run(route: Served, tensors: list[Tensor]) -> Any:
    """What the operator returns. The allocations are added to `tensors`."""
    device = route.device
    devices = _switchable(device)
    if devices and devices.current_device() != device.index:
        with devices.device(device.index):
            return run(route, tensors)
    try:
        for shape, strides, dtype, value in route.allocations:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            tensors.append(tensor if value is None else tensor.fill_(value))
        addresses = list(map(const_data_ptr, tensors))
        for step in route.steps:
            step.run(tensors, addresses)
    except torch.OutOfMemoryError:
        if route.can_start_again:
            raise OutOfScratch from None
        raise
    if route.bumps_versions:
        torch.autograd.graph.increment_version([tensors[slot] for slot in route.written])
    results = [_result(result, tensors) for result in route.results]
    return results[0] if len(results) == 1 else tuple(results) or None


def _result(result: Any, tensors: list[Tensor]) -> Any:
    if type(result) is list:
        return [_result(item, tensors) for item in result]
    return tensors[result.number] if type(result) is Slot else result


@functools.cache
def _switchable(device: torch.device) -> Any:
    """The device's module if it has several. With one there is nothing to switch to, and asking is slow."""
    module = None if device.index is None else torch.get_device_module(device)
    return module if module and module.device_count() > 1 else None
