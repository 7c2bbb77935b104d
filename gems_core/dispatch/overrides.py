"""Installing gems in PyTorch's dispatcher, at the device's key, and taking it out again."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gems_core._compat import torch_dispatcher as dispatcher
from gems_core._compat.torch_private import hide_from_dynamo
from gems_core.dispatch.gate import Gate, Libraries, libraries_for, marks_of
from gems_core.dispatch.router import Router
from gems_core.errors import NoKernelError
from gems_core.locks import fork_safe_lock
from gems_core.operators.registry import Overload
from gems_core.planning.cache import Found
from gems_core.planning.calls import Args, Call, Kwargs
from gems_core.planning.planner import longest_list
from gems_core.planning.recording import listeners
from gems_core.planning.stock import thread, unobserved


class _Override:
    """One overload's kernel at one key. Without a router it passes every call through.

    It outlives its registration, since torch leaks a little for each new registrar and each kernel looked up.
    """

    def __init__(self, overload: Overload, key: str) -> None:
        self.overload, self.key, self.name = overload, key, overload.qualified_name
        self.router: Router | None = None
        self.gate: Gate | None = None
        self.is_registered = self._uses_gate = False
        self._serial = next(_serials)
        """The dispatcher lists it as a line number, which tells one override's kernels from another's."""
        self._registrar = dispatcher.new_registrar(overload.schema.namespace, self._serial)
        # Nothing lies below a device's key, and having the dispatcher pass the set costs on every call.
        self._keys, self._parsed_key = dispatcher.key_set(key), dispatcher.parsed_key(key)
        self._stock: Any = None
        self._beneath: list[str] | None = None
        self._own_lines: dict[bool, str] = {}
        """How the dispatcher lists it, with a gate and without. Asking is slow."""
        self._library_entry = dispatcher.library_entry(self.name, key)
        self._has_met_another_kernel = False
        self._loaded_code: object = None
        """As it was when the dispatcher was last asked what lies beneath."""
        self._tensor_positions = [i for i, p in enumerate(overload.schema.parameters) if p.kind == "Tensor"]

    @property
    def has_stock(self) -> bool:
        return self._stock is not None

    @hide_from_dynamo
    def _kernel(self, *args: Any, **kwargs: Any) -> Any:
        router, stock = self.router, self._call_stock if self.has_stock else None
        if router and not (thread.in_gems and (stock or thread.needs_stock)):
            cache_route = self._cache_route if self._uses_gate and not listeners else None
            return router.serve(Call(self.overload, stock, args, kwargs), cache_route)
        if stock is None:
            raise NoKernelError(f"{self.name} has no kernel on this device while gems is disabled")
        with unobserved():
            return stock(*args, **kwargs)

    def _call_stock(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call_boxed(args, kwargs)
        except RuntimeError as error:
            if not (dispatcher.is_invalidated(error) and self._find_stock_again()):
                raise
        return self._call_boxed(args, kwargs)

    def _call_boxed(self, args: Args, kwargs: Kwargs) -> Any:
        call = functools.partial(self._stock.call_boxed, self._keys, *args, **kwargs)
        # The dispatcher unwraps the number in ``x * 0.5`` on its way into Python.
        numbers = any(
            isinstance(args[i], int | float | complex) for i in self._tensor_positions if i < len(args)
        )
        return dispatcher.with_numbers_as_tensors(call) if numbers else call()

    def _find_stock_again(self) -> bool:
        """Whoever registered the kernel beneath has taken it out. False if there is no other to find."""
        with _changing, _overriding():
            self._has_met_another_kernel = True
            _removed_in_use.append(torch.library.get_kernel(self.name, self.key))
            with dispatcher.native_override_lifted(self.name, self.key):
                if not self._is_on_top():
                    return False
                _removed_in_use.append(torch.library.get_kernel(self.name, self.key))
                self._unregister()
                self._beneath = None
                self.register(self.gate.libraries if self.gate else None)
        return self.has_stock

    def register(self, libraries: Libraries | None) -> None:
        beneath = self._beneath
        if self._may_have_other_kernels():
            beneath = dispatcher.registrations(self.name, self.key)
            self._loaded_code = dispatcher.loaded_code()
        if beneath != self._beneath:
            exists = dispatcher.has_computed_kernel(self.name, self.key)
            self._stock = torch.library.get_kernel(self.name, self.key) if exists else None
        if libraries is None:
            self.gate = None
        elif self.gate is None or beneath != self._beneath:
            self.gate = Gate(libraries, self.overload, self.key, self._serial)
            self.attach(self.router)
        self._beneath, self.is_registered = beneath, True
        self._registrar.impl(self.overload.name, self._parsed_key, self._kernel, False)
        if self.gate:
            self.gate.register()
        if bool(self.gate) not in self._own_lines:
            self._own_lines[bool(self.gate)] = dispatcher.registrations(self.name, self.key)[0]

    def can_serve(self, overload: Overload, libraries: Libraries | None) -> bool:
        """Whether its gate, or its lack of one, will do."""
        if self.gate is None or libraries is None:
            return libraries is None
        same_arguments = self.gate.marks == marks_of(overload)
        return same_arguments and self.gate.libraries.gate is libraries.gate

    def serve(self, overload: Overload, router: Router | None, libraries: Libraries | None) -> None:
        if not self.is_registered and not self.can_serve(overload, libraries):
            self.gate = None
        self.overload, self._uses_gate = overload, libraries is not None
        if self.gate and libraries:
            self.gate.libraries = libraries
        self.attach(router)
        if not self.is_registered:
            self.register(libraries)

    def attach(self, router: Router | None) -> None:
        self.router = router
        if self.gate:
            # Python checks the indices even of a call that stock runs.
            most = (
                longest_list(router.choices, self.overload) if router and not router.check_indices else None
            )
            self.gate.reset(router is not None, most)

    def remove(self) -> bool:
        """False if it has to stay, since a kernel that someone registered over it may call it."""
        if self._is_on_top():
            self._unregister()
            return True
        with dispatcher.native_override_lifted(self.name, self.key):
            return self._is_on_top() and self.remove()

    def _is_on_top(self) -> bool:
        return self.is_registered and (
            not self._may_have_other_kernels()
            or dispatcher.registrations(self.name, self.key)[0] in self._own_lines.values()
        )

    def _may_have_other_kernels(self) -> bool:
        """Whether another's kernel may have come or gone here. The dispatcher is slow to say for sure."""
        self._has_met_another_kernel |= dispatcher.is_in_a_library(self._library_entry)
        return self._has_met_another_kernel or self._loaded_code != dispatcher.loaded_code()

    def _unregister(self) -> None:
        if self.gate:
            self.gate.unregister()
        self._registrar.reset()
        dispatcher.forget_resolved_keys(self.overload.function)
        self.is_registered = False

    def _cache_route(self, router: Router, call: Call, found: Found) -> None:
        with _changing:
            if self.gate and self.router is router:
                self.gate.store_route(call, found, router.needs_python(call, found.route))


_serials = itertools.count(1)
_changing = fork_safe_lock()
_overrides: dict[tuple[str, str], _Override] = {}
_covered: list[_Override] = []
"""Those that stay for good beneath another's kernel."""
_removed_in_use: list[Any] = []
"""Kernels that were taken out while a call was in them, and so must not be freed."""


def install(router: Router | None, overloads: Iterable[Overload]) -> None:
    """Route exactly `overloads` through `router`. The first call on a machine builds the gate."""
    key = router.target.dispatch_key if router else ""
    wanted = {(o.qualified_name, key): o for o in overloads if router and not o.is_decomposed_at(key)}
    libraries = libraries_for(router.target) if router and router.gated and wanted else None
    with _changing, _overriding():
        removable = may_remove_kernels()
        for name, override in [entry for entry in _overrides.items() if entry[1].is_registered]:
            fits = name in wanted and override.can_serve(wanted[name], libraries)
            # A gate that is not wanted may stay, but it slows each call a little.
            if fits and (libraries or not override.gate or not removable):
                continue
            override.attach(None)
            # One that cannot go yet stays idle, unless another must now be registered over it.
            is_covered = not override.remove() if removable else name in wanted
            if is_covered:
                _covered.append(_overrides.pop(name))
        for name, overload in wanted.items():
            if name not in _overrides:
                _overrides[name] = _Override(overload, key)
            _overrides[name].serve(overload, router, libraries)


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Take the overrides out for one block. One that has to stay idles, and its gate forgets its routes."""
    with _changing:
        removable = may_remove_kernels()
        routers = {override: override.router for override in _overrides.values() if override.is_registered}
        for override in routers:
            if not (removable and override.remove()):
                override.attach(None)
    try:
        yield
    finally:
        with _changing, _overriding():
            for override, router in routers.items():
                if override.is_registered:
                    override.attach(router)
                else:
                    override.register(override.gate.libraries if override.gate else None)


def may_remove_kernels() -> bool:
    """The dispatcher reads its table without a lock, so a kernel goes only while no call can be in it."""
    return not _other_threads_busy()


def has_stock_kernel(overload: Overload, key: str) -> bool:
    override = _overrides.get((overload.qualified_name, key))
    if override and override.is_registered:
        return override.has_stock
    return dispatcher.has_computed_kernel(overload.qualified_name, key)


@atexit.register
def _uninstall_at_exit() -> None:
    """A Python kernel must not outlive the interpreter."""
    for override in (*_overrides.values(), *reversed(_covered)):
        override._unregister()


@contextlib.contextmanager
def _overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def _other_threads_busy() -> bool:
    """Whether another thread is doing anything but wait inside the `threading` module."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    # A thread whose target is a C function shows `Thread.run` as its last frame.
    codes = (frame.f_code for frame in frames.values())
    return any(code.co_filename != threading.__file__ or code.co_name == "run" for code in codes)
