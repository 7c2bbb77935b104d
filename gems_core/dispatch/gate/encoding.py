"""A route or a template as the 64-bit words that program.h and route.h read."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gems_core._compat.torch_private import generator_address
from gems_core.checking.constants import constant_name
from gems_core.planning.calls import Call
from gems_core.planning.generators import generator_of
from gems_core.planning.lowering import Slot
from gems_core.planning.routes import Declined, Route, Served
from gems_core.plugin.lowering import Allocation, StateWord
from gems_core.runtime.steps import NativeLaunch, SortStep
from gems_core.symbolic import Template, Traced
from gems_core.symbolic.instructions import INT64, OPERATIONS, double_bits

_OPCODES = {name: code for code, name in enumerate(OPERATIONS)}
_PYTHON, _STOCK, _SERVE = range(3)
_NO_FILL, _INT_FILL, _FLOAT_FILL, _COMPLEX_FILL = range(4)
_LAUNCH, _SORT = range(2)
_TENSOR, _LIST, _INTEGER, _UNDEFINED, _NONE = range(5)

Words = list[int]


class Encoder:
    def __init__(self, dtype_code: Callable[[bytes], int], launch: int = 0, take_state: int = 0) -> None:
        self._dtype_code, self._launch, self._take_state = dtype_code, launch, take_state
        self._template: Template[Any] | None = None

    def route(
        self, call: Call, route: Route, template: Template[Route] | None, needs_python: bool
    ) -> array.array[int]:
        """The template's route if there is one, and otherwise `route`, which then needs no program."""
        words, draws = self.program(template), isinstance(route, Served) and route.random_offset
        route = template.value if template else route
        if needs_python or not (call.stock if isinstance(route, Declined) else self._is_native(route)):
            words.append(_PYTHON)
        elif isinstance(route, Declined):
            words.append(_STOCK)
        else:
            words += [_SERVE, *self._served(call, route, bool(draws))]
        return array.array("q", words)

    def program(self, template: Template[Any] | None) -> Words:
        self._template = template
        if template is None:
            return [0, 0, 0]
        instructions = ([_OPCODES[name], left, right] for name, left, right in template.instructions)
        constants = ([self._plain(constant)] for constant in template.constants)
        return [template.input_count, *_counted(constants), *_counted(instructions)]

    def dtype(self, dtype: torch.dtype) -> int:
        return self._dtype_code(constant_name(dtype).encode())

    def _is_native(self, route: Served) -> bool:
        kinds = (NativeLaunch, SortStep) if self._launch else ()
        fills = (a.value for a in route.allocations if type(a.value) is int)
        return all(type(step) in kinds for step in route.steps) and all(value in INT64 for value in fills)

    def _served(self, call: Call, route: Served, draws: bool) -> Words:
        slots = len(call.tensors) + len(route.allocations)
        optional = (result.kind == "Optional[Tensor]" for result in call.overload.schema.returns)
        return [
            -1 if route.device.index is None else route.device.index,
            len(call.tensors),
            route.can_start_again,
            route.allows_exact_alias,
            route.bumps_versions,
            generator_address(generator_of(call, route.device)) if draws else 0,
            self._take_state,
            *self._value(route.random_offset),
            *_counted([slot] for slot in route.written),
            *self._values(route.spans),
            *_counted(map(self._allocation, route.allocations)),
            *_counted(self._step(step, slots) for step in route.steps),
            *_counted(map(self._result, route.results, optional)),
        ]

    def _allocation(self, allocation: Allocation) -> Words:
        shape, strides, dtype, value = allocation
        if isinstance(value, complex):
            fill, parts = _COMPLEX_FILL, [value.real, value.imag]
        elif value is None:
            fill, parts = _NO_FILL, []
        else:
            fill, parts = _FLOAT_FILL if isinstance(value, float) else _INT_FILL, [value]
        return [self.dtype(dtype), *self._values(shape), *self._values(strides), fill, *self._values(parts)]

    def _step(self, step: Any, slots: int) -> Words:
        if isinstance(step, SortStep):
            places = (n for place in step for n in (place.offset, place.elements, self.dtype(place.dtype)))
            return [_SORT, *self._values(places)]
        pointers = ([position, slot % slots] for position, slot in step.pointers)
        handle = _counted([word] for word in step.kernel.handle)
        state = ([position, word] for position, word in enumerate(step.words) if type(word) is StateWord)
        numbers = self._values((*step.grid, *step.words))
        return [_LAUNCH, *numbers, self._launch, *handle, *_counted(pointers), *_counted(state)]

    def _result(self, result: Any, is_optional: bool = False) -> Words:
        if type(result) is list:
            return [_LIST, *_counted(map(self._result, result))]
        if result is None:
            return [_NONE if is_optional else _UNDEFINED]
        return (
            [_TENSOR, *self._value(result.number)]
            if type(result) is Slot
            else [_INTEGER, *self._value(result)]
        )

    def _values(self, numbers: Iterable[Any]) -> Words:
        return _counted(map(self._value, numbers))

    def _value(self, number: Any) -> Words:
        if self._template and type(number) is Traced:
            return [True, self._template.register_of(number)]
        return [False, self._plain(number)]

    def _plain(self, value: Any) -> int:
        if isinstance(value, torch.dtype):
            return self.dtype(value)
        return double_bits(value) if isinstance(value, float) else int(value)


def _counted(items: Iterable[Words]) -> Words:
    listed = list(items)
    return [len(listed), *(word for item in listed for word in item)]
