"""Running a plan on CPU tensors, and failing it where it breaks a rule of the chip."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from gems_core._compat import triton_interpreter
from gems_core._compat.triton_compile import Address
from gems_core.errors import SimulationError
from gems_core.plugin import Driver, Hardware, Launch, Operand, Plan, Pointer, Scratch, Sort
from gems_core.runtime.flatten import flatten
from gems_core.runtime.memory import SCRATCH_SLOT, Memory
from gems_core.simulator.monitor import Monitor
from gems_core.simulator.regions import Region
from gems_core.simulator.rules import Violation, check_launch
from gems_core.symbolic import map_traced
from gems_core.symbolic.tape import value_of

_GARBAGE = 0x5A
"""The byte that fills scratch before a kernel has written it."""


class SimulatedPlan(NamedTuple):
    """A route's step. It raises `SimulationError`, naming `kernel`."""

    kernel: str
    problem: Hashable
    plan: Plan
    operands: Mapping[str, Operand]
    writable: tuple[str, ...]
    hardware: Hardware
    driver: Driver | None

    def check_launches(self) -> None:
        triton_interpreter.require_interpreter()
        for step in map_traced(value_of, self.plan).steps:
            if isinstance(step, Launch):
                with _blaming(self.kernel, step):
                    check_launch(step, self.hardware)

    def run(self, tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> None:
        self.check_launches()
        plan, operands = self.plan, self.operands
        scratch = {item: _garbage(item) for item in plan.scratch}
        regions: dict[str | Scratch, Region] = {
            role: Region(role, addresses[operand.slot] + operand.offset, operand, role in self.writable)
            for role, operand in operands.items()
        }
        for item, tensor in scratch.items():
            operand = Operand((item.elements,), (1,), item.dtype, slot=SCRATCH_SLOT)
            regions[item] = Region(f"the scratch {item.name}", tensor.data_ptr(), operand, writable=True)
        monitor, memory = Monitor(self.hardware, self.problem, self.driver), Memory(plan, operands)
        for step in plan.steps:
            if isinstance(step, Sort):
                results = (scratch[step.sorted_keys], scratch[step.order])
                torch.sort(scratch[step.keys], stable=True, out=results)
            else:
                with _blaming(self.kernel, step):
                    _launch(step, memory, regions, monitor)
        for role in getattr(self.problem, "fills", ()):
            # In place, a masked Copy may leave some elements alone.
            if [operand.slot for operand in operands.values()].count(operands[role].slot) == 1:
                with _blaming(self.kernel):
                    regions[role].check_all_written()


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
    return torch.full((size,), _GARBAGE, dtype=torch.uint8, device="cpu").view(scratch.dtype)


def _launch(step: Launch, memory: Memory, regions: Mapping[str | Scratch, Region], monitor: Monitor) -> None:
    flat = flatten(step)
    args = []
    for value in flat.args:
        if isinstance(value, Pointer):
            within = memory.place(value).offset - memory.operands[value.operand].offset
            address = within + monitor.address_of(regions[value.operand])
            value = Address(value.dtype, address)
        elif isinstance(value, Scratch):
            value = Address(value.dtype, monitor.address_of(regions[value]))
        args.append(value)
    monitor.next_launch(step)
    triton_interpreter.interpret_watched(flat.kernel, step.grid, args, monitor)
