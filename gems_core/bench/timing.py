"""Clocks and memory gauges for an accelerator. Times are in microseconds unless named otherwise."""

from __future__ import annotations

import gc
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import TypeVar

import torch
from torch import profiler

T = TypeVar("T")
Scope = Callable[[], AbstractContextManager[object]]
Run = Callable[[], object]
ScopedRun = tuple[Scope, Run]

REPEATS = 15
FLUSH_BYTES = 256 * 2**20
_LEAST_HEAD_START_US = 200
_MOST_HEAD_START_US = 3000
_LEAST_QUIET_ROUNDS = 5
SETTLED_MARGIN = 0.01
_PROFILED_CALLS = 3


@dataclass(frozen=True)
class Comparison:
    """Wall times of stock and a contender. `margin` is two standard errors of their ratio, as a fraction."""

    stock_us: float
    us: float
    margin: float

    @classmethod
    def of(cls, rounds: Sequence[Sequence[float]]) -> Comparison:
        """From the quietest third of the rounds, pair by pair: a busy host slows both for seconds."""
        quiet = sorted(rounds, key=math.prod)[: max(len(rounds) // 3, _LEAST_QUIET_ROUNDS)]
        logs = [math.log(us / stock_us) for stock_us, us in quiet]
        stock_us = statistics.median(stock_us for stock_us, _ in quiet)
        error = statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else 0.0
        return cls(stock_us, stock_us * math.exp(statistics.median(logs)), 2 * error)


def _union_length(spans: Iterable[tuple[float, float]]) -> float:
    """Kernels may overlap, so their times cannot simply be added."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return total


class Device:
    """The current device of one type, through the interface that torch's device modules share."""

    def __init__(self, device_type: str) -> None:
        self.type = device_type
        self._module = torch.get_device_module(device_type)

    def time(self, run: Run, reset: Run = lambda: None, repeats: int | None = None) -> float:
        """The median device time of `run` from a cold cache, with `reset` before each repeat.

        Reading a large buffer empties the cache. Repeated, it also keeps the device spinning until
        the host has queued all of `run`, so that the host's time is not counted.
        """
        run()
        self._module.synchronize()
        started = perf_counter()
        run()
        host_us = (perf_counter() - started) * 1e6
        head_start_us = min(_LEAST_HEAD_START_US + 2 * host_us, _MOST_HEAD_START_US)
        flushes = math.ceil(head_start_us / self._flush_us)

        def prepare() -> None:
            reset()
            for _ in range(flushes):
                self._flush()

        return self._median_between_events(run, prepare, repeats or REPEATS)

    def copy_floor(self, moved_bytes: int) -> float:
        """The time of an elementwise kernel that reads and writes this many bytes in all."""
        source = torch.rand(max(1, moved_bytes // 8), dtype=torch.float32, device=self.type)
        target = torch.empty_like(source)
        return self.time(lambda: torch.neg(source, out=target))

    def interleave(
        self, stock: ScopedRun, other: ScopedRun, rounds: int, round_s: float, patience_s: float = 0.0
    ) -> Comparison:
        """Wall time per call in a loop, with the two taking turns.

        After `rounds`, they go on until their ratio has settled or `patience_s` have passed in all.
        """
        taken: list[list[float]] = []
        loops, deadline = [0, 0], perf_counter() + patience_s
        while True:
            taken.append([])
            for position, (scope, run) in enumerate((stock, other)):
                with scope():
                    run()  # Entering a scope may have emptied its caches.
                    loops[position] = loops[position] or max(1, int(round_s / self._loop_s(run, 1)))
                    taken[-1].append(self._loop_s(run, loops[position]) * 1e6)
            result = Comparison.of(taken)
            if len(taken) >= rounds and (result.margin <= SETTLED_MARGIN or perf_counter() >= deadline):
                return result

    def busy_us(self, run: Run) -> float:
        """The time that the device works in one call, by the profiler: what is left on an instant host."""
        self.wall_s(run)
        activities = profiler.supported_activities() - {profiler.ProfilerActivity.CPU}
        with profiler.profile(activities=activities) as profile:
            self._loop_s(run, _PROFILED_CALLS)
        on_device = (event for event in profile.events() if event.device_type != profiler.DeviceType.CPU)
        busy_us = _union_length((event.time_range.start, event.time_range.end) for event in on_device)
        if not busy_us:
            raise RuntimeError("torch's profiler saw no work on this device")
        return busy_us / _PROFILED_CALLS

    def wall_s(self, run: Callable[[], T]) -> tuple[T, float]:
        """The result of one call, and the seconds until the device had finished it."""
        self._module.synchronize()
        started = perf_counter()
        result = run()
        self._module.synchronize()
        return result, perf_counter() - started

    def host_us(self, run: Run) -> float:
        """The time until `run` returns, on an idle device. Its launches are queued, and not waited for."""
        self._module.synchronize()
        started = perf_counter()
        run()
        return (perf_counter() - started) * 1e6

    def extra_bytes(self, run: Run) -> int:
        """The most memory that a call holds beyond its inputs and what it returns."""
        gc.collect()  # Earlier tensors that were freed during the call would count as its scratch.
        self._module.reset_peak_memory_stats()
        result = run()
        extra = self._module.max_memory_allocated() - self._module.memory_allocated()
        del result
        return extra

    def release_memory(self) -> None:
        self._module.empty_cache()

    def is_lost(self) -> bool:
        """Whether a faulty kernel has left the device unusable for the rest of this process."""
        try:
            self._module.synchronize()
        except RuntimeError:
            return True
        return False

    def _loop_s(self, run: Run, count: int) -> float:
        def loop() -> None:
            for _ in range(count):
                run()

        return self.wall_s(loop)[1] / count

    @cached_property
    def _flush(self) -> Run:
        # A read, since a write would leave dirty lines for the timed call to evict.
        return torch.rand(FLUSH_BYTES // 4, dtype=torch.float32, device=self.type).sum

    @cached_property
    def _flush_us(self) -> float:
        return self._median_between_events(self._flush, self._flush, REPEATS)

    def _median_between_events(self, run: Run, prepare: Run, repeats: int) -> float:
        event = self._module.Event
        pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(repeats)]
        for start, end in pairs:
            prepare()
            start.record()
            run()
            end.record()
        self._module.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e3
