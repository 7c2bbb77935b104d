"""Installing gems in PyTorch's dispatcher, at the device's key, and taking it out again."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

import torch

from gems_core._compat.torch_private import hide_from_dynamo, key_set, registrations, unregister
from gems_core.dispatch.gate import Gate, library
from gems_core.dispatch.router import TOO_SMALL, Router, declined
from gems_core.locks import fork_safe_lock
from gems_core.operators.registry import Overload
from gems_core.planning.recording import listeners
from gems_core.planning.routes import Declined, Served
from gems_core.planning.stock import thread

_LOOK_EVERY_S = 0.25


class _Override:
    """One overload's kernel at one key. Without a router it passes every call through."""

    def __init__(self, overload: Overload, key: str, gates: Any) -> None:
        self.overload, self.key = overload, key
        self.router: Router | None = None
        self.unchecked_below = 0
        self.gate = Gate.open(gates, overload, key) if gates else None
        stock = torch.library.get_kernel(overload.qualified_name, key).call_boxed
        # Nothing lies below a device's key, and having the dispatcher pass the set costs on every call.
        keys, size = key_set(key), overload.operator.size
        bound = functools.partial(stock, keys)
        too_small = declined(overload, "slower", TOO_SMALL)
        teach = self._teach if self.gate else None

        @hide_from_dynamo
        def kernel(*args: Any, **kwargs: Any) -> Any:
            if _next_look and monotonic() > _next_look:
                _add_gates_if_built()
            elements = size(args)
            if elements < self.unchecked_below and not listeners:
                return stock(keys, *args, **kwargs)
            router = self.router
            if router is None or thread.in_stock:
                return stock(keys, *args, **kwargs)
            # Not read when enabling: it may ask the device its name, and a started device cannot fork.
            smallest = router.smallest(overload)
            if elements < smallest:
                self._remember(router, smallest)
                return router.decline(too_small, overload, bound, args, kwargs)
            return router.serve(overload, bound, args, kwargs, None if listeners else teach)

        self._library = torch.library.Library(overload.operator.namespace, "IMPL")
        self._library.impl(overload.name, kernel, key, allow_override=True)
        if self.gate:
            self.gate.register()
        self._registrations = None if gates else registrations(overload.qualified_name, key)

    def awaits_gate(self) -> bool:
        """A kernel that someone has registered over this one may hold on to it, so it must then stay."""
        known = self._registrations
        return known is not None and known == registrations(self.overload.qualified_name, self.key)

    def attach(self, router: Router | None) -> None:
        self.router, self.unchecked_below = router, 0
        if self.gate:
            self.gate.forget()

    def remove(self) -> None:
        if self.gate:
            self.gate.close()
        unregister(self._library)

    def _remember(self, router: Router, smallest: int) -> None:
        with _changing:
            if self.router is router and not router.check_indices:
                self.unchecked_below = smallest
                if self.gate and router.gated:
                    self.gate.pass_below(smallest)

    def _teach(self, router: Router, route: Served | Declined) -> None:
        with _changing:
            if self.gate and self.router is router and router.gated:
                self.gate.learn(route)


_changing = fork_safe_lock()
_installed: dict[tuple[str, str], _Override] = {}
_replaced: list[Any] = []
"""Kernels that were running when gates took their place, and so must not be freed."""
_next_look = 0.0
"""When to see whether the gate has been built; 0 if it is not awaited."""


def install(router: Router | None, overloads: Iterable[Overload]) -> None:
    """Route exactly `overloads` through `router`."""
    global _next_look
    wanted = {(o.qualified_name, router.target.dispatch_key): o for o in overloads} if router else {}
    with _changing, _overriding():
        # The dispatcher reads its table without a lock, so a kernel goes only while no call can be in it.
        removable = not _other_threads_busy()
        for name in _installed.keys() - wanted.keys():
            _installed[name].attach(None)
            if removable:
                _installed.pop(name).remove()
        source = library.current() if router and router.gated else None
        if source:
            source.start()
        for name, overload in wanted.items():
            if name not in _installed:
                _installed[name] = _Override(overload, name[1], source and source.loaded)
            _installed[name].attach(router)
        awaited = source and any(override.awaits_gate() for override in _installed.values())
        _next_look = monotonic() if awaited else 0.0


def _add_gates_if_built() -> None:
    """Install the overrides afresh, since a gate must see stock's kernel before Python's covers it."""
    global _next_look
    with _changing:
        if not _next_look:
            return
        source = library.current()
        gates = source.look()
        if not gates or _other_threads_busy():
            _next_look = 0.0 if source.fault else monotonic() + _LOOK_EVERY_S
            return
        _next_look = 0.0
        for name, old in list(_installed.items()):
            if old.awaits_gate():
                _replaced.append(torch.library.get_kernel(*name))
                old.remove()
                with _overriding():
                    _installed[name] = _Override(old.overload, old.key, gates)
                _installed[name].attach(old.router)


@contextlib.contextmanager
def _overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def _other_threads_busy() -> bool:
    """Whether another thread is doing anything but wait inside the `threading` module."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(frame.f_code.co_filename != threading.__file__ for frame in frames.values())
