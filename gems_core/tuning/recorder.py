"""``--record-calls``: choosing which of a running program's calls to keep, and adding them to a file."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gems_core.backends.target import Target
from gems_core.errors import ConfigError, GemsWarning
from gems_core.files import locked, require_writable, update_versioned
from gems_core.interrupts import raise_if_interrupt
from gems_core.planning.calls import Call
from gems_core.planning.kernels import Choices
from gems_core.planning.lowering import Lowered
from gems_core.planning.planner import plans_of
from gems_core.plugin import HostScalar
from gems_core.problems.size_classes import size_class
from gems_core.tuning.calls_file import FORMAT, VERSION, stored_entries
from gems_core.tuning.recorded import RecordedCall, distinct_launches, entry_of

LAYOUTS_PER_KIND = 3
"""For tuning. Any further layout is kept only if it needs a kernel that none before it did."""
# A number may be the user's data, so one of these replaces it. The second suits a probability, and the third
# a lower bound.
_STAND_INS = (2.0, 0.375, -2.0)


class Recorder:
    """As one of `recorders`, it adds each new kind of call to a file at once, so a crash loses none."""

    def __init__(self, path: Path) -> None:
        require_writable(path)
        with locked(path):
            # A program that makes no call worth keeping still leaves a file that loads.
            if not stored_entries(path):
                update_versioned(path, FORMAT, VERSION, {"calls": []})
        self._path = path
        self._seen: set[str] = set()
        self._kinds: Counter[tuple[str | None, ...]] = Counter()
        self._variants: set[Any] = set()
        self._failed = False

    def __call__(self, call: Call, choices: Choices) -> None:
        if self._failed:
            return
        lowered: list[Lowered] = []
        plans = plans_of(choices, call.signature, call.inputs, [lowered.append])
        if not lowered:
            return
        lowering = lowered[0].lowering
        variants = {launch.variant for launch in distinct_launches(plans, choices.target)}
        classes = [size_class(bound.problem) for bound in lowering.problems]
        kind = (call.overload.qualified_name, *classes)
        # An empty out= is lowered again once it has a shape. A problem with no class has no entry.
        has_entry = any(classes) and not lowering.resized and not call.signature.values_read
        tunable = has_entry and self._kinds[kind] < LAYOUTS_PER_KIND
        if not tunable and variants <= self._variants:
            return
        recorded = replace(
            RecordedCall.of(call),
            routing=choices.routing,
            config=choices.config,
            has_stock_sort=choices.has_stock_sort,
            tunable=tunable,
        )
        entry = entry_of(_without_numbers(recorded, choices.target, variants))
        self._variants |= variants
        if (text := json.dumps(entry)) not in self._seen:
            self._seen.add(text)
            self._kinds[kind] += tunable
            self._add(entry)

    def _add(self, entry: dict[str, Any]) -> None:
        try:
            with locked(self._path):
                if entry not in (calls := stored_entries(self._path)):
                    update_versioned(self._path, FORMAT, VERSION, {"calls": [*calls, entry]})
        except ConfigError as error:
            self._failed = True
            warnings.warn(f"{error}; no more calls are recorded", GemsWarning, stacklevel=1)


def _without_numbers(call: RecordedCall, target: Target, variants: set[Any]) -> RecordedCall:
    """`call` with a stand-in for each float and host scalar, but for those that choose among kernels."""

    def has_same_kernels(other: RecordedCall) -> bool:
        try:
            return not variants or {launch.variant for launch in other.launches(target)} == variants
        except Exception as error:  # The program never made this call, and must not fail by it.
            raise_if_interrupt(error)
            return False

    places: list[int | str] = [*range(len(call.args)), *call.kwargs]
    plain = _with_stand_in(call, places, _STAND_INS[0])
    if plain == call or has_same_kernels(plain):
        return plain
    for place in places:
        others = (_with_stand_in(call, [place], number) for number in _STAND_INS)
        call = next((other for other in others if other == call or has_same_kernels(other)), call)
    return call


def _with_stand_in(call: RecordedCall, places: Sequence[int | str], number: float) -> RecordedCall:
    def stand_in(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(stand_in, value))
        if isinstance(value, HostScalar):
            return value if value.value == 1 else replace(value, value=type(value.value)(number))
        return type(value)(number) if isinstance(value, float | complex) and value != 1 else value

    args = [stand_in(value) if place in places else value for place, value in enumerate(call.args)]
    kwargs = {place: stand_in(value) if place in places else value for place, value in call.kwargs.items()}
    return replace(call, args=args, kwargs=kwargs)
