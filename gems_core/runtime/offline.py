"""The distinct kernels that some plans would compile, found with no device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gems_core.plugin import Driver, Launch, Operand, Plan
from gems_core.runtime.launches import ResolvedLaunch, resolve

Plans = Iterable[tuple[Plan, Mapping[str, Operand]]]


def distinct(plans: Plans, driver: Driver | None = None) -> Iterator[ResolvedLaunch]:
    """One launch for each kernel that `plans` would compile."""
    seen = set()
    for plan, operands in plans:
        for step in resolve(plan, operands, driver):
            if isinstance(step, ResolvedLaunch) and step.variant not in seen:
                seen.add(step.variant)
                yield step


def variants(plans: Plans, driver: Driver | None = None) -> Iterator[tuple[Any, list[Any], Launch]]:
    """Each of `distinct` as its function, its arguments and the plan's own launch."""
    return ((step.kernel, step.args, step.launch) for step in distinct(plans, driver))
