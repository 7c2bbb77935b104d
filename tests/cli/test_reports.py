"""Every process that made a call reports it, however it ends, and a run that did nothing says so."""

import json
import signal

import pytest
import torch

import gems_core as gems
from gems_core.planning.recording import CallRecord
from gems_core.startup.summary import as_table, summarise

WORKERS = """
import atexit, multiprocessing, sys, time, torch

class Job:
    shift = 1

def work(job, done=None):
    status = torch.tensor(range(5)).roll(job.shift)[0].item()
    if done:
        done.set()
        time.sleep(100)
    sys.exit(status)

def run(method, name, target=work, args=(Job(),), done=None):
    worker = multiprocessing.get_context(method).Process(target=target, args=args, name=name)
    worker.start()
    if done:
        done.wait()
        worker.terminate()
    worker.join()
    print(worker.exitcode)

if __name__ == "__main__":
    atexit.register(lambda: torch.tensor([1, 1, 1]).flip(0))
    torch.tensor([1, 1, 1]).flip(0)
    for method in ("spawn", "fork", "forkserver"):
        run(method, method)
    run("fork", "idle", int, ())
    done = multiprocessing.get_context("fork").Event()
    run("fork", "terminated", args=(Job(), done), done=done)
"""

LOADER = """
import signal, sys, torch

def roll(shift):
    return torch.tensor(range(5)).roll(shift)[0].item()

if __name__ == "__main__":
    if sys.argv[2] == "handled":
        signal.signal(signal.SIGTERM, print)
    loader = torch.utils.data.DataLoader(
        [1, 2], None, num_workers=2, collate_fn=roll, persistent_workers=True,
        multiprocessing_context=sys.argv[1],
    )
    print(*loader, *loader)
"""

SIGNALS = "import ctypes, os, signal, sys, threading, time\n"
KILL = "os.kill(os.getpid(), signal.SIGTERM)\n"
NO_TORCH = "gems: 0 calls served, 0 left to stock PyTorch, because the program never imported torch\n"


def test_workers_of_every_kind_are_served_and_report_their_own_calls(gems_run, write, tmp_path_factory):
    options = ("--backend=interpreter", "--json", "--verify-share=100%")
    # The fork server's socket needs a short path.
    ended = gems_run(*options, write("work.py", WORKERS), TMPDIR=str(tmp_path_factory.mktemp("t")))
    assert (ended.status, ended.output.split()) == (0, ["4", "4", "4", "0", "-15"]), ended.errors
    reports = [json.loads(line) for line in ended.errors.splitlines()]
    assert [(r["process"], r["verified"], *(call["op"] for call in r["calls"])) for r in reports] == [
        *((name, 1, "roll") for name in ("spawn", "fork", "forkserver", "terminated")),
        (None, 2, "flip"),
    ]


@pytest.mark.parametrize(
    ("launcher", "method", "sigterm"),
    [("gems run", "fork", "handled"), ("gems run", "spawn", "default"), ("python", "fork", "default")],
)
def test_a_data_loaders_persistent_workers_report_when_the_program_ends(
    launcher, method, sigterm, python, gems_run, write
):
    settings = {"GEMS_ENABLE": "1", "GEMS_BACKEND": "interpreter", "GEMS_REPORT": "json"}
    start = gems_run if launcher == "gems run" else python
    ended = start(write("load.py", LOADER), method, sigterm, PYTHONWARNINGS="ignore", **settings)
    assert (ended.status, ended.output) == (0, "4 3 4 3\n"), ended.errors
    reports = sorted((r["process"], r["served"]) for r in map(json.loads, ended.errors.splitlines()))
    assert reports == [(f"{method.title()}Process-{number}", 2) for number in (1, 2)]


def test_a_launcher_keeps_quiet_and_a_run_that_verified_nothing_says_why(gems_run):
    child = "import torch; torch.tensor([1j, 0], dtype=torch.complex128).nonzero()"
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    lines = gems_run("--backend=interpreter", "--report", "--verify", "-c", code).errors.splitlines()
    assert lines[0].startswith("gems, pid ") and lines[0].endswith("0 calls served, 1 left to stock PyTorch")
    assert lines[3:] == ["gems: warning: no call was verified, because no call was served"]


def test_the_variables_alone_also_say_that_nothing_was_verified(python):
    ended = python("-c", "import torch", GEMS_ENABLE="1", GEMS_BACKEND="interpreter", GEMS_VERIFY="1")
    assert ended.errors.startswith("gems: warning: no call was verified, because no process reported a call")


@pytest.mark.parametrize("code", ["pass", "import os, pickle; pickle.loads(pickle.dumps(os._exit))(0)"])
def test_a_run_that_never_imported_torch_says_so(code, gems_run):
    assert gems_run("--report", "-c", code) == (0, "", NO_TORCH)
    assert json.loads(gems_run("--json", "-c", code).errors)["note"] == "the program never imported torch"
    assert "no call was verified, because the program never" in gems_run("--verify", "-c", code).errors


def test_a_command_that_may_start_no_python_is_not_silent(gems_run):
    assert "nothing is served or reported" in gems_run("--report", "true").errors


@pytest.mark.parametrize(
    "code",
    [
        KILL + "print('survived', flush=True)",
        # Locking a mutex twice hangs in C, as a collective does, where Python runs no handler.
        "threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()\n"
        "mutex = ctypes.create_string_buffer(64)\n"
        "for _ in range(2): ctypes.CDLL(None).pthread_mutex_lock(mutex)",
    ],
    ids=["running", "hung"],
)
def test_sigterm_gives_a_report_and_still_ends_the_process(code, gems_run):
    assert gems_run("--report", "-c", SIGNALS + code) == (-signal.SIGTERM, "", NO_TORCH)


@pytest.mark.parametrize(
    "code",
    [
        "usual = signal.signal(signal.SIGTERM, lambda *_: print(repr(usual), callable(usual)))\n" + KILL,
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))\n" + KILL,
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n" + KILL,
        "signal.pthread_sigmask(signal.SIG_BLOCK, {15})\n" + KILL + "time.sleep(0.2); signal.sigwait({15})",
        "for _ in range(20):\n"
        "    child = os.fork() or time.sleep(100)\n"
        "    os.kill(child, signal.SIGTERM), print(os.waitpid(child, 0)[1], flush=True)",
    ],
    ids=["handled", "exits", "ignored", "awaited", "sent to new children"],
)
def test_a_programs_own_use_of_sigterm_is_as_under_python(code, python, gems_run):
    program = ["-W", "ignore", "-c", f"{SIGNALS}{code}\nprint('went on')"]
    assert gems_run("--report", *program) == python(*program)._replace(errors=NO_TORCH)


def test_lists_of_any_length_share_a_row_that_names_their_kernel_once():
    x = torch.ones(3)
    with gems.use("interpreter", ops="_foreach_neg"), gems.record() as log:
        for length in (2, 5):
            torch._foreach_neg([x] * length)
    assert [(row["kernel"], row["calls"]) for row in summarise(log.calls)["calls"]] == [("portable.map", 2)]


def test_the_small_calls_of_many_operators_are_listed_together():
    small = {CallRecord(f"op{n}", f"op{n}", "slower", reason="they are small"): n + 1 for n in range(40)}
    lines = as_table(summarise({**small, CallRecord("add", "add", "served", "acme", "map"): 2})).splitlines()
    assert lines[2].startswith("add ") and len(lines) == 11
    assert lines[3] == "820 calls of 40 operators went to stock because they are small:"
    assert lines[4].startswith("  op39 40, op38 39,")
