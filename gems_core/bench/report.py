"""A benchmark's results, and their JSON form."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from gems_core.errors import ConfigError
from gems_core.files import read_versioned
from gems_core.planning import recording
from gems_core.text import printable

FORMAT = "gems-bench"
VERSION = 1
GEMS = "gems"
FUSED = "gems.fuse"
STOCK = "stock"
PROFILER = "profiler"
OTHER_ATTENTION = "stock, other attention"
LOSSES = "losses"
# Within a set, some prefixes of the workloads' names have a table of their own.
WHOLE_STEPS = "whole steps"
CHANGING_CALLS, CHANGING_HOST, CHANGING_STEPS = "changing calls", "changing host", "changing steps"
_TABLES = {
    ("models", "whole"): WHOLE_STEPS,
    ("changing", "call"): CHANGING_CALLS,
    ("changing", "host"): CHANGING_HOST,
    ("changing", "step"): CHANGING_STEPS,
}


@dataclass
class Result:
    """One contender on one workload. A result with a `failure` has no time.

    `stock_us` is stock's time in the same interleaved rounds, where times are the host's, and `margin`
    is two standard errors of the ratio, as a fraction.
    `deviation` is a model's largest relative difference from stock's loss and gradients.
    The profiler's `us` and `stock_us` are how long the device works in a step, with gems and without.
    In the `changing` set, `stock_drift` is stock's time after gems' rounds over its time before them.
    `side_by_side` is how many processes took their first step of a whole model at once, this one included.
    `new_graphs` and `new_kernels` count what Dynamo and gems compiled after the warm-up.
    `fused_calls` counts those that gems' kernels served in the recorded steps; `unfused` explains the others.
    """

    us: float | None = None
    stock_us: float | None = None
    first_call_s: float | None = None
    extra_bytes: int | None = None
    deviation: float | None = None
    failure: str | None = None
    margin: float | None = None
    round_speedups: list[float] | None = None
    stock_drift: float | None = None
    side_by_side: int | None = None
    losses: list[float] | None = None
    new_graphs: int | None = None
    new_kernels: int | None = None
    fused_calls: int | None = None
    unfused: list[str] | None = None


@dataclass
class Row:
    """One workload.

    `kernels` served it and `declined` says why stock ran instead (for a model, only where gems
    cannot). `per_byte` is a large workload's time per byte over its base's. `variants` counts the
    kernels that a sweep compiled. `repeat_us` is the host's time for a repeated shape, where gems'
    result is its time for a new one. `other_attention` names the kernel behind that contender's losses.
    """

    name: str
    set: str
    results: dict[str, Result] = field(default_factory=dict)
    floor_bytes: int | None = None
    floor_us: float | None = None
    kernels: list[str] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)
    per_byte: float | None = None
    variants: int | None = None
    repeat_us: float | None = None
    other_attention: str | None = None

    @property
    def table(self) -> str:
        return _TABLES.get((self.set, self.name.partition("/")[0]), self.set)

    def result(self, contender: str) -> Result:
        return self.results.get(contender, Result())

    def speedup(self, contender: str) -> float | None:
        """Stock's time over the contender's."""
        result = self.result(contender)
        return ratio(result.stock_us or self.result(STOCK).us, result.us)

    def floor_speedup(self) -> float | None:
        return ratio(self.result(STOCK).us, self.floor_us)

    def new_shape_extra_us(self) -> float | None:
        us = self.result(GEMS).us
        return None if us is None or self.repeat_us is None else us - self.repeat_us

    def loss_gaps(self, contender: str) -> list[float]:
        """How far the contender's loss is from stock's at each step."""
        pairs = zip(self.result(contender).losses or (), self.result(STOCK).losses or (), strict=False)
        return [abs(loss - stock) for loss, stock in pairs]

    def note_step(self, contender: str, calls: Sequence[recording.CallRecord]) -> None:
        """Keep what served a step's calls and what could not. Its small calls are meant to go to stock."""
        if contender == GEMS:
            self.note_calls([call for call in calls if call.outcome in ("served", "cannot")])
        elif contender == FUSED:
            # A part of a model that was not traced is reported as ``fuse``.
            fused, result = [call for call in calls if call.op in ("fuse", "fused")], self.results[FUSED]
            result.fused_calls = sum(call.outcome == "served" for call in fused)
            result.unfused = _declines(fused)

    def note_calls(self, calls: Sequence[recording.CallRecord]) -> None:
        self.kernels = sorted({call.kernel for call in calls if call.kernel})
        self.declined = _declines(calls)


def _declines(calls: Sequence[recording.CallRecord]) -> list[str]:
    counts = Counter(f"{call.op} {call.outcome}: {call.reason}" for call in calls if call.outcome != "served")
    return [text if count == 1 else f"{text} ({count} calls)" for text, count in counts.most_common()]


@dataclass
class Report:
    backend: str
    device: str
    routing: str
    date: str
    versions: dict[str, str]
    peers: list[str]
    rows: list[Row] = field(default_factory=list)
    gate: bool = False
    """Calls took the compiled gate, which host times depend on."""

    @property
    def title(self) -> str:
        return f"{self.conditions}; {self.date}"

    @property
    def conditions(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        setup = f"{self.backend}, routing {self.routing}{', with the gate' * self.gate}"
        return f"gems ({setup}) on {self.device}; {versions}"

    def add(self, new: Row) -> Row:
        """Join a row to the one of its name, and return that. A contender's new result replaces its old."""
        for position, old in enumerate(self.rows):
            if old.name == new.name:
                # What is said of the workload, and stock's time, come from gems' own run where there is one.
                main, other = (old, new) if GEMS in old.results and GEMS not in new.results else (new, old)
                results = old.results | new.results
                if timed := [row for row in (main, other) if row.result(STOCK).us]:
                    results[STOCK] = timed[0].results[STOCK]
                self.rows[position] = replace(main, results=results)
                return self.rows[position]
        self.rows.append(new)
        return new

    def by_table(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.table, []).append(row)
        return groups

    def printable(self) -> Report:
        """A copy to render. A stored report or a failure can hold any text, such as a terminal's codes."""
        return _with_printable_text(self)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)


def _with_printable_text(value: Any) -> Any:
    if isinstance(value, Report | Row | Result):
        return type(value)(**_with_printable_text(vars(value)))
    if isinstance(value, dict):
        return {printable(key): _with_printable_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_printable_text(item) for item in value]
    return printable(value) if isinstance(value, str) else value


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def load(path: Path) -> Report:
    return read_versioned(path, FORMAT, VERSION, lambda data: parse(Report, data, "the report"))


def load_merged(paths: Sequence[Path]) -> Report:
    """One report from several runs under the same conditions. Where two overlap, the later path wins."""
    merged, *others = map(load, paths)
    for path, report in zip(paths[1:], others, strict=True):
        if report.conditions != merged.conditions:
            ours, theirs = printable(merged.conditions), printable(report.conditions)
            raise ConfigError(f"cannot merge {paths[0]}, which is of {ours}, with {path}, of {theirs}")
        merged.date = max(merged.date, report.date)
        merged.peers += [peer for peer in report.peers if peer not in merged.peers]
        for row in report.rows:
            merged.add(row)
    return merged


def parse(kind: Any, value: Any, where: str) -> Any:
    """`value`, as JSON decoded it, checked against and built into the annotated type `kind`."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else parse(args[0], value, where)
    if origin is list and isinstance(value, list):
        return [parse(args[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: parse(args[1], item, key) for key, item in value.items()}
    if kind in (Report, Row, Result) and isinstance(value, dict):
        hints = get_type_hints(kind)
        return kind(**{key: parse(hints[key], item, key) for key, item in value.items() if key in hints})
    if kind in (str, bool) and isinstance(value, kind):
        return value
    if kind in (int, float) and isinstance(value, int | kind) and 0 <= value <= sys.float_info.max:
        return value
    raise ValueError(f"{printable(where)} cannot be {value!r:.40}")
