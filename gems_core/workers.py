"""Running jobs in child processes, where a crash, a hang or a lost device costs one job."""

from __future__ import annotations

import contextlib
import faulthandler
import math
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

from gems_core.errors import GemsError

Job = TypeVar("Job")
Answer = TypeVar("Answer")
Handler = Callable[[Job], tuple[Answer, bool]]
"""Gives a job's answer, and whether its process is fit for another job."""

START_TIMEOUT_S = 600.0
_EXIT_TIMEOUT_S = 10.0
_LONGEST_BATCH = 32
# `wait` overflows on a timeout of weeks, and takes no infinite one.
_LONGEST_WAIT_S = 3600.0


@dataclass(frozen=True)
class WorkerLost:
    """Stands in for the answer to the job that a worker was running when it crashed or hung."""

    reason: str


class WorkerStartError(GemsError):
    """A worker crashed or hung before it could take a job."""


def usable_cores() -> int:
    """A container or a job scheduler may allow fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerPool(Generic[Job, Answer]):
    """Up to `size` workers, started when there is work for them and replaced when they end.

    Each calls `make_handler` once. That function, the jobs and the answers must be picklable.
    """

    def __init__(self, make_handler: Callable[[], Handler[Job, Answer]], size: int, timeout_s: float) -> None:
        self._make_handler, self._size, self._timeout_s = make_handler, size, timeout_s
        self._workers: list[_Worker[Job, Answer]] = []

    def run(
        self, jobs: Iterable[Job], deadline: float = math.inf, group: Callable[[Job], object] = lambda _: None
    ) -> Iterator[tuple[Job, Answer | WorkerLost]]:
        """Each job with its answer, as they finish and until `deadline`. The workers stay until `close`.

        Neighbouring jobs of one `group`, other than None, go to the same worker.
        """
        waiting, workers = deque(jobs), self._workers
        while (waiting or any(worker.batch for worker in workers)) and time.monotonic() < deadline:
            while len(workers) < self._size and len(waiting) > sum(not worker.batch for worker in workers):
                workers.append(_Worker(self._make_handler, self._timeout_s))
            for worker in workers:
                if worker.ready and not worker.batch and waiting:
                    worker.assign(self._next_batch(waiting, group))
            busy = [worker for worker in workers if worker.busy]
            soonest = min(time.monotonic() + _LONGEST_WAIT_S, deadline, *(worker.deadline for worker in busy))
            readable = wait([worker.pipe for worker in busy], max(soonest - time.monotonic(), 0))
            for worker in busy:
                if worker.pipe in readable or worker.deadline <= time.monotonic():
                    try:
                        yield from worker.collect()
                    finally:
                        if worker.pipe.closed:
                            waiting.extendleft(reversed(worker.batch))
                            workers.remove(worker)

    def close(self) -> None:
        # A process takes seconds to let go of a device, so all begin together.
        for worker in self._workers:
            worker.pipe.close()
        for worker in self._workers:
            worker.stop(0 if worker.busy else _EXIT_TIMEOUT_S)
        self._workers.clear()

    def _next_batch(self, waiting: deque[Job], group: Callable[[Job], object]) -> list[Job]:
        """Neighbouring jobs share compiled kernels. Batches shrink, so that the workers end together."""
        count = max(1, min(_LONGEST_BATCH, len(waiting) // (4 * self._size)))
        batch = [waiting.popleft() for _ in range(count)]
        while waiting and (last := group(batch[-1])) is not None and group(waiting[0]) == last:
            batch.append(waiting.popleft())
        return batch


class _Worker(Generic[Job, Answer]):
    def __init__(self, make_handler: Callable[[], Handler[Job, Answer]], timeout_s: float) -> None:
        # A forked child cannot use a device that its parent has initialised.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make_handler), daemon=True)
        self._process.start()
        theirs.close()
        self._timeout_s = timeout_s
        self.batch: deque[Job] = deque()
        self.ready = False
        self.deadline = time.monotonic() + START_TIMEOUT_S

    @property
    def busy(self) -> bool:
        return bool(self.batch) or not self.ready

    def assign(self, batch: list[Job]) -> None:
        self.batch.extend(batch)
        self.deadline = time.monotonic() + self._timeout_s
        # If the worker has died, reading from it says so.
        with contextlib.suppress(ConnectionError):
            self.pipe.send(batch)

    def collect(self) -> Iterator[tuple[Job, Answer | WorkerLost]]:
        """Take the worker's next message, or blame its silence on the job that it was running."""
        if not self.pipe.poll():
            self.stop(0)
            yield self._lost(f"gave no answer in {self._timeout_s if self.ready else START_TIMEOUT_S:g} s")
            return
        try:
            answer, fit = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.stop(_EXIT_TIMEOUT_S)
            code = self._process.exitcode or 0
            yield self._lost(f"crashed: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}")
            return
        self.deadline = time.monotonic() + self._timeout_s
        if not fit:
            self.stop(_EXIT_TIMEOUT_S)
        if self.ready:
            yield self.batch.popleft(), answer
        self.ready = True

    def stop(self, patience_s: float) -> None:
        self.pipe.close()
        self._process.join(patience_s)
        self._process.kill()
        self._process.join()

    def _lost(self, what: str) -> tuple[Job, WorkerLost]:
        if not self.ready:
            raise WorkerStartError(f"a worker process {what} while starting")
        return self.batch.popleft(), WorkerLost(f"the worker process {what}")


def _serve(pipe: Connection, make_handler: Callable[[], Handler[Job, Answer]]) -> None:
    # The parent alone answers Ctrl-C, by stopping its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Whatever a compiler or a kernel prints must stay out of a report on standard output.
    os.dup2(2, 1)
    faulthandler.enable()
    # The parent still ends this process at exit, but a daemon could not start a compiler's own workers.
    multiprocessing.current_process().daemon = False
    handle = make_handler()
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send((None, True))
        while True:
            for job in pipe.recv():
                answer, fit = handle(job)
                pipe.send((answer, fit))
                if not fit:
                    return
