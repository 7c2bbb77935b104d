"""Turning gems on and off for the whole process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gems_core.backends.discovery import plugins
from gems_core.backends.target import resolve
from gems_core.caller import warn_at_caller
from gems_core.dispatch import attention_dropout, overrides
from gems_core.dispatch.coverage import overridden
from gems_core.dispatch.router import Router
from gems_core.dispatch.settings import Names, Policy, read_policy
from gems_core.locks import fork_safe_lock

_SORT = "aten::sort.values_stable"


class Session:
    """One set of settings, checked and resolved. It has no routers if ``auto`` found no hardware."""

    def __init__(
        self,
        backend: str | None = None,
        *,
        ops: Names | None = None,
        exclude: Names | None = None,
        fallback: str | None = None,
        routing: str | None = None,
        simulate: bool | None = None,
        profile: str | None = None,
        verify: bool | float | None = None,
        check_indices: bool | None = None,
    ) -> None:
        self.policy: Policy = read_policy(ops, exclude, fallback, routing, verify, check_indices)
        self.target = resolve(backend, simulate, profile)
        if self.target is None:
            _warn_of_no_hardware()
        self.router = self.new_router(self.policy.routing)
        # Whoever calls an operator of gems by name wants its kernel, unless they say otherwise.
        self.direct_router = self.new_router(self.policy.routing or "always")

    def new_router(self, routing: str | None, config: dict[str, Any] | None = None) -> Router | None:
        if self.target is None:
            return None
        sorts = overrides.has_stock_kernel(plugins().overloads[_SORT], self.target.dispatch_key)
        return Router(self.target, self.policy, routing, config, sorts)


@functools.cache
def _warn_of_no_hardware() -> None:
    message = (
        "gems found no plugin for this machine's hardware, so PyTorch runs unchanged; `gems info` says why"
    )
    warn_at_caller(message)


@dataclass(eq=False)
class _Layer:
    session: Session | None


@dataclass(slots=True)
class _InForce:
    """What a fused model asks of the active session at each token, one step away and not five."""

    is_fastest: bool = False


in_force = _InForce()
# The first layer is the process's own, and each `use` adds one. The last is in force.
_layers = [_Layer(None)]
_lock = fork_safe_lock()


def active() -> Session | None:
    return _layers[-1].session


def _apply() -> None:
    session = active()
    in_force.is_fastest = bool(session and session.router and session.router.choices.routing == "fastest")
    if session and session.router:
        overrides.install(session.router, overridden(session.router, session.policy.operators))
        attention_dropout.install(session.router, session.policy.operators)
    else:
        overrides.install(None, ())
        attention_dropout.install(None, ())


def _set(session: Session | None) -> None:
    with _lock:
        _layers[-1].session = session
        _apply()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Stock PyTorch for one block, which must not change the settings. gems keeps its routes meanwhile."""
    with _lock:
        attention_dropout.install(None, ())
    try:
        with overrides.lifted():
            yield
    finally:
        with _lock:
            if session := active():
                attention_dropout.install(session.router, session.policy.operators)


def enable(
    backend: str | None = None,
    *,
    ops: Names | None = None,
    exclude: Names | None = None,
    fallback: str | None = None,
    routing: str | None = None,
    simulate: bool | None = None,
    profile: str | None = None,
    verify: bool | float | None = None,
    check_indices: bool | None = None,
) -> None:
    """Serve PyTorch's operators from a backend's kernels, in all threads, until `disable`.

    An omitted argument takes its ``GEMS_*`` variable. If the settings are refused, nothing changes.
    """
    _set(
        Session(
            backend,
            ops=ops,
            exclude=exclude,
            fallback=fallback,
            routing=routing,
            simulate=simulate,
            profile=profile,
            verify=verify,
            check_indices=check_indices,
        )
    )


def disable() -> None:
    """Give every operator back to stock PyTorch."""
    _set(None)


@contextlib.contextmanager
def use(backend: str | None = None, **settings: Any) -> Iterator[None]:
    """`enable` with the same arguments for one block, and then restore what was there."""
    layer = _Layer(Session(backend, **settings))
    try:
        with _lock:
            _layers.append(layer)
            _apply()
        yield
    finally:
        with _lock:
            _layers.remove(layer)
            _apply()
