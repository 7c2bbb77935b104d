"""Checking and timing one contender on a whole step, beside a copy of the model that stays stock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

import gems_core as gems
from gems_core.bench import workloads
from gems_core.bench.oracle import WrongResult, check_step
from gems_core.bench.peers import CONTENDERS, Contender
from gems_core.bench.report import STOCK, Result, Row
from gems_core.bench.subject import BenchSubject
from gems_core.bench.timing import Device, Scope
from gems_core.bench.whole_steps import WholeStep

# As `measure.ROUNDS`. A round holds several steps, so that the host runs ahead of the device as in training.
ROUNDS = (3, 0.6, 30.0)


def stages(row: Row, name: str, subject: BenchSubject, device: Device) -> Iterator[None]:
    """Fill the row in two stages. Compiling and checking may share the machine; timing needs it alone."""
    contender, result = CONTENDERS[name], row.results[name]
    scope = contender.scope_on(subject)
    stock, step = (WholeStep(workloads.build(row.name, device.type)) for _ in range(2))
    with scope():
        changing_s = device.wall_s(lambda: contender.change(step.model))[1]
    # Stock goes first, so that loading the device's own libraries counts against no contender.
    theirs = row.results[STOCK] = Result(first_call_s=device.wall_s(stock.run)[1])
    with scope():
        result.first_call_s = changing_s + device.wall_s(step.run)[1]
    result.deviation = _check(step, stock, contender, scope)
    if contender.with_gems:
        with scope(), gems.record() as log:
            step.run()
        row.note_step(name, log.calls)
    device.release_memory()
    yield

    times = device.interleave((nullcontext, stock.run), (scope, step.run), *ROUNDS)
    result.stock_us, result.us, result.margin = times.stock_us, times.us, times.margin
    theirs.us, theirs.extra_bytes = times.stock_us, device.extra_bytes(stock.run)
    with scope():
        step.run()
        result.extra_bytes = device.extra_bytes(step.run)
    device.release_memory()
    yield


def _check(step: WholeStep, stock: WholeStep, contender: Contender, scope: Scope) -> float:
    """Other dropout masks than stock's pass only a loose check, so gems then gets one without dropout."""

    def deviation(other_masks: bool = False) -> float:
        stock.model.load_state_dict(step.model.state_dict())
        expected = stock.outcome()
        stock.nudge_weights()
        nudged = stock.outcome(seed=int(other_masks))
        with scope():
            outcome = step.outcome()
        return check_step(outcome, expected, nudged)

    try:
        return deviation()
    except WrongResult:
        if not step.has_dropout:
            raise
    found = deviation(other_masks=True)
    if contender.with_gems:
        step.model.eval()
        stock.model.eval()
        found = deviation()
        step.model.train()
        stock.model.train()
    return found
