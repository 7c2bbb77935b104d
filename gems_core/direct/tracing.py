"""Showing a direct call to tracers as an operator of ``torch.ops.gems``, since they cannot see a launch."""

from __future__ import annotations

import functools
from typing import Any

import torch

from gems_core._compat.torch_private import is_wrapper
from gems_core.operators.registry import Overload, built_in
from gems_core.planning.calls import Call, tensors_of, written_tensors
from gems_core.planning.stock import without_flags
from gems_core.plugin.schemas import schema_of

NAMESPACE = "gems"


@functools.cache
def functional_overload(overload: Overload) -> Any:
    """The functional form that has a custom operator, or None. A plugin's operator is traced as itself."""
    functions = overload.operator.functions if overload.operator in built_in() else ()
    forms = (function for function in functions if schema_of(function).is_form_of(overload.schema))
    return next((f for f in forms if not schema_of(f).written and len(schema_of(f).returns) == 1), None)


def custom_op(function: Any) -> Any:
    name, _, form = schema_of(function).name.partition(".")
    return getattr(getattr(getattr(torch.ops, NAMESPACE), name), form or "default")


def trace(call: Call) -> Any:
    """What the overload would do. Autograd has already seen the call, as ATen's."""
    overload, functional = call.overload, functional_overload(call.overload)
    # A wrapper subclass has rules only for the operators that it knows.
    if functional and not any(map(is_wrapper, tensors_of(call.args, call.kwargs))):
        outs = {parameter.name for parameter in overload.schema.parameters if parameter.is_out}
        result = custom_op(functional)(*call.args, **{k: v for k, v in call.kwargs.items() if k not in outs})
        destination = next(iter(written_tensors(overload, call.args, call.kwargs)), None)
        if destination is None:
            return result
        if (destination.shape, destination.dtype) == (result.shape, result.dtype):
            return destination.copy_(result)
    args, kwargs = without_flags(overload.operator.flags, call.args, call.kwargs)
    return overload.function(*args, **kwargs)
