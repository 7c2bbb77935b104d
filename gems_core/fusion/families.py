"""The traces that modules of one structure share, and the reasons why some of their code is not fused."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from gems_core._compat import dynamo
from gems_core.fusion.backend import Function, backend_for_parts
from gems_core.fusion.parts import shapes_of
from gems_core.planning.recording import CallRecord, Outcome, announce, listeners


class Family:
    def __init__(self, name: str, indices: tuple[str, ...]) -> None:
        self._name, self._indices = name, indices
        self.reasons: dict[str, None] = {}
        self.has_untraced_checkpoint = False
        self._traced: dict[tuple[Any, ...], Function] = {}

    def traced(self, function: Function, operators: frozenset[str], any_size: bool) -> Function:
        key = function, operators, any_size
        if key not in self._traced:
            # In a shared frame, the sizes of another stage of the model would count as a change.
            is_shared = dynamo.shares_a_frame(function) or not any_size
            start = dynamo.with_own_frame(function) if is_shared else function
            self._traced[key] = dynamo.optimized(start, backend_for_parts(operators), any_size, self._indices)
        return self._traced[key]

    def report(self, *reasons: str, outcome: Outcome = "cannot") -> None:
        for reason in reasons if listeners else ():
            announce(CallRecord("fuse", self._name, outcome, reason=f"{self._name}: {reason}"))


def family_of(module: nn.Module, indices: tuple[str, ...]) -> Family:
    """`indices` names the attributes that number the blocks, which a trace must not take for constants."""
    return _family(type(module).__name__, tuple(map(type, module.modules())), shapes_of(module), indices)


@functools.lru_cache(maxsize=1024)
def _family(name: str, classes: object, shapes: object, indices: tuple[str, ...]) -> Family:
    return Family(name, indices)
