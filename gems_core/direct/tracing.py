"""Showing a direct call to tracers as an operator of ``torch.ops.gems``, since they cannot see a launch."""

from __future__ import annotations

import functools
from typing import Any

import torch

from gems_core._compat.torch_private import is_wrapper
from gems_core.operators.registry import Overload, is_built_in
from gems_core.planning.calls import Call, tensors_of, written_tensors
from gems_core.planning.stock import without_flags
from gems_core.plugin.schemas import schema_of


@functools.cache
def functional_overload(overload: Overload) -> Any:
    """The functional form that has a custom operator, or None. A plugin's operator is traced as itself."""
    functions = overload.operator.functions if is_built_in(overload.operator) else ()
    forms = (function for function in functions if schema_of(function).is_form_of(overload.schema))
    return next(filter(_suits_a_custom_op, (overload.function, *forms)), None) if functions else None


def _suits_a_custom_op(function: Any) -> bool:
    """A custom operator gives one contiguous tensor, which depends on its tensors and not on a generator."""
    schema = schema_of(function)
    kinds = {parameter.kind for parameter in schema.parameters}
    return (
        [result.kind for result in schema.returns] == ["Tensor"]
        and not schema.written
        and not kinds.isdisjoint(("Tensor", "List[Tensor]"))
        and not any("MemoryFormat" in kind or "Device" in kind for kind in kinds)
        and torch.Tag.nondeterministic_seeded not in function.tags
    )


def custom_op(function: Any) -> Any:
    from gems_core.direct.custom_ops import custom_op_for  # It imports this module.

    return custom_op_for(function)


def trace(call: Call) -> Any:
    """What the overload would do. Autograd has already seen the call, as ATen's."""
    overload, functional = call.overload, functional_overload(call.overload)
    pairs = zip(overload.schema.parameters, call.args, strict=False)
    has_numbers = any(p.kind == "Tensor" and not isinstance(value, torch.Tensor) for p, value in pairs)
    # Only ATen takes a number for a tensor, and a wrapper subclass has rules only for what it knows.
    if functional and not has_numbers and not any(map(is_wrapper, tensors_of(call.args, call.kwargs))):
        outs = {parameter.name for parameter in overload.schema.parameters if parameter.is_out}
        result = custom_op(functional)(*call.args, **{k: v for k, v in call.kwargs.items() if k not in outs})
        destination = next(iter(written_tensors(overload, call.args, call.kwargs)), None)
        if destination is None:
            return result
        if (destination.shape, destination.dtype) == (result.shape, result.dtype):
            return destination.copy_(result)
    args, kwargs = without_flags(overload.operator.flags, call.args, call.kwargs)
    return overload.function(*args, **kwargs)
