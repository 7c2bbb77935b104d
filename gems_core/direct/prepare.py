"""Planning a call once, to repeat it on new tensors of the same layout."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gems_core._compat.torch_private import (
    hide_from_dynamo,
    is_overload,
    is_plain,
    under_dispatch_mode,
    under_function_mode,
)
from gems_core.direct.intercept import (
    DirectOperator,
    capture,
    current_session,
    direct_operators,
    handler,
    intercept,
    is_recorded,
    why_not_servable,
    with_real_stock,
)
from gems_core.dispatch.router import Router
from gems_core.errors import BackendError, ConfigError, FallbackError, GemsError
from gems_core.planning.calls import Args, Call, Kwargs, map_tensors, tensors_of, written_tensors
from gems_core.planning.routes import Declined
from gems_core.planning.stock import unobserved
from gems_core.variables import did_you_mean


class LayoutError(GemsError, ValueError):
    """A prepared call was given arguments unlike its example."""


class Prepared:
    """Takes the example's arguments, or only its tensors in their order."""

    def __init__(self, router: Router, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        call = with_real_stock(router, capture(function, args, kwargs))
        if reason := why_not_servable(router, call) or _compile(router, call):
            raise FallbackError(f"{call.overload.operator.name} cannot be prepared: {reason}")
        examples = tensors_of(args, kwargs)
        self._router, self._function = router, function
        self._order = _positions(tensors_of(call.args, call.kwargs), examples)
        takes_every_tensor = len(set(self._order)) == len(examples)
        self._is_binding_only = takes_every_tensor and _is_binding_only(function, kwargs, call)
        self._layouts = [_layout(tensor) for tensor in examples]
        # Placeholders, so that the examples' memory is not kept alive.
        self._example = map_tensors(_placeholder, args, kwargs, keep_tuples=True)
        self._call = Call(call.overload, call.stock, *map_tensors(_placeholder, call.args, call.kwargs))
        self._others = repr(map_tensors(_placeholder, args, kwargs))

    @hide_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_of(args, kwargs)
        has_others = kwargs or not all(isinstance(arg, Tensor) for arg in args)
        if has_others and repr(map_tensors(_placeholder, args, kwargs)) != self._others:
            raise LayoutError(f"the call was prepared for the arguments {self._others}")
        if (layouts := [_layout(tensor) for tensor in tensors]) != self._layouts:
            raise LayoutError(f"prepared for (shape, strides, dtype, device) {self._layouts}, not {layouts}")
        if self._is_binding_only and _may_skip_dispatcher(tensors, self._router.target.device_type):
            call = self._call
            filled = _filled([tensors[position] for position in self._order], call.args, call.kwargs)
            result = self._router.serve(Call(call.overload, call.stock, *filled))
            if call.overload.schema.written:
                torch.autograd.graph.increment_version(written_tensors(call.overload, *filled))
            return result
        handle = handler(self._router)
        full_args, full_kwargs = (args, kwargs) if has_others else _filled(tensors, *self._example)
        if isinstance(self._function, DirectOperator):
            return self._function.intercepted(handle, full_args, full_kwargs)
        return intercept(handle, self._function, full_args, full_kwargs, not under_dispatch_mode())


def _may_skip_dispatcher(tensors: list[Tensor], device_type: str) -> bool:
    """Whether nothing above the device's key has work to do: no autograd, autocast, transform or mode."""
    return (
        all(type(tensor) is Tensor and is_plain(tensor) and not tensor.requires_grad for tensor in tensors)
        and not (under_dispatch_mode() or under_function_mode() or torch.is_autocast_enabled(device_type))
        and (torch.is_inference_mode_enabled() or not any(tensor.is_inference() for tensor in tensors))
        and not is_recorded(tensors, {})
    )


def _is_binding_only(function: Callable[..., Any], kwargs: Kwargs, call: Call) -> bool:
    """Whether `function` is only a binding of the call's operator. Any other may go on to use its result."""
    schema, name = call.overload.schema, getattr(function, "__name__", None)
    if is_overload(function) or function is schema.packet:
        return function in (call.overload.function, schema.packet)
    is_binding = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    names = {schema.base_name, *(["__getitem__"] if schema.takes_a_subscript else [])}
    keywords = {"input", "out", *call.overload.operator.flags, *(p.name for p in schema.parameters)}
    # A binding gives several results their names.
    fits = name in names and keywords.issuperset(kwargs) and len(schema.returns) <= 1
    return fits and (is_binding or isinstance(function, DirectOperator))


def _compile(router: Router, call: Call) -> str | None:
    """Why the call has no plan, if it has none."""
    with unobserved():
        route = router.cache.find(call.read(router.target.device_type)).route
        record = route.record if isinstance(route, Declined) else router.cannot_run_now(call, route)
        return record.reason if record else router.refusal(call)


class _Placeholder:
    def __repr__(self) -> str:
        return "<tensor>"


def _placeholder(tensor: Tensor) -> _Placeholder:
    return _Placeholder()


def _filled(tensors: list[Tensor], args: Args, kwargs: Kwargs) -> tuple[list[Any], dict[str, Any]]:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), args, kwargs, _Placeholder, keep_tuples=True)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _positions(reached: list[Tensor], examples: list[Tensor]) -> list[int]:
    """Where among the example's tensors each tensor that reached the operator came from."""
    positions: list[int] = []
    for tensor in reached:
        matches = [i for i, example in enumerate(examples) if example is tensor]
        found = min(matches, key=positions.count, default=None)
        if found is None:
            raise GemsError("prepare takes one operator, applied directly to the example's tensors")
        positions.append(found)
    return positions


def prepare(
    op: str | Callable[..., Any], *args: Any, config: Mapping[str, Any] | None = None, **kwargs: Any
) -> Prepared:
    """Plan and compile ``op(*args, **kwargs)`` without running it.

    `op` is a torch function, one of `gems_core.ops`, or its name. `config` overrides the kernel's
    tuning, as in ``{"programs": 8}``. The result refuses tensors that are laid out otherwise.
    Of a function that calls several operators, only the first is planned ahead.
    """
    if isinstance(op, str):
        name, known = op.strip().lower(), direct_operators()
        if name not in known:
            advice = f"{did_you_mean(name, known)}docs/operators.md lists them"
            raise ConfigError(f"unknown operator {name!r} (from prepare); {advice}")
        op = known[name]
    router = current_session().new_router("always", dict(config or {}))
    if router is None:
        raise BackendError("prepare needs a backend, and none has found its hardware; `gems info` says why")
    return Prepared(router, op, args, kwargs)
