"""Sending one call to its route, or to stock PyTorch under the fallback policy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gems_core._compat.torch_private import may_be_recomputed
from gems_core.backends.target import Target
from gems_core.caller import warn_at_caller
from gems_core.checking.indices import bounded, first_fault, indices_of, is_capturing
from gems_core.checking.verifier import Verifier
from gems_core.dispatch.gate import libraries_for
from gems_core.dispatch.settings import Policy
from gems_core.errors import FallbackError, NoKernelError
from gems_core.planning import routes
from gems_core.planning.cache import Found, RouteCache
from gems_core.planning.calls import Call, map_written, tensors_of
from gems_core.planning.generators import (
    TakeRandom,
    draws_from_the_devices_offset,
    generator_of,
    given_generator,
    may_keep_an_offset,
    seeded,
)
from gems_core.planning.kernels import Choices
from gems_core.planning.planner import LONG_LIST, Planner, declined, has_long_list
from gems_core.planning.recording import CallRecord, announce, listeners
from gems_core.planning.routes import Declined, OutOfScratch, Route, Served
from gems_core.planning.stock import call_stock, unobserved
from gems_core.plugin import Config
from gems_core.plugin.lowering import Lowering

MAX_WARNINGS = 256
OUT_OF_RANGE = "an index is out of range"
CANNOT_READ_BACK = "a size cannot be read from the device while a graph is captured"
CANNOT_LOCK = "without the gate, a draw on another thread could get the same random numbers"
MAY_BE_DRAWN_AGAIN = "checkpointing may repeat this draw once gems is off, and stock's numbers are others"

CacheRoute = Callable[["Router", Call, Found], None]

serve_wrappers: list[Callable[[Router, Call], Any]] = []
"""The last takes each call first, as ``gems profile`` does, and passes it on with ``is_wrapped=True``."""


class Router:
    def __init__(
        self,
        target: Target,
        policy: Policy,
        routing: str | None,
        config: Config | None = None,
        has_stock_sort: bool = True,
    ) -> None:
        self.target, self.fallback, self.check_indices = target, policy.fallback, policy.check_indices
        routing = routing or ("always" if target.simulated else "fastest")
        self.choices = Choices(target, routing, config or {}, has_stock_sort=has_stock_sort)
        self.cache = RouteCache(self.choices)
        self.verifier = Verifier(target, policy.verify, self.choices.config) if policy.verify else None
        self.gated = policy.gated and not target.simulated
        self._warned: set[tuple[str, str | None]] = set()
        self._asserts: dict[torch.device, bool] = {}

    def serve(self, call: Call, cache_route: CacheRoute | None = None, is_wrapped: bool = False) -> Any:
        """`cache_route` is given the call's route, for the gate."""
        if serve_wrappers and not is_wrapped:
            for wrapper in serve_wrappers[-1:]:  # Another thread may have just removed it.
                return wrapper(self, call)
        with unobserved():
            if call.stock and has_long_list(self.choices, call.overload, (*call.args, *call.kwargs.values())):
                return self.decline(call, declined(call.overload, "slower", LONG_LIST))
            found = self.cache.find(call.read(self.target.device_type))
            if cache_route:
                cache_route(self, call, found)
            return self._follow(call, found.route)

    def needs_python(self, call: Call, route: Route) -> bool:
        """Whether each call on this route needs a check, a warning or an error that the gate cannot give."""
        if isinstance(route, Declined):
            warns_or_raises = route.record.outcome == "cannot" and self.fallback != "allow"
            return not route.is_transfer and bool(self.check_indices or warns_or_raises)
        is_checked = route.value_checks or self.target.backend.refuses or self._needs_index_check(route)
        is_staged = route.resized or route.reads_back is not None
        # The gate's key has neither autocast nor the guard by which a thread suspends TF32.
        depends_on_thread = route.differs_under_autocast or call.signature.allows_tf32
        draws_in_python = route.random_offset and not (
            route.has_stock_stream and draws_from_the_devices_offset(call, route.device)
        )
        return bool(is_staged or draws_in_python or self.verifier or is_checked or depends_on_thread)

    def _follow(self, call: Call, route: Route) -> Any:
        if isinstance(route, Declined):
            if route.is_transfer and call.stock:
                return call_stock(call.overload, call.args, call.kwargs, call.stock)
            return self.decline(call, route.record, route.failed_to_compile)
        if reason := self.refusal(call):
            return self.decline(call, declined(call.overload, "cannot", reason))
        if route.reads_back is not None:
            if is_capturing(route.device):
                return self.decline(call, declined(call.overload, "cannot", CANNOT_READ_BACK))
            return self._run(call, route, None)
        if routes.overlaps(route, call.tensors):
            # These go to stock under every policy: a trial on a spare output would not overlap.
            return self.decline(call, declined(call.overload, "invalid", "the operands overlap in memory"))
        if record := self.cannot_run_now(call, route):
            return self.decline(call, record)
        for slot, holds, reason in route.value_checks:
            if not holds(call.tensors[slot]).all():
                return self.decline(call, declined(call.overload, "invalid", reason))
        if route.bumps_versions and _updates_an_inference_tensor(call, route):
            return self.decline(call, declined(call.overload, "invalid", "it updates an inference tensor"))
        if route.resized:
            for out in route.resized:
                call.tensors[out.slot].resize_(out.elements).as_strided_(out.shape, out.strides)
            return self.serve(call)
        verifier = self.verifier if self.verifier and self.verifier.picks() else None
        if verifier or self._needs_index_check(route):
            if not is_capturing(route.device):
                if record := self._check_indices(call, route):
                    return self.decline(call, record)
            elif (
                route.index_ranges and self.check_indices is not False and not self._has_asserts(route.device)
            ):
                reason = "its indices cannot be checked while a graph is captured"
                return self.decline(call, declined(call.overload, "cannot", reason))
            else:
                verifier = None
        return self._run(call, route, verifier)

    def refusal(self, call: Call) -> str | None:
        """Why the backend will not have a kernel touch one of the call's tensors."""
        refuses = None if self.target.simulated else self.target.backend.refuses
        return next(filter(None, map(refuses, call.tensors)), None) if refuses else None

    def cannot_run_now(self, call: Call, route: Served | Lowering) -> CallRecord | None:
        """Why it cannot run, for a cause outside the cache's key: autocast, the generator or a capture."""
        if route.differs_under_autocast and torch.is_autocast_enabled(route.device.type):
            return declined(call.overload, "cannot", "autocast may change the dtype of stock's result")
        if not route.random_offset:
            return None
        if (generator := given_generator(call)) and generator.device.type != route.device.type:
            return declined(call.overload, "invalid", "the generator is another device's")
        if is_capturing(route.device):
            return declined(call.overload, "cannot", "a captured graph would repeat its random numbers")
        if call.stock and not route.has_stock_stream and may_be_recomputed():
            return declined(call.overload, "cannot", MAY_BE_DRAWN_AGAIN)
        if call.stock and may_keep_an_offset(generator_of(call, route.device)) and not self._take_random:
            return declined(call.overload, "cannot", CANNOT_LOCK)
        return None

    @functools.cached_property
    def _take_random(self) -> TakeRandom | None:
        """A direct call may be the first to need the gate, and then waits for its build."""
        libraries = libraries_for(self.target) if self.gated else None
        return libraries.take_random if libraries else None

    def _run(self, call: Call, route: Served, verifier: Verifier | None) -> Any:
        judge = verifier.before(call, route) if verifier else None
        tensors = list(call.tensors)
        if route.random_offset:
            generator = generator_of(call, route.device)
            route = seeded(route, generator, self._take_random if may_keep_an_offset(generator) else None)
        try:
            result = routes.run(route, tensors)
        except OutOfScratch:
            pass
        else:
            if route.reads_back is not None:
                # A lone number comes through pinned memory, which is quicker.
                held = tensors[route.reads_back]
                values: list[Any] = [held.item()] if held.numel() == 1 else held.tolist()
                rest = call.resumed(values, tensors[:-1] if route.scratch_bytes else tensors)
                return self._follow(rest, self.cache.find(rest).route)
            if listeners:
                announce(replace(route.record, verified=True) if judge else route.record)
            if judge:
                judge(tensors, result)
            return result
        # Out here the exception has let go of what the route did allocate. The next call tries `route` again.
        del tensors
        less_scratch = replace(self.choices, scratch_below=route.scratch_bytes)
        return self._follow(call, Planner(less_scratch, call.signature, call.stock).route(call.inputs))

    def _needs_index_check(self, route: Served) -> bool:
        if not route.index_ranges or self.check_indices is not None:
            return bool(route.index_ranges and self.check_indices)
        return self.target.simulated or not self._has_asserts(route.device)

    def _has_asserts(self, device: torch.device) -> bool:
        if device not in self._asserts:
            self._asserts[device] = "debug" in self.target.hardware(device.index or 0).assert_options()
        return self._asserts[device]

    def _check_indices(self, call: Call, route: Served) -> CallRecord | None:
        """Raise for an index out of range. In simulation stock raises, and gets the call if it does not."""
        fault = first_fault(call.overload, bounded(route.index_ranges, call.tensors))
        stock_can_tell = self.target.simulated and call.overload.operator.stock_checks_indices
        if fault and stock_can_tell and not self.check_indices:
            _raise_if_stock_rejects(call)
            return declined(call.overload, "invalid", OUT_OF_RANGE)
        _raise_index_fault(call, fault)
        return None

    def decline(self, call: Call, record: CallRecord, failed_to_compile: bool = False) -> Any:
        """Leave the call to stock PyTorch. Its own error comes before anything that the policy says."""
        if self.check_indices and not any(is_capturing(t.device) for t in tensors_of(call.args, call.kwargs)):
            _raise_index_fault(call, first_fault(call.overload, indices_of(self.target, call)))
        if call.stock is None:
            announce(record)
            raise NoKernelError(
                f"{self._cannot(record)}, and PyTorch has no kernel of its own on this device"
            )
        if record.outcome == "cannot" and self.fallback == "error":
            _raise_if_stock_rejects(call)
            raise FallbackError(
                f"{self._cannot(record)}. Set fallback to 'allow' or 'warn' to use stock PyTorch here."
            )
        result = _run_stock(call)
        announce(record)
        if record.outcome == "cannot" and self.fallback == "warn":
            self._warn_once((record.op, record.reason), f"{self._cannot(record)}; stock PyTorch ran instead")
        elif failed_to_compile:
            advice = (
                "Stock PyTorch runs every call whose kernel does not compile; `gems run --report` lists them."
            )
            self._warn_once(("", None), f"{self._cannot(record)}. {advice}")
        return result

    def _warn_once(self, subject: tuple[str, str | None], message: str) -> None:
        if subject not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(subject)
            warn_at_caller(message)

    def _cannot(self, record: CallRecord) -> str:
        return f"the backend {self.target.backend.name!r} cannot serve {record.op}: {record.reason}"


def _updates_an_inference_tensor(call: Call, route: Served) -> bool:
    """Outside inference mode, where it has no version to bump."""
    written = (call.tensors[slot] for slot in route.written)
    return not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in written)


def _raise_if_stock_rejects(call: Call) -> None:
    """Run stock on spare destinations, which leaves the operands untouched."""

    def spare(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor.clone()
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    _run_stock(Call(call.overload, call.stock, *map_written(spare, call.overload, call.args, call.kwargs)))


def _run_stock(call: Call) -> Any:
    try:
        return call_stock(call.overload, call.args, call.kwargs, call.stock)
    except Exception:
        announce(declined(call.overload, "invalid", "PyTorch rejects the call"))
        raise


def _raise_index_fault(call: Call, fault: Exception | None) -> None:
    if fault:
        announce(declined(call.overload, "invalid", OUT_OF_RANGE))
        raise fault
