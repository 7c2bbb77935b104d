"""``torch.ops.gems``: each functional overload as a custom operator, which a compiler leaves whole."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gems_core._compat.torch_private import below_autograd, hide_from_dynamo, overload_name, schema_text
from gems_core.backends.discovery import plugins
from gems_core.direct.intercept import current_session, intercept_with_flags, is_differentiated, serve
from gems_core.direct.tracing import functional_overload, trace
from gems_core.locks import fork_safe_lock
from gems_core.operators.registry import Overload
from gems_core.planning.calls import Call
from gems_core.planning.stock import call_stock
from gems_core.plugin.operators import INDEXING

NAMESPACE = "gems"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_custom_ops: dict[Any, Any] = {}
_lock = fork_safe_lock()


def define_indexing_ops() -> None:
    """Each takes half a millisecond, so the hundreds of others wait until a tracer meets them."""
    for installed in plugins().overloads.values():
        overload = installed.replaces or installed
        if overload.operator.family == INDEXING and functional_overload(overload) is overload.function:
            custom_op_for(overload.function)


def custom_op_for(function: Any) -> Any:
    """The custom operator of a functional overload."""
    with _lock:
        if function not in _custom_ops:
            installed = plugins().overloads[overload_name(function)]
            _custom_ops[function] = _define(installed.replaces or installed)
        return _custom_ops[function]


def _define(overload: Overload) -> Any:
    stock, flags = overload.function, overload.operator.flags
    parameters = schema_text(stock).partition("(")[2].rpartition(") -> ")[0]
    if flags and not any(parameter.keyword_only for parameter in overload.schema.parameters):
        parameters += ", *"
    parameters += "".join(f", bool {flag}=False" for flag in flags)
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
    _library.define(f"{overload.name}({parameters}) -> Tensor", tags=tags)
    name, _, form = overload.name.partition(".")
    custom_op = getattr(getattr(getattr(torch.ops, NAMESPACE), name), form or "default")

    # A compiler holds results to the fake's strides, and ATen's fakes do not always give its real ones.
    @hide_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Tensor:
        router = current_session().direct_router
        if router is None:
            return call_stock(overload, args, kwargs).contiguous()
        return serve(router, Call(overload, stock, args, kwargs)).contiguous()

    def fake(*args: Any, **kwargs: Any) -> Tensor:
        result = call_stock(overload, args, kwargs)
        return result.new_empty(result.shape)

    @hide_from_dynamo
    def differentiate(*args: Any, **kwargs: Any) -> Tensor:
        """ATen's operator records its own derivative, and is swapped for the custom one beneath autograd."""
        if is_differentiated(args, kwargs):
            return intercept_with_flags(trace, stock, args, kwargs, flags)
        with below_autograd():
            return custom_op(*args, **kwargs)

    _library.impl(overload.name, run, "CompositeExplicitAutograd")
    _library.impl(overload.name, differentiate, "Autograd")
    torch.library.register_fake(custom_op, fake, lib=_library)
    return custom_op
