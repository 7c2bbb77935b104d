"""Making a plan ready to run on a device: everything is compiled before anything is launched."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gems_core._compat import triton_private
from gems_core.operators.lowering import Operand
from gems_core.plugin import Launch, Plan, Pointer, Scratch, Sort
from gems_core.runtime import CompileFailure, DeviceRun, DriverLaunch, Run, Step, compiled_kernels
from gems_core.runtime.cache import with_writable_cache
from gems_core.runtime.flatten import flatten
from gems_core.runtime.memory import Memory

# Such as ``///-----[ERROR][Triton][END]-----``, which may share a line with the message.
_BANNER = re.compile(r"/*-{3,}(\[\w+\])+-{3,}")
# A dependent launch may start before earlier work has ended. Triton 3.4's own `gdc_wait` does not compile.
_AWAIT_EARLIER_WORK = (
    'tl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)'
)

_refused: dict[tuple[Any, ...], str] = {}
_loaded: dict[int, Any] = {}
"""Routes hold only a kernel's address, and Triton unloads a kernel that nothing refers to."""
_started: set[tuple[Any, ...]] = set()


class Resolved:
    """A launch as a compiler needs it: flattened, with each pointer as its dtype and alignment."""

    def __init__(self, step: Launch, memory: Memory) -> None:
        flat = flatten(step, _AWAIT_EARLIER_WORK if step.options.get("launch_pdl") else "")
        self.step, self.kernel, self.args = step, flat.kernel, flat.args
        self.places = [
            (i, memory.place(value))
            for i, value in enumerate(flat.args)
            if isinstance(value, Pointer | Scratch)
        ]
        for position, place in self.places:
            self.args[position] = triton_private.Address(place.dtype, place.alignment)
        self.variant = triton_private.variant(self.kernel, self.args, step.options)


def bind(plan: Plan, operands: Mapping[str, Operand], device: torch.device) -> Run:
    """Compile `plan` for `device`, which must be the current one, or raise `CompileFailure`."""
    memory = Memory(plan, operands)
    resolved = [step if isinstance(step, Sort) else Resolved(step, memory) for step in plan.steps]
    _compile_ahead([step for step in resolved if isinstance(step, Resolved)], device)
    steps, launches = [], []
    for step in resolved:
        if isinstance(step, Sort):
            steps.append(_sort(step, memory))
            continue
        direct, kernel = _compile(step, device)
        steps.append(_launch(step, direct))
        if kernel and all(step.step.grid):
            launches.append(_for_the_driver(step, kernel))
    return DeviceRun(steps, launches if len(launches) == len(steps) else None)


def _compile_ahead(launches: Sequence[Resolved], device: torch.device) -> None:
    """Shorten a first call by compiling the plan's new kernels, and their launchers, side by side."""
    jobs = {
        (device, launch.variant): (launch.kernel, launch.step.grid, launch.args, launch.step.options)
        for launch in launches
        if (device, launch.variant) not in _started
    }
    _started.update(jobs)
    if jobs:
        with contextlib.suppress(Exception):  # `_compile` meets any failure again, and reports it.
            triton_private.compile_together(list(jobs.values()), device)


def _sort(step: Sort, memory: Memory) -> Step:
    places = [memory.place(scratch) for scratch in (step.keys, step.sorted_keys, step.order)]

    def sort(tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> None:
        keys, sorted_keys, order = (place.view(tensors[place.slot]) for place in places)
        torch.sort(keys, stable=True, out=(sorted_keys, order))

    return sort


def _launch(launch: Resolved, direct: Any) -> Step:
    step, places, template = launch.step, launch.places, launch.args
    options = triton_private.tritons_own(step.options)
    patches = [(position, place.slot, place.offset) for position, place in places]

    def launch_directly(tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> None:
        args = template.copy()
        for position, slot, offset in patches:
            args[position] = addresses[slot] + offset
        direct(args)

    def launch_publicly(tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> None:
        args = template.copy()
        for position, place in places:
            args[position] = place.view(tensors[place.slot])
        launch.kernel[step.grid](*args, **options)

    return launch_directly if direct else launch_publicly


def _for_the_driver(launch: Resolved, kernel: triton_private.DriverKernel) -> DriverLaunch:
    places = dict(launch.places)
    values = [places[i].offset if i in places else int(launch.args[i]) for i in kernel.passed]
    pointers = [(parameter, places[i].slot) for parameter, i in enumerate(kernel.passed) if i in places]
    return DriverLaunch(kernel.handles, (*launch.step.grid, 1, 1)[:3], [*values, *kernel.appended], pointers)


def _compile(launch: Resolved, device: torch.device) -> tuple[Any, triton_private.DriverKernel | None]:
    """Triton's own launcher for raw addresses, and the driver's view of the kernel, each if it is known."""
    step, variant = launch.step, (device, launch.variant)

    def load() -> Any:
        compiled = triton_private.compile_on_device(launch.kernel, step.grid, launch.args, step.options)
        launcher = triton_private.direct_launcher(compiled, step.grid, device.index)
        compiled_kernels.add(compiled.hash)
        _loaded[id(compiled)] = compiled
        return launcher, triton_private.driver_kernel(compiled)

    if variant not in _refused:
        try:
            return with_writable_cache(load)
        except Exception as error:  # Each vendor's compiler has exception types of its own.
            _refused[variant] = f"{launch.kernel.__name__} failed to compile: {_cause(error)}"
    raise CompileFailure(_refused[variant])


def _cause(error: Exception) -> str:
    """The error's type, and its last line that has words, banners aside."""
    lines = reversed(_BANNER.sub("", str(error)).splitlines())
    telling = (line.strip() for line in lines if re.search(r"\w", line))
    return ": ".join(filter(None, (type(error).__name__, next(telling, None))))
