"""Measuring the size under which stock PyTorch serves an operator sooner, host time included."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from gems_core.backends.tables import Table
from gems_core.backends.target import Target
from gems_core.bench import workloads
from gems_core.bench.oracle import Oracle
from gems_core.bench.timing import Device
from gems_core.dispatch import overrides
from gems_core.dispatch.router import Router
from gems_core.operators.registry import Overload
from gems_core.planning.lowering import described, size_of
from gems_core.tuning.samples import LADDERS, ROW
from gems_core.tuning.search import NOISE
from gems_core.tuning.trials import captured, router_for

SIZES = tuple(2**power for power in range(12, 27))
# Interleaved rounds, and the seconds that each aims to last.
ROUNDS = (5, 0.003)


@dataclass
class Rung:
    size: int
    stock_us: float
    gems_us: float

    @property
    def holds(self) -> bool:
        return self.gems_us <= self.stock_us * NOISE


@dataclass
class Threshold:
    operator: str
    stock_wins_below: int | None = None
    """None if the kernels never drew level. One layout is too little to give up the operator on."""
    rungs: list[Rung] = field(default_factory=list)


def measure(operator: str, target: Target, table: Table, device: Device) -> Threshold:
    """Climb until the kernels keep up with stock on two rungs in a row."""
    found = Threshold(operator)
    # Both go through the override, as a program's call does on either side of the threshold.
    passing = router_for(target, replace(table, stock_wins_below={operator: 2**63}), "fastest")
    serving = router_for(target, table)
    for size in SIZES:
        call = workloads.seeded(partial(LADDERS[operator], size // ROW), target.device_type)
        reached, oracle = captured(call), Oracle(call)
        on_stock, on_gems = (partial(_installed, router, reached.overload) for router in (passing, serving))
        oracle.prepare()
        with on_gems():
            result = call.run()
        oracle.check(result)
        times = device.interleave((on_stock, call.run), (on_gems, call.run), *ROUNDS)
        measured = size_of(reached.overload, described(reached.read(target.device_type))) or size
        found.rungs.append(Rung(measured, times.stock_us, times.us))
        last = found.rungs[-2:]
        if len(last) == 2 and all(rung.holds for rung in last):
            found.stock_wins_below = 0 if len(found.rungs) == 2 else last[0].size
            break
    return found


@contextlib.contextmanager
def _installed(router: Router, overload: Overload) -> Iterator[None]:
    overrides.install(router, [overload])
    try:
        yield
    finally:
        overrides.install(None, ())
