"""A whole benchmark run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime, timezone
from functools import partial

import torch

from gems_core.backends.target import resolve
from gems_core.bench.measure import measure
from gems_core.bench.peers import PEERS
from gems_core.bench.report import GEMS, PROFILER, Report, Result, Row
from gems_core.bench.subject import BenchSubject
from gems_core.bench.timing import Device
from gems_core.bench.workloads import set_of
from gems_core.dispatch.gate import unavailable_reason
from gems_core.dispatch.settings import read_policy
from gems_core.errors import BackendError
from gems_core.workers import Handler, WorkerLost, WorkerPool, WorkerStartError

Job = tuple[str, str]
"""A workload and a contender."""

TIMEOUT_S = 300.0


def prepare(backend: str | None, routing: str | None, peers: Sequence[str]) -> tuple[BenchSubject, Report]:
    """What to measure and an empty report on it. Only a real device qualifies."""
    routing = read_policy(routing=routing).routing or "fastest"
    target = resolve(backend=backend)
    if target is None:
        raise BackendError("no plugin found its hardware here, so there is nothing to time; see `gems info`")
    if target.simulated:
        raise BackendError(
            f"{target.backend.name} would run on Triton's interpreter, whose times say nothing about any "
            "device's speed; `gems bench` needs real hardware"
        )
    import triton

    name = target.backend.name
    versions = {"plugin": str(target.version), "torch": str(torch.__version__), "Triton": triton.__version__}
    today = datetime.now(timezone.utc).date().isoformat()
    report = Report(
        name,
        target.hardware().name,
        routing,
        today,
        versions,
        list(peers),
        gate=not unavailable_reason(target),
    )
    return BenchSubject(name, target.device_type, routing), report


def schedule(names: Sequence[str], peers: Sequence[str]) -> list[Job]:
    """Peers are slow to compile, so they come last.

    The profiler follows all of gems' own timing, since it can leave hooks that slow later launches.
    """
    jobs = [(name, GEMS) for name in names]
    jobs += [(name, PROFILER) for name in names if set_of(name) == "models"]
    return jobs + [(name, peer) for peer in peers for name in names if set_of(name) in PEERS[peer].sets]


def run(jobs: Sequence[Job], subject: BenchSubject, report: Report) -> Iterator[tuple[Row, str]]:
    """Fill the report, yielding each row and contender as soon as it is measured.

    gems and the profiler run in this process, unless a faulty kernel makes the device unusable here.
    """
    device, lost = Device(subject.device_type), False
    rows: dict[str, Row] = {}
    with closing(WorkerPool(partial(make_handler, subject), 1, TIMEOUT_S)) as pool:
        for name, contender in jobs:
            if lost:
                row = _measure_in_worker(pool, name, contender)
            elif contender in (GEMS, PROFILER):
                row = measure(name, contender, subject, device)
                lost = device.is_lost()
            else:
                device.release_memory()
                row = _measure_in_worker(pool, name, contender)
            if contender == GEMS:
                rows[name] = row
                report.rows.append(row)
            else:
                rows[name].results[contender] = row.result(contender)
            yield rows[name], contender


def make_handler(subject: BenchSubject) -> Handler[Job, Row]:
    device = Device(subject.device_type)
    return lambda job: (measure(*job, subject, device), not device.is_lost())


def _measure_in_worker(pool: WorkerPool[Job, Row], name: str, contender: str) -> Row:
    try:
        ((_, answer),) = pool.run([(name, contender)])
    except WorkerStartError as error:
        answer = WorkerLost(str(error))
    if isinstance(answer, WorkerLost):
        return Row(name, set_of(name), {contender: Result(failure=answer.reason)})
    return answer
