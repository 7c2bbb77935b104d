"""A call, read once: a signature that says what kind of call it is, and the numbers that vary within that.

Planning sees nothing else, so the two are the whole key of a route. The gate's reader.h reads the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gems_core._compat.torch_private import allows_tf32, const_data_ptr, is_lazy
from gems_core.operators.registry import Overload
from gems_core.plugin import HostScalar, Operand
from gems_core.plugin.schemas import Schema
from gems_core.problems.layout import MAX_ALIGNMENT
from gems_core.symbolic.instructions import INT64, double_bits
from gems_core.symbolic.tape import apply

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Stock = Callable[..., Any]

_CONSTANTS = (bool, int, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class Signature(NamedTuple):
    overload: Overload
    device: torch.device | None
    """Of the first tensor, or else the one that the call names."""
    deterministic: bool
    default_dtype: torch.dtype
    arguments: tuple[Any, ...]
    """The kind of each, in the schema's order. Its sizes, strides and numbers are among the inputs."""
    flags: tuple[str, ...]
    """Those of `Operator.flags` that are set."""
    allows_tf32: bool = False
    """Only if `Operator.reads_tf32_flag`."""
    values_read: int = 0
    """How many of the last inputs were read back from the device."""


class Call:
    """A call as the dispatcher passes it. `stock` is PyTorch's own kernel, or None if the device has none."""

    __slots__ = ("args", "inputs", "kwargs", "overload", "signature", "stock", "tensors")

    def __init__(self, overload: Overload, stock: Stock | None, args: Args, kwargs: Kwargs) -> None:
        self.overload, self.stock, self.args, self.kwargs = overload, stock, args, kwargs

    def read(self, device_type: str) -> Call:
        """Set `signature`, `inputs` and `tensors`. Every tensor must be strided."""
        overload, args, kwargs = self.overload, self.args, self.kwargs
        self.inputs: list[int] = []
        """Each tensor's sizes and strides, each integer, and the bits of each float."""
        self.tensors: list[Tensor] = []
        """By slot. Host scalars are not among them."""
        operator, parameters = overload.operator, overload.schema.parameters
        host_scalars = () if device_type == "cpu" else operator.host_scalars
        values = [*args, *[kwargs.get(p.name, p.default) for p in parameters[len(args) :]]]
        kinds = [
            self._read(value, p.name in host_scalars) for p, value in zip(parameters, values, strict=True)
        ]
        self.signature = Signature(
            overload,
            self.tensors[0].device if self.tensors else _named_device(values, device_type),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_default_dtype(),
            tuple(kinds),
            tuple(filter(kwargs.get, operator.flags)),
            allows_tf32=operator.reads_tf32_flag and _is_float32(values[0]) and allows_tf32(),
        )
        return self

    def resumed(self, values: list[int], tensors: list[Tensor]) -> Call:
        """The rest of this call, once `values` have been read back. `tensors` has its allocations so far."""
        call = Call(self.overload, self.stock, self.args, self.kwargs)
        call.signature = Signature(*self.signature[:-1], self.signature.values_read + len(values))
        call.inputs, call.tensors = self.inputs + values, tensors
        return call

    def _read(self, value: Any, may_be_on_host: bool) -> Any:
        kind = type(value)
        if kind is int and value in INT64:
            self.inputs.append(value)
            return int
        if kind is float:
            self.inputs.append(double_bits(value))
            return float
        if isinstance(value, Tensor):
            if may_be_on_host and value.is_cpu and not value.dim():
                return HostScalar, value.dtype, self._read(value.item(), False)
            shape, address = value.shape, const_data_ptr(value)
            # FSDP frees a parameter's storage and keeps its shape.
            is_freed = address == value.storage_offset() * value.element_size() and value.numel() > 0
            address |= MAX_ALIGNMENT
            self.tensors.append(value)
            self.inputs += shape
            self.inputs += value.stride()
            return (
                Operand,
                len(shape),
                value.dtype,
                address & -address,
                value.device,
                is_lazy(value),
                is_freed,
            )
        if isinstance(value, list | tuple):
            return tuple, *[self._read(item, may_be_on_host) for item in value]
        if value is None or kind is bool:
            return value
        if kind is torch.Generator:
            return None  # Its state is read at each launch, and decides nothing before that.
        # With its text, since 0j equals -0j. Anything else is only known to be there.
        return (repr(value), value) if kind in _CONSTANTS else (object, kind.__name__)


class _LayoutCall(Call):
    __slots__ = ("device",)
    device: torch.device

    def _read(self, value: Any, may_be_on_host: bool) -> Any:
        if isinstance(value, HostScalar):
            return HostScalar, value.dtype, super()._read(value.value, False)
        if isinstance(value, Operand):
            self.inputs += (*value.shape, *value.strides)
            return Operand, value.rank, value.dtype, value.alignment, self.device, False, False
        return super()._read(value, may_be_on_host)


def read_layouts(overload: Overload, args: Args, kwargs: Kwargs, device: torch.device) -> Call:
    """Read a call on `device` that has an `Operand` or a `HostScalar` in place of each tensor."""
    call = _LayoutCall(overload, None, *map_tensors(lambda _: device, args, kwargs, kind=torch.device))
    call.device = device
    call.signature = call.read(device.type).signature._replace(device=device)
    return call


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _named_device(values: Sequence[Any], device_type: str) -> torch.device | None:
    device = next((value for value in values if type(value) is torch.device), None)
    if device is None or device.index is not None or device.type != device_type or device_type == "cpu":
        return device
    return torch.device(device.type, torch.get_device_module(device).current_device())


def is_transfer(signature: Signature) -> bool:
    """Whether it is a call that `Operator.transfers` sends straight to stock."""
    overload = signature.overload
    if not overload.operator.transfers:
        return False
    kinds = dict(zip((p.name for p in overload.schema.parameters), signature.arguments, strict=True))
    tensors = list(_tensor_kinds(signature.arguments))
    # A device with no index differs from each tensor's, as it may: which one it means is not in the key.
    named = [kinds["device"][1]] if kinds.get("device") else []
    devices = {*named, *(device for _, _, _, _, device, _, _ in tensors)}
    is_any_lazy = any(lazy for _, _, _, _, _, lazy, _ in tensors)
    return not tensors or len(devices) > 1 or is_any_lazy or kinds.get("pin_memory") is True


def _tensor_kinds(kinds: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Each is as `Call._read` gives it: `Operand`, rank, dtype, alignment, device, is lazy, is freed."""
    for kind in kinds:
        if type(kind) is tuple and kind[0] is Operand:
            yield kind
        elif type(kind) is tuple and kind[0] is tuple:
            yield from _tensor_kinds(kind[1:])


class Described(NamedTuple):
    """A call as a lowering sees it."""

    arguments: dict[str, Any]
    tensors: list[Operand]
    obstacles: list[str]
    """Why no kernel can serve it, whatever the operator."""
    values_read: list[int]


def describe(signature: Signature, number: Callable[[int, bool], Any]) -> Described:
    """``number(position, is_size)`` gives each input, plain or traced."""
    described, taken = Described({}, [], [], []), 0

    def take(count: int, is_size: bool = True) -> tuple[Any, ...]:
        nonlocal taken
        taken += count
        return tuple(number(position, is_size) for position in range(taken - count, taken))

    def value(kind: Any, is_size: bool) -> Any:
        if kind is int:
            return take(1, is_size)[0]
        if kind is float:
            return apply("from_bits", take(1)[0])
        if type(kind) is not tuple:
            return kind
        if kind[0] is tuple:
            return tuple(value(item, is_size) for item in kind[1:])
        if kind[0] is HostScalar:
            return HostScalar(value(kind[2], True), kind[1])
        if kind[0] is object:
            described.obstacles.append(f"gems cannot plan for a {kind[1]}")
        if kind[0] is not Operand:
            return kind[1]
        _, rank, dtype, alignment, device, lazy, is_freed = kind
        obstacles = {
            "an operand has named axes, or is a lazily conjugated, negated or zero view": lazy,
            "the operands are on different devices": device != signature.device,
            "an operand's storage has been freed": is_freed,
            "an operand is misaligned": alignment < min(dtype.itemsize, 8),
        }
        described.obstacles.extend(reason for reason, holds in obstacles.items() if holds)
        described.tensors.append(Operand(take(rank), take(rank), dtype, alignment, len(described.tensors)))
        return described.tensors[-1]

    for parameter, kind in zip(signature.overload.schema.parameters, signature.arguments, strict=True):
        described.arguments[parameter.name] = value(kind, "dim" not in parameter.name)
    described.values_read.extend(take(signature.values_read))
    return described


def map_tensors(
    function: Callable[[Any], Any], args: Args, kwargs: Kwargs, kind: Any = Tensor, keep_tuples: bool = False
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with `function` applied to each tensor.

    An operator takes a list for a tuple. Other code needs `keep_tuples`: ``x[0, 1]`` is not ``x[[0, 1]]``.
    """
    positional = [_mapped(function, x, kind, keep_tuples) for x in args]
    return positional, {name: _mapped(function, x, kind, keep_tuples) for name, x in kwargs.items()}


def _mapped(function: Callable[[Any], Any], value: Any, kind: Any, keep_tuples: bool) -> Any:
    # As a closure that calls itself, it would be a cycle, and keep the tensors until the collector ran.
    if isinstance(value, list | tuple):
        items = [_mapped(function, item, kind, keep_tuples) for item in value]
        return tuple(items) if keep_tuples and isinstance(value, tuple) else items
    return function(value) if isinstance(value, kind) else value


def tensors_of(args: Args, kwargs: Kwargs, kind: Any = Tensor) -> list[Any]:
    tensors: list[Any] = []
    map_tensors(tensors.append, args, kwargs, kind)
    return tensors


def with_device(schema: Schema, args: Args, kwargs: Kwargs, device: torch.device) -> dict[str, Any]:
    """`kwargs`, with `device` added for a call that has no tensor to say where it runs."""
    is_needed = not tensors_of(args, kwargs) and any(p.name == "device" for p in schema.inputs)
    return {**kwargs, "device": device} if is_needed else dict(kwargs)


def map_written(
    function: Callable[[Tensor], Any], overload: Overload, args: Args, kwargs: Kwargs
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with `function` applied to each tensor that the overload writes."""
    written = {parameter.name for parameter in overload.schema.written}

    def mapped(name: str, value: Any) -> Any:
        return map_tensors(function, [value], {})[0][0] if name in written else value

    positional = [mapped(p.name, value) for p, value in zip(overload.schema.parameters, args, strict=False)]
    return positional, {name: mapped(name, value) for name, value in kwargs.items()}


def written_tensors(overload: Overload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_written(tensors.append, overload, args, kwargs)
    return tensors
