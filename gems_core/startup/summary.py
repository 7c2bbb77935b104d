"""The report of calls served and declined, by operator and reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gems_core.planning.recording import CallRecord

FORMAT_VERSION = 1


def summarise(calls: Iterable[CallRecord] | Mapping[CallRecord, int]) -> dict[str, Any]:
    """The report as JSON holds it. `calls` is a list of calls, or a count for each."""
    counts: Counter[tuple[Any, ...]] = Counter()
    verified = 0
    for call, count in Counter(calls).items():
        counts[call.op, call.outcome, call.backend, call.kernel, call.reason] += count
        verified += count * call.verified
    fields = ("op", "outcome", "backend", "kernel", "reason")
    rows = [dict(zip(fields, key, strict=True), calls=counts[key]) for key in sorted(counts, key=str)]
    served = sum(row["calls"] for row in rows if row["outcome"] == "served")
    return {
        "format_version": FORMAT_VERSION,
        "served": served,
        "declined": counts.total() - served,
        "verified": verified,
        "calls": rows,
    }


def as_table(report: dict[str, Any], title: str = "gems") -> str:
    """Laid out by hand, since a program that is dying of a signal cannot import a library for it."""
    verified = f" ({report['verified']} verified)" if report["verified"] else ""
    lines = [
        f"{title}: {report['served']} calls served{verified}, {report['declined']} left to stock PyTorch"
    ]
    rows = [("operator", "calls", "outcome", "kernel or reason")] if report["calls"] else []
    for row in report["calls"]:
        outcome = f"served by {row['backend']}" if row["backend"] else row["outcome"]
        rows.append((row["op"], str(row["calls"]), outcome, row["kernel"] or row["reason"] or ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for op, calls, outcome, detail in rows:
        lines.append(f"{op:<{widths[0]}}  {calls:>{widths[1]}}  {outcome:<{widths[2]}}  {detail}")
    return "\n".join(lines)
