import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import gems_core as gems
from gems_core._compat import triton_compile
from gems_core.backends.discovery import plugins
from gems_core.dispatch import overrides, session
from gems_core.planning import recording


def dispatch_tables():
    return [torch._C._dispatch_dump_table(name) for name in plugins().overloads]


def test_disable_restores_the_dispatcher(x, outcomes, removable):
    before = dispatch_tables()
    for _ in range(2):
        gems.enable("interpreter")
        gems.enable("interpreter")
        x.roll(1)
        assert dispatch_tables() != before
        gems.disable()
        gems.disable()
        x.roll(1)
        assert dispatch_tables() == before
        assert outcomes() == [("roll", "served")]


def test_a_thread_that_runs_a_c_function_counts_as_busy(monkeypatch):
    held = threading.Lock()
    with held:
        thread = threading.Thread(target=held.acquire)
        thread.start()
        while (frame := sys._current_frames()[thread.ident]).f_code.co_name != "run":
            time.sleep(0.001)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "_current_frames", lambda: {threading.get_ident(): None, thread.ident: frame})
            is_busy = overrides._other_threads_busy()
    thread.join()
    assert is_busy


def test_enabling_warns_of_nothing():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gems.enable("interpreter")
    assert not caught


def test_auto_takes_the_plugin_that_finds_its_hardware(acme, x, log):
    gems.enable()
    x.roll(1)
    assert [call.backend for call in log.calls] == ["acme"]


def test_auto_without_hardware_warns_once_and_leaves_pytorch_alone(x, log, monkeypatch):
    monkeypatch.setattr(session, "resolve", lambda *settings: None)
    session._warn_of_no_hardware.cache_clear()
    with pytest.warns(gems.GemsWarning, match="gems info") as caught:
        gems.enable()
        gems.enable()
    assert [warning.filename for warning in caught] == [__file__]
    assert gems.ops.gather(x, 1, torch.tensor([[-1]]), wrap_negative=True).item() == 5
    assert gems.explain(torch.roll, x, 1).backend is None
    with pytest.raises(gems.BackendError, match="needs a backend"):
        gems.prepare("roll", x, 1)
    assert not log.calls


def test_nested_use_restores_each_level_also_on_error(x, outcomes):
    def served():
        x.roll(1), x.flip(0)
        return [op for op, _ in outcomes()]

    gems.enable("interpreter", ops="roll")
    with gems.use("interpreter", ops="flip"):
        with pytest.raises(KeyError), gems.use("interpreter"):
            assert served() == ["roll", "flip"]
            gems.disable()
            assert served() == []
            raise KeyError
        assert served() == ["flip"]
    assert served() == ["roll"]


def test_use_blocks_may_end_in_any_order(x, outcomes):
    first, second = gems.use("interpreter", ops="roll"), gems.use("interpreter", ops="flip")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    x.roll(1), x.flip(0)
    second.__exit__(None, None, None)
    x.roll(1), x.flip(0)
    assert outcomes() == [("flip", "served")]


def test_use_is_a_decorator(x, outcomes):
    roll = gems.use("interpreter")(torch.roll)
    roll(x, 1), roll(x, 2), x.roll(3)
    assert outcomes() == [("roll", "served")] * 2


def test_records_nest_and_hear_all_threads(x):
    with gems.use("interpreter"), gems.record() as outer, ThreadPoolExecutor(1) as pool:
        with gems.record() as inner:
            pool.submit(x.roll, 1).result()
        x.flip(0)
    assert [call.op for call in outer.calls] == ["roll", "flip"]
    (call,) = inner.calls
    assert (call.op, call.backend, call.kernel, call.reason) == ("roll", "interpreter", "portable.copy", None)


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_get_right_results_while_another_enables_and_disables(x, log, eager_switching):
    expected = {shift: x.roll(shift, 1) for shift in range(4)}

    def work(shift):
        right = []
        while len(log.calls) < 40:
            right.append(torch.equal(x.roll(shift, 1), expected[shift]))
        return all(right)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work, shift) for shift in expected]
        while not all(future.done() for future in futures):
            gems.enable("interpreter")
            with gems.use("interpreter", ops="flip"):
                pass
            gems.disable()
    assert all(future.result() for future in futures)
    assert {call.outcome for call in log.calls} == {"served"}


def test_overlapping_direct_calls_leave_no_mode_behind(x, monkeypatch):
    """A flag left set would stop torch.compile for the rest of the process."""
    monkeypatch.setenv("GEMS_BACKEND", "interpreter")
    first_inside, second_inside, first_done = (threading.Event() for _ in range(3))

    def hold(call):
        if first_inside.is_set():
            second_inside.set(), first_done.wait()
        else:
            first_inside.set(), second_inside.wait()

    with recording.listening(hold), ThreadPoolExecutor(2) as pool:
        first = pool.submit(gems.ops.roll, x, 1)
        first_inside.wait()
        pool.submit(gems.ops.roll, x, 1)
        first.result(), first_done.set()
    assert not is_in_torch_dispatch_mode()


@pytest.mark.parametrize("lock", [session._lock, overrides._changing, recording._lock, triton_compile.lock])
def test_a_fork_does_not_inherit_a_held_lock(lock, x):
    held = threading.Event()

    def hold():
        with lock:
            held.set()
            threading.Event().wait(0.1)

    threading.Thread(target=hold).start()
    held.wait()
    child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        counts = {}
        try:
            with gems.use("interpreter"), recording.tally() as counts:
                x.roll(1)
        finally:
            os._exit(0 if counts else 1)
    assert os.waitpid(child, 0)[1] == 0


class Rolled(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, shift):
        with gems.record() as log:
            return torch.arange(5).roll(shift).tolist(), log.calls[0].backend


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_forked_data_loader_workers_are_served():
    with gems.use("interpreter"):
        items = list(
            torch.utils.data.DataLoader(Rolled(), None, num_workers=2, multiprocessing_context="fork")
        )
    assert items == [[torch.arange(5).roll(shift).tolist(), "interpreter"] for shift in range(4)]
