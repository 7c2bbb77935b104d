"""Reports as tables and as Markdown."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gems_core.conformance.checks import dtype_name
from gems_core.conformance.report import FORMAT, MIXED, VERSION, Report
from gems_core.conformance.suites.sweeps import DTYPES
from gems_core.files import read_versioned
from gems_core.text import printable

MARKS = {"passed": "", "declined": "d", "failed": "F", "expected failure": "x", "skipped": "s"}
LEGEND = "Checks passed; d declined with the result intact, F failed, x failed as expected, s skipped."
PINS = "These places tie a plan to one value of a size, so each new value is planned again in Python:"
SHORT_NAMES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def headline(report: Report) -> str:
    where = "on a device" if report["ran_on"] == "device" else "in the simulator"
    return f"{report['backend']} {report['backend_version']} {where} ({_chip(report)})"


def _chip(report: Report) -> str:
    return report["profile"] or report["hardware"]


def totals(report: Report) -> str:
    return ", ".join(
        f"{report['totals'][status]:,} {status}" for status in MARKS if status in report["totals"]
    )


def dtype_table(report: Report) -> list[list[str]]:
    """A header, then a row for each operator with a cell for each dtype."""
    present = {dtype for op in report["operators"].values() for dtype in op["dtypes"]}
    dtypes = [name for name in (*map(dtype_name, DTYPES), MIXED) if name in present]
    rows = [
        [name, *(_cell(op["dtypes"].get(dtype, {})) for dtype in dtypes)]
        for name, op in report["operators"].items()
    ]
    return [["operator", *map(_short, dtypes)], *rows]


def kernels_used(report: Report) -> Counter[str]:
    """How many checks each kernel took part in."""
    return sum((Counter(op["kernels"]) for op in report["operators"].values()), Counter())


def markdown(report: Report) -> str:
    software = ", ".join(f"{name} {version}" for name, version in report["software"].items())
    operators = report["operators"].items()
    served = [[name, ", ".join(sorted(op["kernels"])) or "none"] for name, op in operators]
    reasons = [
        [name, status, str(count), text]
        for name, op in operators
        for status, texts in op["reasons"].items()
        for text, count in texts.items()
    ]
    parts = [
        f"# Conformance of {_escape(headline(report))}",
        _escape(f"{totals(report)}. Run with {software}."),
        _table(dtype_table(report)),
        LEGEND,
        "## Kernels that served",
        _table([["operator", "kernels"], *served]),
    ]
    if reasons:
        parts += ["## Reasons", _table([["operator", "status", "checks", "reason"], *reasons])]
    if report.get("pins"):
        parts += ["## Pinned sizes", PINS, "\n".join(f"- {_escape(place)}" for place in report["pins"])]
    if report["failures"]:
        parts.append("## Failures")
    for failure in report["failures"]:
        lines = [*failure["reason"].splitlines(), f"$ {failure['rerun']}"]
        parts += [f"### {_escape(failure['id'])}", "\n".join(f"    {printable(line)}" for line in lines)]
    return "\n\n".join(parts) + "\n"


def support_table(paths: Iterable[str | os.PathLike[str]]) -> str:
    """A Markdown table of operators by backend, from JSON reports of `gems check`."""
    columns = [read_versioned(Path(path), FORMAT, VERSION, _support_column) for path in paths]
    names = sorted({name for _, cells in columns for name in cells})
    rows = [[name, *(cells.get(name, "not checked") for _, cells in columns)] for name in names]
    return _table([["operator", *(title for title, _ in columns)], *rows]) + "\n"


def _support_column(report: Report) -> tuple[str, dict[str, str]]:
    """Its title, and a cell for each operator."""
    title = f"{report['backend']}: {_chip(report)} ({report['ran_on']})"
    return title, {name: _support(op) for name, op in report["operators"].items()}


def _support(op: Report) -> str:
    groups: dict[str, list[str]] = {"fails": [], "not": [], "partly": []}
    for dtype in (*map(dtype_name, DTYPES), MIXED):
        counts = op["dtypes"].get(dtype, {})
        if "failed" in counts or "expected failure" in counts:
            groups["fails"].append(_short(dtype))
        elif "declined" in counts and dtype != MIXED:
            groups["partly" if "passed" in counts else "not"].append(_short(dtype))
    if not op["kernels"] and not groups["fails"]:
        return "no"
    notes = [f"{word} {', '.join(dtypes)}" for word, dtypes in groups.items() if dtypes]
    return "; ".join(notes if groups["fails"] else ["yes", *notes])


def _cell(counts: Mapping[str, int]) -> str:
    return " ".join(f"{counts[status]}{mark}" for status, mark in MARKS.items() if status in counts)


def _short(dtype: str) -> str:
    return re.sub(r"^[a-z]+(?=\d)", lambda match: SHORT_NAMES[match[0]], dtype)


def _escape(text: str) -> str:
    # An underscore inside a word is not emphasis.
    return re.sub(r"[\\`*\[\]<>|&]|\b_|_\b", r"\\\g<0>", printable(" ".join(text.split())))


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(map(_escape, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])
