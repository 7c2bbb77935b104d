"""A profile: a row for each operator and outcome, and the gain to expect."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from gems_core.profiling.estimate import pace, steady_part
from gems_core.profiling.overhead import untraced_timelines
from gems_core.profiling.savings import Usages, measure_savings, saved_by_kernel, saved_per_call
from gems_core.profiling.windows import Kind, Usage, Window

FORMAT, VERSION = "gems-profile", 1
REPLAY_SECONDS = 30.0
UNLINKED = "launched by a graph or another thread"
NO_KERNELS = "torch's profiler saw no kernel on the device, so there are no times."


@dataclass
class Row:
    op: str
    outcome: str
    backend: str | None
    details: list[str]
    """The kernels that served it, or the reasons why none did, the weightiest first."""
    calls: int
    bytes: int | None = None
    device_us: float | None = None
    share: float = 0.0
    """Of the device's time, or without that of the bytes."""
    saved_us: float | None = None
    replayed: float | None = None
    """The share of its time that is in layouts which were replayed. The others are taken to gain as much."""


@dataclass
class Profile:
    rows: list[Row]
    device: str | None = None
    """None if nothing was timed."""
    gain: float | None = None
    """Stock's time over gems', for the steady part of the run. None if it had no such part."""
    device_gain: float | None = None
    """The same for the device's work alone."""
    busy: float | None = None
    """The share of the steady part in which the device worked."""
    steady_s: float | None = None
    """How much steady running the gain was worked out from."""
    notes: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    def to_json(self, **more: Any) -> str:
        return json.dumps({**self.as_dict(), **more}, indent=1)


def make_profile(
    processes: Sequence[Sequence[Window]],
    replay_s: float = REPLAY_SECONDS,
    progress: Callable[[str], None] = lambda text: None,
) -> Profile:
    """From each process's windows. If they have times, this replays layouts for about `replay_s` seconds."""
    windows = list(itertools.chain(*processes))
    notes = list(dict.fromkeys(note for window in windows for note in window.notes))
    everything, steady = _total(windows), steady_part(processes)
    device = next((window.device for window in windows if window.device and window.device_us), None)
    if device is None:
        was_timed = any(window.device for window in windows)
        return Profile(_rows(everything, None, set(), not was_timed), notes=notes + [NO_KERNELS] * was_timed)

    shown = _total(steady) or everything
    layouts = {key: layout for window in windows for key, layout in window.layouts.items()}
    # Start-up comes last. It is needed for the kernels that only a graph launches later.
    heaviest_first = dict(sorted(everything.items(), key=lambda x: (x[0] not in shown, -x[1].us.total())))
    measured, troubles = measure_savings(heaviest_first, layouts, replay_s, progress)
    saved = saved_per_call(everything, measured)
    by_kernel = saved_by_kernel(everything, saved) | saved_by_kernel(shown, saved)
    shown = _with_unlinked_kernels(shown, everything, by_kernel, saved)
    profile = Profile(_rows(shown, saved, set(measured), False), device, notes=notes + troubles)
    if device_us := sum(row.device_us or 0.0 for row in profile.rows):
        profile.device_gain = 1 + sum(row.saved_us or 0.0 for row in profile.rows) / device_us
    if steady:
        ran = pace(untraced_timelines(steady), by_kernel)
        profile.gain, profile.busy = ran.stock_us / ran.us, ran.busy_us / ran.us
        profile.steady_s = ran.us / 1e6
    return profile


def _total(windows: Iterable[Window]) -> dict[Kind, Usage]:
    total: dict[Kind, Usage] = defaultdict(Usage)
    for window in windows:
        for kind, usage in window.usage.items():
            total[kind].add(usage)
    return dict(total)


def _with_unlinked_kernels(
    shown: Usages, everything: Usages, by_kernel: Mapping[str, float], saved: dict[Kind, float]
) -> dict[Kind, Usage]:
    """`shown`, with gems' kernels as served where a graph launched them. Their savings go into `saved`."""
    launched = [
        (name, kind) for kind, used in everything.items() for name in used.us if kind.outcome != "outside"
    ]
    shared = {name for name, kind in launched if kind.outcome != "served"}
    backends = {name: kind.backend for name, kind in launched if name not in shared}
    result = {}
    for kind, used in shown.items():
        if kind.outcome == "outside" and used.us.keys() <= backends.keys():
            kind = Kind(kind.op, "served", UNLINKED, backends[next(iter(used.us))])
            if extra := sum(by_kernel[name] * us for name, us in used.us.items()):
                saved[kind] = extra / used.calls
        result[kind] = used
    return result


def _rows(
    usage: Mapping[Kind, Usage], saved: Mapping[Kind, float] | None, measured: set[Kind], has_bytes: bool
) -> list[Row]:
    def weight(kind: Kind) -> float:
        return usage[kind].bytes if saved is None else usage[kind].us.total()

    groups: dict[tuple[str, str, str | None], list[Kind]] = defaultdict(list)
    for kind in sorted(usage, key=lambda kind: -weight(kind)):
        groups[kind.op, kind.outcome, kind.backend].append(kind)
    rows, total = [], sum(map(weight, usage)) or 1
    for (op, outcome, backend), kinds in groups.items():
        details, own = list(dict.fromkeys(kind.detail for kind in kinds)), sum(map(weight, kinds))
        row = Row(op, outcome, backend, details, sum(usage[kind].calls for kind in kinds), share=own / total)
        if saved is None:
            row.bytes = int(own) if has_bytes else None
        else:
            row.device_us = own
            if outcome == "served":
                row.replayed = sum(weight(kind) for kind in kinds if kind in measured) / own if own else 1.0
                known = [saved[kind] * usage[kind].calls for kind in kinds if kind in saved]
                row.saved_us = sum(known) if known or not own else None
        rows.append(row)
    return sorted(rows, key=lambda row: (-row.share, -row.calls, row.op))
