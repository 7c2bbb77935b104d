"""Reaching a kernel without overrides, by catching a call on its way down the dispatcher.

Autograd, autocast and vmap sit above that point, so a direct call keeps them all.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch.autograd.forward_ad import unpack_dual

from gems_core._compat.torch_private import (
    LocalDispatchMode,
    hide_from_dynamo,
    overload_name,
    under_dispatch_mode,
    under_function_transform,
)
from gems_core.backends.discovery import plugins
from gems_core.direct.tracing import call_twin
from gems_core.dispatch.router import TOO_SMALL, Router, declined
from gems_core.dispatch.session import Session, active
from gems_core.errors import GemsError
from gems_core.operators.lowering import Unsupported
from gems_core.operators.registry import Overload
from gems_core.planning.arguments import Args, Kwargs, tensors_of
from gems_core.planning.kernels import require_servable
from gems_core.planning.stock import EXTRAS, Stock, without_extras

_VARIABLES = [f"GEMS_{name.upper()}" for name in (*inspect.signature(Session).parameters, "cache_dir")]


@dataclass(frozen=True)
class Captured:
    """A call as the dispatcher sees it."""

    overload: Overload
    stock: Stock
    args: Args
    kwargs: Kwargs


def current_session() -> Session:
    """The enabled session, or else the one that the environment describes."""
    return active() or _session_for(tuple(map(os.environ.get, _VARIABLES)))


@functools.lru_cache(maxsize=1)
def _session_for(values: tuple[str | None, ...]) -> Session:
    return Session()


class _Intercept(LocalDispatchMode):
    def __init__(self, handle: Callable[[Captured], Any]) -> None:
        super().__init__()
        self._handle = handle

    @hide_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        overload = plugins().overloads.get(overload_name(func))
        if overload is None:
            return func(*args, **(kwargs or {}))
        return self._handle(Captured(overload, func, args, kwargs or {}))


def intercept(
    handle: Callable[[Captured], Any], function: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """Call `function`, with `handle` in place of each operator of gems that it reaches."""
    with _Intercept(handle):
        return function(*args, **kwargs)


def serve(router: Router, call: Captured) -> Any:
    """What an override does, for tensors that the dispatcher has not yet sorted by kind and device."""
    arguments = (call.overload, call.stock, call.args, call.kwargs)
    tensors = tensors_of(call.args, call.kwargs)
    try:
        for tensor in tensors:
            if tensor is tensors[0] or not tensor.is_cpu or tensor.dim():
                require_servable(router.target, [tensor])
    except Unsupported as reason:
        return router.decline(declined(call.overload, "cannot", str(reason)), *arguments)
    if call.overload.operator.size(call.args) < router.smallest(call.overload):
        return router.decline(declined(call.overload, "slower", TOO_SMALL), *arguments)
    return router.serve(*arguments)


def trace(call: Captured) -> Any:
    return call_twin(call.overload, call.args, call.kwargs)


def handler(router: Router) -> Callable[[Captured], Any]:
    """What to do with this thread's direct calls. A mode beneath would not see a kernel's launch."""
    return trace if under_dispatch_mode() else functools.partial(serve, router)


def is_differentiated(args: Args, kwargs: Kwargs) -> bool:
    """Whether autograd may record a call. The wrappers of ``torch.func`` hide what their tensors need."""
    return under_function_transform() or any(
        (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(tensor).tangent is not None
        for tensor in tensors_of(args, kwargs)
    )


def _is_recorded(args: Args, kwargs: Kwargs) -> bool:
    """Whether something above the interception keeps the call as ATen's, which does not wrap indices."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or is_differentiated(args, kwargs)


def intercept_with_extras(
    handle: Callable[[Captured], Any],
    function: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    extra: str | None,
) -> Any:
    """`intercept`, carrying the flag named `extra` past torch's function, which would refuse it."""
    if extra is None or extra not in kwargs:
        return intercept(handle, function, args, kwargs)
    if not kwargs[extra] or (extra == "wrap_negative" and _is_recorded(args, kwargs)):
        return intercept(handle, function, *without_extras(args, kwargs))

    def with_extra(call: Captured) -> Any:
        takes_it = EXTRAS.get(call.overload.operator.name) == extra
        return handle(replace(call, kwargs={**call.kwargs, extra: True}) if takes_it else call)

    return intercept(with_extra, function, args, {k: v for k, v in kwargs.items() if k != extra})


class DirectOperator:
    """A torch function whose operator runs on gems."""

    named: ClassVar[dict[str, DirectOperator]] = {}

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.__name__, self._function, self._extra = name, function, EXTRAS.get(name.rstrip("_"))
        self.__doc__ = f"``{name}`` as in torch, run on a gems kernel."
        self.named[name] = self

    def __repr__(self) -> str:
        return f"gems_core.ops.{self.__name__}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from gems_core.direct.in_graph import call_operator

            return call_operator(self.__name__, *args, **kwargs)
        router = current_session().direct_router
        if router:
            return self.intercepted(handler(router), args, kwargs)
        plain_args, plain_kwargs = without_extras(args, kwargs) if self._extra in kwargs else (args, kwargs)
        return self._function(*plain_args, **plain_kwargs)

    def intercepted(self, handle: Callable[[Captured], Any], args: Args, kwargs: Kwargs) -> Any:
        return intercept_with_extras(handle, self._function, args, kwargs, self._extra)


class _Caught(Exception):
    def __init__(self, call: Captured) -> None:
        self.call = call


def capture(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Captured:
    """The first operator of gems that `function` reaches, stopped before it runs."""

    def stop(call: Captured) -> None:
        raise _Caught(call)

    try:
        with torch.no_grad():
            if isinstance(function, DirectOperator):
                function.intercepted(stop, args, kwargs)
            else:
                intercept(stop, function, args, kwargs)
    except _Caught as caught:
        return caught.call
    name = getattr(function, "__name__", repr(function))
    raise GemsError(f"{name} reaches no operator that gems has; docs/operators.md lists them")
