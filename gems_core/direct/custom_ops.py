"""``torch.ops.gems``: each functional overload as a custom operator, which a compiler leaves whole."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gems_core._compat.torch_private import below_autograd, hide_from_dynamo
from gems_core.direct.intercept import (
    Captured,
    current_session,
    intercept_with_extras,
    is_differentiated,
    serve,
    trace,
)
from gems_core.direct.tracing import NAMESPACE, parameters, twinned
from gems_core.operators.registry import Overload, overloads
from gems_core.planning.stock import EXTRAS, call_stock, torch_operator

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def define_twins() -> None:
    for overload in overloads():
        if twinned(overload) == overload:
            _define(overload)


def _define(overload: Overload) -> None:
    stock, extra = torch_operator(overload), EXTRAS.get(overload.operator.name)
    listed = parameters(overload) + (f", bool {extra}=False" if extra else "")
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
    _library.define(f"{overload.name}({listed}) -> Tensor", tags=tags)
    twin = torch_operator(overload, NAMESPACE)

    # A compiler holds results to the fake's strides, and ATen's fakes do not always give its real ones.
    @hide_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Tensor:
        router = current_session().direct_router
        if router is None:
            return call_stock(stock, args, kwargs).contiguous()
        return serve(router, Captured(overload, stock, args, kwargs)).contiguous()

    def fake(*args: Any, **kwargs: Any) -> Tensor:
        result = call_stock(stock, args, kwargs)
        return result.new_empty(result.shape)

    @hide_from_dynamo
    def differentiate(*args: Any, **kwargs: Any) -> Tensor:
        """ATen's operator records its own derivative, and is swapped for the twin beneath autograd."""
        if is_differentiated(args, kwargs):
            return intercept_with_extras(trace, stock, args, kwargs, extra)
        with below_autograd():
            return twin(*args, **kwargs)

    _library.impl(overload.name, run, "CompositeExplicitAutograd")
    _library.impl(overload.name, differentiate, "Autograd")
    torch.library.register_fake(twin, fake, lib=_library)
