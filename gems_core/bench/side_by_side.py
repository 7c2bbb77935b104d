"""Whole steps, each in a new process with an empty kernel cache. Several compile at once; one is timed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from tempfile import TemporaryDirectory

from gems_core.bench.measure import Job, empty_row, measure_in_worker, noting_failure
from gems_core.bench.measure_whole_steps import stages
from gems_core.bench.report import Row
from gems_core.bench.subject import BenchSubject
from gems_core.bench.timing import Device
from gems_core.workers import Handler, WorkerPool

_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
# In the words of torch's allocator, a driver or a library of products.
_OUT_OF_MEMORY = re.compile("OutOfMemory|out of memory|ALLOC_FAILED")


def measure_together(
    jobs: Sequence[Job], subject: BenchSubject, timeout_s: float
) -> Iterator[tuple[Row, Job]]:
    """A job that ran out of memory beside the others is tried again alone."""
    out_of_memory = []
    # The pools close first, which ends the threads that wait on them.
    with ThreadPoolExecutor(len(jobs)) as threads, ExitStack() as stack:
        pools = []
        for job in jobs:
            cache = stack.enter_context(TemporaryDirectory(prefix="gems-bench-", ignore_cleanup_errors=True))
            pool = WorkerPool(partial(make_handler, subject, job, cache), 1, timeout_s)
            pools.append(stack.enter_context(closing(pool)))
        prepared = list(threads.map(measure_in_worker, pools, jobs))
        for pool, job, row in zip(pools, jobs, prepared, strict=True):
            if not row.result(job.contender).failure:
                row = measure_in_worker(pool, job)
            result = row.result(job.contender)
            result.side_by_side = len(jobs)
            if len(jobs) > 1 and _OUT_OF_MEMORY.search(result.failure or ""):
                out_of_memory.append(job)
            else:
                yield row, job
    for job in out_of_memory:
        yield from measure_together([job], subject, timeout_s)


def make_handler(subject: BenchSubject, job: Job, cache: str) -> Handler[Job, Row]:
    """Each request takes the job through its next stage. After a failure the process ends, to free memory."""
    for variable in _CACHE_VARIABLES:
        os.environ[variable] = os.path.join(cache, variable)
    row = empty_row(job)
    remaining = stages(row, job.contender, subject, Device(subject.device_type))

    def handle(_: Job) -> tuple[Row, bool]:
        with noting_failure(row, job.contender):
            next(remaining)
        return row, not row.result(job.contender).failure

    return handle
