"""Saying what would run for a call, and why, without running it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gems_core.direct.intercept import Captured, DirectOperator, capture, current_session
from gems_core.dispatch.router import TOO_SMALL, Router
from gems_core.operators.lowering import Operand, Unsupported
from gems_core.planning.arguments import described
from gems_core.planning.kernels import lower
from gems_core.planning.routes import offers
from gems_core.plugin import Plan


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

    @property
    def kernel(self) -> str | None:
        if self.backend is None:
            return None
        return "+".join(c.kernel for c in self.candidates if c.verdict == "chosen") or "none"

    def __str__(self) -> str:
        outcome = (
            f"{self.kernel} on {self.backend}" if self.backend else f"stock PyTorch, because {self.reason}"
        )
        lines = (
            f"  {c.kernel}: {c.verdict}" + (f" ({c.reason})" if c.reason else "") for c in self.candidates
        )
        return "\n".join([f"{self.overload}: {outcome}", *lines])


def chosen_plans(explanation: Explanation) -> list[tuple[Plan, Mapping[str, Operand]]]:
    """The plans that would run, each with its operands, as `runtime.offline` takes them."""
    return [(c.plan, c._operands) for c in explanation.candidates if c.plan and c.verdict == "chosen"]


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """What ``function(*args, **kwargs)`` would run under the current settings. No kernel is launched."""
    call, session = capture(function, args, kwargs), current_session()
    direct = isinstance(function, DirectOperator)
    router, name = session.direct_router if direct else session.router, call.overload.operator.name
    if router is None:
        return Explanation(name, call.overload.name, None, "no backend has found its hardware")
    reason = None
    if not direct and name not in session.policy.operators:
        reason = "the settings ops and exclude leave this operator out"
    elif call.overload.operator.size(call.args) < router.smallest(call.overload):
        reason = TOO_SMALL
    try:
        candidates, reason = _candidates(router, call, reason)
    except Unsupported as unsupported:
        candidates, reason = [], str(unsupported)
    backend = None if reason else router.target.backend.name
    return Explanation(name, call.overload.name, backend, reason, tuple(candidates))


def _candidates(router: Router, call: Captured, reason: str | None) -> tuple[list[Candidate], str | None]:
    """All verdicts, and the reason for stock PyTorch to run, if `reason` or the verdicts give one."""
    lowered = lower(router.target, call.overload, described(call.overload, call.args), call.kwargs)
    hardware = router.target.hardware(lowered.device.index or 0)
    candidates = []
    for task in lowered.lowering.tasks:
        operands, settled = lowered.operands(task), False
        for kernel, verdict, why, plan in offers(
            router.target, lowered, task, hardware, router.routing, router.config
        ):
            decides = plan is not None and not (settled or reason)
            if decides and verdict == "slower":
                reason = f"{kernel.name}: {why}"
            chosen = decides and verdict == "able"
            candidates.append(
                Candidate(kernel.name, "chosen" if chosen else verdict, why, task.problem, plan, operands)
            )
            settled |= plan is not None
        if not settled:
            reason = reason or "every kernel declines"
    return candidates, reason
