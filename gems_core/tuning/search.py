"""Finding the table entry for one group, or checking every config of its space."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from gems_core.bench.oracle import failure_text
from gems_core.bench.timing import Device
from gems_core.errors import BackendError
from gems_core.plugin import Config, Kernel, Plan
from gems_core.tuning.groups import Group
from gems_core.tuning.trials import Trial

# Two times whose ratio is under this count as equal.
NOISE = 1.03
# Another kernel differs more from call to call within a class than another setting does.
KERNEL_MARGIN = 1.2
# Another kernel that starts this many times slower is not searched.
_TOO_SLOW = 1.5

Times = list[float]


@dataclass
class Rejection:
    config: Config
    reason: str


@dataclass
class Finding:
    size_class: str
    kernel: str
    """The one that the planners choose by default."""
    calls: list[str]
    tried: int = 0
    rejected: list[Rejection] = field(default_factory=list)
    finished: bool = True
    """False if time ran out first."""
    config: Config | None = None
    """The entry to store; None if nothing was timed."""
    speedup: float | None = None
    default_us: Times = field(default_factory=list)
    tuned_us: Times = field(default_factory=list)
    stock_us: Times = field(default_factory=list)
    stock_wins: dict[str, bool] = field(default_factory=dict)


def gain(before: Times, after: Times) -> float:
    """The mean speed-up, or 0 if any one call is slowed by more than noise."""
    ratios = [old / new for old, new in zip(before, after, strict=True)]
    return statistics.geometric_mean(ratios) if min(ratios) * NOISE >= 1 else 0.0


class Search:
    """Without a `device`, nothing can be timed."""

    def __init__(self, group: Group, device: Device | None, deadline: float) -> None:
        self._group, self._device, self._deadline = group, device, deadline
        self._trials = [Trial(member.case, group.target) for member in group.members]
        self._launched: list[list[Plan]] = []
        self._finding = Finding(group.size_class, group.default.name, [m.case.name for m in group.members])

    def check(self) -> Finding:
        """Run every config of every kernel's space."""
        for kernel in self._group.kernels():
            start, space = self._group.initial_config(kernel), self._group.space(kernel)
            self._try(kernel, start)
            for values in itertools.product(*space.values()):
                if self._out_of_time():
                    return self._finding
                self._try(kernel, start | dict(zip(space, values, strict=True)))
        return self._finding

    def tune(self) -> Finding:
        finding, (default, *others) = self._finding, self._group.kernels()
        base = self._timed(self._try(default, {}))
        if not base:
            return finding
        best, times = self._coordinate_descent(default, {}, base)
        own_times = times
        for kernel in itertools.takewhile(lambda _: not self._out_of_time(), others):
            start = self._group.initial_config(kernel)
            first = self._timed(self._try(kernel, start))
            if first and all(new < old * _TOO_SLOW for old, new in zip(own_times, first, strict=True)):
                config, found = self._coordinate_descent(kernel, start, first)
                clear = all(old >= new * KERNEL_MARGIN for old, new in zip(own_times, found, strict=True))
                if clear and gain(times, found) > 1 and self._keeps_up_on_skewed_indices(config):
                    best, times = config, found
        if best:
            # The best of many noisy times flatters its config, so it must win a second time.
            base, times = (self._timed(self._runs(config, self._trials)) for config in ({}, best))
            if not (base and times):
                return finding
            if gain(base, times) < (KERNEL_MARGIN if "kernel" in best else NOISE):
                best, times = {}, base
        finding.config, finding.default_us, finding.tuned_us = best, base, times
        finding.speedup = gain(base, times)
        self._compare_with_stock()
        return finding

    def _coordinate_descent(self, kernel: Kernel, config: Config, times: Times) -> tuple[Config, Times]:
        """Change one name at a time, until no change gains more than noise."""
        space, improved = self._group.space(kernel), True
        while improved:
            improved = False
            for name, values in space.items():
                margin, before = NOISE, times
                for value in values:
                    if self._out_of_time():
                        return config, times
                    candidate = {**config, name: value}
                    found = self._timed(self._try(kernel, candidate))
                    if found and (speedup := gain(before, found)) > margin:
                        config, times, margin, improved = candidate, found, speedup, True
        return config, times

    def _keeps_up_on_skewed_indices(self, config: Config) -> bool:
        """A class says nothing of an index's values, so another kernel must not lose on skewed ones."""
        if not any(trial.lowering.index_ranges for trial in self._trials):
            return True
        trials = [self._trials[0].with_skewed_indices()]
        before, after = (self._timed(self._runs(each, trials), trials) for each in ({}, config))
        return bool(before and after and gain(before, after))

    def _compare_with_stock(self) -> None:
        finding = self._finding
        finding.stock_us = self._timed([trial.stock.run for trial in self._trials])
        for member, trial, ours, stock in zip(
            self._group.members, self._trials, finding.tuned_us, finding.stock_us, strict=True
        ):
            if member.is_last:
                wins = stock * NOISE < ours
                finding.stock_wins[trial.operator] = finding.stock_wins.get(trial.operator, True) and wins

    def _out_of_time(self) -> bool:
        self._finding.finished &= monotonic() < self._deadline
        return not self._finding.finished

    def _try(self, kernel: Kernel, config: Config) -> list[Callable[[], Any]]:
        """The calls under `config`; none if it is declined, rejected, or launches what another has."""
        try:
            plans = self._group.plans(kernel, config)
        except Exception as error:  # A plugin's planner can raise anything.
            self._finding.rejected.append(Rejection(config, failure_text(error)))
            return []
        if not plans or plans in self._launched:
            return []
        self._launched.append(plans)
        self._finding.tried += 1
        return self._runs(config, self._trials)

    def _runs(self, config: Config, trials: Sequence[Trial]) -> list[Callable[[], Any]]:
        runs: list[Callable[[], Any]] = []
        for trial in trials:
            try:
                runs.append(trial.checked(self._group.table(config)))
            except Exception as error:  # A plugin's compiler and its device can raise anything.
                reason = f"{trial.case.name}: {failure_text(error)}"
                if self._device and self._device.is_lost():
                    kernel = self._group.default.name
                    raise BackendError(
                        f"{kernel} with {config} left the device unusable on {reason}"
                    ) from error
                self._finding.rejected.append(Rejection(config, reason))
                return []
        return runs

    def _timed(self, runs: Sequence[Callable[[], Any]], trials: Sequence[Trial] = ()) -> Times:
        assert self._device is not None
        times = []
        for run, trial in zip(runs, trials or self._trials, strict=False):
            with trial.case.torch_settings():
                times.append(self._device.time(run, trial.reset))
        return times
