"""Running a plan on CPU tensors, and failing it where it breaks a rule of the chip."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch

from gems_core._compat import triton_private
from gems_core.errors import SimulationError
from gems_core.operators.lowering import Operand
from gems_core.plugin import Copy, Gather, Hardware, Launch, Plan, Pointer, Scatter, Scratch, Sort, Truth
from gems_core.runtime import Run
from gems_core.runtime.flatten import flatten
from gems_core.runtime.memory import SCRATCH_SLOT, Memory
from gems_core.simulator.monitor import Monitor
from gems_core.simulator.regions import Region
from gems_core.simulator.rules import Violation, check_launch
from gems_core.simulator.shared_memory import GARBAGE


def bind(
    kernel: str, problem: Hashable, plan: Plan, operands: Mapping[str, Operand], hardware: Hardware
) -> Run:
    """Make `plan` ready to run. Both this and the run raise `SimulationError`, naming `kernel`."""
    triton_private.require_interpreter()
    memory = Memory(plan, operands)
    for step in plan.steps:
        if isinstance(step, Launch):
            with _blaming(kernel, step):
                check_launch(step, hardware)
    # Which operands a plugin's own kind of problem writes is not known.
    written = {"out"} if isinstance(problem, Copy | Gather | Truth | Scatter) else set(operands)

    def run(tensors: Sequence[torch.Tensor]) -> None:
        scratch = {item: _garbage(item) for item in plan.scratch}
        regions: dict[str | Scratch, Region] = {
            role: Region(role, tensors[operand.slot].data_ptr(), operand, role in written)
            for role, operand in operands.items()
        }
        for item, tensor in scratch.items():
            operand = Operand(SCRATCH_SLOT, (item.elements,), (1,), item.dtype)
            regions[item] = Region(f"the scratch {item.name}", tensor.data_ptr(), operand, writable=True)
        monitor = Monitor(hardware, problem)
        for step in plan.steps:
            if isinstance(step, Sort):
                results = (scratch[step.sorted_keys], scratch[step.order])
                torch.sort(scratch[step.keys], stable=True, out=results)
            else:
                with _blaming(kernel, step):
                    _launch(step, memory, regions, monitor)
        if _fills_output(problem, operands):
            with _blaming(kernel):
                regions["out"].check_all_written()

    return run


def _fills_output(problem: Hashable, operands: Mapping[str, Operand]) -> bool:
    """Whether every element of ``out`` needs a write; a masked Copy in place may leave some alone."""
    return isinstance(problem, Copy | Gather | Truth) and operands["out"].slot != operands["source"].slot


@contextlib.contextmanager
def _blaming(kernel: str, step: Launch | None = None) -> Iterator[None]:
    try:
        yield
    except Violation as violation:
        culprit = f"{kernel} ({step.kernel.__name__})" if step else kernel
        # The traceback is kept, since it leads to the kernel's line.
        raise SimulationError(f"{culprit} {violation}").with_traceback(violation.__traceback__) from None


def _garbage(scratch: Scratch) -> torch.Tensor:
    size = scratch.elements * scratch.dtype.itemsize
    return torch.full((size,), GARBAGE, dtype=torch.uint8, device="cpu").view(scratch.dtype)


def _launch(step: Launch, memory: Memory, regions: Mapping[str | Scratch, Region], monitor: Monitor) -> None:
    flat = flatten(step)
    args = []
    for value in flat.args:
        if isinstance(value, Pointer):
            address = memory.place(value).offset + monitor.address_of(regions[value.operand])
            value = triton_private.Address(value.dtype, address)
        elif isinstance(value, Scratch):
            value = triton_private.Address(value.dtype, monitor.address_of(regions[value]))
        args.append(value)
    monitor.next_launch(step)
    triton_private.interpret_watched(flat.kernel, step.grid, args, monitor)
