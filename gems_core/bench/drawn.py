"""Calls to time, from each operator's own `draw`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from gems_core.bench.calls import BenchCall, distinct_bytes
from gems_core.checking.judge import Change
from gems_core.checking.reference import results_of
from gems_core.direct.intercept import capture
from gems_core.planning.calls import Call, map_tensors, tensors_of, with_device
from gems_core.plugin import Draw, Operator
from gems_core.plugin.operators import Arguments
from gems_core.plugin.schemas import schema_of


def typical_call(operator: Operator, draw: Draw) -> Call:
    """A call on the default device. It is in place if it can be, unless the draw decides otherwise."""
    assert operator.draw is not None
    # Programs seldom multiply through an index.
    reductions = [how for how in operator.reductions if how != "prod"] or operator.reductions
    draw = replace(draw, typical=True, reduction=draw.plan.choice(reductions) if reductions else None)
    return call_of(operator, operator.draw(draw), in_place=not draw.chance(0.3))


def call_of(operator: Operator, arguments: Arguments, in_place: bool = False) -> Call:
    """The call of whichever overload takes `arguments`. It is not run."""
    (args, kwargs), schemas = arguments, [schema_of(function) for function in operator.functions]
    in_place = in_place and bool(args) and not isinstance(args[0], int | float)
    schema = next((each for each in schemas if in_place and each.in_place and each.returns), schemas[0])
    return capture(schema.packet, args, with_device(schema, args, kwargs, torch.get_default_device()))


def with_tensors(call: Call, tensors: Sequence[Tensor]) -> Call:
    """The same call on other tensors. If the judge has widened them, a float dtype argument follows."""
    remaining, change = iter(tensors), None

    def replaced(old: Tensor) -> Tensor:
        nonlocal change
        if (new := next(remaining)).dtype != old.dtype:
            change = Change(new.dtype.to_real())
        return new

    args, kwargs = map_tensors(replaced, call.args, call.kwargs)
    if change:
        args, kwargs = map_tensors(change.number, args, kwargs, kind=torch.dtype)
    return Call(call.overload, call.stock, args, kwargs)


def bench_call(call: Call) -> BenchCall:
    """Its floor counts each operand as read once, and each result as written once."""
    tensors, in_place = tuple(tensors_of(call.args, call.kwargs)), call.overload.schema.in_place
    results = tensors[:1] if in_place else results_of(_run(call, tensors, *tensors)).values()
    floor = sum(map(distinct_bytes, (*tensors, *results)))
    initial = tensors[0].clone() if in_place else None
    return BenchCall(partial(_run, call, tensors), tensors, floor, initial, is_random=call.overload.is_random)


def _run(call: Call, own: Sequence[Tensor], *tensors: Tensor) -> Any:
    # A timed call is on its `own` tensors, and must not pay for replacing them.
    if any(map(is_not, own, tensors)):
        call = with_tensors(call, tensors)
    result = call.overload.function(*call.args, **call.kwargs)
    return tensors[0] if result is None else result  # A foreach call in place returns nothing.
