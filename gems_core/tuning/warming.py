"""Filling Triton's disk cache from several processes, since one process compiles one kernel at a time."""

from __future__ import annotations

import abc
import contextlib
import functools
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from gems_core.backends.discovery import describe
from gems_core.backends.target import Target, resolve, resolve_card
from gems_core.errors import BackendError
from gems_core.plugin import Config, Operand, Plan
from gems_core.runtime import CompileFailure
from gems_core.tuning.groups import Group, neighbours
from gems_core.workers import Handler, WorkerLost, WorkerPool, WorkerStartError, usable_cores

if TYPE_CHECKING:
    from gems_core.runtime.launches import ResolvedLaunch

MOST_WORKERS = 16
# A worker takes seconds to import torch, which a few kernels would not repay.
_JOBS_PER_WORKER = 8
_SILENCE_S = 120


@dataclass(frozen=True)
class Job(abc.ABC):
    """One kernel to compile. A worker plans again, since a Triton function cannot be sent to it."""

    backend: str
    card: str | None
    """None for the device that is present."""

    @abc.abstractmethod
    def launch(self, target: Target) -> ResolvedLaunch: ...


SomeJob = TypeVar("SomeJob", bound=Job)


@dataclass(frozen=True)
class TrialJob(Job):
    """One launch of one plan that the search will try."""

    kernel: str
    problem: Hashable
    config: Config
    operands: Mapping[str, Operand]
    step: int

    def launch(self, target: Target) -> ResolvedLaunch:
        from gems_core.runtime import offline  # Imports Triton.

        kernel = next(kernel for kernel in target.kernels if kernel.name == self.kernel)
        plan = kernel.plan(self.problem, target.hardware(), self.config)
        assert isinstance(plan, Plan)
        return next(offline.distinct([(Plan([plan.steps[self.step]]), self.operands)], target.driver))


def jobs_for(groups: Iterable[Group], defaults_only: bool = False) -> list[TrialJob]:
    """The distinct variants that the first round of each search compiles, or just the planners' defaults."""
    from gems_core.runtime import offline  # Imports Triton.

    planned = [each for group in groups for each in _planned(group, defaults_only)]
    distinct = {id(each.launch) for each in offline.distinct((plan, job.operands) for job, plan in planned)}
    return [job for job, plan in planned if id(plan.steps[0]) in distinct]


def _planned(group: Group, defaults_only: bool) -> Iterator[tuple[TrialJob, Plan]]:
    # The search meets a planner's exception again, and reports it.
    with contextlib.suppress(Exception):
        for kernel in [group.default] if defaults_only else group.kernels():
            space = {} if defaults_only else group.space(kernel)
            for config in neighbours(group.initial_config(kernel), space):
                for member, plan in zip(group.members, group.plans(kernel, config), strict=False):
                    job = (kernel.name, member.problem, config, member.operands)
                    for position, step in enumerate(plan.steps):
                        yield TrialJob(group.target.backend.name, None, *job, position), Plan([step])


def usual_workers() -> int:
    return min(usable_cores(), MOST_WORKERS)


def warm(jobs: Sequence[Job], workers: int, deadline: float) -> int:
    """Compile in other processes until `deadline`, and count the jobs done. The search compiles the rest."""
    done = 0
    if _pool_size(jobs, workers):
        with contextlib.suppress(WorkerStartError):
            for _, failure in compile_jobs(jobs, workers, deadline):
                done += not failure
    return done


def compile_jobs(
    jobs: Sequence[SomeJob], workers: int, deadline: float
) -> Iterator[tuple[SomeJob, str | WorkerLost | None]]:
    """Each job, as it ends and until `deadline`, with why it failed. A few are compiled in this process."""
    if not (size := _pool_size(jobs, workers)):
        yield from ((job, compile_job(job)) for job in jobs if time.monotonic() < deadline)
        return
    with contextlib.closing(WorkerPool[SomeJob, str | None](_make_handler, size, _SILENCE_S)) as pool:
        yield from pool.run(jobs, deadline)


def _pool_size(jobs: Sequence[Job], workers: int) -> int:
    """How many workers the jobs would repay; 0 if this process had better compile them itself."""
    size = min(workers, len(jobs) // _JOBS_PER_WORKER)
    return size if size > 1 else 0


def _make_handler() -> Handler[Job, str | None]:
    return lambda job: (compile_job(job), True)


@functools.cache
def _target(backend: str, card: str | None) -> Target:
    if target := resolve_card(card, backend) if card else resolve(backend, simulate=False):
        return target
    raise BackendError(f"the backend {backend!r} has no device here")


def compile_job(job: Job) -> str | None:
    """Why the job's kernel is not in the disk cache, if it is not."""
    from gems_core.runtime import compiler  # Imports Triton.

    try:
        target = _target(job.backend, job.card)
        launch, compile_target = job.launch(target), target.compile_target()
        if compile_target and launch.fits_in_words:
            compiler.compile_to_disk(launch, compile_target)
        elif target.card:
            return f"{launch.kernel.__name__} needs Triton's own launcher, and so the device"
        else:
            compiler.loader([launch], target.first_device, target.driver)(launch)
    except CompileFailure as failure:
        return str(failure)
    except Exception as error:  # A plugin's planner may raise anything.
        return describe(error)
    return None
