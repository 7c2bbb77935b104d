"""Taking out of a timeline the idle time that tracing itself caused, by slowing each of the host's launches.

Tracing aside, nothing counts a program's steps. Its allocations on the device stand in for them.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

from gems_core.profiling.windows import Timeline, Window


def untraced_timelines(windows: Sequence[Window]) -> list[Timeline]:
    """Those of `windows`, with their idle time cut until they keep the pace of the untraced ones."""
    timelines = [window.timeline for window in windows if window.timeline]
    traced, untraced = (_rate([x for x in windows if bool(x.timeline) == wanted]) for wanted in (True, False))
    idle = sum(end - start for timeline in timelines for start, end in _gaps(timeline))
    if not (idle and 0 < traced < untraced):
        return timelines
    excess = sum(timeline.end - timeline.start for timeline in timelines) * (1 - traced / untraced)
    return [_with_idle_time_cut(timeline, min(excess / idle, 1.0)) for timeline in timelines]


def _rate(windows: Sequence[Window]) -> float:
    counted = [window.progress for window in windows if window.progress]
    return sum(x.allocations for x in counted) / sum(x.seconds for x in counted) if counted else 0.0


def _gaps(timeline: Timeline) -> Iterator[tuple[float, float]]:
    reached = timeline.start
    for start, end, _ in (*timeline.kernels, (timeline.end, timeline.end, "")):
        if start > reached:
            yield reached, start
        reached = max(reached, end)


def _with_idle_time_cut(timeline: Timeline, share: float) -> Timeline:
    gaps, idle_before = list(_gaps(timeline)), [0.0]
    for start, end in gaps:
        idle_before.append(idle_before[-1] + end - start)

    def moved(time: float) -> float:
        begun = bisect.bisect(gaps, (time,))
        yet_to_come = max(gaps[begun - 1][1] - time, 0.0) if begun else 0.0
        return time - share * (idle_before[begun] - yet_to_come)

    kernels = [(moved(start), moved(end), name) for start, end, name in timeline.kernels]
    waits = [(moved(start), moved(end)) for start, end in timeline.waits]
    return Timeline(kernels, waits, timeline.start, moved(timeline.end))
