"""Checking and timing the `changing` set, in which gems must not see an input before it is timed on it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from operator import itemgetter
from random import Random
from time import monotonic
from typing import TypeVar

import torch

import gems_core as gems
from gems_core import runtime
from gems_core._compat.torch_private import dynamo_graph_count
from gems_core.bench import changing, workloads
from gems_core.bench.changing import ChangingCall, ChangingStep, Inputs, ShapeFamily
from gems_core.bench.oracle import Oracle, check_step
from gems_core.bench.peers import CONTENDERS
from gems_core.bench.report import FUSED, GEMS, STOCK, Result, Row
from gems_core.bench.subject import BenchSubject
from gems_core.bench.timing import SETTLED_MARGIN, Device, Scope
from gems_core.dispatch.session import paused
from gems_core.errors import GemsError
from gems_core.planning import recording

Work = TypeVar("Work", ChangingCall, ChangingStep)
Run = Callable[..., object]
RoundTimes = tuple[float, float, float]
"""For one input of a round, in µs: stock's time before, the contender's, and stock's after."""

WARM_UP_INPUTS = 60
ROUNDS = 5
ROUND_INPUTS = 20
# A short step's rounds are too brief to outlast a host's swings, so the whole is repeated on new inputs.
PATIENCE_S = 15.0
# A host's speed can halve within a second, so stock and gems take turns of about this length.
TURN_S = 0.1
# The first shapes are planned and later ones follow a template, so several inputs are checked.
CHECKED_CALLS = 12
CHECKED_STEPS = 4

HOST_WARM_UP_SHAPES = 256
HOST_ROUNDS = 41
# Their launches must fit in the device's queue, or the host would wait for it.
HOST_ROUND_CALLS = 64


def measure_changing(row: Row, name: str, subject: BenchSubject, device: Device) -> None:
    device.release_memory()
    work = workloads.build(row.name, device.type)
    if isinstance(work, ShapeFamily):
        _time_new_shapes(row, work, partial(subject.scope, "always"), device)
    else:
        contender = CONTENDERS[name]
        scope, changed = contender.scope_on(subject), work
        if name != GEMS:
            changed = workloads.build(row.name, device.type)
            with scope():
                contender.change(changed.model)
        _time_against_stock(row, name, work, changed, scope, device)


def _time_against_stock(row: Row, name: str, work: Work, changed: Work, scope: Scope, device: Device) -> None:
    """Stock runs `work`, and the contender runs `changed`."""
    random, result = Random(0), row.results[name]
    # Asking would import Dynamo, which only a fused step needs.
    graph_count = dynamo_graph_count if name == FUSED else lambda: 0
    rounds: list[list[Inputs]]

    def draw(count: int) -> list[Inputs]:
        with torch.device(device.type):
            return [work.draw(random) for _ in range(count)]

    warm_up = draw(WARM_UP_INPUTS)
    if isinstance(work, ChangingCall):
        _check_calls(work, warm_up[:CHECKED_CALLS], scope)
    else:
        result.deviation = _check_steps(work, changed, warm_up[:CHECKED_STEPS], scope)
    _run_each(work.run, warm_up)

    times: list[RoundTimes] = []
    result.new_kernels, new_graphs, deadline = 0, 0, None
    while True:
        rounds = [draw(ROUND_INPUTS) for _ in range(ROUNDS)]
        # The allocator and the device's libraries pay for each new size here, and not in stock's rounds.
        seconds = [device.wall_s(partial(_run_each, work.run, batch))[1] for batch in rounds]
        in_a_turn = math.ceil(TURN_S / min(seconds) * ROUND_INPUTS)
        deadline = deadline or monotonic() + PATIENCE_S
        with scope():
            _run_each(changed.run, warm_up)
            graphs, kernels = graph_count(), runtime.compiled_variants()
            times += _time_in_turns(work.run, changed.run, rounds, in_a_turn, device)
            new_graphs += graph_count() - graphs
            result.new_kernels += runtime.compiled_variants() - kernels
        if _store_times(result, times) <= SETTLED_MARGIN or monotonic() >= deadline:
            break
        rounds.clear()

    result.new_graphs = new_graphs if name == FUSED else None
    row.results[STOCK] = Result(result.stock_us)
    if isinstance(work, ChangingCall):
        row.note_calls(_recorded(work.run, [inputs for batch in rounds for inputs in batch], scope))
    else:
        row.note_step(name, _recorded(changed.run, rounds[0], scope))


def _time_in_turns(
    stock: Run, contender: Run, rounds: Sequence[Sequence[Inputs]], in_a_turn: int, device: Device
) -> list[RoundTimes]:
    """A few inputs run on stock, on the contender and on stock again, and then the next few."""
    numbered = [(number, inputs) for number, batch in enumerate(rounds) for inputs in batch]
    passes: list[tuple[Scope, Run]] = [(paused, stock), (nullcontext, contender), (paused, stock)]
    totals = [[0.0] * len(rounds) for _ in passes]
    for start in range(0, len(numbered), in_a_turn):
        turn = groupby(numbered[start : start + in_a_turn], key=itemgetter(0))
        batches = {number: [inputs for _, inputs in group] for number, group in turn}
        for total, (scope, run) in zip(totals, passes, strict=True):
            with scope():
                for number, batch in batches.items():
                    total[number] += device.wall_s(partial(_run_each, run, batch))[1] * 1e6 / ROUND_INPUTS
    return list(zip(*totals, strict=True))


def _store_times(result: Result, times: Sequence[RoundTimes]) -> float:
    """Gives the margin."""
    result.round_speedups = [(before + after) / 2 / us for before, us, after in times]
    result.stock_us = statistics.median((before + after) / 2 for before, _, after in times)
    result.us = result.stock_us / statistics.median(result.round_speedups)
    result.stock_drift = statistics.median(after / before for before, _, after in times)
    result.margin = 2 * statistics.stdev(map(math.log, result.round_speedups)) / math.sqrt(len(times))
    return result.margin


def _time_new_shapes(row: Row, family: ShapeFamily, scope: Scope, device: Device) -> None:
    """Each round times the host on lengths that gems has never seen, and on one that it has, in turn."""
    *shorter, longest = changing.HOST_LENGTHS
    unseen = iter(Random(0).sample(shorter, HOST_WARM_UP_SHAPES + HOST_ROUNDS * (HOST_ROUND_CALLS + 1)))
    run = family.call.run

    def new_shapes(count: int) -> list[Inputs]:
        return [family.inputs(next(unseen)) for _ in range(count)]

    def host_us(batch: Sequence[Inputs]) -> float:
        return device.host_us(partial(_run_each, run, batch)) / len(batch)

    # Once the allocator has served the longest, it needs no more memory from the driver.
    warm_up = [family.inputs(longest), *new_shapes(HOST_WARM_UP_SHAPES)]
    _check_calls(family.call, warm_up[:CHECKED_CALLS], scope)
    repeats, extras = [], []
    with scope():
        _run_each(run, warm_up)
        for number in range(HOST_ROUNDS):
            # Each repeat has tensors of its own, so that the two batches differ in their shapes alone.
            length = next(unseen)
            seen, *repeated = (family.inputs(length) for _ in range(1 + HOST_ROUND_CALLS))
            new = new_shapes(HOST_ROUND_CALLS)
            run(*seen)
            if number % 2:
                new_us, repeat_us = host_us(new), host_us(repeated)
            else:
                repeat_us, new_us = host_us(repeated), host_us(new)
            repeats.append(repeat_us)
            extras.append(new_us - repeat_us)
    row.note_calls(_recorded(run, new, scope))
    if row.declined or not row.kernels:
        raise GemsError("this row times served calls, and stock PyTorch ran instead")
    row.repeat_us = statistics.median(repeats)
    us = row.repeat_us + statistics.median(extras)
    row.results[GEMS] = Result(us, margin=_margin_of_median(extras) / us)


def _margin_of_median(values: Sequence[float]) -> float:
    """Two standard errors, from the quartiles, which a few rounds on a busy host do not move."""
    low, _, high = statistics.quantiles(values)
    deviation = (high - low) / (2 * statistics.NormalDist().inv_cdf(0.75))
    return 2 * deviation * math.sqrt(math.pi / 2 / len(values))


def _run_each(run: Run, batch: Sequence[Inputs]) -> None:
    for inputs in batch:
        run(*inputs)


def _recorded(run: Run, batch: Sequence[Inputs], scope: Scope) -> list[recording.CallRecord]:
    """Recording takes every call through Python, so it has a pass of its own."""
    with scope(), gems.record() as log:
        _run_each(run, batch)
    return log.calls


def _check_calls(work: ChangingCall, batch: Sequence[Inputs], scope: Scope) -> None:
    calls = [work.bind(inputs) for inputs in batch]
    oracles = [Oracle(call) for call in calls]
    outputs = []
    with scope():
        for call, oracle in zip(calls, oracles, strict=True):
            oracle.prepare()
            outputs.append(call.snapshot(call.run()))  # The calls of a family share their memory.
    for oracle, output in zip(oracles, outputs, strict=True):
        oracle.check(output)


def _check_steps(work: ChangingStep, changed: ChangingStep, batch: Sequence[Inputs], scope: Scope) -> float:
    expected = [work.outcome(inputs) for inputs in batch]
    with scope():
        outcomes = [changed.outcome(inputs) for inputs in batch]
    return max(map(check_step, outcomes, expected))
