"""A traced result, with the guards and the instructions that give it for other inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from gems_core.symbolic.instructions import CONVERSIONS, MISSES, OPERATIONS, PARTIAL, Instruction
from gems_core.symbolic.tape import Tape, Traced, simplified
from gems_core.symbolic.trees import map_traced, parts_of

T = TypeVar("T")


class Template(Generic[T]):
    """Making one closes the tape. Its registers are the inputs, then the constants, then the instructions."""

    def __init__(self, tape: Tape, value: T) -> None:
        self.value = map_traced(simplified, value)
        self.pins = tuple(tape.pins)
        self.input_count = tape.input_count
        # Guards come first, so that inputs which fail one are found out early.
        wanted = [Instruction("guard", at, tape.register(must)) for at, must in tape.guards.items()]
        results: list[int] = []
        map_traced(lambda number: results.append(number.register), self.value)
        tape.close()
        constants, steps = _needed(tape, wanted, results)
        order = [*range(tape.input_count), *constants, *steps]
        self._numbers = {old: new for new, old in enumerate(order)}
        self.constants = [tape.values[old] for old in constants]
        self.instructions = [
            Instruction(operation, self._numbers[left], self._numbers[right])
            for operation, left, right in steps.values()
        ]

    def register_of(self, number: Traced) -> int:
        return self._numbers[number.register]

    def instantiate(self, inputs: Sequence[int]) -> T | None:
        """The result for `inputs`; None if they fail a guard."""
        try:
            return self._function(*inputs)
        except MISSES:
            return None

    @functools.cached_property
    def _function(self) -> Callable[..., T]:
        """The instructions and the result as straight-line Python, which is five times as quick as a loop."""
        names: dict[str, Any] = dict(OPERATIONS)

        def named(value: Any) -> str:
            names[name := f"k{len(names)}"] = value
            return name

        def spelled(value: Any) -> str | None:
            """None for a value with no traced number in it."""
            if type(value) is Traced:
                return f"r{self.register_of(value)}"
            parts, make = parts_of(value) or ((), None)
            texts = [spelled(part) for part in parts]
            if not any(texts):
                return None
            items = "".join(f"{text or named(part)}," for text, part in zip(texts, parts, strict=True))
            return f"({items})" if make is tuple else f"{named(make)}(({items}))"

        names.update((f"r{n}", value) for n, value in enumerate(self.constants, self.input_count))
        lines = [f"def instantiate({', '.join(f'r{n}' for n in range(self.input_count))}):"]
        first = self.input_count + len(self.constants)
        lines += [f" r{n} = {op}(r{a}, r{b})" for n, (op, a, b) in enumerate(self.instructions, first)]
        lines.append(f" return {spelled(self.value) or named(self.value)}")
        exec("\n".join(lines), names)
        return names.pop("instantiate")


def _needed(
    tape: Tape, guards: Sequence[Instruction], results: Sequence[int]
) -> tuple[dict[int, None], dict[int, Instruction]]:
    """The constants and the instructions that lead to the guards and the results, in an order that runs."""
    constants: dict[int, None] = {}
    steps: dict[int, Instruction] = {}

    def include(*registers: int) -> None:
        pending, found = list(registers), set()
        while pending:
            register = pending.pop()
            if register < tape.input_count or register in steps or register in found:
                continue
            if instruction := tape.instructions.get(register):
                found.add(register)
                pending += instruction[1:]
            else:
                constants[register] = None
        steps.update((register, tape.instructions[register]) for register in sorted(found))

    for number, guard in enumerate(guards, len(tape.values)):
        include(guard.left, guard.right)
        steps[number] = guard
    # Code may have run an instruction only to see whether it raises.
    include(*results, *(at for at, instruction in tape.instructions.items() if _may_raise(tape, instruction)))
    return constants, steps


def _may_raise(tape: Tape, instruction: Instruction) -> bool:
    right_varies = instruction.right < tape.input_count or instruction.right in tape.instructions
    return instruction.operation in CONVERSIONS or (instruction.operation in PARTIAL and right_varies)
