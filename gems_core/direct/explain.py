"""Saying what would run for a call, and why, without running it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gems_core.direct.intercept import (
    DirectOperator,
    capture,
    current_session,
    why_not_servable,
    with_real_stock,
)
from gems_core.dispatch.coverage import why_left_alone
from gems_core.dispatch.router import Router
from gems_core.planning.calls import Call, is_transfer
from gems_core.planning.kernels import Choices, offers
from gems_core.planning.lowering import describe_call, lower
from gems_core.planning.planner import TRANSFER, Planner, choices_for, why_not_worth_planning
from gems_core.planning.recording import join_kernels
from gems_core.planning.stock import unobserved
from gems_core.plugin import Operand, Plan
from gems_core.plugin.operands import Unsupported


@dataclass(frozen=True)
class Candidate:
    kernel: str
    verdict: Literal["chosen", "able", "slower", "declined"]
    """``able`` could serve the problem, but another kernel or stock PyTorch comes first."""
    reason: str | None
    problem: Hashable = field(repr=False)
    plan: Plan | None = field(repr=False)
    _operands: Mapping[str, Operand] = field(repr=False)


@dataclass(frozen=True)
class Explanation:
    op: str
    overload: str
    backend: str | None
    """None if stock PyTorch would run."""
    reason: str | None
    """Why stock PyTorch would run."""
    candidates: tuple[Candidate, ...] = ()
    """Every kernel for each of the call's problems, in the order that they are asked."""
    pins: tuple[str, ...] = ()
    """Each place that ties the plan to one value of a size, so that another value is planned again."""

    @property
    def kernel(self) -> str | None:
        if self.backend is None:
            return None
        return join_kernels(c.kernel for c in self.candidates if c.verdict == "chosen")

    def __str__(self) -> str:
        outcome = (
            f"{self.kernel} on {self.backend}" if self.backend else f"stock PyTorch, because {self.reason}"
        )
        lines = (
            f"  {c.kernel}: {c.verdict}" + (f" ({c.reason})" if c.reason else "") for c in self.candidates
        )
        pins = (f"  a size is pinned by {place}" for place in self.pins)
        return "\n".join([f"{self.overload}: {outcome}", *lines, *pins])


def chosen_plans(explanation: Explanation) -> list[tuple[Plan, Mapping[str, Operand]]]:
    """The plans that would run, each with its operands, as `runtime.offline` takes them."""
    return [(c.plan, c._operands) for c in explanation.candidates if c.plan and c.verdict == "chosen"]


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """What ``function(*args, **kwargs)`` would run under the current settings. No kernel is launched."""
    call, session = capture(function, args, kwargs), current_session()
    direct = isinstance(function, DirectOperator)
    router, name = session.direct_router if direct else session.router, call.overload.operator.name
    if router is None:
        return _left_to_stock(call, "no backend has found its hardware")
    if reason := why_not_servable(router, call):
        return _left_to_stock(call, reason)
    call = with_real_stock(router, call)
    if not direct and name not in session.policy.operators:
        reason = "the settings ops and exclude leave this operator out"
    elif not direct and call.stock:
        reason = why_left_alone(router, name)
    with unobserved():
        return _explained(router, call.read(router.target.device_type), reason)


def _left_to_stock(call: Call, reason: str) -> Explanation:
    return Explanation(call.overload.operator.name, call.overload.name, None, reason)


def _explained(router: Router, call: Call, reason: str | None) -> Explanation:
    choices = choices_for(router.choices, call.signature, call.stock)
    if is_transfer(call.signature):
        return _left_to_stock(call, TRANSFER)
    reason = reason or why_not_worth_planning(choices, call.overload, describe_call(call))
    try:
        candidates, reason = _candidates(router, choices, call, reason or router.refusal(call))
    except Unsupported as unsupported:
        candidates, reason = [], str(unsupported)
    # Without stock, so that no kernel is launched to try a rare dtype.
    pins = () if reason else Planner(choices, call.signature, None, compiles=False).pins(call.inputs)
    backend = None if reason else router.target.backend.name
    return Explanation(
        call.overload.operator.name, call.overload.name, backend, reason, tuple(candidates), pins
    )


def _candidates(
    router: Router, choices: Choices, call: Call, reason: str | None
) -> tuple[list[Candidate], str | None]:
    """All verdicts, and the reason for stock PyTorch to run, if `reason` or the verdicts give one."""
    lowered = lower(choices.target, call.signature, describe_call(call))
    reason = reason or (lowered.lowering.slower if choices.routing == "fastest" else None)
    if not reason and (record := router.cannot_run_now(call, lowered.lowering)):
        reason = record.reason
    candidates = []
    for bound in lowered.lowering.problems:
        settled = False
        for kernel, verdict, why, plan in offers(choices, lowered, bound):
            decides = plan is not None and not (settled or reason)
            if decides and verdict == "slower":
                reason = f"{kernel.name}: {why}"
            chosen = decides and verdict == "able"
            candidates.append(
                Candidate(
                    kernel.name, "chosen" if chosen else verdict, why, bound.problem, plan, bound.operands
                )
            )
            settled |= plan is not None
        if not settled:
            reason = reason or "every kernel declines"
    return candidates, reason
