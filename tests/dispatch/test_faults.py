"""A failing compiler, a lack of memory and a planner's bug; and memory that stays bounded."""

import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from triton.compiler.code_generator import CodeGenerator

import gems_core as gems
from gems_core._compat import triton_compile, triton_interpreter
from gems_core.dispatch import router
from gems_core.planning import recording
from gems_core.plugin import Copy, Decline, Plan, Scatter
from gems_core.portable.scatters import plan_sorted
from gems_core.symbolic import Traced


def first_run(program, argument, folder, **variables):
    """What `program` prints as JSON, in a process that finds nothing compiled."""
    caches = {"TRITON_CACHE_DIR": str(folder / "triton"), "GEMS_CACHE_DIR": str(folder / "gems")}
    command, environment = [sys.executable, "-c", program, argument], os.environ | caches | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_kernel_that_fails_to_compile_is_declined_once(acme, x, log):
    acme.compiler_error = ValueError("at 3:4\nunsupported loop")
    expected = x.roll(1)
    with gems.use("acme", fallback="warn"), pytest.warns(gems.GemsWarning) as caught:
        warnings.simplefilter("always")
        assert torch.equal(x.roll(1), expected)
        x.roll(1), x.roll(3)
    with gems.use("acme", fallback="error"), pytest.raises(gems.FallbackError, match="unsupported loop"):
        x.roll(5)
    assert (acme.compiled, acme.launched, len(caught)) == (["gems_copy"], [], 1)
    assert {call.reason for call in log.calls} == {
        "portable.copy: gems_copy failed to compile: ValueError: unsupported loop"
    }


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("\n///---[ERROR][Triton][BEG]---\nub overflow\n///---[ERROR][Triton][END]---\n", ": ub overflow"),
        ("ub overflow///---[ERROR][Triton][END]---\n", ": ub overflow"),
        ("at 3:4:\n    x = y // 0\n        ^\n", ": x = y // 0"),
        ("unknown flag --fast-math", ": unknown flag --fast-math"),
        ("", ""),
    ],
)
def test_a_compile_error_is_cut_to_its_last_telling_line(acme, x, log, message, cause):
    acme.compiler_error = ValueError(message)
    with gems.use("acme"), pytest.warns(gems.GemsWarning, match="failed to compile"):
        x.roll(1)
    assert log.calls[0].reason.endswith(f"failed to compile: ValueError{cause}")


def test_a_compiler_that_refuses_every_kernel_gives_one_warning_by_default(acme, x):
    acme.compiler_error = RuntimeError("Failed to find C compiler")
    with gems.use("acme"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x.roll(1), x.any(0), x[torch.tensor([0, 1])], x.roll(2)
    assert [warning.category for warning in caught] == [gems.GemsWarning]
    assert "Failed to find C compiler" in str(caught[0].message) and caught[0].filename == __file__


WITHOUT_A_COMPILER = """
import json, sys, warnings, torch, gems_core as gems
from gems_cuda import hardware

if sys.argv[1] == "triton":  # As under a Triton that is newer than gems-cuda.
    hardware._NEWEST_KNOWN_TRITON = (0, 0)
x = torch.arange(2**24, dtype=torch.int32).view(4096, 4096)
calls = [lambda x: x.flip(0), lambda x: x.roll(1, 0), lambda x: x.repeat(2, 1), lambda x: x.roll(2, 0)]
expected, x = [call(x) for call in calls], x.cuda()
with warnings.catch_warnings(record=True) as caught, gems.use("cuda", routing="always"), gems.record() as log:
    warnings.simplefilter("always")
    results = [call(x) for call in calls]
assert all(torch.equal(result.cpu(), wanted) for result, wanted in zip(results, expected))
told = [str(warning.message) for warning in caught if warning.category is gems.GemsWarning]
print(json.dumps([[call.outcome for call in log.calls], told]))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("launcher", ["triton", "gems-cuda"])
def test_a_gpu_with_no_c_compiler_is_served_or_gives_one_warning(launcher, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    outcomes, told = first_run(WITHOUT_A_COMPILER, launcher, tmp_path, PATH=str(tmp_path))
    if launcher == "triton":
        assert outcomes == ["cannot"] * 4 and ["C compiler" in message for message in told] == [True]
    else:  # Only Triton's own launcher is built from C.
        assert (outcomes, told) == (["served"] * 4, [])


def time_out(number, frame):
    raise TimeoutError("the step took too long")


def time_out_without_locals(number, frame):
    del number, frame
    raise TimeoutError("the step took too long")


@pytest.fixture
def on_sigusr1():
    """Gives a function that sets the signal's handler until the test ends."""
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def wrapping(function):
    """As Triton's front end does with whatever is raised while it visits a kernel."""
    try:
        function()
    except Exception as error:
        raise ValueError(repr(error)) from None


@pytest.mark.parametrize("handler", [time_out, time_out_without_locals, functools.partial(time_out)])
@pytest.mark.parametrize("during", ["compiling", "a compiler that wraps it", "importing kernels", "tracing"])
def test_an_exception_from_a_signal_handler_propagates_and_leaves_no_mark(
    during, handler, acme, x, monkeypatch, log, on_sigusr1
):
    def interrupt():
        signal.raise_signal(signal.SIGUSR1)

    class Interrupting(list):
        def __iter__(self):
            return interrupt() or super().__iter__()

    def plan(problem, hardware, config):
        return interrupt() if isinstance(problem.elements, Traced) else Decline("no")

    on_sigusr1(handler)
    with gems.use("acme"):
        with monkeypatch.context() as patch:
            if during == "importing kernels":
                patch.setattr(acme, "kernels", Interrupting())
            elif during == "tracing":
                acme.add(Copy, plan)
                x[:3].roll(1)
            else:
                act = interrupt if during == "compiling" else functools.partial(wrapping, interrupt)
                patch.setattr(triton_compile, "compile_on_device", lambda *_: act())
            with pytest.raises(TimeoutError):
                x.roll(1)
        on_sigusr1(signal.SIG_IGN)
        assert x.roll(1)[0, 0] == 23
    assert log.calls[-1].outcome == "served"


def test_a_timeout_is_found_though_triton_hides_the_frames_that_caught_it(acme, x, monkeypatch, on_sigusr1):
    def compile_for_an_h100(kernel, grid, args, options):
        triton_compile.compile_offline(kernel, args, options, ("cuda", 90, 32))

    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    monkeypatch.setattr(triton_compile, "compile_on_device", compile_for_an_h100)
    monkeypatch.setattr(CodeGenerator, "visit_For", lambda *_: signal.raise_signal(signal.SIGUSR1))
    on_sigusr1(time_out)
    with gems.use("acme"), pytest.raises(TimeoutError):
        x.roll(1)


def test_a_timeout_that_the_program_is_handling_is_not_raised_again(acme, x, on_sigusr1):
    acme.compiler_error = ValueError("no")
    on_sigusr1(time_out)
    try:
        signal.raise_signal(signal.SIGUSR1)
    except TimeoutError:
        with gems.use("acme"), pytest.warns(gems.GemsWarning, match="failed to compile"):
            x.roll(1)
    assert acme.compiled


INTERRUPTED = """
import json, signal, sys, torch, gems_core as gems

def time_out(number, frame):
    if frame.f_code.co_filename.endswith(sys.argv[1]) and frame.f_code.co_name.startswith(("visit", "make_")):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        raise TimeoutError("the step took too long")

x = torch.arange(2**24, dtype=torch.int32).view(4096, 4096)
expected, x, raised = x.roll(1, 1), x.cuda(), None
gems.enable("cuda", routing="always")
signal.signal(signal.SIGALRM, time_out)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
try:
    x.roll(1, 1)
except TimeoutError as error:
    raised = str(error)
finally:
    signal.setitimer(signal.ITIMER_REAL, 0)
with gems.record() as log:
    assert torch.equal(x.roll(1, 1).cpu(), expected)
print(json.dumps([raised, [call.outcome for call in log.calls]]))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "file", ["compiler/code_generator.py", "nvidia/compiler.py"], ids=["front-end", "back-end"]
)
def test_a_timeout_during_a_gpus_first_compile_propagates_and_leaves_no_mark(file, tmp_path):
    assert first_run(INTERRUPTED, file, tmp_path) == ["the step took too long", ["served"]]


@pytest.mark.parametrize("fallback", ["allow", "error"])
def test_a_planners_bug_propagates_every_time(acme, x, fallback):
    acme.add(Copy, lambda *question: 1 // 0)
    with gems.use("acme", fallback=fallback):
        for call in (torch.roll, torch.roll, gems.ops.roll):
            with pytest.raises(ZeroDivisionError):
                call(x, 1)


def test_a_planner_that_answers_nothing_is_at_fault(acme, x):
    acme.add(Copy, lambda *question: None)
    with gems.use("acme"), pytest.raises(gems.BackendError, match=r"acme\.copy returned None"):
        x.roll(1)


def test_too_old_a_triton_plans_but_refuses_to_simulate(x, monkeypatch):
    monkeypatch.setattr(triton_interpreter, "LEVEL", (3, 2))
    with gems.use("interpreter"):
        assert gems.explain(torch.roll, x, 1).kernel == "portable.copy"
        with pytest.raises(gems.BackendError, match=r"needs stock Triton 3\.5 or later"):
            x.roll(1)


@pytest.fixture
def scratch_limit(monkeypatch):
    """A list whose one item is the most bytes of scratch that can be allocated."""
    limit, allocate = [0], torch.empty_strided

    def limited(shape, strides, *, dtype, device):
        if dtype == torch.uint8 and shape[0] > limit[0]:
            raise torch.OutOfMemoryError("no memory")
        return allocate(shape, strides, dtype=dtype, device=device)

    monkeypatch.setattr(torch, "empty_strided", limited)
    return limit


@pytest.fixture
def update():
    """A destination whose float32 totals need more scratch than a sort of the few indices."""
    base, index, source = torch.ones(64, 32).half(), torch.tensor([5, 5, 9, 0]), torch.ones(4, 32).half()
    return base, index, source, base.index_add(0, index, source)


@pytest.mark.parametrize("verify", [False, True])
def test_a_lack_of_scratch_leads_to_a_low_memory_plan_and_then_to_stock(
    acme, scratch_limit, update, log, verify
):
    base, index, source, expected = update
    with gems.use("acme", verify=verify):
        for scratch_limit[0] in (1024, 0, 2**20):
            assert torch.equal(base.clone().index_add_(0, index, source), expected)
    assert [call.kernel for call in log.calls] == ["portable.scatter_sorted", None, "portable.scatter_atomic"]
    assert "no memory for its scratch" in log.calls[1].reason


def test_scratch_is_allocated_before_any_operand_changes(acme, scratch_limit, update):
    base, index, source, _ = update
    out = torch.zeros_like(base)
    with gems.use("acme", fallback="error"), pytest.raises(gems.FallbackError, match="no memory"):
        torch.index_add(base, 0, index, source, out=out)
    assert not acme.launched and not out.any()


def fail_sorts_after(count, monkeypatch):
    calls, sort = itertools.count(), torch.sort

    def limited(*args, **kwargs):
        if next(calls) >= count:
            raise torch.OutOfMemoryError("no memory")
        return sort(*args, **kwargs)

    monkeypatch.setattr(torch, "sort", limited)


def test_a_sort_without_memory_leads_to_stock(acme, update, outcomes, deterministic, monkeypatch):
    base, index, source, _ = update
    expected = base.index_copy(0, index, source + 1)
    fail_sorts_after(0, monkeypatch)
    with gems.use("acme"):
        assert torch.equal(base.index_copy_(0, index, source + 1), expected)
    assert outcomes() == [("index_copy", "cannot")]


def test_a_sum_that_must_repeat_does_not_change_its_order_for_lack_of_memory(acme, update, scratch_limit):
    base, index, source, _ = update
    with gems.use("acme"), pytest.raises(torch.OutOfMemoryError):
        base.index_put_((index,), source, accumulate=True)
    assert torch.equal(base, torch.ones_like(base))


def test_nothing_starts_again_once_the_destination_has_changed(acme, update, monkeypatch):
    base, index, source, expected = update
    acme.add(Scatter, lambda *question: Plan([*plan_sorted(*question).steps] * 2))
    fail_sorts_after(1, monkeypatch)
    with gems.use("acme"), pytest.raises(torch.OutOfMemoryError):
        base.index_add_(0, index, source)
    assert torch.equal(base, expected)


def test_warnings_and_a_report_stay_bounded_though_a_plugin_puts_sizes_in_its_reasons(acme, monkeypatch):
    monkeypatch.setattr("gems_core.portable.KERNELS", ())
    monkeypatch.setattr(recording, "MAX_TALLIED", 20)
    monkeypatch.setattr(router, "MAX_WARNINGS", 10)
    acme.add(Copy, lambda problem, *_: Decline(f"a size of {problem.elements}"))
    with gems.use("acme", fallback="warn"), recording.tally() as counts, pytest.warns() as caught:
        for size in range(100, 200):
            torch.ones(size).flip(0)
    assert (len(caught), len(counts), counts.total()) == (10, 21, 100)
