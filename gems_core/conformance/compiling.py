"""Compiling a backend's plans with no device, since the simulator accepts code that a compiler rejects."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gems_core as gems
from gems_core.conformance.calls import calls_with_origins
from gems_core.conformance.catalog import named_or_indexing
from gems_core.conformance.loop_samples import NamedPlan, loop_plans
from gems_core.conformance.observe import conditions
from gems_core.conformance.subject import Subject, enabled_router
from gems_core.errors import BackendError
from gems_core.plugin import Driver, Operand, Plan


class Compiled(NamedTuple):
    kernel: str
    """The `Kernel` whose plan launches it."""
    function: str
    case: str
    """The id of the first check that needs it."""
    asm: Mapping[str, Any]
    """The compiler's output at each stage, such as ``ptx`` or ``amdgcn``."""


def compile_cases(
    backend: str,
    target: tuple[str, Any, int],
    *,
    profile: str | None = None,
    ops: Sequence[str] = (),
    sweeps: bool = False,
    kernels: str | tuple[str, ...] | None = None,
) -> list[Compiled]:
    """Compile each distinct launch that `case_calls` would make, for a target like ``("cuda", 90, 32)``.

    With `kernels`, a prefix of kernel names or several, it takes every plan that those kernels offer,
    whether or not it would be chosen. The first that does not compile raises `BackendError`.
    """
    calls = list(calls_with_origins(ops, sweeps))
    with Subject.find(backend, True, profile).serving(named_or_indexing(ops)):
        driver = enabled_router().target.driver
        plans = []
        for origin, call in calls:
            with conditions(origin):
                explanation = gems.explain(call.function, *call.args, **call.kwargs)
            for offer in explanation.candidates:
                if offer.plan and (
                    offer.kernel.startswith(kernels) if kernels else offer.verdict == "chosen"
                ):
                    plans.append(NamedPlan(call.id, offer.kernel, offer.plan, offer._operands))
    if not (compiled := _compile(plans, target, driver)):
        raise BackendError(f"nothing was compiled: no selected kernel of {backend!r} plans any of the cases")
    return compiled


def compile_loops(
    backend: str, target: tuple[str, Any, int], *, profile: str | None = None
) -> list[Compiled]:
    """As `compile_cases`, for some thirty Maps and Reduces that use every primitive and every kind of layout.

    They stand for all the operators that lower to those two problems.
    """
    with Subject.find(backend, True, profile).serving():
        simulated = enabled_router().target
        plans = list(loop_plans(simulated))
    return _compile(plans, target, simulated.driver)


def compile_all(
    plans: Iterable[tuple[Plan, Mapping[str, Operand]]],
    target: tuple[str, Any, int],
    driver: Driver | None = None,
) -> list[Any]:
    """Triton's compiled kernel for each distinct launch of `plans`, for a test to look into."""
    from gems_core._compat.triton_compile import compile_offline
    from gems_core.runtime.offline import variants

    return [compile_offline(kernel, args, x.options, target) for kernel, args, x in variants(plans, driver)]


def _compile(
    plans: Sequence[NamedPlan], target: tuple[str, Any, int], driver: Driver | None
) -> list[Compiled]:
    from gems_core._compat.triton_compile import compile_offline
    from gems_core.runtime.offline import variants

    origins = {id(step): (each.kernel, each.case) for each in plans for step in each.plan.steps}
    compiled = []
    for function, args, launch in variants(((each.plan, each.operands) for each in plans), driver):
        kernel, case = origins[id(launch)]
        try:
            binary = compile_offline(function, args, launch.options, target)
        except Exception as error:  # Each vendor's compiler has exception types of its own.
            raise BackendError(
                f"{kernel} ({launch.kernel.__name__}) does not compile for {target} in {case}: {error}"
            ) from error
        compiled.append(Compiled(kernel, launch.kernel.__name__, case, binary.asm))
    return compiled
