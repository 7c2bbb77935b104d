"""From a call to its route, for its own sizes or as a template for a family of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gems_core.backends.tables import Table
from gems_core.backends.target import Target
from gems_core.interrupts import raise_if_interrupt
from gems_core.operators.registry import Overload
from gems_core.planning.calls import Described, Signature, Stock, describe, is_transfer
from gems_core.planning.kernels import Choices, offers
from gems_core.planning.lowering import Lowered, lower, size_of
from gems_core.planning.recording import CallRecord, Outcome, join_kernels
from gems_core.planning.routes import Declined, Route, Served, same_route
from gems_core.planning.sort_steps import with_own_sorts
from gems_core.planning.stock import implements_dtype
from gems_core.plugin import Launch, Plan, Pointer, require
from gems_core.plugin.lowering import Allocation, BoundProblem
from gems_core.plugin.operands import Unsupported
from gems_core.runtime import CompileFailure
from gems_core.runtime.memory import Memory
from gems_core.runtime.steps import Step
from gems_core.symbolic import Tape, Template, map_traced
from gems_core.symbolic.identity import identity_use
from gems_core.symbolic.tape import value_of

TOO_SMALL = "the call is small enough for stock PyTorch to be faster"
LONG_LIST = "stock PyTorch is faster on so long a list"
TRANSFER = "it moves values between devices, or resolves a lazy view"
NOT_MEASURED = "no threshold says from what size gems is faster on this device"

Watcher = Callable[[Lowered], None]
Loader = Callable[[], list[Step]]
"""Gives one plan's steps, or raises `CompileFailure`."""


class Chosen(NamedTuple):
    kernel: str
    plan: Plan
    bound: BoundProblem


class StockIsFaster(Unsupported):
    """A kernel could serve the call, but should not."""


def declined(overload: Overload, outcome: Outcome, reason: str) -> CallRecord:
    return CallRecord(overload.operator.name, overload.name, outcome, reason=reason)


def choices_for(choices: Choices, signature: Signature, stock: Stock | None) -> Choices:
    """Stock is never the faster where it has no kernel, or none that the deterministic flag allows."""
    refused = signature.overload.operator.nondeterministic_in_stock if signature.deterministic else ()
    refuses = refused and describe(signature, lambda position, is_size: 1).arguments.get("reduce") in refused
    return choices if stock and not refuses else replace(choices, routing="always")


def longest_list(choices: Choices, overload: Overload) -> int | None:
    """`Operator.longest_list`, where it applies."""
    return overload.operator.longest_list if choices.routing == "fastest" else None


def has_long_list(choices: Choices, overload: Overload, values: Iterable[Any]) -> bool:
    most = longest_list(choices, overload)
    return most is not None and any(isinstance(x, list | tuple) and len(x) > most for x in values)


def why_not_worth_planning(choices: Choices, overload: Overload, call: Described) -> str | None:
    if choices.routing != "fastest":
        return None
    if has_long_list(choices, overload, call.arguments.values()):
        return LONG_LIST
    overload = choices.target.in_force(overload)
    declared = overload.operator
    smallest = choices.target.smallest_served(declared.name, declared)
    if declared.family_of_call and (family := declared.family_of_call(call.arguments)):
        smallest = choices.target.stock_wins_below.get(family)
    if smallest is None:
        return NOT_MEASURED
    size = size_of(overload, call) if smallest else None
    return TOO_SMALL if size is not None and size < smallest else None


class Planner:
    """Plans the calls of one signature. Unless it `compiles`, its routes are only to be looked at."""

    def __init__(
        self, choices: Choices, signature: Signature, stock: Stock | None, compiles: bool = True
    ) -> None:
        self._choices = choices_for(choices, signature, stock)
        self._signature, self._stock, self._compiles = signature, stock, compiles
        self.untraced: str | None = None
        """Why `template` last gave none."""

    def route(self, inputs: Sequence[int], watchers: Sequence[Watcher] = ()) -> Route:
        """A lowering's or a planner's exception propagates."""
        return self._route(describe(self._signature, lambda position, is_size: inputs[position]), watchers)

    def template(self, inputs: Sequence[int], route: Route) -> Template[Route] | None:
        """Plan again, on traced numbers. The template is kept only if it gives `route` for `inputs`."""
        tape = Tape(inputs)
        try:
            if use := identity_use(
                lambda: _WithoutSteps(self._choices, self._signature, self._stock).route(inputs)
            ):
                self.untraced = use
                return None
            traced = self._route(describe(self._signature, tape.input))
            # This comparison also guards a number that `map_traced` misses in a plugin's own class.
            if same_route(map_traced(value_of, traced), route):
                return Template(tape, traced)
            self.untraced = "a planner or lowering that gives another plan for traced sizes"
        except Exception as error:  # The same code has just run on plain numbers, so tracing is at fault.
            raise_if_interrupt(error)
            self.untraced = (
                f"{_origin(error)}, which cannot take a traced one ({type(error).__name__}: {error})"
            )
        finally:
            tape.close()
        return None

    def pins(self, inputs: Sequence[int]) -> tuple[str, ...]:
        """What keeps the route for `inputs` from serving other sizes."""
        template = self.template(inputs, self.route(inputs))
        return template.pins if template else (str(self.untraced),)

    def _route(self, call: Described, watchers: Sequence[Watcher] = ()) -> Route:
        overload = self._signature.overload
        if is_transfer(self._signature):
            return Declined(declined(overload, "slower", TRANSFER), is_transfer=True)
        if why := why_not_worth_planning(self._choices, overload, call):
            return Declined(declined(overload, "slower", why))
        try:
            lowered = lower(self._choices.target, self._signature, call)
            for watcher in watchers:
                watcher(lowered)
            if lowered.lowering.slower and self._choices.routing == "fastest":
                raise StockIsFaster(lowered.lowering.slower)
            takes_dtype = not self._stock or implements_dtype(self._stock, self._signature, call)
            require(takes_dtype, "stock PyTorch does not take this dtype")
            return self._served(lowered)
        except Unsupported as reason:
            outcome: Outcome = "slower" if isinstance(reason, StockIsFaster) else "cannot"
            return Declined(
                declined(overload, outcome, str(reason)), isinstance(reason.__cause__, CompileFailure)
            )

    def _served(self, lowered: Lowered) -> Served:
        overload, lowering = lowered.overload, lowered.lowering
        done, pause = lowering.done, lowering.pause
        problems = [] if lowering.resized and not pause else lowering.problems
        solved = self._solved(self._choices, lowered, problems)
        kernels = join_kernels(chosen.kernel for chosen, _ in solved)
        due = slice(done.problems, pause.problems if pause else None)
        problems, solved = problems[due], solved[due]
        plans = [chosen.plan for chosen, _ in solved]
        allocations = lowering.allocations[done.allocations : pause.allocations if pause else None]
        # The problems share one block, which is allocated before any of them runs.
        scratch = max((Memory(plan, {}).scratch_bytes for plan in plans), default=0)
        block = [Allocation((scratch,), (1,), torch.uint8)] if scratch else []
        backend = self._choices.target.backend.name
        route = Served(
            record=CallRecord(overload.operator.name, overload.name, "served", backend, kernels),
            device=lowering.device,
            allocations=(*allocations, *block),
            steps=tuple(step for _, steps in solved for step in steps),
            results=lowered.results,
            written=lowered.written,
            bumps_versions=overload.schema.kernel_bumps_versions,
            spans=tuple(operand.span for operand in lowering.tensors) if lowered.written else (),
            allows_exact_alias=bool(lowered.written) and _allows_exact_alias(problems),
            resized=tuple(lowering.resized),
            index_ranges=tuple(lowering.index_ranges),
            value_checks=tuple(lowering.value_checks),
            random_offset=lowering.random_offset,
            has_stock_stream=lowering.has_stock_stream,
            differs_under_autocast=lowering.differs_under_autocast,
            scratch_bytes=scratch,
            can_start_again=bool(block) and _can_start_again(lowered, problems, plans),
        )
        return _up_to_reading(route, pause.slot) if pause else route

    def _solved(
        self, choices: Choices, lowered: Lowered, problems: Sequence[BoundProblem]
    ) -> list[tuple[Chosen, list[Step]]]:
        """Every problem has its plan before any is compiled, so that they compile side by side."""
        plans, target = [_first_to_serve(choices, lowered, bound) for bound in problems], choices.target
        solved = []
        for chosen, load_steps in zip(plans, self._loaders(lowered, plans) if plans else (), strict=True):
            try:
                solved.append((chosen, load_steps()))
            except CompileFailure as failure:
                if (
                    choices.config
                    or target.trial_table
                    or not target.table(lowered.lowering.hardware).configs
                ):
                    # A later kernel might serve the call, but would hide the fault from the fallback policy.
                    raise Unsupported(f"{chosen.kernel}: {failure}") from failure
                # A table's entry was tried on other calls of this class, so the defaults get a turn.
                untuned = replace(choices, target=replace(target, trial_table=Table()))
                solved += self._solved(untuned, lowered, [chosen.bound])
        return solved

    def _loaders(self, lowered: Lowered, plans: Sequence[Chosen]) -> list[Loader]:
        # These import Triton, which a program that only makes small calls never needs.
        from gems_core.runtime import compiler, launches

        target = self._choices.target
        if target.simulated and self._compiles:
            return [functools.partial(_simulated, target, lowered, chosen) for chosen in plans]
        resolved = [launches.resolve(chosen.plan, chosen.bound.operands, target.driver) for chosen in plans]
        steps = [step for each in resolved for step in each]
        load = (
            compiler.loader(steps, lowered.lowering.device, target.driver)
            if self._compiles
            else compiler.placeholder
        )
        return [functools.partial(launches.steps, each, load) for each in resolved]


class _WithoutSteps(Planner):
    """Runs the lowering and the planners, and none of the device's own code, which is given no size."""

    chosen: Sequence[Chosen] = ()

    def _loaders(self, lowered: Lowered, plans: Sequence[Chosen]) -> list[Loader]:
        self.chosen = plans
        return [list] * len(plans)


def plans_of(
    choices: Choices, signature: Signature, inputs: Sequence[int], watchers: Sequence[Watcher] = ()
) -> Sequence[Chosen]:
    """The plans that a call compiles, found with no device. `choices` are as `choices_for` gave them."""
    planner = _WithoutSteps(choices, signature, None)
    planner._choices = choices  # With no stock kernel given, the planner would serve calls of every size.
    planner.route(inputs, watchers)
    return planner.chosen


def _first_to_serve(choices: Choices, lowered: Lowered, bound: BoundProblem) -> Chosen:
    reasons = []
    for kernel, verdict, why, plan in offers(choices, lowered, bound):
        if plan is None:
            reasons.append(f"{kernel.name}: {why}")
            continue
        if verdict == "slower":
            raise StockIsFaster(f"{kernel.name}: {why}")
        if choices.routing == "always" or not choices.has_stock_sort:
            plan = with_own_sorts(plan, choices.target, lowered.lowering.hardware)
        return Chosen(kernel.name, plan, bound)
    raise Unsupported("; ".join(reasons) or "the backend has no kernel for this problem")


def _simulated(target: Target, lowered: Lowered, chosen: Chosen) -> list[Step]:
    from gems_core.simulator.execute import SimulatedPlan  # Imports Triton.

    (kernel, plan, bound), hardware = chosen, lowered.lowering.hardware
    writable = lowered.writable(bound)
    step = SimulatedPlan(kernel, bound.problem, plan, bound.operands, writable, hardware, target.driver)
    step.check_launches()
    return [step]


def _up_to_reading(route: Served, slot: int) -> Served:
    """It changes nothing that the caller sees, so the checks are left to the route for the rest."""
    unchecked = route._replace(resized=(), index_ranges=(), value_checks=(), random_offset=0)
    return unchecked._replace(results=(), written=(), spans=(), bumps_versions=False, reads_back=slot)


def _allows_exact_alias(problems: list[BoundProblem]) -> bool:
    # A second problem would read what the first has written, and an offset pairs different elements.
    return (
        len(problems) == 1
        and bool(getattr(problems[0].problem, "allows_exact_alias", False))
        and not any(operand.offset for operand in problems[0].operands.values())
    )


def _can_start_again(lowered: Lowered, problems: list[BoundProblem], plans: list[Plan]) -> bool:
    # Another plan would round in another order, and a result must not depend on how much memory is free.
    if any(getattr(bound.problem, "bits_depend_on_plan", False) for bound in problems):
        return False
    if lowered.lowering.random_offset:
        return False  # Its generator has moved on.
    has_written = False
    for bound, plan in zip(problems, plans, strict=True):
        callers = {name for name, operand in bound.operands.items() if operand.slot in lowered.written}
        for step in plan.steps:
            if isinstance(step, Launch):
                has_written |= any(isinstance(arg, Pointer) and arg.operand in callers for arg in step.values)
            elif has_written and lowered.overload.schema.in_place:
                return False  # A sort allocates memory of its own.
    return True


def _origin(error: BaseException) -> str:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}" if trace else "the planner"
