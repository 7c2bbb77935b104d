"""What gems saves against stock: measured for the heaviest layouts, and scaled up to the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from gems_core.profiling.windows import Kind, Usage
from gems_core.workers import WorkerStartError

Key = TypeVar("Key")
Usages = Mapping[Kind, Usage]


def measure_savings(
    usage: Usages, layouts: Mapping[str, bytes], seconds: float, progress: Callable[[str], None]
) -> tuple[dict[Kind, float], list[str]]:
    """The microseconds that one call of a kind saves, and notes on what went wrong.

    It keeps the order of `usage`, but each operator's kernel has one layout timed before any has a second.
    """
    served = [kind for kind in usage if kind.layout]
    firsts = {_group(kind): kind for kind in reversed(served)}
    kinds = {str(kind.layout): kind for kind in sorted(served, key=lambda kind: firsts[_group(kind)] != kind)}
    if not kinds:
        return {}, []
    progress(f"timing {len(kinds)} layouts on stock PyTorch and on gems, for up to about {seconds:g} s")
    failed: dict[str, str] = {}
    measured, notes = {}, []
    try:
        from gems_core.profiling.replay import Job, replay  # Nothing else here needs torch.

        jobs = {key: Job(layouts[key], _mean_us(usage[kind])) for key, kind in kinds.items()}
        for key, answer in replay(jobs, seconds):
            if isinstance(answer, str):
                failed.setdefault(kinds[key].op, answer)
            else:
                measured[kinds[key]] = answer
    except KeyboardInterrupt:
        notes.append("The replay was interrupted.")
    except WorkerStartError as error:
        notes.append(f"The replay ended early: {error}.")
    return measured, notes + [f"A layout of {op} could not be replayed: {why}" for op, why in failed.items()]


def saved_per_call(usage: Usages, measured: Mapping[Kind, float]) -> dict[Kind, float]:
    """A layout that was not replayed saves the same share of its time as the others of its kernel."""
    # Stock cannot take less than no time, though the replay of a tiny call may say so.
    known = {kind: max(us, -_mean_us(usage[kind])) for kind, us in measured.items()}
    shares = _ratios(
        (_group(kind), us * usage[kind].calls, usage[kind].us.total()) for kind, us in known.items()
    )
    scaled = {
        kind: _mean_us(used) * shares[_group(kind)] for kind, used in usage.items() if _group(kind) in shares
    }
    return scaled | known


def saved_by_kernel(usage: Usages, saved: Mapping[Kind, float]) -> dict[str, float]:
    """What is saved for each microsecond of a kernel, by its name, which is all that a timeline has."""
    return _ratios(
        (name, saved.get(kind, 0.0) * used.calls * us / used.us.total(), us)
        for kind, used in usage.items()
        if kind.outcome != "outside"
        for name, us in used.us.items()
    )


def _ratios(parts: Iterable[tuple[Key, float, float]]) -> dict[Key, float]:
    """For each key, the sum of its first numbers over that of its second."""
    above: dict[Key, float] = defaultdict(float)
    below: dict[Key, float] = defaultdict(float)
    for key, numerator, denominator in parts:
        above[key] += numerator
        below[key] += denominator
    return {key: above[key] / total for key, total in below.items() if total}


def _group(kind: Kind) -> Kind:
    return kind._replace(layout=None)


def _mean_us(usage: Usage) -> float:
    return usage.us.total() / usage.calls
