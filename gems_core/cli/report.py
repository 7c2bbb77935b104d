"""The report of calls served and declined, by operator and reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from gems_core.planning.recording import Call

FORMAT_VERSION = 1


def summarise(calls: Iterable[Call] | Mapping[Call, int]) -> dict[str, Any]:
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


def print_calls(
    calls: Iterable[Call] | Mapping[Call, int], title: str = "gems", stderr: bool = False
) -> None:
    report = summarise(calls)
    console = Console(stderr=stderr, markup=False, highlight=False)
    verified = f" ({report['verified']} verified)" if report["verified"] else ""
    headline = f"{report['served']} calls served{verified}, {report['declined']} left to stock PyTorch"
    table = Table(box=None, pad_edge=False)
    for heading in ("operator", "calls", "outcome", "kernel or reason"):
        table.add_column(heading, justify="right" if heading == "calls" else "left", overflow="fold")
    for row in report["calls"]:
        outcome = f"served by {row['backend']}" if row["backend"] else row["outcome"]
        table.add_row(row["op"], str(row["calls"]), outcome, row["kernel"] or row["reason"])
    # One write, so that the reports of several ranks do not interleave.
    with console:
        console.print(f"{title}: {headline}", soft_wrap=True)
        if report["calls"]:
            console.print(table)
