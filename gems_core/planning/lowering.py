"""Running an operator's lowering on a described call, and holding what it returns to the schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_core.backends.target import Target
from gems_core.errors import BackendError
from gems_core.operators.registry import Overload
from gems_core.planning.calls import Call, Described, Signature, describe, tensors_of
from gems_core.plugin import Decline, Hardware, Operand, Task, is_contiguous, output, require, solve
from gems_core.plugin.lowering import BoundProblem, Lowering, current
from gems_core.plugin.operands import Unsupported


class Slot(NamedTuple):
    """A result that is the tensor in this slot."""

    number: int


class Lowered(NamedTuple):
    overload: Overload
    lowering: Lowering
    results: tuple[Any, ...]
    """For each of the schema's: a `Slot`, a list of them, an integer, or None for an undefined tensor."""
    written: tuple[int, ...]
    """The slots of the call's own tensors that it changes."""

    def writable(self, bound: BoundProblem) -> tuple[str, ...]:
        """The operands that a kernel may write: those that the problem names, or else any but the inputs."""
        inputs = set(range(len(self.lowering.tensors))).difference(self.written)
        others = (name for name, operand in bound.operands.items() if operand.slot not in inputs)
        return tuple(getattr(bound.problem, "writes", others))


watchers: list[Callable[[Call, Lowered], None]] = []
"""Each is told of every new layout that is lowered."""


def describe_call(call: Call) -> Described:
    """`describe` on the call's own, plain numbers."""
    inputs = call.inputs  # `describe` leaves a cycle, which must not hold the tensors of the call.
    return describe(call.signature, lambda position, is_size: inputs[position])


def size_of(overload: Overload, call: Described) -> int | None:
    """What `Backend.stock_wins_below` is compared with; None for a call that has no measure."""
    if overload.operator.size:
        return overload.operator.size(call.arguments)
    lists = (tensors_of([call.arguments[p.name]], {}, Operand) for p in overload.schema.inputs)
    first = next(filter(None, lists), None)
    return sum(operand.elements for operand in first) if first else None


def lower(target: Target, signature: Signature, call: Described) -> Lowered:
    """Raises `Unsupported` for a call that is stock PyTorch's to serve or to reject."""
    device = signature.device
    if device is None or device.type != target.device_type:
        raise Unsupported(
            next(iter(call.obstacles), f"the operands are not on a {target.device_type} device")
        )
    if signature.overload.replaces:
        signature = signature._replace(overload=target.in_force(signature.overload))
    contiguous = (
        not target.simulated and signature.overload.operator.name in target.backend.contiguous_results
    )
    return lower_for(target.hardware(device.index or 0), signature, call, contiguous)


def lower_for(hardware: Hardware, signature: Signature, call: Described, contiguous: bool = False) -> Lowered:
    overload, device, schema = signature.overload, signature.device, signature.overload.schema
    if call.obstacles:
        raise Unsupported(call.obstacles[0])
    destinations, written = (
        tensors_of([call.arguments[p.name] for p in parameters], {}, Operand)
        for parameters in (schema.destinations, schema.written)
    )
    lowering = Lowering(
        device or torch.get_default_device(),
        hardware,
        signature.deterministic,
        call.tensors,
        list(destinations),
        schema.in_place,
        contiguous,
        values_read=call.values_read,
        allows_tf32=signature.allows_tf32,
    )
    positional = [call.arguments[p.name] for p in schema.inputs if not p.keyword_only]
    named = {p.name: call.arguments[p.name] for p in schema.inputs if p.keyword_only}
    token = current.set(lowering)
    try:
        returned = overload.operator.lower(*positional, **named, **dict.fromkeys(signature.flags, True))
        if isinstance(returned, Decline):
            raise Unsupported(returned.reason)
        if isinstance(returned, Task):
            returned = _solve_task(overload, returned, call)
    finally:
        current.reset(token)
    # A problem may write a tensor that the schema does not mark, as a batch norm does its statistics.
    written += [b.operands[name] for b in lowering.problems for name in getattr(b.problem, "writes", ())]
    slots = sorted({operand.slot for operand in written if operand.slot < len(call.tensors)})
    return Lowered(overload, lowering, _results(overload, lowering, returned, destinations), tuple(slots))


def _solve_task(overload: Overload, task: Task, call: Described) -> Operand:
    if not isinstance(task.problem, overload.operator.problem):
        raise _fault(overload, task, f"a Task whose problem is a {overload.operator.problem.__name__}")
    out = output(task.shape, task.dtype)
    require(is_contiguous(out.shape, out.strides), "the destination is not contiguous")
    if out.elements:
        tensors = {name: value for name, value in call.arguments.items() if isinstance(value, Operand)}
        solve(task.problem, **tensors | {"out": out})
    return out


def _results(
    overload: Overload, lowering: Lowering, returned: Any, destinations: list[Operand]
) -> tuple[Any, ...]:
    returns = overload.schema.returns
    if not returns:
        return ()
    values = (returned,) if len(returns) == 1 else returned
    wanted = f"a Decline, a Task, or the {len(returns)} result(s) that `output` gave it"
    if not isinstance(values, tuple | list) or len(values) != len(returns):
        raise _fault(overload, returned, wanted)
    own = [operand.slot for operand in destinations]

    def result(value: Any, kind: str, is_written: bool) -> Any:
        if kind == "List[Tensor]" and isinstance(value, tuple | list):
            return [result(item, "Tensor", is_written) for item in value]
        if isinstance(value, Operand) and value.base is None:
            if value.slot in own[:1] if is_written else value.slot >= len(lowering.tensors):
                return Slot(own.pop(0) if is_written else value.slot)
        may_be_undefined = kind != "int" and len(returns) > 1 and not is_written
        if (kind == "int" and isinstance(value, int)) or (value is None and may_be_undefined):
            return value
        raise _fault(overload, returned, wanted)

    return tuple(result(value, r.kind, r.is_written) for value, r in zip(values, returns, strict=True))


def _fault(overload: Overload, returned: Any, wanted: str) -> BackendError:
    return BackendError(f"the lowering of {overload.name} returned {returned!r}, not {wanted}")
