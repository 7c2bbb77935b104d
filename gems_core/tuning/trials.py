"""Running one call under a trial table, by the same route that a program's call takes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gems_core._compat.torch_private import LocalDispatchMode
from gems_core.backends.tables import Table
from gems_core.backends.target import Target
from gems_core.bench import workloads
from gems_core.bench.calls import BenchCall
from gems_core.bench.drawn import with_tensors
from gems_core.bench.oracle import POISON, Oracle
from gems_core.direct.intercept import capture
from gems_core.dispatch.router import Router
from gems_core.dispatch.settings import Policy, gate_allowed
from gems_core.errors import FallbackError
from gems_core.planning.calls import Call, map_tensors, map_written, tensors_of, written_tensors
from gems_core.planning.lowering import describe_call, lower
from gems_core.planning.routes import Declined
from gems_core.planning.stock import call_stock, deterministic_mode
from gems_core.tuning.recorded import RecordedCall
from gems_core.tuning.synthesis import restorer, synthesise

_USUAL_SETTINGS = partial(deterministic_mode, "default")


def router_for(target: Target, table: Table, routing: str = "always", fallback: str = "error") -> Router:
    policy = Policy(frozenset(), fallback, routing=None, verify=0.0, check_indices=None, gated=gate_allowed())
    return Router(replace(target, trial_table=table), policy, routing)


@dataclass(frozen=True)
class Case:
    """A call to tune on. Its tensors exist only while a `Trial` holds them."""

    name: str
    make: Callable[[], Call]
    torch_settings: Callable[[], contextlib.AbstractContextManager[None]] = _USUAL_SETTINGS

    @staticmethod
    def of_workload(name: str, make: Callable[[], BenchCall]) -> Case:
        def captured() -> Call:
            call = make()
            return capture(call.fn, call.args, {})

        return Case(name, captured)

    @staticmethod
    def of_record(name: str, target: Target, call: RecordedCall, skewed: bool = False) -> Case:
        return Case(name, partial(synthesise, target, call, skewed), call.torch_settings)


class _PoisonNewMemory(LocalDispatchMode):
    """Freed memory holds the right results of earlier configs, which would hide a missing store."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.empty_strided.default:
            result.untyped_storage().fill_(POISON)
        return result


class Trial:
    """A case with its tensors."""

    def __init__(self, case: Case, target: Target) -> None:
        self.case, self._target = case, target
        call = self.call = workloads.seeded(case.make, target.device_type)
        self.operator = call.overload.operator.name
        with self.case.torch_settings():
            call.read(target.device_type)
            self.lowering = lower(target, call.signature, describe_call(call)).lowering
        problems = [bound.problem for bound in self.lowering.problems]
        self.elements = max((getattr(problem, "elements", 0) for problem in problems), default=0)
        """Of its largest problem."""
        tensors = tuple(tensors_of(call.args, call.kwargs))
        # A foreach call in place returns nothing, and is judged by the tensors that it updates.
        returns = call.overload.schema.returns
        self._updated = [] if returns else written_tensors(call.overload, call.args, call.kwargs)
        initial = tensors[0].clone() if returns and call.overload.schema.in_place else None
        self.stock = BenchCall(
            partial(_on_stock, call), tensors, 0, initial, is_random=call.overload.is_random
        )
        self.reset = restorer(self._updated) if self._updated else self.stock.reset

    def with_skewed_indices(self) -> Trial:
        """The same layouts with made-up indices that pile up on a few targets."""
        recorded = RecordedCall.of(self.call)
        return Trial(Case.of_record(self.case.name, self._target, recorded, skewed=True), self._target)

    def checked(self, table: Table) -> Callable[[], Any]:
        """What runs the call under `table`. Raises unless kernels served it and their result is right."""
        call, router = self.call, router_for(self._target, table)
        with self.case.torch_settings():
            route = router.cache.find(call.read(self._target.device_type)).route
            if isinstance(route, Declined):
                raise FallbackError(route.record.reason)
            self.reset()
            oracle = self.oracle
            oracle.prepare()
            for out in tensors_of([], _outs(call)):
                out.fill_(1)  # It may hold an earlier right result.
            with _PoisonNewMemory():
                result = router.serve(call)
            if self._updated:
                result = [tensor.clone() for tensor in self._updated]
                self.reset()  # The judge reads the operands again.
            oracle.check(result)
        return partial(router.serve, call)

    @cached_property
    def oracle(self) -> Oracle:
        if self._updated:
            return Oracle(replace(self.stock, fn=partial(_updated_copies, self.call)), self.call)
        return Oracle(self.stock)


def _outs(call: Call) -> dict[str, Any]:
    return {p.name: call.kwargs[p.name] for p in call.overload.schema.parameters if p.is_out}


def _on_stock(call: Call, *tensors: Tensor) -> Any:
    given = with_tensors(call, tensors)
    # The expected result must not be where the kernels write theirs.
    _, outs = map_tensors(lambda out: out.new_empty_strided(out.shape, out.stride()), [], _outs(given))
    return call_stock(call.overload, given.args, {**given.kwargs, **outs})


def _updated_copies(call: Call, *tensors: Tensor) -> list[Tensor]:
    given = with_tensors(call, tensors)
    args, kwargs = map_written(Tensor.clone, call.overload, given.args, given.kwargs)
    call_stock(call.overload, args, kwargs)
    return written_tensors(call.overload, args, kwargs)
