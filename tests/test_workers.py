import multiprocessing
import os
import signal
import time
from contextlib import closing
from functools import partial

import pytest

from gems_core import workers
from gems_core.workers import WorkerLost, WorkerPool, WorkerStartError


@pytest.fixture(autouse=True)
def importable(monkeypatch, request):
    """A worker imports its handler from this file."""
    monkeypatch.syspath_prepend(request.config.rootpath)


def make_handler():
    def handle(job):
        if job == "exit":
            os._exit(7)
        elif job == "kill":
            signal.raise_signal(signal.SIGKILL)
        elif job == "hang":
            time.sleep(60)
        elif job == "interrupt":
            signal.raise_signal(signal.SIGINT)
        elif job == "print":
            print("a compiler's words", flush=True)
        elif job == "fork":
            child = multiprocessing.get_context("fork").Process(target=int)
            child.start()
            child.join()
        return os.getpid(), job != "unfit"

    return handle


def answers(jobs, size=1, timeout_s=60):
    with closing(WorkerPool(make_handler, size, timeout_s)) as pool:
        return list(pool.run(jobs))


@pytest.mark.parametrize(
    ("job", "reason"),
    [("exit", "crashed: exit status 7"), ("kill", "crashed: Killed"), ("hang", "gave no answer in 2 s")],
)
def test_a_lost_worker_costs_one_job_of_its_batch(job, reason):
    jobs = [0, job, *range(1, 20)]
    found = answers(jobs, timeout_s=2 if job == "hang" else 60)
    assert [job for job, _ in found] == jobs
    lost = [answer for answer in found if isinstance(answer[1], WorkerLost)]
    assert lost == [(job, WorkerLost(f"the worker process {reason}"))]


@pytest.mark.parametrize("timeout_s", [1e9, float("inf")])
def test_a_timeout_may_be_endless(timeout_s):
    assert [job for job, _ in answers([0], timeout_s=timeout_s)] == [0]


def test_a_run_ends_at_its_deadline():
    with closing(WorkerPool(make_handler, 1, 60)) as pool:
        assert list(pool.run(["hang"], deadline=time.monotonic() + 0.2)) == []


def test_a_worker_that_is_unfit_answers_and_is_replaced():
    (_, first), (_, unfit), (_, last) = answers([0, "unfit", 1])
    assert first == unfit != last and isinstance(last, int)


def test_several_workers_answer_each_job_once():
    jobs = [*range(100), "exit", *range(100, 200)]
    assert sorted((job for job, _ in answers(jobs, size=2)), key=jobs.index) == jobs


def test_a_worker_may_print_have_children_and_get_ctrl_c(capfd):
    assert len({answer for _, answer in answers([0, "print", "fork", "interrupt"])}) == 1
    assert capfd.readouterr() == ("", "a compiler's words\n")


def test_a_worker_starts_when_needed_and_lasts_until_the_pool_closes():
    with closing(WorkerPool(make_handler, 4, 60)) as pool:
        before = set(multiprocessing.active_children())
        assert list(pool.run([])) == [] and set(multiprocessing.active_children()) == before
        assert list(pool.run([0])) == list(pool.run([0]))
        (worker,) = set(multiprocessing.active_children()) - before
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    ("start", "patience_s", "cause"),
    [(partial(os._exit, 3), 60, "crashed: exit status 3"), (partial(time.sleep, 60), 0.1, "gave no answer")],
)
def test_a_worker_that_cannot_start_is_an_error_each_time(monkeypatch, start, patience_s, cause):
    monkeypatch.setattr(workers, "START_TIMEOUT_S", patience_s)
    with closing(WorkerPool(start, 1, 60)) as pool:
        for _ in range(2):
            with pytest.raises(WorkerStartError, match=f"{cause}.* while starting"):
                list(pool.run([0]))


def test_one_worker_takes_a_whole_group():
    with closing(WorkerPool(make_handler, 2, 60)) as pool:
        list(pool.run(range(2)))
        done = list(pool.run(["a"] * 9 + ["b"] * 9, group=str))
    assert len(done) == 18 and len(set(done)) == 2
