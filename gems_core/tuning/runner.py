"""A whole run of the tuner. Each result is stored as soon as it is known."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from gems_core.backends import tables
from gems_core.backends.discovery import plugins
from gems_core.backends.tables import Table
from gems_core.backends.target import Target
from gems_core.bench import workloads
from gems_core.bench.oracle import failure_text
from gems_core.bench.timing import Device
from gems_core.dispatch.gate import unavailable_reason
from gems_core.errors import BackendError, ConfigError
from gems_core.files import make_private_folder, require_writable
from gems_core.plugin.operands import Unsupported
from gems_core.plugin.operators import INDEXING
from gems_core.tuning import recorded, samples, thresholds, warming
from gems_core.tuning.groups import Group, add_to_groups
from gems_core.tuning.search import Finding, Search
from gems_core.tuning.thresholds import Threshold
from gems_core.tuning.trials import Case, Trial

SETS = ("core", "family", "odd", "others")
SIMULATED_ELEMENTS = 2**20


@dataclass
class Outcome:
    backend: str
    device: str
    table: str | None
    """The file that was written to; None if results were only checked."""
    classes: list[Finding] = field(default_factory=list)
    thresholds: list[Threshold] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def choose_cases(
    target: Target, sets: Sequence[str], patterns: Sequence[str], calls: Path | None
) -> list[Case]:
    sets, patterns = workloads.split_names(sets), workloads.split_names(patterns)
    if sets and (calls or target.simulated):
        raise ConfigError(
            "--set names workloads for a device, so it goes with neither --calls nor simulation"
        )
    if calls:
        records = enumerate((call for call in recorded.load(calls) if call.tunable), start=1)
        cases = [Case.of_record(f"{call.overload.operator.name}/{n}", target, call) for n, call in records]
        if not cases:
            raise ConfigError(f"{calls} holds no call that can be tuned; try recording with --routing always")
        where = str(calls)
    elif target.simulated:
        cases = samples.small_cases(target.device_type, of_every_operator=bool(patterns))
        where = "the calls to simulate, whose names begin with their operator's"
    else:
        workloads.require_known("set to tune on", sets, [*SETS, "all"])
        chosen = SETS if not sets or "all" in sets else dict.fromkeys(sets)
        cases = [case for key in chosen for case in _cases_of(key, target)]
        where = f"{', '.join(chosen)}; `gems bench --list` names them"
    names = workloads.matching([case.name for case in cases], patterns, where)
    return [case for case in cases if case.name in names]


def choose_thresholds(patterns: Sequence[str]) -> list[str]:
    """The operators and families to measure. By default each family that shares a threshold gets one."""
    installed, patterns = plugins(), workloads.split_names(patterns)
    drawn = list(installed.drawn())
    if not patterns:
        shared = [family for family in samples.REPRESENTATIVES if samples.representatives(family)]
        return [*(name for name in drawn if not installed.needs_threshold(name)), *shared]
    chosen: list[str] = []
    for pattern in patterns:
        if pattern == INDEXING:
            chosen += [name for name in installed.families[INDEXING] if name in drawn]
        elif pattern in installed.families:
            chosen.append(pattern)
        else:
            chosen += workloads.matching(drawn, [pattern], "the operators; docs/operators.md lists them")
    return list(dict.fromkeys(chosen))


def _cases_of(key: str, target: Target) -> list[Case]:
    if key == "others":
        return samples.cases_without_workloads(target.device_type)
    return [Case.of_workload(*workload) for workload in workloads.SETS[key].items()]


def destination(target: Target, output: Path | None) -> Path:
    """The table to add to, refused now if that would fail later."""
    device = target.hardware().name
    if output is None:
        output = tables.user_folder(target.backend)
        try:
            make_private_folder(output)
        except OSError as error:
            raise ConfigError(f"cannot make {output}: {error.strerror}; set GEMS_CACHE_DIR") from error
    path = output / tables.file_name(device) if output.is_dir() else output
    require_writable(path)
    try:
        tables.read(path, device)
    except ConfigError as error:
        raise ConfigError(
            f"{error}. It is left as it is; move it away, or choose another --output"
        ) from error
    return path


class Tuner:
    """Without a `path` it checks results and times nothing."""

    def __init__(self, target: Target, path: Path | None, seconds: float, say: Callable[[str], None]) -> None:
        self._target, self._path, self._say = target, path, say
        self._deadline = monotonic() + seconds
        self._device = None if target.simulated else Device(target.device_type)
        self._found = Table()
        self.outcome = Outcome(target.backend.name, target.hardware().name, str(path) if path else None)

    def search(self, cases: Sequence[Case], workers: int) -> None:
        groups = self._groups(cases)
        if self._device and workers > 1:
            self._compile_ahead(groups, workers)
        for done, group in enumerate(groups):
            if self._skip_if_out_of_time(group.size_class):
                continue
            with self._noting_failure(group.size_class):
                finding = self._search(group, self._deadline_of_part(len(groups) - done))
                self._say(f"[{done + 1}/{len(groups)}] {summary(finding)}")

    def measure_thresholds(self, operators: Sequence[str], workers: int) -> None:
        """A family's name may stand among `operators`."""
        assert self._device is not None
        if workers > 1:
            cases = [case for operator in operators for case in thresholds.cases(operator)]
            self._compile_ahead(self._groups(cases, reports=False), workers, defaults_only=True)
        if reason := unavailable_reason(self._target):
            self._say(f"the thresholds will suit only programs that run without the gate, since {reason}")
        table = self._target.table(self._target.hardware())
        for done, operator in enumerate(operators, start=1):
            if self._skip_if_out_of_time(f"the threshold of {operator}"):
                continue
            with self._noting_failure(f"the threshold of {operator}"):
                found = thresholds.measure(operator, self._target, table, self._device)
                self.outcome.thresholds.append(found)
                if found.stock_wins_below is not None:
                    self._store(Table(stock_wins_below={operator: found.stock_wins_below}))
                self._say(f"[{done}/{len(operators)}] {thresholds.summary(found)}")

    def _compile_ahead(self, groups: Sequence[Group], workers: int, defaults_only: bool = False) -> None:
        with self._noting_failure("compiling ahead"):
            jobs = warming.jobs_for(groups, defaults_only)
            self._say(f"compiling {len(jobs)} kernel variants ahead")
            compiled = warming.warm(jobs, workers, self._deadline_of_part(2))
            self._say(f"{compiled} were compiled by other processes")

    def _groups(self, cases: Sequence[Case], reports: bool = True) -> list[Group]:
        """Unless it `reports`, a case that fails is left for whoever runs it later to report."""
        groups: dict[tuple[str, str], Group] = {}
        for case in cases:
            with self._noting_failure(case.name) if reports else contextlib.suppress(Exception):
                trial = Trial(case, self._target)
                if self._target.simulated and trial.elements > SIMULATED_ELEMENTS:
                    raise Unsupported(f"over {SIMULATED_ELEMENTS} elements to simulate")
                add_to_groups(groups, trial, self._target)
                del trial
        return list(groups.values())

    def _search(self, group: Group, deadline: float) -> Finding:
        search = Search(group, self._device, deadline)
        finding = search.tune() if self._path else search.check()
        self.outcome.classes.append(finding)
        if finding.config is not None:
            # Groups with different kernels share a class, and stock must win in all of them.
            earlier = self._found.stock_wins.get(group.size_class, {})
            wins = {name: won and earlier.get(name, True) for name, won in finding.stock_wins.items()}
            self._store(
                group.table(finding.config) | Table(stock_wins={group.size_class: wins} if wins else {})
            )
        elif finding.rejected:
            count, first = len(finding.rejected), finding.rejected[0]
            self.outcome.failures.append(
                f"{finding.kernel}: {count} rejected; {first.config} on {first.reason}"
            )
        return finding

    def _store(self, entries: Table) -> None:
        assert self._path is not None
        self._found |= entries
        tables.add(self._path, self.outcome.device, entries)

    def _skip_if_out_of_time(self, what: str) -> bool:
        if late := monotonic() >= self._deadline:
            self.outcome.skipped.append(f"{what}: out of time")
        return late

    def _deadline_of_part(self, parts: float) -> float:
        """When the first of so many equal parts of the remaining time ends."""
        now = monotonic()
        return now + (self._deadline - now) / parts

    @contextlib.contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        """One call that cannot be built or run does not end the others."""
        try:
            yield
        except (ConfigError, BackendError):
            raise
        except Unsupported as reason:
            self.outcome.skipped.append(f"{what}: {reason}")
        except Exception as error:
            if self._device and self._device.is_lost():
                raise BackendError(f"{what} left the device unusable: {failure_text(error)}") from error
            self.outcome.failures.append(f"{what}: {failure_text(error)}")


def summary(finding: Finding) -> str:
    words = [f"{finding.tried} tried", f"{len(finding.rejected)} rejected"]
    if finding.config is not None:
        settings = " ".join(f"{name}={value!r}" for name, value in finding.config.items())
        words.append(f"{finding.speedup:.2f}x with {settings}" if settings else "the defaults stand")
    words += [f"stock wins {operator}" for operator, won in finding.stock_wins.items() if won]
    words += ["out of time"] * (not finding.finished)
    return f"{finding.kernel} on {', '.join(dict.fromkeys(finding.calls))}: {', '.join(words)}"
