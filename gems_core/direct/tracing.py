"""Showing a direct call to tracers as an operator of ``torch.ops.gems``, since they cannot see a launch."""

from __future__ import annotations

import functools
import re
from typing import Any

from gems_core._compat.torch_private import is_wrapper, schema_of
from gems_core.operators.registry import Overload, operators
from gems_core.planning.arguments import Args, Kwargs, tensors_of
from gems_core.planning.stock import call_stock, torch_operator

NAMESPACE = "gems"


def parameters(overload: Overload) -> str:
    """The parameters in the overload's schema, without ``out`` and with nothing marked as mutated."""
    listed = schema_of(torch_operator(overload)).partition("(")[2].rpartition(") -> ")[0]
    return re.sub(r"(, \*)?, Tensor out$", "", listed.replace("(a!)", ""))


@functools.cache
def twinned(overload: Overload) -> Overload | None:
    """The overload's functional form, which has a twin. The operators of plugins have none."""
    if overload.operator.name not in operators():
        return None
    forms = (Overload(overload.operator, name) for name in overload.operator.overloads)
    functional = (form for form in forms if "(a!)" not in schema_of(torch_operator(form)))
    return next((form for form in functional if parameters(form) == parameters(overload)), None)


def call_twin(overload: Overload, args: Args, kwargs: Kwargs) -> Any:
    """What the overload would do. Autograd has already seen the call, as ATen's."""
    functional = twinned(overload)
    # A wrapper subclass has rules only for the operators that it knows.
    if functional and not any(map(is_wrapper, tensors_of(args, kwargs))):
        inputs = {name: value for name, value in kwargs.items() if name != "out"}
        result = torch_operator(functional, NAMESPACE)(*args, **inputs)
        destination = args[0] if overload.in_place else kwargs.get("out")
        if destination is None:
            return result
        if (destination.shape, destination.dtype) == (result.shape, result.dtype):
            return destination.copy_(result)
    return call_stock(torch_operator(overload), args, kwargs)
