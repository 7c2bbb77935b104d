"""Run a call on fresh copies of its operands, and note everything that it did."""

import contextlib
import dataclasses
import functools
import linecache
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from gems_core._compat.torch_private import is_lazy
from gems_core.checking.judge import Change
from gems_core.conformance.checks import CheckCall, leaves, map_leaves
from gems_core.direct.intercept import intercept
from gems_core.planning.calls import Call
from gems_core.planning.stock import deterministic_mode, unobserved

_LIBRARIES = {"gems_core", "torch", "triton", "numpy", *sys.stdlib_module_names}


@dataclass
class Observation:
    error: Exception | None = None
    # The line of the plugin's code that the error came from, if it did.
    raised_at: str | None = None
    # By label, for each result: dtype, shape, strides and which operand it shares memory with.
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By label, on the CPU: the results, and all the memory behind each operand.
    values: dict[str, torch.Tensor] = field(default_factory=dict)


def observe(call: CheckCall, device: str, change: Change | None = None) -> Observation:
    """Run `call` on `device`, after any `change` to its operands."""
    with unobserved():
        args, kwargs = copy_operands(call, device, change)
    operands = {
        label: value
        for label, value in (*leaves(args, "args"), *leaves(kwargs, "kwargs"))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    }
    # An out= that is resized grows into uninitialised memory.
    lengths = {label: x.untyped_storage().nbytes() // x.element_size() for label, x in operands.items()}
    seen = Observation()
    try:
        with conditions(call), contextlib.ExitStack() as stack:
            if call.seeded:
                stack.enter_context(_from_one_seed(device))
            if change and operands:
                # Integer operands give floats of the default dtype.
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(change.dtype)
            returned = call.function(*args, **kwargs)
        synchronize(device)
    except Exception as error:
        seen.raised_at = _plugin_line(error)
        # The traceback would keep the call's tensors alive.
        seen.error = error.with_traceback(None)
        if not is_usable(device):
            return seen
    with unobserved():
        for label, value in () if seen.error else leaves(returned, "result"):
            if value is not None and value is not NotImplemented:
                result = torch.as_tensor(value).detach()
                if result.layout == torch.strided and is_lazy(result):
                    result = torch.empty(result.shape, dtype=result.dtype, device=result.device).copy_(result)
                seen.facts[label] = _facts(result, operands)
                seen.values[label] = result.to_dense().cpu()
        for label in filter(lengths.get, operands):
            seen.values[f"the memory of {label}"] = _memory(operands[label])[: lengths[label]].cpu()
    return seen


def _plugin_line(error: BaseException) -> str | None:
    # Triton's interpreter wraps a kernel's error in its own, so the cause is nearer to the fault.
    if error.__cause__ and (place := _plugin_line(error.__cause__)):
        return place
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if module.partition(".")[0] not in _LIBRARIES:
            # A kernel that takes tuples runs as generated source, which has no file to point to.
            place = f"{file}:{line}" if os.path.isfile(file) else module
            return f"{place}: {linecache.getline(file, line).strip()}"
    return None


@contextlib.contextmanager
def conditions(call: CheckCall) -> Iterator[None]:
    """The deterministic flag as the call wants it, and none of PyTorch's warnings."""
    with deterministic_mode("error" if call.deterministic else "default"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _from_one_seed(device: str) -> Iterator[None]:
    kind = torch.device(device).type
    module = None if kind == "cpu" else torch.get_device_module(kind)
    with torch.random.fork_rng([module.current_device()] if module else [], device_type=kind):
        (module or torch.default_generator).manual_seed(0)
        yield


def reached(call: CheckCall) -> list[Call]:
    """The calls of gems' operators that `call` makes on stock PyTorch, up to any error."""
    made: list[Call] = []

    def note(each: Call) -> Any:
        made.append(each)
        return each.overload.function(*each.args, **each.kwargs)

    noting = functools.partial(intercept, note, call.function, opens_composites=True)
    observe(dataclasses.replace(call, function=lambda *args, **kwargs: noting(args, kwargs)), "cpu")
    return made


def operators_reached(call: CheckCall) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.overload.operator.name for each in reached(call)))


def synchronize(device: str) -> None:
    torch.get_device_module(device).synchronize()


def is_usable(device: str) -> bool:
    """False once a fault has ended the device's context."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def copy_operands(
    call: CheckCall, device: str, change: Change | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call's arguments on `device`, with their strides, offsets and shared memory kept."""
    buffers: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def moved(values: torch.Tensor) -> torch.Tensor:
        return (change.tensor(values, is_first=not buffers) if change else values).to(device, copy=True)

    def copy(value: Any) -> Any:
        if isinstance(value, torch.device):
            return device
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided:
            return moved(value)
        key = (value.untyped_storage().data_ptr() or id(value), value.dtype)
        if key not in buffers:
            buffers[key] = moved(_memory(value))
        twin = buffers[key].new_empty(0)
        twin.set_(buffers[key].untyped_storage(), value.storage_offset(), value.shape, value.stride())
        return (twin.conj() if value.is_conj() else twin).requires_grad_(value.requires_grad)

    args, kwargs = change.numbers(call.args, call.kwargs) if change else (call.args, call.kwargs)
    return map_leaves(copy, args), map_leaves(copy, kwargs)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def _facts(result: torch.Tensor, operands: dict[str, torch.Tensor]) -> dict[str, Any]:
    facts: dict[str, Any] = {"dtype": result.dtype, "shape": tuple(result.shape), "layout": result.layout}
    if result.layout == torch.strided and result.numel():
        # The stride of an axis of size one addresses nothing.
        steps = zip(result.shape, result.stride(), strict=True)
        facts["strides"] = tuple(stride if size > 1 else None for size, stride in steps)
        address = result.untyped_storage().data_ptr()
        shared = [label for label, x in operands.items() if x.untyped_storage().data_ptr() == address]
        facts["memory shared with"] = shared
    return facts
