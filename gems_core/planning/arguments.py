"""A call's arguments as a cache key, and as the operands that a lowering takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gems_core._compat.torch_private import has_names
from gems_core.operators.lowering import HostScalar, Operand
from gems_core.operators.registry import Overload
from gems_core.problems.layout import MAX_ALIGNMENT

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

_SEQUENCES = (list, tuple)


def signature(values: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Everything about `values` that a plan depends on. Their tensors are added to `tensors`."""
    key: list[Any] = []
    for value in values:
        if type(value) is int:
            key.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            place = value.data_ptr() % MAX_ALIGNMENT, value.get_device()
            key += value.shape, value.stride(), value.dtype, place, has_names(value)
        elif isinstance(value, _SEQUENCES):
            key.append(signature(value, tensors))
        else:
            # By its text, since 0.0 equals -0.0, 1 equals True, and NaN equals nothing.
            key.append(repr(value))
    return tuple(key)


def map_tensors(
    function: Callable[[Any], Any], args: Args, kwargs: Kwargs, kind: type = Tensor
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with `function` applied to each tensor, in the order of `signature`."""

    def mapped(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [mapped(item) for item in value]
        return function(value) if isinstance(value, kind) else value

    return mapped(args), {name: mapped(value) for name, value in kwargs.items()}


def tensors_of(args: Args, kwargs: Kwargs) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, args, kwargs)
    return tensors


def as_operands(args: Args, kwargs: Kwargs) -> tuple[list[Any], dict[str, Any], list[Operand]]:
    operands: list[Operand] = []

    def operand(tensor: Tensor) -> Operand:
        address = tensor.data_ptr() | MAX_ALIGNMENT
        operands.append(
            Operand(len(operands), tuple(tensor.shape), tensor.stride(), tensor.dtype, address & -address)
        )
        return operands[-1]

    return *map_tensors(operand, args, kwargs), operands


def with_host_scalar(args: Args, position: int) -> Args:
    """`args` with a 0-d CPU tensor at `position` read as the number that it holds."""
    value = args[position]
    if isinstance(value, Tensor) and value.is_cpu and not value.dim() and not args[0].is_cpu:
        return (*args[:position], HostScalar(value.item(), value.dtype), *args[position + 1 :])
    return args


def described(overload: Overload, args: Args) -> Args:
    """`args` as the operator's lowering reads them."""
    position = overload.operator.value_position
    return args if position is None else with_host_scalar(args, position)


def with_spare_destination(overload: Overload, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The same call, writing to a new tensor that is laid out like its destination."""

    def spare(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor.clone()
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    if overload.in_place:
        return (spare(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "out": spare(kwargs["out"])} if "out" in kwargs else kwargs
