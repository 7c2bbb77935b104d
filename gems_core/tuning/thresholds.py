"""Measuring the size under which stock PyTorch serves an operator sooner, as a program meets it.

Calls go through the overrides and the gate, and no timed call has a shape that gems has seen before.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random

import torch

from gems_core.backends.discovery import plugins
from gems_core.backends.tables import Table
from gems_core.backends.target import Target
from gems_core.bench import workloads
from gems_core.bench.drawn import bench_call
from gems_core.bench.oracle import Oracle
from gems_core.bench.timing import Comparison, Device
from gems_core.dispatch import overrides
from gems_core.dispatch.router import Router
from gems_core.errors import FallbackError
from gems_core.planning.calls import Call
from gems_core.planning.lowering import describe_call, size_of
from gems_core.planning.routes import Declined
from gems_core.planning.stock import unobserved
from gems_core.tuning import samples
from gems_core.tuning.trials import Case, router_for

SIZES = tuple(2**power for power in range(14, 25, 2))
"""Each stands for the calls from that many elements up to twice as many. The size after the last
of these at which stock wins is timed too."""
WARM_UP_CALLS = 12
ROUNDS = 7
ROUND_CALLS = 16
# Large calls need fewer to a round, and would otherwise fill the device's memory.
_ROUND_ELEMENTS = 2**24
# Handing a call on to stock costs nearly this much, so within it there is nothing to gain.
_ALLOWED_SLOWDOWN = 1.05


@dataclass
class Timing:
    size: int
    """Of the smallest call that it stands for, as the operator measures it."""
    axis: int
    stock_us: float
    gems_us: float
    operator: str

    @property
    def keeps_up(self) -> bool:
        return self.gems_us <= self.stock_us * _ALLOWED_SLOWDOWN


@dataclass
class Threshold:
    operator: str
    """Or a family."""
    stock_wins_below: int | None = None
    """None if stock won at the largest size too. Two layouts are too few to give up the operator on."""
    timings: list[Timing] = field(default_factory=list)


def _operators(name: str) -> list[str]:
    return samples.representatives(name) if name in plugins().families else [name]


def cases(name: str) -> list[Case]:
    """Calls that need the kernels that `measure` will."""
    ends = (rows for size in SIZES for rows in (size // samples.ROW, 2 * size // samples.ROW - 1))
    return [case for rows in ends for each in _operators(name) for case in samples.cases_by_size(each, rows)]


def measure(name: str, target: Target, table: Table, device: Device) -> Threshold:
    """An operator's threshold, or a family's: the size from which all of its representatives keep up."""
    timings = [t for each in _operators(name) for t in _timings(each, target, table, device, "fastest")]
    if not timings and name in plugins().families:
        # The planners leave the plainest calls to stock, but these still show what a launch costs.
        timings = [t for each in _operators(name) for t in _timings(each, target, table, device, "always")]
    lost = max((timing.size for timing in timings if not timing.keeps_up), default=-1)
    sizes = [
        min((t.size for t in own if t.size > lost), default=None)
        for _, own in itertools.groupby(timings, lambda timing: timing.operator)
    ]
    return Threshold(name, None if None in sizes else min(filter(None, sizes), default=None), timings)


def _timings(operator: str, target: Target, table: Table, device: Device, routing: str) -> list[Timing]:
    """Keeping up at a small size does not end it, since a planner may use more launches as calls grow."""
    table, timings = replace(table, stock_wins_below={operator: 0}), []

    def keeps_up(size: int) -> bool:
        found = []
        for axis in samples.AXES:
            time = partial(_time, operator, axis, size, target, table, device, routing)
            timing = time()
            if timing and not timing.keeps_up:  # A busy host can cause one loss, so it must repeat.
                timing = time()
            found += [timing] if timing else []
        timings.extend(found)
        return all(timing.keeps_up for timing in found)

    if losing := [size for size in SIZES[:-1] if not keeps_up(size)]:
        keeps_up(2 * losing[-1])
    keeps_up(SIZES[-1])
    return sorted(timings, key=lambda timing: (timing.axis, timing.size))


def summary(found: Threshold) -> str:
    if not found.timings:
        return f"{found.operator}: no kernel takes its sample calls, so nothing is stored"
    size = found.stock_wins_below
    verdict = (
        "stock wins at the largest size, so nothing is stored" if size is None else f"served from {size}"
    )
    lines = [f"{found.operator}: {verdict}"]
    for (operator, axis), timings in itertools.groupby(found.timings, lambda t: (t.operator, t.axis)):
        speedups = (f"{timing.size}: {timing.stock_us / timing.gems_us:.2f}x" for timing in timings)
        label = "" if operator == found.operator else f"{operator} "
        lines.append(f"  {label}dim {axis}  {'  '.join(speedups)}")
    return "\n".join(lines)


def _time(
    operator: str, axis: int, size: int, target: Target, table: Table, device: Device, routing: str
) -> Timing | None:
    """None if the planners leave such calls to stock, whatever the threshold."""
    rows, count = size // samples.ROW, min(max(_ROUND_ELEMENTS // size, 2), ROUND_CALLS)
    unseen = iter(Random(size).sample(range(rows + 1, 2 * rows), WARM_UP_CALLS + ROUNDS * count + 1))
    sample = partial(samples.sample_by_size, operator, axis)

    def draw(calls: int) -> list[Call]:
        with torch.device(device.type):
            return [sample(next(unseen)) for _ in range(calls)]

    smallest = workloads.seeded(partial(sample, rows), device.type).read(device.type)
    router = router_for(target, table, routing, fallback="allow")
    route = router.cache.find(smallest).route
    if isinstance(route, Declined):
        if route.failed_to_compile:
            raise FallbackError(route.record.reason)
        return None
    checked = bench_call(*draw(1))
    oracle = Oracle(checked)
    with _installed(router, operator):
        for _ in range(WARM_UP_CALLS):
            _runner(draw(1))()
        oracle.prepare()
        oracle.check(checked.run())
        times = Comparison.of([_round(_runner(draw(count)), device, bool(n % 2)) for n in range(ROUNDS)])
    measured = size_of(smallest.overload, describe_call(smallest)) or size
    return Timing(measured, axis, times.stock_us / count, times.us / count, operator)


def _round(run: Callable[[], None], device: Device, stock_first: bool) -> tuple[float, float]:
    """Stock's time and gems'. Stock is reached past the router, since changing that would empty the gate."""

    def on_stock() -> float:
        with unobserved():
            return device.wall_s(run)[1] * 1e6

    on_stock()  # The allocator pays for the new sizes here.
    stock_us = on_stock() if stock_first else None
    gems_us = device.wall_s(run)[1] * 1e6
    return stock_us or on_stock(), gems_us


def _runner(calls: Sequence[Call]) -> Callable[[], None]:
    bound = [partial(call.overload.function, *call.args, **call.kwargs) for call in calls]

    def run() -> None:
        for call in bound:
            call()

    return run


@contextlib.contextmanager
def _installed(router: Router, operator: str) -> Iterator[None]:
    overrides.install(router, (o for o in plugins().overloads.values() if o.operator.name == operator))
    try:
        yield
    finally:
        overrides.install(None, ())
