"""Clocks and memory gauges for an accelerator. Times are in microseconds unless named otherwise."""

from __future__ import annotations

import gc
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter
from typing import TypeVar

import torch

T = TypeVar("T")
Scope = Callable[[], AbstractContextManager[object]]
Run = Callable[[], object]

REPEATS = 15
FLUSH_BYTES = 256 * 2**20
_LEAST_HEAD_START_US = 200
_MOST_HEAD_START_US = 3000
FASTEST_ROUNDS = 5
SETTLED_SPREAD = 0.02


@dataclass
class Rounds:
    """Wall times. A shared host only ever adds to them, for seconds on end, so the fastest few count."""

    times: list[float] = field(default_factory=list)

    @property
    def us(self) -> float:
        return statistics.median(self._fastest)

    @property
    def spread(self) -> float:
        """How much longer the slowest of those took than the fastest, as a fraction."""
        return self._fastest[-1] / self._fastest[0] - 1

    @property
    def _fastest(self) -> list[float]:
        return sorted(self.times)[:FASTEST_ROUNDS]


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
        self, contenders: Sequence[tuple[Scope, Run]], rounds: int, round_s: float, patience_s: float = 0.0
    ) -> list[Rounds]:
        """Each contender's wall time per call in a loop. They take turns, as hosts drift.

        After `rounds`, they go on until the fastest of each agree or `patience_s` have passed in all.
        """
        results, loops = [Rounds() for _ in contenders], [1] * len(contenders)
        deadline = perf_counter() + patience_s
        for done in itertools.count(1):
            for position, (scope, run) in enumerate(contenders):
                with scope():
                    run()  # Entering a scope may have emptied its caches.
                    if done == 1:
                        loops[position] = max(1, int(round_s / self._loop_s(run, 1)))
                    results[position].times.append(self._loop_s(run, loops[position]) * 1e6)
            settled = all(result.spread <= SETTLED_SPREAD for result in results)
            if done >= rounds and (settled or perf_counter() >= deadline):
                break
        return results

    def wall_s(self, run: Callable[[], T]) -> tuple[T, float]:
        """The result of one call, and the seconds until the device had finished it."""
        self._module.synchronize()
        started = perf_counter()
        result = run()
        self._module.synchronize()
        return result, perf_counter() - started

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
