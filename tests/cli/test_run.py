"""`gems run`, held against `python` itself."""

import json
import os
import subprocess
import sys

import pytest

from gems_core.backends.target import resolve

GEMS_RUN = ["-m", "gems_core", "run", "--backend", "interpreter"]

DESCRIBES_ITSELF = """
import atexit, json, pickle, sys, threading

class Local:
    pass

def describe():
    main = sys.modules["__main__"]
    same_class = type(pickle.loads(pickle.dumps(Local()))) is Local
    spec = main.__spec__ and main.__spec__.name
    names = sorted(vars(main).keys() - {"__file__", "__cached__"})
    print(json.dumps([sys.argv, sys.path, __name__, __package__, spec, names, same_class]))

print(__file__, input())
atexit.register(describe)
threading.Thread(target=lambda: (threading.main_thread().join(), describe())).start()
sys.exit(7)
"""

SPAWNS = """
import atexit, multiprocessing, sys, torch

class Job:
    shift = 1

def work(job):
    sys.exit(torch.arange(5).roll(job.shift)[0].item())

if __name__ == "__main__":
    atexit.register(lambda: torch.ones(3).flip(0))
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(Job(),), name="loader")
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.fixture
def python(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GEMS_")}

    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / "app").mkdir(exist_ok=True)
            (tmp_path / "app" / f"{name}.py").write_text(text)
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, input="typed", capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize("program", [["app/__main__.py"], ["-m", "app"], ["app"]], ids=" ".join)
def test_a_program_cannot_tell_the_difference(program, python):
    arguments = [*program, "--report", "-m", "--help", "--", "two words"]
    expected = python(*arguments, __main__=DESCRIBES_ITSELF)
    assert expected[0] == 7 and expected[1].count("\n") == 3
    assert python(*GEMS_RUN, *arguments) == expected


def test_an_error_keeps_its_traceback_and_status_and_the_report_follows(python):
    script = "import torch\nx = torch.ones(4)\nx.roll(1), x[x > 0], x.flip(0)\nx[torch.tensor([9])]\n"
    options = ["--report", "--verify", "--check-indices", "--exclude", "Flip"]
    status, output, errors = python(*GEMS_RUN, *options, "app/fails.py", fails=script)
    lines = errors.splitlines()
    assert (status, output, lines[0]) == (1, "", "Traceback (most recent call last):")
    assert lines[1].endswith('fails.py", line 4, in <module>')
    assert "index 9 is out of bounds for an axis of size 4" in errors
    assert "gems: 1 calls served (1 verified), 2 left to stock PyTorch" in lines
    assert "the index is a mask" in errors and "flip" not in errors


def test_repeated_lists_of_operators_add_up(python):
    script = "import torch\nx = torch.ones(4)\nx.roll(1), x.flip(0), x.any(), x.all()\n"
    options = ["--json", "--ops", "roll,any", "--ops", "flip,all", "--exclude", "any", "--exclude", "all"]
    _, _, errors = python(*GEMS_RUN, *options, "app/calls.py", calls=script)
    assert {call["op"] for call in json.loads(errors)["calls"]} == {"roll", "flip"}


def test_finding_no_hardware_is_said_plainly_and_the_programs_warnings_keep_their_place(python):
    if resolve("auto", simulate=False):
        pytest.skip("a plugin finds its hardware here")
    script = "import warnings, gems_core\nwarnings.warn('own', gems_core.GemsWarning)\n"
    status, _, errors = python("-m", "gems_core", "run", "app/warns.py", warns=script)
    assert status == 0 and "typer" not in errors
    assert "gems: warning: gems found no plugin" in errors
    assert "warns.py:2: GemsWarning: own" in errors


def test_spawned_workers_find_the_scripts_classes_and_are_served(python):
    status, _, errors = python(*GEMS_RUN, "--json", "--verify-share", "100%", "app/spawns.py", spawns=SPAWNS)
    reports = [json.loads(line) for line in errors.splitlines()]
    assert status == 4
    assert [(r["process"], r["verified"], r["calls"][0]["op"]) for r in reports] == [
        ("loader", 1, "roll"),
        (None, 1, "flip"),
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["absent.py"], "no script 'absent.py'"), (["--ops", "rol", "app/talks.py"], "unknown operator 'rol'")],
)
def test_a_bad_command_line_is_refused_before_the_program_starts(arguments, cause, python):
    status, output, errors = python(*GEMS_RUN, *arguments, talks="print('started')")
    assert (status, output) == (2, "") and cause in errors and "Traceback" not in errors
