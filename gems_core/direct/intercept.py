"""Reaching a kernel without overrides, by catching a call on its way down the dispatcher.

Autograd, autocast and vmap sit above that point, so a direct call keeps them all.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from gems_core._compat.torch_private import (
    LocalDispatchMode,
    call_at_key,
    hide_from_dynamo,
    is_plain,
    overload_name,
    reaches_composite,
    under_dispatch_mode,
    under_function_transform,
)
from gems_core.backends.discovery import Plugins, plugins
from gems_core.direct.tracing import trace
from gems_core.dispatch.overrides import has_stock_kernel
from gems_core.dispatch.router import Router
from gems_core.dispatch.session import Session, active
from gems_core.errors import GemsError
from gems_core.planning.calls import Args, Call, Kwargs, tensors_of
from gems_core.planning.planner import declined
from gems_core.planning.stock import call_stock, unobserved, without_flags

_VARIABLES = [f"GEMS_{name.upper()}" for name in (*inspect.signature(Session).parameters, "cache_dir")]

Handler = Callable[[Call], Any]


def current_session() -> Session:
    """The enabled session, or else the one that the environment describes."""
    return active() or _session_for(tuple(map(os.environ.get, _VARIABLES)))


@functools.lru_cache(maxsize=1)
def _session_for(values: tuple[str | None, ...]) -> Session:
    return Session()


class _Intercept(LocalDispatchMode):
    """With `opens_composites`, it also catches the operators that stock builds another out of."""

    def __init__(self, handle: Handler, opens_composites: bool) -> None:
        super().__init__()
        self._handle, self._opens_composites = handle, opens_composites
        self._opened: list[Any] = []

    @hide_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if overload := plugins().overloads.get(overload_name(func)):
            return self._handle(Call(overload, func, args, kwargs))
        # Under a mode, a composite such as detach calls itself.
        opens = self._opens_composites and func not in self._opened
        if opens and reaches_composite(func, tensors_of(args, kwargs)):
            self._opened.append(func)
            try:
                with self:
                    return call_at_key(func, "CompositeExplicitAutograd", args, kwargs)
            finally:
                self._opened.pop()
        return func(*args, **kwargs)


def intercept(
    handle: Handler, function: Callable[..., Any], args: Args, kwargs: Kwargs, opens_composites: bool = False
) -> Any:
    """Call `function`, with `handle` in place of each operator of gems that it reaches."""
    with _Intercept(handle, opens_composites):
        return function(*args, **kwargs)


def why_not_servable(router: Router, call: Call) -> str | None:
    """What the dispatcher would have kept from an override, since it sorts tensors by kind and device."""
    tensors, device_type = tensors_of(call.args, call.kwargs), router.target.device_type
    if not all(map(is_plain, tensors)):
        return "an operand is not a plain dense tensor"
    if tensors and all(tensor.device.type != device_type for tensor in tensors):
        return f"the operands are not on a {device_type} device"
    if call.overload.is_decomposed_at(router.target.dispatch_key):
        return "PyTorch builds it from other operators on this device"
    return None


def with_real_stock(router: Router, call: Call) -> Call:
    """`call`, with no stock kernel if the device has none."""
    exists = has_stock_kernel(call.overload, router.target.dispatch_key)
    return call if exists else Call(call.overload, None, call.args, call.kwargs)


def serve(router: Router, call: Call) -> Any:
    """What an override does."""
    with unobserved():
        if reason := why_not_servable(router, call):
            if call.overload.operator.transfers:
                return call_stock(call.overload, call.args, call.kwargs, call.stock)
            return router.decline(call, declined(call.overload, "cannot", reason))
        return router.serve(with_real_stock(router, call))


def handler(router: Router) -> Handler:
    """What to do with this thread's direct calls. A mode beneath would not see a kernel's launch."""
    if under_dispatch_mode():
        return trace
    autocasts = torch.is_autocast_enabled(router.target.device_type)
    return functools.partial(_serve_with_autocast if autocasts else serve, router)


def _serve_with_autocast(router: Router, call: Call) -> Any:
    """A dispatch mode runs with autocast off, but a stock kernel's own calls do not."""
    with torch.autocast(router.target.device_type):
        return serve(router, call)


def is_differentiated(args: Args, kwargs: Kwargs) -> bool:
    """Whether autograd may record a call. The wrappers of ``torch.func`` hide what their tensors need."""
    return under_function_transform() or any(
        (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(tensor).tangent is not None
        for tensor in tensors_of(args, kwargs)
    )


def is_recorded(args: Args, kwargs: Kwargs) -> bool:
    """Whether something above the interception keeps the call as ATen's, which has no flags."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or is_differentiated(args, kwargs)


def intercept_with_flags(
    handle: Handler, function: Callable[..., Any], args: Args, kwargs: Kwargs, flags: Mapping[str, Any]
) -> Any:
    """`intercept`, carrying `Operator.flags` past torch's function, which would refuse them."""
    given = [flag for flag in flags if kwargs.get(flag)]
    if not given or (any(flags[flag] for flag in given) and is_recorded(args, kwargs)):
        return intercept(handle, function, *without_flags(flags, args, kwargs))

    def with_flags(call: Call) -> Any:
        taken = {flag: True for flag in given if flag in call.overload.operator.flags}
        return handle(Call(call.overload, call.stock, call.args, {**call.kwargs, **taken}))

    return intercept(with_flags, function, args, {k: v for k, v in kwargs.items() if k not in flags})


class DirectOperator:
    """A torch function whose operator runs on gems."""

    def __init__(self, namespace: str, name: str, flags: Mapping[str, Any]) -> None:
        homes = (torch, torch.Tensor) if namespace == "aten" else ()
        # A function of that name that is written in Python may be another operator altogether.
        bindings = (
            f
            for home in homes
            if inspect.isbuiltin(f := getattr(home, name, None)) or inspect.ismethoddescriptor(f)
        )
        self._function: Any = next(bindings, getattr(getattr(torch.ops, namespace), name))
        self.__name__, self._flags = name, flags
        self.__doc__ = f"``{name}`` as in torch, run on a gems kernel."

    def __repr__(self) -> str:
        return f"gems_core.ops.{self.__name__}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from gems_core.direct.in_graph import call_operator

            return call_operator(self.__name__, *args, **kwargs)
        router = current_session().direct_router
        if router:
            return self.intercepted(handler(router), args, kwargs)
        plain_args, plain_kwargs = without_flags(self._flags, args, kwargs)
        return self._function(*plain_args, **plain_kwargs)

    def intercepted(self, handle: Handler, args: Args, kwargs: Kwargs) -> Any:
        return intercept_with_flags(handle, self._function, args, kwargs, self._flags)


def direct_operators() -> Mapping[str, DirectOperator]:
    """One for each operator's name, and one for its in-place form."""
    return _direct_operators(plugins(), len(plugins().overloads))


@functools.lru_cache(maxsize=1)
def _direct_operators(installed: Plugins, count: int) -> dict[str, DirectOperator]:
    named = ((overload.schema.base_name, overload) for overload in installed.overloads.values())
    return {
        name: DirectOperator(overload.schema.namespace, name, overload.operator.flags)
        for name, overload in named
        if name in (overload.operator.name, f"{overload.operator.name}_")
    }


class _Caught(Exception):
    def __init__(self, call: Call) -> None:
        self.call = call


def capture(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Call:
    """The first operator of gems that `function` reaches, stopped before it runs."""

    def stop(call: Call) -> None:
        raise _Caught(call)

    try:
        with torch.no_grad():
            if isinstance(function, DirectOperator):
                function.intercepted(stop, args, kwargs)
            else:
                intercept(stop, function, args, kwargs, opens_composites=True)
    except _Caught as caught:
        return caught.call
    name = getattr(function, "__name__", repr(function))
    raise GemsError(f"{name} reaches no operator that gems has; docs/operators.md lists them")
