"""A plugin's operator, as a row like those of the core's own table."""

from __future__ import annotations

from typing import Any

from gems_core import plugin
from gems_core._compat.torch_private import overload_name, schema_parameters
from gems_core.errors import BackendError
from gems_core.operators.lowering import Lowering, Operand, Unsupported
from gems_core.operators.registry import Operator
from gems_core.plugin.operators import RESULT


def as_row(declared: plugin.Operator) -> Operator:
    namespace, _, overload = overload_name(declared.function).partition("::")
    name, parameters = overload.partition(".")[0], schema_parameters(declared.function)

    def lower(call: Lowering, /, *args: Any, **kwargs: Any) -> Operand:
        # The dispatcher leaves out the arguments that have their default value.
        values = {p.name: p.default for p in parameters} | kwargs
        values.update((p.name, value) for p, value in zip(parameters, args, strict=False))
        task = declared.lower(
            *(_public(values[p.name]) for p in parameters if not p.keyword_only),
            **{p.name: _public(values[p.name]) for p in parameters if p.keyword_only},
        )
        if isinstance(task, plugin.Decline):
            raise Unsupported(task.reason)
        if not (isinstance(task, plugin.Task) and isinstance(task.problem, declared.problem)):
            raise BackendError(
                f"the lowering of {name} returned {task!r}, "
                f"not a Decline or a Task whose problem is a {declared.problem.__name__}"
            )
        result = call.allocate(task.shape, task.dtype)
        if result.elements:
            operands = {role: value for role, value in values.items() if isinstance(value, Operand)}
            call.solve(task.problem, **operands, **{RESULT: result})
        return result

    return Operator(
        name,
        declared.problem,
        lower,
        (overload,),
        lambda args: args[0].numel(),
        every_dtype=True,  # Which dtypes it takes is for its own lowering to say.
        namespace=namespace,
    )


def _public(value: Any) -> Any:
    if isinstance(value, Operand):
        return plugin.Operand(value.shape, value.strides, value.dtype, value.alignment)
    return tuple(value) if isinstance(value, list) else value
