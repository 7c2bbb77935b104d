"""A route is what the plan cache holds for one layout of one call: ready launches, or a reason not to."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gems_core.backends.tables import Table
from gems_core.backends.target import Target
from gems_core.operators.lowering import Task, Unsupported
from gems_core.planning.kernels import Lowered, answers
from gems_core.planning.recording import Call
from gems_core.plugin import Config, Decline, Hardware, Kernel, Launch, Plan, Pointer
from gems_core.runtime import CompileFailure, Run, driver_launches
from gems_core.runtime.memory import Memory


class StockIsFaster(Unsupported):
    """A kernel could serve the call, but should not."""


@dataclass(frozen=True)
class Declined:
    call: Call


class Served:
    def __init__(
        self, call: Call, lowered: Lowered, plans: list[Plan], runs: list[Run], simulated: bool
    ) -> None:
        lowering, result = lowered.lowering, lowered.result
        inputs = lowering.operands[: len(lowering.operands) - len(lowering.allocations)]
        self.call, self.device, self.resized = call, lowered.device, lowering.resized
        self.index_ranges = lowering.index_ranges
        self._runs, self.result_slot = runs, result.slot
        self.allocations = [
            (a.operand.shape, a.operand.strides, a.operand.dtype, a.value) for a in lowering.allocations
        ]
        self.last_task = lowering.tasks[-1] if lowering.tasks else None
        self.leaner: Served | Declined | None = None
        """The route to take when there is no memory for this one's scratch."""
        # The tasks share one block, which comes last and is allocated before any of them runs.
        self.scratch_bytes = max(map(_scratch_bytes, plans), default=0)
        if self.scratch_bytes:
            self.allocations.append(((self.scratch_bytes,), (1,), torch.uint8, None))
        self._can_start_again = self.scratch_bytes > 0 and not (
            lowered.overload.in_place and any(map(_sorts_after_writing, plans))
        )
        self.written_span = result.span
        self.read_spans = [
            (o.slot, o.span)
            for o in inputs
            if result.slot < len(inputs) and o.slot != result.slot and o.span and result.span
        ]
        self.input_dtypes = [operand.dtype for operand in inputs]
        self.driver_launches = driver_launches(runs)
        module = None if simulated or self.device.index is None else torch.get_device_module(self.device)
        # With a single device there is nothing to switch to, and asking costs a microsecond.
        self._devices = module if module and module.device_count() > 1 else None

    def overlaps(self, tensors: list[Tensor]) -> bool:
        """Whether the destination's bytes may be shared with another operand's."""
        for slot, span in self.read_spans:
            distance = tensors[slot].data_ptr() - tensors[self.result_slot].data_ptr()
            if -span < distance < self.written_span:
                return True
        return False

    def run(self, tensors: list[Tensor]) -> Tensor | None:
        """None if memory ran out in time for a plan with less scratch to start again."""
        device = self.device
        if self._devices is not None and self._devices.current_device() != device.index:
            with self._devices.device(device.index):
                return self.run(tensors)
        try:
            for shape, strides, dtype, value in self.allocations:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                tensors.append(tensor if value is None else tensor.fill_(value))
            for run in self._runs:
                run(tensors)
        except torch.OutOfMemoryError:
            if self._can_start_again:
                return None
            raise
        return tensors[self.result_slot]


def _scratch_bytes(plan: Plan) -> int:
    return Memory(plan, {}).scratch_bytes


def _sorts_after_writing(plan: Plan) -> bool:
    """Whether a sort, which allocates memory of its own, follows a launch that can reach the output."""
    written = False
    for step in plan.steps:
        if isinstance(step, Launch):
            written |= any(isinstance(arg, Pointer) and arg.operand == "out" for arg in step.args.values())
        elif written:
            return True
    return False


class Offer(NamedTuple):
    kernel: Kernel
    verdict: Literal["able", "slower", "declined"]
    reason: str | None
    plan: Plan | None


def offers(
    target: Target,
    lowered: Lowered,
    task: Task,
    hardware: Hardware,
    routing: str,
    config: Config,
    scratch_below: float = math.inf,
) -> Iterator[Offer]:
    """Each kernel's answer, judged under `routing`. The first that has a plan settles the task."""
    for kernel, answer in answers(target, lowered, task, hardware, config):
        if isinstance(answer, Decline):
            yield Offer(kernel, "declined", answer.reason, None)
        elif _scratch_bytes(answer) >= scratch_below:
            yield Offer(kernel, "declined", "there is no memory for its scratch", None)
        elif answer.slower and routing == "fastest":
            yield Offer(kernel, "slower", answer.slower, answer)
        else:
            yield Offer(kernel, "able", None, answer)


def build(
    target: Target, lowered: Lowered, routing: str, config: Config, scratch_below: float = math.inf
) -> Served:
    """Plan and compile every task, or raise `Unsupported` with the kernels' reasons."""
    overload, hardware = lowered.overload, target.hardware(lowered.device.index or 0)
    names, plans, runs = [], [], []
    with _current(target, lowered.device):
        for task in lowered.lowering.tasks if lowered.lowering.resized is None else ():
            kernel, plan, run = _first_to_serve(
                target, lowered, task, hardware, routing, config, scratch_below
            )
            plans.append(plan)
            names.append(kernel.name)
            runs.append(run)
    call = Call(
        overload.operator.name, overload.name, "served", target.backend.name, "+".join(names) or "none"
    )
    return Served(call, lowered, plans, runs, target.simulated)


@contextlib.contextmanager
def _current(target: Target, device: torch.device) -> Iterator[None]:
    if target.simulated or device.index is None:
        yield
    else:
        with torch.get_device_module(device).device(device.index):
            yield


def _first_to_serve(
    target: Target,
    lowered: Lowered,
    task: Task,
    hardware: Hardware,
    routing: str,
    config: Config,
    scratch_below: float,
) -> tuple[Kernel, Plan, Run]:
    reasons = []
    for kernel, verdict, why, plan in offers(target, lowered, task, hardware, routing, config, scratch_below):
        if plan is None:
            reasons.append(f"{kernel.name}: {why}")
        elif verdict == "slower":
            raise StockIsFaster(f"{kernel.name}: {why}")
        else:
            try:
                return kernel, plan, _bind(target, kernel, plan, lowered, task, hardware)
            except CompileFailure as failure:
                if not (config or target.trial_table) and target.table(hardware).configs:
                    # A table's entry was tried on other calls of this class, so the defaults get a turn.
                    untuned = replace(target, trial_table=Table())
                    return _first_to_serve(untuned, lowered, task, hardware, routing, config, scratch_below)
                # A later kernel might serve the call, but would hide the fault from the fallback policy.
                raise Unsupported(f"{kernel.name}: {failure}") from None
    raise Unsupported("; ".join(reasons) or "the backend has no kernel for this problem")


def _bind(
    target: Target, kernel: Kernel, plan: Plan, lowered: Lowered, task: Task, hardware: Hardware
) -> Run:
    # Both import Triton, which a program that only makes small calls never needs.
    if target.simulated:
        from gems_core.simulator import execute

        return execute.bind(kernel.name, task.problem, plan, lowered.operands(task), hardware)
    from gems_core.runtime import device

    return device.bind(plan, lowered.operands(task), lowered.device)
