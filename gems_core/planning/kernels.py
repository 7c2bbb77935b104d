"""Asking each kernel in turn for a plan. Nothing here touches a device."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gems_core.backends.target import Target
from gems_core.errors import BackendError
from gems_core.planning.lowering import Lowered
from gems_core.plugin import Config, Decline, Hardware, Kernel, Plan
from gems_core.plugin.lowering import BoundProblem
from gems_core.problems.size_classes import size_class
from gems_core.runtime.memory import Memory

STOCK_WINS = "stock PyTorch measured faster on calls of this kind"

Answer = tuple[Kernel, Plan | Decline]


@dataclass(frozen=True)
class Choices:
    """What, beside the call, decides its route."""

    target: Target
    routing: str
    config: Config
    """If it is empty, the device's tuning table gives one."""
    scratch_below: float = math.inf
    has_stock_sort: bool = True


class Offer(NamedTuple):
    kernel: Kernel
    verdict: Literal["able", "slower", "declined"]
    reason: str | None
    plan: Plan | None


def offers(choices: Choices, lowered: Lowered, bound: BoundProblem) -> Iterator[Offer]:
    """Each kernel's answer, in order. The first that has a plan settles the problem."""
    for kernel, answer in _answers(choices, lowered, bound):
        if isinstance(answer, Decline):
            yield Offer(kernel, "declined", answer.reason, None)
        elif choices.scratch_below < math.inf and Memory(answer, {}).scratch_bytes >= choices.scratch_below:
            yield Offer(kernel, "declined", "there is no memory for its scratch", None)
        elif choices.routing == "fastest" and (
            why := answer.slower or _no_gain(choices, lowered, bound, answer)
        ):
            yield Offer(kernel, "slower", why, answer)
        else:
            yield Offer(kernel, "able", None, answer)


def _no_gain(choices: Choices, lowered: Lowered, bound: BoundProblem, plan: Plan) -> str | None:
    """The first problem's `Plan.stock_keeps_up`, if each later one's plan has one too."""
    first, *later = lowered.lowering.problems
    if bound is not first or not plan.stock_keeps_up or lowered.lowering.saves_passes:
        return None
    plans = (next((a for _, a in _answers(choices, lowered, b) if isinstance(a, Plan)), None) for b in later)
    return plan.stock_keeps_up if all(other and other.stock_keeps_up for other in plans) else None


def _answers(choices: Choices, lowered: Lowered, bound: BoundProblem) -> Iterator[Answer]:
    target, problem, hardware = choices.target, bound.problem, lowered.lowering.hardware
    table = target.table(hardware)
    # A size class narrows a template, so it is not asked for where no entry could use it.
    if choices.config or not (table.configs or table.stock_wins):
        yield from ask(target, problem, hardware, choices.config)
        return
    kind = size_class(problem) or ""
    stock_wins = table.stock_wins.get(kind, {}).get(lowered.overload.operator.name)
    for kernel, answer in _tuned(target, problem, hardware, table.configs.get(kind, {})):
        if stock_wins and bound is lowered.lowering.problems[-1] and isinstance(answer, Plan):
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


def default_kernel(target: Target, problem: Hashable, hardware: Hardware) -> Kernel | None:
    """The kernel that the planners choose by themselves."""
    return next((k for k, answer in ask(target, problem, hardware, {}) if isinstance(answer, Plan)), None)


def _tuned(
    target: Target, problem: Hashable, hardware: Hardware, entries: Mapping[str, Config]
) -> Iterator[Answer]:
    """The entry's kernel first, if it offers the entry's values and takes the problem; then the defaults."""
    default = default_kernel(target, problem, hardware) if entries else None
    first = None
    if default and (config := entries.get(default.name)):
        name = config.get("kernel", default.name)
        kernel = next((k for k in target.kernels if k.name == name and isinstance(problem, k.problem)), None)
        if kernel and (offered := _as_offered(kernel, problem, hardware, config)):
            answer = kernel.plan(problem, hardware, offered)
            if isinstance(answer, Plan):
                first = kernel
                yield kernel, answer
    yield from (answer for answer in ask(target, problem, hardware, {}) if answer[0] is not first)


def _as_offered(kernel: Kernel, problem: Hashable, hardware: Hardware, config: Config) -> Config | None:
    """`config` in the kernel's own values, as 2 for 2.0; None if its space lacks one."""
    space, offered = kernel.space(problem, hardware) if kernel.space else {}, dict(config)
    for name in config.keys() - {"kernel"}:
        value = config[name]
        # 1 equals True, and is not meant by it.
        same = [x for x in space.get(name, ()) if x == value and (type(x) is bool) == (type(value) is bool)]
        if not same:
            return None
        offered[name] = same[0]
    return offered
