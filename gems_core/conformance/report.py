"""The report of a run: plain data that is stored as JSON."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch

from gems_core import __version__
from gems_core.backends.discovery import plugins
from gems_core.conformance.catalog import Selection
from gems_core.conformance.checks import Result
from gems_core.conformance.subject import Subject

FORMAT, VERSION = "gems-check", 1
# The column for checks that mix dtypes.
MIXED = "mixed"
NO_KERNEL = "no kernel ran in any check"

Report = dict[str, Any]


def build_report(subject: Subject, selection: Selection, results: Iterable[Result]) -> Report:
    totals: Counter[str] = Counter()
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    kernels: dict[str, Counter[str]] = defaultdict(Counter)
    reasons: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    results = sorted(results, key=lambda result: result.id)
    for result in results:
        totals[result.status] += 1
        counts[result.op][result.dtype or MIXED][result.status] += 1
        kernels[result.op].update(result.kernels)
        if result.status not in ("passed", "failed"):
            reasons[result.op][result.status][result.reason] += 1
    return {
        "format": FORMAT,
        "version": VERSION,
        **what_was_checked(subject),
        "selection": asdict(selection),
        "totals": dict(totals),
        "operators": {
            op: {
                "family": plugins().family_of(op),
                "dtypes": {dtype: dict(statuses) for dtype, statuses in counts[op].items()},
                "kernels": dict(kernels[op]),
                "reasons": {status: dict(texts) for status, texts in reasons[op].items()},
            }
            for op in counts
        },
        "pins": sorted({place for result in results for place in result.pins}),
        "failures": [
            {"id": name, "reason": reason, "kernels": used, "rerun": rerun_command(subject, name)}
            for name, reason, used in _failures(results)
        ],
    }


def what_was_checked(subject: Subject) -> Report:
    return {
        "backend": subject.backend,
        "backend_version": subject.version,
        "profile": subject.profile,
        "hardware": subject.hardware,
        "ran_on": "device" if subject.on_device else "simulator",
        "software": {
            "gems-core": __version__,
            "torch": str(torch.__version__),
            "triton": _triton_version(),
        },
    }


def _failures(results: list[Result]) -> list[tuple[str, str, tuple[str, ...]]]:
    """The checks that failed. A run in which stock PyTorch took every call fails too."""
    failed = [(result.id, result.reason, result.kernels) for result in results if result.status == "failed"]
    declined = [result for result in results if result.status == "declined"]
    if failed or not declined or any(result.kernels for result in results):
        return failed
    return [(declined[0].id, f"{NO_KERNEL}: {declined[0].reason}", ())]


def _triton_version() -> str:
    # Vendors' forks share the import name but not the distribution's.
    import triton

    return str(triton.__version__)


def rerun_command(subject: Subject, check_id: str) -> str:
    op, family, detail = check_id.split("/", 2)
    words = ["gems", "check", "--backend", subject.backend]
    if subject.simulated:
        words += ["--simulate", *(["--profile", subject.profile] if subject.profile else [])]
    if family == "fuzz":
        seed, number = detail.rsplit("-", 1)
        words += ["--ops", op, "--fuzz", str(int(number) + 1), "--seed", seed]
    else:
        words += ["--ops", op, *(["--large"] if family == "large" else [])]
    return shlex.join([*words, "--only", check_id])
