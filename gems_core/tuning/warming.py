"""Filling Triton's disk cache from several processes, since one process compiles one kernel at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from gems_core.backends.target import Target, resolve
from gems_core.plugin import Config, Operand, Plan
from gems_core.tuning.groups import Group, neighbours
from gems_core.workers import Handler, WorkerPool, WorkerStartError

# A worker takes seconds to import torch, which a few kernels would not repay.
_JOBS_PER_WORKER = 8
_SILENCE_S = 120


@dataclass(frozen=True)
class Job:
    """One launch of one plan. A worker plans again, since a Triton function cannot be sent to it."""

    backend: str
    kernel: str
    problem: Hashable
    config: Config
    operands: Mapping[str, Operand]
    step: int


def jobs_for(groups: Iterable[Group], defaults_only: bool = False) -> list[Job]:
    """The distinct variants that the first round of each search compiles, or just the planners' defaults."""
    from gems_core.runtime import offline  # Imports Triton.

    planned = [each for group in groups for each in _planned(group, defaults_only)]
    distinct = {id(step) for *_, step in offline.variants((plan, job.operands) for job, plan in planned)}
    return [job for job, plan in planned if id(plan.steps[0]) in distinct]


def _planned(group: Group, defaults_only: bool) -> Iterator[tuple[Job, Plan]]:
    # The search meets a planner's exception again, and reports it.
    with contextlib.suppress(Exception):
        for kernel in [group.default] if defaults_only else group.kernels():
            for config in neighbours(group.start(kernel), {} if defaults_only else group.space(kernel)):
                for member, plan in zip(group.members, group.plans(kernel, config), strict=False):
                    job = (group.target.backend.name, kernel.name, member.problem, config, member.operands)
                    for position, step in enumerate(plan.steps):
                        yield Job(*job, position), Plan([step])


def warm(jobs: list[Job], workers: int, deadline: float) -> int:
    """Compile until `deadline`, and count the jobs done. The search compiles whatever is left."""
    workers, done = min(workers, len(jobs) // _JOBS_PER_WORKER), 0
    if workers < 2:
        return done
    pool = WorkerPool(_make_handler, workers, _SILENCE_S)
    with contextlib.closing(pool), contextlib.suppress(WorkerStartError):
        for _, compiled in pool.run(jobs, deadline):
            done += compiled is True
    return done


def _make_handler() -> Handler[Job, bool]:
    return lambda job: (compile_job(job), True)


@functools.cache
def _target(backend: str) -> Target | None:
    return resolve(backend, simulate=False)


def compile_job(job: Job) -> bool:
    from gems_core.runtime import compiler, launches  # Imports Triton.

    # Whatever fails here fails again in the search, which reports it.
    with contextlib.suppress(Exception):
        target = _target(job.backend)
        assert target is not None
        kernel = next(kernel for kernel in target.kernels if kernel.name == job.kernel)
        plan = kernel.plan(job.problem, target.hardware(), job.config)
        assert isinstance(plan, Plan)
        resolved = launches.resolve(Plan([plan.steps[job.step]]), job.operands, target.driver)
        launches.steps(
            resolved, compiler.loader(resolved, torch.device(target.device_type, 0), target.driver)
        )
        return True
    return False
