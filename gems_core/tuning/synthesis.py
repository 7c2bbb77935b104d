"""Making up tensors for a recorded call, so that it can be run and its result checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gems_core.backends.target import Target
from gems_core.bench import calls
from gems_core.planning.calls import Call, map_tensors
from gems_core.planning.lowering import describe_call, lower
from gems_core.planning.stock import unobserved
from gems_core.plugin import HostScalar, Operand
from gems_core.problems.layout import MAX_ALIGNMENT
from gems_core.problems.leeway import leeway_of, whole_storage
from gems_core.tuning.recorded import RecordedCall

# CUDA asserts that the groups of a product are whole vectors.
_GROUP_STEP = 8


def synthesise(target: Target, recorded: RecordedCall, skewed: bool = False) -> Call:
    """The call on the default device, with random values that stock accepts. Indices may be `skewed`."""
    args, kwargs = map_tensors(_random, recorded.args, recorded.kwargs, kind=Operand)
    args, kwargs = map_tensors(_host_scalar, args, kwargs, kind=HostScalar)
    args, kwargs = map_tensors(lambda _: torch.get_default_device(), args, kwargs, kind=torch.device)
    call = Call(recorded.overload, recorded.overload.function, args, kwargs).read(target.device_type)
    lowering, tensors = lower(target, call.signature, describe_call(call)).lowering, call.tensors
    for allowed in lowering.index_ranges:
        index = whole_storage(tensors[allowed.slot])
        index.copy_((calls.skewed if skewed else calls.uniform)(allowed.high, len(index)))
    for tensor in tensors if call.overload.is_random else ():
        if tensor.is_floating_point():
            whole_storage(tensor).sigmoid_()  # It may hold probabilities.
    for slot, holds, _ in lowering.value_checks:
        memory = whole_storage(tensors[slot])
        memory.masked_fill_(~holds(memory), 1)
    indices = {allowed.slot for allowed in lowering.index_ranges}
    values = [tensor for slot, tensor in enumerate(tensors) if slot and slot not in indices]
    for bound in lowering.problems:
        own = {role: tensors[x.slot] for role, x in bound.operands.items() if x.slot < len(tensors)}
        leeway_of(bound.problem).make_checkable(own, values)
        if axis := getattr(bound.problem, "grouped", None):
            _split_evenly(own["ends"], getattr(bound.problem, axis))
    if make_consistent := _DEPENDENT_OPERANDS.get(call.overload.operator.name):
        make_consistent(*args, **kwargs)
    return call


def restorer(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """What gives `tensors` their present values again. Updated over and over, they would soon be infinite."""
    pairs = [(memory, memory.clone()) for memory in map(whole_storage, tensors)]

    def restore() -> None:
        with unobserved():
            for memory, saved in pairs:
                memory.copy_(saved)

    return restore


def _split_evenly(ends: Tensor, length: int) -> None:
    ends.copy_(torch.arange(1, len(ends) + 1) * length // len(ends) // _GROUP_STEP * _GROUP_STEP)
    ends[-1] = length


def _pooling_indices(grad: Tensor, source: Tensor, *rest: Any, **out: Tensor) -> None:
    """Only the forward pass knows each window, and the CPU follows an index without checking it."""
    *settings, indices = rest
    indices.copy_(torch.ops.aten.max_pool2d_with_indices(source, *settings)[1])


def _repeat_counts(counts: Tensor, output_size: int | None = None) -> None:
    if output_size is None:
        whole_storage(counts).remainder_(4)  # Larger ones could fill the device's memory.
    elif len(counts):
        whole_storage(counts).fill_(output_size // len(counts))
        counts[-1] += output_size % len(counts)


def _mask_within_source(target: Tensor, mask: Tensor, source: Tensor) -> None:
    most, memory = source.numel() * calls.distinct_bytes(mask) // max(target.numel(), 1), whole_storage(mask)
    memory &= memory.cumsum(0) <= most


def _mask_as_long_as_values(
    target: Tensor, indices: Sequence[Tensor | None], values: Tensor, *flags: bool, **named: Any
) -> None:
    mask = indices[-1] if indices else None
    if mask is not None and mask.dtype == torch.bool:
        trailing = target.dim() - (len(indices) - 1) - mask.dim()
        if values.dim() > trailing and (count := values.shape[-trailing - 1]) != 1:
            mask.copy_(torch.randperm(mask.numel()).view(mask.shape) < count)


# These operators need more of an operand's values than their lowerings can declare.
_DEPENDENT_OPERANDS: dict[str, Callable[..., None]] = {
    "max_pool2d_with_indices_backward": _pooling_indices,
    "repeat_interleave": _repeat_counts,
    "masked_scatter_": _mask_within_source,
    "index_put": _mask_as_long_as_values,
}


def _host_scalar(scalar: Any) -> Tensor:
    return torch.tensor(scalar.value, dtype=scalar.dtype, device="cpu")


def _random(operand: Any) -> Tensor:
    dtype = operand.dtype
    offset = operand.alignment % MAX_ALIGNMENT // dtype.itemsize
    count = offset + operand.span // dtype.itemsize
    if dtype.is_complex:
        values = torch.randn(count, dtype=torch.complex64)
    elif dtype.is_floating_point:
        values = torch.randn(count)
    else:
        values = torch.randint(2 if dtype == torch.bool else 100, (count,), dtype=torch.uint8)
    return values.to(dtype).as_strided(operand.shape, operand.strides, offset)
