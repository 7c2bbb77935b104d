"""`gems profile` around real programs. tests/profiling has the table's own tests."""

import json
import signal
import sys
from pathlib import Path

import pytest

from gems_core.startup.observing import OWN_PROFILER

INTERPRETER = "--backend=interpreter"

DOES_EVERYTHING = """
import os, sys, torch
from torch.utils.checkpoint import checkpoint
import gems_core as gems
from gems_core.profiling import observer

gems.enable("interpreter", ops="roll")
observer.UNTIMED_S = 0.005
x = torch.ones(4, 4, requires_grad=True)
for _ in range(500):
    checkpoint(lambda x: x.erf().sinh(), x, use_reentrant=False).sum().backward()
torch.utils.swap_tensors(torch.ones(1).atan(), torch.ones(2))

if not (child := os.fork()):
    x.tan()
    os._exit(0)
os.waitpid(child, 0)

graphs = []
compiled = torch.compile(lambda x: x.roll(1).tanh(), backend=lambda graph, _: graphs.append(graph) or graph)
for _ in range(3):
    compiled(x)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as own:
    x.asinh()
print(len(graphs), own.events()[0].name, sys.argv[1:])
sys.exit(3)
"""

# gems' clock may run out only once there are calls, however long torch takes to load.
NEVER_ENDS = """
import os, signal
gems = int(os.environ["GEMS_PID"])
os.kill(gems, signal.SIGSTOP)
try:
    import torch
    x = torch.ones(4, dtype=torch.complex64)
    x.sigmoid()
finally:
    os.kill(gems, signal.SIGCONT)
while True:
    x.sigmoid()
"""


@pytest.fixture
def gems_profile(python, tmp_path):
    yield lambda *arguments, **named: python("-m", "gems_core", "profile", *arguments, **named)
    assert not list(tmp_path.glob("tmp/gems-profile-*"))


def test_a_program_runs_as_ever_and_each_of_its_calls_is_counted(gems_profile, write, tmp_path):
    script = write("program.py", DOES_EVERYTHING)
    ended = gems_profile(INTERPRETER, "--json", "--chart=Chart.PNG", script, "--seconds", "x")
    profile = json.loads(ended.output)
    rows = {row["op"]: row for row in profile["rows"]}
    calls = {op: rows[op]["calls"] for op in ("erf", "cosh", "atan", "tan", "roll", "tanh")}

    assert ended.status == profile["status"] == 3
    assert "1 aten::asinh ['--seconds', 'x']" in ended.errors
    assert calls == {"erf": 1000, "cosh": 500, "atan": 1, "tan": 1, "roll": 3, "tanh": 3}
    assert (rows["roll"]["backend"], rows["roll"]["bytes"], profile["gain"]) == ("interpreter", 192, None)
    assert profile["notes"] == ["The program exited with status 3.", OWN_PROFILER]
    assert (tmp_path / "Chart.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_long_job_is_stopped_with_its_table_and_leaves_no_process(gems_profile, write, tmp_path):
    write("program.py", NEVER_ENDS)
    job = f"#!/bin/sh\nGEMS_PID=$PPID {sys.executable} program.py &\necho $! > pid\nwait\n"
    ended = gems_profile(INTERPRETER, "--report", "--seconds=2", write("job", job, executable=True))
    left = Path("/proc", (tmp_path / "pid").read_text().strip(), "cmdline")

    assert ended.status == 0 and "The program was stopped after 2 s." in ended.output
    assert any(line.startswith("sigmoid") and "stock: " in line for line in ended.output.splitlines())
    assert "left to stock PyTorch" in ended.errors
    assert not (left.exists() and left.read_bytes())


def test_a_signal_reaches_the_program_and_gems_ends_as_it_did(gems_profile):
    code = "import os, time; print(input()); os.system(f'kill -USR1 {os.getppid()}'); time.sleep(99)"
    ended = gems_profile("-u", "-c", code)
    assert ended.status == -signal.SIGUSR1 and ended.output.startswith("typed\n")
    assert "ended by signal" in ended.output and "No Python process of the program imported" in ended.output


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--seconds=0", "--seconds takes a number above 0"),
        ("--replay-seconds=nan", "--replay-seconds takes a number above 0"),
        ("--chart=chart.pdf", "must end in .png or .svg"),
        ("--chart=nowhere/chart.svg", "there is no folder nowhere"),
    ],
)
def test_a_bad_option_is_refused_before_the_program_starts(option, cause, gems_profile):
    ended = gems_profile(option, "-c", "print('started')")
    assert (ended.status, ended.output) == (2, "") and cause in ended.errors


STEPS_ON_A_GPU = """
import sys, time, torch
x, weight = torch.randn(8192, 8192, device="cuda", requires_grad=True), torch.randn(8, 8, 3, 3, device="cuda")

def step():
    x.roll(1, 0).sum().backward()
    x.grad = None
    torch.nn.functional.conv2d(weight, weight)

if sys.argv[1] == "graph":
    with torch.cuda.stream(torch.cuda.Stream()):
        end = time.monotonic() + 2
        while time.monotonic() < end:
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    step = graph.replay
while True:
    for _ in range(10):
        step()
    torch.cuda.synchronize()
    time.sleep(0.1 * (sys.argv[1] == "slow host"))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["eager", "slow host", "graph"])
def test_on_a_gpu_kernels_are_linked_to_their_calls_and_replayed(kind, gems_profile, write):
    options = ("--json", "--routing=always", "--seconds=60", "--replay-seconds=20")
    ended = gems_profile(*options, write("program.py", STEPS_ON_A_GPU), kind, GEMS_CACHE_DIR="")
    profile = json.loads(ended.output)
    rows = {row["op"]: row for row in profile["rows"]}
    served = [row for row in profile["rows"] if row["outcome"] == "served"]

    assert profile["notes"] == ["The program was stopped after 60 s."], ended.errors
    assert profile["gain"] and sum(row["share"] for row in served) > 0.5
    assert (profile["busy"] < 0.7) == (kind == "slow host")
    if kind != "graph":
        assert all(row["saved_us"] is not None for row in served)
        assert rows["roll"]["device_us"] and rows["roll"]["replayed"] == 1
        assert rows["roll"]["calls"] == pytest.approx(2 * rows["cudnn_convolution"]["calls"], rel=0.05)
        assert sum(row["share"] for row in profile["rows"] if row["outcome"] == "outside") < 0.02
