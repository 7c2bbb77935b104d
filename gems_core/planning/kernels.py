"""From a call to plans: lower it, then ask each kernel in turn. Nothing here touches a device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from gems_core._compat.torch_private import has_names, is_plain
from gems_core.backends.target import Target
from gems_core.errors import BackendError
from gems_core.operators.lowering import Lowering, Operand, Task, require
from gems_core.operators.registry import Overload
from gems_core.planning.arguments import Args, Kwargs, as_operands, tensors_of
from gems_core.planning.size_classes import size_class
from gems_core.plugin import Config, Decline, Hardware, Kernel, Plan

STOCK_WINS = "stock PyTorch measured faster on calls of this kind"

Answer = tuple[Kernel, Plan | Decline]


@dataclass(frozen=True)
class Lowered:
    overload: Overload
    lowering: Lowering
    result: Operand
    device: torch.device

    def operands(self, task: Task) -> dict[str, Operand]:
        return {role: self.lowering.operands[slot] for role, slot in task.slots.items()}


watchers: list[Callable[[Lowered, Args, Kwargs], None]] = []
"""Each is told of every call that is lowered, with an `Operand` for each tensor."""


def require_servable(target: Target, tensors: list[torch.Tensor]) -> None:
    require(all(map(is_plain, tensors)), "an operand is not a plain dense tensor")
    require(not any(map(has_names, tensors)), "an operand has named axes")
    require(len({tensor.device for tensor in tensors}) == 1, "the operands are on different devices")
    require(
        tensors[0].device.type == target.device_type, f"the operands are not on a {target.device_type} device"
    )


def lower(target: Target, overload: Overload, args: Args, kwargs: Kwargs) -> Lowered:
    """Raises `Unsupported` for a call that is stock PyTorch's to serve or to reject."""
    tensors = tensors_of(args, kwargs)
    require_servable(target, tensors)
    args, kwargs, operands = as_operands(args, kwargs)
    require(
        all(operand.alignment >= min(operand.dtype.itemsize, 8) for operand in operands),
        "an operand is misaligned",
    )
    races = target.hardware(tensors[0].device.index or 0).stock_scatter_races
    lowering = Lowering(target.device_type, torch.are_deterministic_algorithms_enabled(), operands, races)
    lowered = Lowered(overload, lowering, overload.lower(lowering, args, kwargs), tensors[0].device)
    for watcher in watchers:
        watcher(lowered, args, kwargs)
    return lowered


def answers(
    target: Target, lowered: Lowered, task: Task, hardware: Hardware, config: Config
) -> Iterator[Answer]:
    """Each kernel for the task's problem, in order, with its answer. A planner's exception propagates.

    With no `config`, the device's tuning table gives one.
    """
    problem, table, kind = task.problem, target.table(hardware), size_class(task.problem) or ""
    if config:
        yield from ask(target, problem, hardware, config)
        return
    stock_wins = table.stock_wins.get(kind, {}).get(lowered.overload.operator.name)
    for kernel, answer in _tuned(target, problem, hardware, table.configs.get(kind, {})):
        if stock_wins and task is lowered.lowering.tasks[-1] and isinstance(answer, Plan):
            answer = replace(answer, slower=answer.slower or STOCK_WINS)
        yield kernel, answer


def ask(target: Target, problem: Hashable, hardware: Hardware, config: Config) -> Iterator[Answer]:
    """The kernels' answers under `config` alone."""
    for kernel in sorted(target.kernels, key=lambda kernel: kernel.name != config.get("kernel")):
        if isinstance(problem, kernel.problem):
            answer = kernel.plan(problem, hardware, config)
            if not isinstance(answer, Plan | Decline):
                raise BackendError(
                    f"the planner of {kernel.name} returned {answer!r}, not a Plan or a Decline"
                )
            yield kernel, answer


def unaided(target: Target, problem: Hashable, hardware: Hardware) -> Kernel | None:
    """The kernel that the planners choose by themselves."""
    return next((k for k, answer in ask(target, problem, hardware, {}) if isinstance(answer, Plan)), None)


def _tuned(
    target: Target, problem: Hashable, hardware: Hardware, entries: Mapping[str, Config]
) -> Iterator[Answer]:
    """The entry's kernel first, if it offers the entry's values and takes the problem; then the defaults."""
    default = unaided(target, problem, hardware) if entries else None
    first = None
    if default and (config := entries.get(default.name)):
        name = config.get("kernel", default.name)
        kernel = next((k for k in target.kernels if k.name == name and isinstance(problem, k.problem)), None)
        if kernel and _offers(kernel, problem, hardware, config):
            answer = kernel.plan(problem, hardware, config)
            if isinstance(answer, Plan):
                first = kernel
                yield kernel, answer
    yield from (answer for answer in ask(target, problem, hardware, {}) if answer[0] is not first)


def _offers(kernel: Kernel, problem: Hashable, hardware: Hardware, config: Config) -> bool:
    space = kernel.space(problem, hardware) if kernel.space else {}
    return all(
        # By type too, since 1, 1.0 and True are equal.
        any(type(value) is type(offered) and value == offered for offered in space.get(name, ()))
        for name, value in config.items()
        if name != "kernel"
    )
