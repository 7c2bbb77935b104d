"""Sending one call to its cached route, or to stock PyTorch under the fallback policy."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gems_core.backends.target import Target
from gems_core.caller import caller
from gems_core.checking.indices import bounded, capturing, first_fault, indices_of
from gems_core.checking.verifier import Verifier
from gems_core.dispatch.settings import Policy
from gems_core.errors import FallbackError, GemsWarning
from gems_core.operators.lowering import Unsupported, require
from gems_core.operators.registry import Overload
from gems_core.planning import routes
from gems_core.planning.arguments import (
    Args,
    Kwargs,
    described,
    signature,
    tensors_of,
    with_host_scalar,
    with_spare_destination,
)
from gems_core.planning.kernels import lower
from gems_core.planning.recording import Call, Outcome, announce, listeners
from gems_core.planning.routes import Declined, Served, StockIsFaster
from gems_core.planning.stock import Stock, call_stock, implements_dtype
from gems_core.plugin import Config

MAX_ROUTES = 4096
MAX_WARNINGS = 256
OUT_OF_RANGE = "an index is out of range"
TOO_SMALL = "the call is small enough for stock PyTorch to be faster"

Teach = Callable[["Router", Served | Declined], None]


class Router:
    def __init__(
        self, target: Target, policy: Policy, routing: str | None, config: Config | None = None
    ) -> None:
        self.target, self.fallback, self.config = target, policy.fallback, config or {}
        self.check_indices = policy.check_indices
        self.verifier = Verifier(target, policy.verify, self.config) if policy.verify else None
        self._guarded = bool(target.simulated or self.check_indices or self.verifier)
        self.gated = policy.gated and not self._guarded
        self.routing = routing or ("always" if target.simulated else "fastest")
        self._routes: dict[tuple[Any, ...], Served | Declined] = {}
        self._warned: set[tuple[str, str | None]] = set()

    def smallest(self, overload: Overload) -> int:
        """The size under which a call goes straight to stock PyTorch."""
        if self.routing == "always":
            return 0
        return self.target.stock_wins_below.get(overload.operator.name, 0)

    def serve(
        self, overload: Overload, stock: Stock, args: Args, kwargs: Kwargs, teach: Teach | None = None
    ) -> Any:
        """`teach` hears of the route, unless the fallback policy has something to say about it."""
        route, tensors = self.route(overload, stock, args, kwargs)
        if teach and (route.call.outcome != "cannot" or self.fallback == "allow"):
            teach(self, route)
        if isinstance(route, Declined):
            return self.decline(route.call, overload, stock, args, kwargs)
        if route.overlaps(tensors):
            # Only PyTorch knows which overlaps it allows, and no rehearsal can reproduce one.
            return self.decline(
                declined(overload, "invalid", "the operands overlap in memory"), overload, stock, args, kwargs
            )
        if route.resized:
            tensors[route.resized.slot].resize_(route.resized.elements).as_strided_(
                route.resized.shape, route.resized.strides
            )
            return self.serve(overload, stock, args, kwargs)
        if self._guarded:
            return self._serve_guarded(route, tensors, overload, stock, args, kwargs)
        result = route.run(tensors)
        if result is None:
            return self._serve_leaner(route, tensors, overload, stock, args, kwargs)
        if listeners:
            announce(route.call)
        return result

    def _serve_guarded(
        self,
        route: Served,
        tensors: list[Tensor],
        overload: Overload,
        stock: Stock,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Run `route` with whichever checks are due, all of which wait for the device."""
        may_wait = not capturing(route.device)
        verifier = self.verifier if may_wait and self.verifier and self.verifier.picks() else None
        if may_wait and (verifier or self.check_indices or self.target.simulated):
            fault = first_fault(overload, bounded(route.index_ranges, tensors))
            if fault and self.target.simulated and not self.check_indices:
                _rehearse(overload, stock, args, kwargs)
                call = declined(overload, "invalid", OUT_OF_RANGE)
                return self.decline(call, overload, stock, args, kwargs)
            _raise_index_fault(overload, fault)
        judge = verifier and verifier.before(route, overload, args, kwargs)
        result = route.run(tensors)
        if result is None:
            return self._serve_leaner(route, tensors, overload, stock, args, kwargs)
        announce(replace(route.call, verified=True) if judge else route.call)
        if judge:
            judge(tensors, result)
        return result

    def _serve_leaner(
        self,
        route: Served,
        tensors: list[Tensor],
        overload: Overload,
        stock: Stock,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Memory ran out: take the next plan that needs less scratch. The next call tries `route` again."""
        # Dropping what the route did allocate makes room.
        tensors[:] = tensors_of(described(overload, args), kwargs)
        route.leaner = route.leaner or self._plan(overload, stock, args, kwargs, route.scratch_bytes)
        if isinstance(route.leaner, Declined):
            return self.decline(route.leaner.call, overload, stock, args, kwargs)
        return self._serve_guarded(route.leaner, tensors, overload, stock, args, kwargs)

    def route(
        self, overload: Overload, stock: Stock, args: Args, kwargs: Kwargs
    ) -> tuple[Served | Declined, list[Tensor]]:
        """The call's route, planned now unless it is cached, and its tensors by slot."""
        position = overload.operator.value_position
        read = args if position is None else with_host_scalar(args, position)
        tensors: list[Tensor] = []
        key: tuple[Any, ...] = (
            overload.name,
            torch.are_deterministic_algorithms_enabled(),
            signature(read, tensors),
        )
        if kwargs:
            key += (*kwargs, signature(kwargs.values(), tensors))
        route = self._routes.get(key)
        if route is None:
            route = self._plan(overload, stock, args, kwargs)
            if len(self._routes) >= MAX_ROUTES:
                # Starting afresh needs no lock and no bookkeeping on a hit; the kernels stay compiled.
                self._routes = {}
            self._routes[key] = route
        return route, tensors

    def _plan(
        self, overload: Overload, stock: Stock, args: Args, kwargs: Kwargs, scratch_below: float = math.inf
    ) -> Served | Declined:
        try:
            lowered = lower(self.target, overload, described(overload, args), kwargs)
            require(implements_dtype(stock, overload, args, kwargs), "stock PyTorch does not take this dtype")
            return routes.build(self.target, lowered, self.routing, self.config, scratch_below)
        except Unsupported as reason:
            outcome: Outcome = "slower" if isinstance(reason, StockIsFaster) else "cannot"
            return Declined(declined(overload, outcome, str(reason)))

    def decline(self, call: Call, overload: Overload, stock: Stock, args: Args, kwargs: Kwargs) -> Any:
        """Leave the call to stock PyTorch. Its own error comes before anything that the policy says."""
        if self.check_indices and not capturing(args[0].device):
            _raise_index_fault(
                overload, first_fault(overload, indices_of(self.target, overload, args, kwargs))
            )
        if call.outcome == "cannot" and self.fallback == "error":
            _rehearse(overload, stock, args, kwargs)
            raise FallbackError(
                f"{self._cannot(call)}. Set fallback to 'allow' or 'warn' to use stock PyTorch here."
            )
        result = _run_stock(overload, stock, args, kwargs)
        announce(call)
        if (
            call.outcome == "cannot"
            and self.fallback == "warn"
            and (call.op, call.reason) not in self._warned
            and len(self._warned) < MAX_WARNINGS
        ):
            self._warned.add((call.op, call.reason))
            warnings.warn(
                f"{self._cannot(call)}; stock PyTorch ran instead", GemsWarning, stacklevel=caller()[1]
            )
        return result

    def _cannot(self, call: Call) -> str:
        return f"the backend {self.target.backend.name!r} cannot serve {call.op}: {call.reason}"


def declined(overload: Overload, outcome: Outcome, reason: str) -> Call:
    return Call(overload.operator.name, overload.name, outcome, reason=reason)


def _rehearse(overload: Overload, stock: Stock, args: Args, kwargs: Kwargs) -> None:
    """Raise whatever stock PyTorch would raise for the call, leaving its operands untouched."""
    _run_stock(overload, stock, *with_spare_destination(overload, args, kwargs))


def _run_stock(overload: Overload, stock: Stock, args: Args, kwargs: Kwargs) -> Any:
    try:
        return call_stock(stock, args, kwargs)
    except Exception:
        announce(declined(overload, "invalid", "PyTorch rejects the call"))
        raise


def _raise_index_fault(overload: Overload, fault: Exception | None) -> None:
    if fault:
        announce(declined(overload, "invalid", OUT_OF_RANGE))
        raise fault
