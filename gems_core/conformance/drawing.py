"""A valid call of an operator, in each of its forms, from its declaration's `draw`."""

import dataclasses
import functools
import zlib
from typing import Any

import torch

from gems_core._compat.torch_private import with_python_warnings
from gems_core.backends.discovery import plugins
from gems_core.conformance.checks import DEVICE, CheckCall
from gems_core.conformance.observe import observe
from gems_core.planning.calls import with_device
from gems_core.plugin import Operator
from gems_core.plugin.operators import INDEXING
from gems_core.plugin.schemas import Schema, schema_of, writing_forms
from gems_core.samples.draw import Draw

FORMS = ("functional", "in_place", "out")


def drawn_declarations(op: str) -> tuple[Operator, ...]:
    return tuple(each for each in plugins().operators.get(op, ()) if each.draw)


def is_indexing(op: str) -> bool:
    return op in plugins().built_in and plugins().family_of(op) == INDEXING


def is_quick_turn(op: str) -> bool:
    """Whether ``--quick`` gives it the longer checks. Outside ``indexing``, a quarter of the core's do."""
    return not plugins().needs_threshold(op) or zlib.crc32(op.encode()) % 4 == 0


def is_random(op: str) -> bool:
    if plugins().family_of(op) == "attention":
        return False  # PyTorch tags it for its dropout, but gems serves only one whose seed is an operand.
    functions = (function for each in plugins().operators[op] for function in each.functions)
    return any(torch.Tag.nondeterministic_seeded in function.tags for function in functions)


def usual_dtype(op: str, wanted: torch.dtype = torch.float32) -> torch.dtype:
    """`wanted`, or another if stock rejects it, as the bit operations do floats."""
    return next((dtype for dtype in (wanted, torch.int32) if stock_takes(op, dtype)), wanted)


def stock_takes(op: str, dtype: torch.dtype) -> bool:
    return is_indexing(op) or _stock_takes(op, drawn_declarations(op), dtype)


@functools.cache
def _stock_takes(op: str, declarations: tuple[Operator, ...], dtype: torch.dtype) -> bool:
    draws = (Draw.seeded(str(seed), dtype, (2, 4), layout="contiguous") for seed in range(3))
    calls = (draw_call(op, draw) for draw in draws)
    return any(observe(on_stock(call), "cpu").error is None for call in calls)


def on_stock(call: CheckCall) -> CheckCall:
    return dataclasses.replace(call, function=call.reference or call.function)


def reductions_of(op: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(how for operator in drawn_declarations(op) for how in operator.reductions))


def forms_of(op: str) -> tuple[str, ...]:
    return _forms(drawn_declarations(op))


@functools.cache
def _forms(declarations: tuple[Operator, ...]) -> tuple[str, ...]:
    return tuple(form for form in FORMS if any(_schemas(each, form) for each in declarations))


def draw_call(op: str, draw: Draw, form: str | None = None) -> CheckCall:
    """Where several declarations share the name, the draw picks one."""
    fitting = [
        operator
        for operator in drawn_declarations(op)
        if draw.reduction in (None, *operator.reductions) and (form is None or _schemas(operator, form))
    ]
    operator = draw.plan.choice(fitting) if len(fitting) > 1 else fitting[0]
    if operator.reductions and draw.reduction is None:
        draw = dataclasses.replace(draw, reduction=draw.plan.choice(operator.reductions))
    assert operator.draw is not None
    args, kwargs = operator.draw(draw)
    schema = _schemas(operator, form)[0] if form else schema_of(operator.functions[0])
    call = call_of(
        operator, with_python_warnings(schema.packet), args, kwargs, draw.reduction not in (None, "assign")
    )
    return _with_outs(call, _schemas(operator, form), draw) if form == "out" else call


def call_of(
    operator: Operator, function: Any, args: Any, kwargs: dict[str, Any], rounds: bool = False
) -> CheckCall:
    kwargs = with_device(schema_of(operator.functions[0]), args, kwargs, DEVICE)
    rounds = rounds or operator.tolerance > 0
    return CheckCall(
        function,
        tuple(args),
        kwargs,
        rounds,
        reference=operator.reference,
        tolerance=operator.tolerance,
        seeded=is_random(operator.name),
    )


@functools.cache
def _schemas(operator: Operator, form: str) -> list[Schema]:
    """The overloads of one form that reach the operator's kernels."""
    # A reference of the plugin's own stands for the first overload alone.
    declared = operator.functions[:1] if operator.reference else operator.functions
    generated = [
        other
        for function in (() if operator.reference else declared)
        for other in writing_forms(function)
        if torch.Tag.generated in other.tags
    ]
    return [schema for schema in map(schema_of, (*declared, *generated)) if _form(schema) == form]


def _form(schema: Schema) -> str:
    return "in_place" if schema.in_place else "out" if schema.destinations else "functional"


def _with_outs(call: CheckCall, schemas: list[Schema], draw: Draw) -> CheckCall:
    results = [value for label, value in observe(call, "cpu").values.items() if label.startswith("result")]
    fitting = (
        s.destinations for s in schemas if [p.kind for p in s.destinations] == ["Tensor"] * len(results)
    )
    outs = {}
    for parameter, result in zip(next(fitting, ()), results, strict=False):
        out = draw.lay_out(torch.full(result.shape, 55).to(result.dtype), written=True)
        resize = draw.layout in (None, "contiguous") and draw.chance(0.3)
        outs[parameter.name] = result.new_empty(0) if resize else out
    # An out= overload takes its dtype and device from the tensor.
    inputs = {parameter.name for schema in schemas for parameter in schema.inputs}
    kwargs = {name: value for name, value in call.kwargs.items() if name in inputs or not outs}
    return dataclasses.replace(call, kwargs=kwargs | outs, outs=tuple(outs))
