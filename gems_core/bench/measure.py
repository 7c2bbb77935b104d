"""Checking and timing one workload, for gems or for a peer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import gems_core as gems
from gems_core import runtime
from gems_core.bench import workloads
from gems_core.bench.calls import BenchCall
from gems_core.bench.measure_changing import measure_changing
from gems_core.bench.measure_losses import measure_losses
from gems_core.bench.models import Step
from gems_core.bench.oracle import Oracle, WrongResult, check_step, failure_text
from gems_core.bench.peers import CONTENDERS, PEERS
from gems_core.bench.report import GEMS, LOSSES, PROFILER, STOCK, Result, Row
from gems_core.bench.sets import SWEEPS
from gems_core.bench.subject import BenchSubject
from gems_core.bench.timing import Device, Run, Scope
from gems_core.workers import WorkerLost, WorkerPool, WorkerStartError

LARGE_SCALE = 10
SWEEP_LENGTHS = 1000
# The fewest interleaved rounds, the seconds that each aims to last, and how long a ratio may take to settle.
ROUNDS = {"tiny": (15, 0.01, 2.0), "models": (21, 0.05, 45.0)}


class Job(NamedTuple):
    workload: str
    contender: str


def measure(name: str, contender: str, subject: BenchSubject, device: Device) -> Row:
    """A row for gems (with stock and the floor), the profiler or a peer. An error becomes its `failure`."""
    row = empty_row(Job(name, contender))
    with noting_failure(row, contender):
        if contender == PROFILER:
            _profile(row, subject, device)
        elif row.set == "models":
            _model(row, contender, subject, device)
        elif row.set == LOSSES:
            measure_losses(row, contender, subject, device)
        elif row.set == "changing":
            measure_changing(row, contender, subject, device)
        elif contender != GEMS:
            _peer(row, contender, device)
        elif row.set == "variants":
            _sweep(row, subject)
        else:
            _call(row, subject, device)
    return row


def measure_in_worker(pool: WorkerPool[Job, Row], job: Job) -> Row:
    try:
        ((_, answer),) = pool.run([job])
    except WorkerStartError as error:
        answer = WorkerLost(str(error))
    return empty_row(job, answer.reason) if isinstance(answer, WorkerLost) else answer


def empty_row(job: Job, failure: str | None = None) -> Row:
    return Row(job.workload, workloads.set_of(job.workload), {job.contender: Result(failure=failure)})


@contextmanager
def noting_failure(row: Row, contender: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        row.results[contender] = Result(failure=failure_text(error))


def _call(row: Row, subject: BenchSubject, device: Device) -> None:
    large = row.set == "large"
    call: BenchCall = workloads.build(row.name, device.type, *[LARGE_SCALE] * large)
    result, oracle = row.results[GEMS], Oracle(call)
    stock = row.results[STOCK] = Result(extra_bytes=device.extra_bytes(call.run))
    row.floor_bytes = call.floor_bytes
    if row.set != "tiny":
        row.floor_us = device.copy_floor(call.floor_bytes)
        stock.us = device.time(call.run, call.reset)

    # The first call plans and compiles. Later ones follow its cached route, so both are checked.
    oracle.prepare()
    with subject.scope():
        first, result.first_call_s = device.wall_s(call.run)
        first = call.snapshot(first)
        oracle.prepare()
        second = call.snapshot(call.run())
        with gems.record() as log:
            call.run()
    row.note_calls(log.calls)
    for output in (first, second):
        oracle.check(output, strict=not row.declined)
    if not log.calls:
        row.declined = ["the whole call, since gems overrides none of its operators here"]
    del first, second, output, oracle

    with subject.scope():
        call.run()
        result.extra_bytes = device.extra_bytes(call.run)
    _time(row, result, subject.scope, call.run, call, device)
    stock.us = stock.us or result.stock_us
    if large and result.us:
        base: BenchCall = workloads.build(row.name, device.type, 1)
        with subject.scope():
            base_us = device.time(base.run, base.reset)
        row.per_byte = (result.us / call.floor_bytes) / (base_us / base.floor_bytes)


def _model(row: Row, name: str, subject: BenchSubject, device: Device) -> None:
    result, scope = row.results[name], CONTENDERS[name].scope_on(subject)
    step: Step = workloads.build(row.name, device.type)
    expected = step.outcome()
    stock = row.results[STOCK] = Result(extra_bytes=device.extra_bytes(step.run))
    with scope():
        result.first_call_s = device.wall_s(step.run)[1]
        outcome = step.outcome()  # Unrecorded, so that it goes through the gate as the timed steps do.
        with gems.record() as log:
            step.run()
        result.extra_bytes = device.extra_bytes(step.run)
    row.note_step(name, log.calls)
    result.deviation = check_step(outcome, expected)
    _time_on_host(row, result, scope, step.run, step.run, device)
    stock.us = result.stock_us


def _profile(row: Row, subject: BenchSubject, device: Device) -> None:
    step: Step = workloads.build(row.name, device.type)
    result = row.results[PROFILER]
    result.stock_us = device.busy_us(step.run)
    with subject.scope():
        result.us = device.busy_us(step.run)


def _sweep(row: Row, subject: BenchSubject) -> None:
    lengths = range(1, SWEEP_LENGTHS + 1)
    calls = workloads.seeded(lambda: list(map(SWEEPS[row.name], lengths)), subject.device_type)
    oracles = [Oracle(call) for call in calls]
    outputs = []
    with subject.scope("always"), gems.record() as log, _fresh_variant_count():
        for call, oracle in zip(calls, oracles, strict=True):
            oracle.prepare()
            outputs.append(call.run())
        variants = runtime.compiled_variants()
    row.note_calls(log.calls)
    for length, oracle, output in zip(lengths, oracles, outputs, strict=True):
        try:
            oracle.check(output)
        except WrongResult as error:
            raise WrongResult(f"at length {length}, {error}") from error
    row.variants = variants


@contextmanager
def _fresh_variant_count() -> Iterator[None]:
    """Count a variant even if an earlier workload has compiled it, as operators share kernels."""
    earlier = set(runtime.compiled_kernels)
    runtime.compiled_kernels.clear()
    try:
        yield
    finally:
        runtime.compiled_kernels.update(earlier)


def _peer(row: Row, name: str, device: Device) -> None:
    peer, result = PEERS[name], row.results[name]
    built: BenchCall = workloads.build(row.name, device.type)
    oracle, fn = Oracle(built), peer.wrap(built.fn)
    run = partial(fn, *built.args)
    oracle.prepare()
    with peer.scope():
        output, result.first_call_s = device.wall_s(run)
    oracle.check(output, strict=False)
    with peer.scope():
        result.extra_bytes = device.extra_bytes(run)
    _time(row, result, peer.scope, run, built, device)


def _time(row: Row, result: Result, scope: Scope, run: Run, call: BenchCall, device: Device) -> None:
    if row.set == "tiny":
        _time_on_host(row, result, scope, run, call.run, device)
        return
    with scope():
        result.us = device.time(run, call.reset)


def _time_on_host(row: Row, result: Result, scope: Scope, run: Run, stock: Run, device: Device) -> None:
    times = device.interleave((nullcontext, stock), (scope, run), *ROUNDS[row.set])
    result.stock_us, result.us, result.margin = times.stock_us, times.us, times.margin
