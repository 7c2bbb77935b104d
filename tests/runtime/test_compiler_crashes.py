"""Which kernel runs, and so a result's bits, must not depend on a vendor's tool dying by chance."""

import subprocess
from types import SimpleNamespace

import pytest
import triton
from triton.runtime.jit import JITFunction

from gems_core._compat.triton_compile import compile_on_device

KILLED, REFUSES, WORKS = "kill -KILL $$", "exit 1", "exit 0"


@triton.jit
def kernel():
    pass


@pytest.fixture
def tool_runs(monkeypatch):
    """What the tool does in each of its next runs. Its error is wrapped as triton-ascend wraps it."""
    runs = []

    def run(self, *args, **options):
        try:
            subprocess.run(["sh", "-c", runs.pop(0)], check=True)
        except subprocess.CalledProcessError:
            raise ValueError("the stage failed")  # noqa: B904
        return SimpleNamespace(_init_handles=lambda: None)

    monkeypatch.setattr(JITFunction, "run", run)
    return runs


def test_a_tool_that_dies_by_chance_is_run_again(tool_runs):
    tool_runs += [KILLED, KILLED, WORKS]
    assert callable(compile_on_device(kernel, (1,), [], {}))
    assert not tool_runs


@pytest.mark.parametrize("runs", [[REFUSES], [KILLED] * 6])
def test_a_refusal_or_a_lasting_crash_is_an_error(tool_runs, runs):
    tool_runs += [*runs, WORKS]
    with pytest.raises(ValueError, match="the stage failed"):
        compile_on_device(kernel, (1,), [], {})
    assert tool_runs == [WORKS]
