"""Run checks here, or in worker processes where a crash or a hang costs one check."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import torch

from gems_core.conformance.catalog import Selection, select
from gems_core.conformance.checks import Check, Result
from gems_core.conformance.judge import failure, judge
from gems_core.conformance.observe import is_usable
from gems_core.conformance.subject import Subject
from gems_core.errors import BackendError
from gems_core.workers import Handler, WorkerLost, WorkerPool, WorkerStartError

TIMEOUT = 120.0


def run_here(subject: Subject, checks: Sequence[Check]) -> Iterator[Result]:
    subject.require_runnable()
    for check in checks:
        if check.out_of_range and subject.on_device and len(checks) > 1:
            yield Result.of(
                check, "skipped", "it ends the device's context, so it needs a process of its own"
            )
        else:
            yield _verdict(check, subject)


def run_in_workers(
    subject: Subject, selection: Selection, checks: Sequence[Check], jobs: int, timeout: float = TIMEOUT
) -> Iterator[Result]:
    """Results as they finish. `checks` must be `select(subject, selection)`, which each worker repeats."""
    subject.require_runnable()
    with closing(WorkerPool(partial(_make_handler, subject, selection), jobs, timeout)) as pool:
        try:
            for number, result in pool.run(range(len(checks))):
                if isinstance(result, WorkerLost):
                    result = failure(checks[number], subject, result.reason)
                yield result
        except WorkerStartError as error:
            raise BackendError(f"the backend {subject.backend!r} cannot be checked: {error}") from error


def _make_handler(subject: Subject, selection: Selection) -> Handler[int, Result]:
    torch.set_num_threads(1)
    checks = select(subject, selection)
    return lambda number: (_verdict(checks[number], subject), is_usable(subject.device))


def _verdict(check: Check, subject: Subject) -> Result:
    try:
        return judge(check, subject)
    except Exception:
        return failure(check, subject, f"the check could not be completed:\n{traceback.format_exc()}")
