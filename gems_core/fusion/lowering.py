"""Lowering a fused call: each step as its own operator would, and then all their loops together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gems_core.fusion.fusible import overload_of, step_lowering
from gems_core.fusion.inlining import inlined
from gems_core.fusion.joining import joined
from gems_core.fusion.loops import Loop, without_dead_writes
from gems_core.fusion.problems import NOT_A_FORMULA, loops_of, solve_loop
from gems_core.fusion.programs import parse
from gems_core.planning.calls import tensors_of
from gems_core.plugin import Decline, Operand, Reduce, require
from gems_core.plugin.lowering import Lowering, current
from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.operands import Unsupported
from gems_core.plugin.schemas import schema_of

# In elements. A fused call that is declined runs its steps from Python, which only a long kernel repays.
_LEAST_WORTH_PYTHON = 2**24


def lower(
    tensors: Sequence[Operand], numbers: Sequence[Any], program: str, least: torch.dtype
) -> list[Operand]:
    call = current.get()
    require(tensors and all(x.dtype in REAL_DTYPES for x in tensors), "formulas do not take these dtypes")
    # A chip's own formulas are applied once, to the merged loops, and so are its sums over columns.
    plain = replace(call.hardware, primitives={}, column_sums_up_to=0)
    steps = replace(
        call, hardware=plain, allocations=[], problems=[], contiguous_results=False, in_pieces=True
    )
    token = current.set(steps)
    try:
        results = _lowered_steps(call, tensors, numbers, program, least)
        loops = [replace(x, origin=n) for n, bound in enumerate(steps.problems) for x in loops_of(bound)]
    finally:
        current.reset(token)

    made = enumerate(steps.allocations, len(tensors))
    memory = [
        *tensors,
        *(Operand(shape, strides, dtype, slot=slot) for slot, (shape, strides, dtype, _) in made),
    ]
    stored = {x.slot for x in results}
    is_new = all(x.slot >= len(tensors) and x == memory[x.slot] for x in results)
    require(is_new and len(stored) == len(results), "a result is a view, or is given twice")
    _require_single_writes(loops, memory, len(tensors))
    loops = without_dead_writes(loops, stored)
    loops = joined(without_dead_writes(inlined(loops, memory, stored), stored), stored, call.hardware)

    used = stored.union(*(loop.slots_read for loop in loops))
    real = dict(enumerate(tensors))
    for slot in sorted(used.difference(real)):
        real[slot] = call.allocate(steps.allocations[slot - len(tensors)])
    for loop in loops:
        solve_loop(loop, real)
    call.saves_passes = True
    return [real[x.slot] for x in results]


def _lowered_steps(
    call: Lowering, tensors: Sequence[Operand], numbers: Sequence[Any], program: str, least: torch.dtype
) -> list[Operand]:
    steps = current.get()

    def lower_step(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs, lowering = schema_of(function).inputs, step_lowering(function)
        assert lowering is not None
        given = dict(zip((p.name for p in inputs), args, strict=False)) | dict(kwargs)
        values = [(p, given.get(p.name, p.default)) for p in inputs]
        ranges, others = len(steps.index_ranges), len(steps.value_checks)
        steps.slower = None
        made = lowering(
            *(x for p, x in values if not p.keyword_only),
            **{p.name: x for p, x in values if p.keyword_only},
        )
        if isinstance(made, Decline):
            raise Unsupported(made.reason)
        require(isinstance(made, Operand | tuple | list), NOT_A_FORMULA)
        # The host checks a tensor of the call's, whole, before anything runs.
        checked = {x.slot for x in steps.index_ranges[ranges:]}
        checked |= {x.slot for x in steps.value_checks[others:]}
        operands = (x for x in tensors_of(args, kwargs, Operand) if x.slot in checked)
        require(
            all(x.slot < len(tensors) and x is tensors[x.slot] for x in operands),
            "a computed value needs a check",
        )
        # Stock's advantage on a Map is lost with the passes around it, but a slow Reduce stays slow.
        overload = overload_of(function) if steps.slower else None
        if overload and overload.operator.problem is Reduce and args[0].elements >= _LEAST_WORTH_PYTHON:
            call.slower = steps.slower
        return made

    try:
        results = parse(program).run(lower_step, tensors, numbers, least)
    except ValueError as error:
        raise Unsupported(str(error)) from None
    require(not (steps.pause or steps.random_offset), NOT_A_FORMULA)
    require(all(isinstance(x, Operand) for x in results), "a result is no tensor")
    return results


def _require_single_writes(loops: list[Loop], memory: list[Operand], first: int) -> None:
    """Merging reorders the loops, so each element must be written once, and before any read of its tensor."""
    written, read = dict.fromkeys(range(first, len(memory)), 0), set()
    for loop in loops:
        read |= loop.slots_read
        for access, _, per in loop.writes:
            require(access.slot in written and access.slot not in read, "an operator in it updates a tensor")
            assert access.slot is not None
            written[access.slot] += loop.elements // (loop.length if per == "row" else 1)
    require(
        all(count <= memory[slot].elements for slot, count in written.items()), "an element is written twice"
    )
