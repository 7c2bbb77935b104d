"""The compiled gate repeats what Python decided, and nothing else. Its driver here is the interpreter."""

import contextlib
import ctypes
import gc
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import gems_core as gems
from gems_core._compat import triton_private
from gems_core.conformance.observe import conditions, copy_operands
from gems_core.conformance.suites.sweeps import sweep_checks
from gems_core.direct.intercept import capture
from gems_core.dispatch import overrides
from gems_core.dispatch.gate import library
from gems_core.dispatch.router import Router
from gems_core.operators.registry import operators
from gems_core.planning import stock
from gems_core.plugin import Copy, Decline

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")
on_a_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

POINTER = ctypes.c_void_p


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("pad", ctypes.c_char * 4), ("value", ctypes.c_int))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", POINTER),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.POINTER(LaunchConfig),
    POINTER,
    ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)),
    POINTER,
)
STREAM = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32, POINTER)


class Driver:
    """Takes launches as ``cuLaunchKernelEx`` does. `statuses` are its next answers."""

    def __init__(self):
        self.kernels, self.launches, self.statuses = [None], 0, []
        self.dependent, self.attributes = False, []
        self.functions = LAUNCH(self.launch), STREAM(lambda device, stream: 0)

    def describe(self, compiled):
        parameters = zip(compiled.kernel.params, compiled.args, strict=True)
        passed = [i for i, (p, value) in enumerate(parameters) if not p.is_constexpr and value is not None]
        self.kernels.append((compiled, passed))
        addresses = (ctypes.cast(function, POINTER).value for function in self.functions)
        return triton_private.DriverKernel(
            (*addresses, len(self.kernels) - 1, 128, 0, self.dependent), passed
        )

    def launch(self, pointer, function, parameters, extra):
        if self.statuses and (status := self.statuses.pop(0)):
            return status
        (compiled, passed), config = self.kernels[function], pointer.contents
        self.attributes = [(each.id, each.value) for each in config.attributes[: config.attribute_count]]
        args = list(compiled.args)
        for parameter, position in enumerate(passed):
            value, example = parameters[parameter][0], args[position]
            is_pointer = isinstance(example, triton_private.Address)
            args[position] = replace(example, address=value) if is_pointer else type(example)(value)
        triton_private.interpret(compiled.kernel, tuple(config.grid), args, {})
        self.launches += 1
        return 0


@pytest.fixture
def built(monkeypatch, tmp_path_factory):
    """One build for all workers of a run."""
    run = tmp_path_factory.getbasetemp()
    monkeypatch.setenv("GEMS_CACHE_DIR", str(run.parent if run.name.startswith("popen") else run))
    monkeypatch.setenv("GEMS_GATE", "1")
    monkeypatch.setattr(overrides, "_other_threads_busy", lambda: False)
    gems.disable()
    assert library.absence() is None


@pytest.fixture
def driver(acme, built, monkeypatch):
    stand_in = Driver()
    monkeypatch.setattr(triton_private, "driver_kernel", stand_in.describe)
    return stand_in


@contextlib.contextmanager
def python_entries():
    """A list with an item for each call of this thread that reaches an override's Python kernel."""
    entries = []

    def note(frame, event, argument):
        code = frame.f_code
        if event == "call" and code.co_name == "kernel" and code.co_filename == overrides.__file__:
            entries.append(frame.f_locals["overload"].name)

    sys.setprofile(note)
    try:
        yield entries
    finally:
        sys.setprofile(None)


def needs_python(function, *args, **kwargs):
    with python_entries() as entries:
        function(*args, **kwargs)
    return bool(entries)


def sample_calls(op, count):
    """Calls from all over the kit's sweeps of forms, layouts and dtypes."""
    checks = list(sweep_checks(op, on_device=False))
    return [(check.id, check.build()) for check in random.Random(0).sample(checks, min(count, len(checks)))]


@pytest.mark.parametrize("op", operators())
@pytest.mark.parametrize("backend", ["acme", pytest.param("cuda", marks=on_a_gpu)])
def test_a_repeated_call_gives_the_same_result_without_python(backend, op, built, request):
    device, count, native = ("cpu", 6, 0) if backend == "acme" else ("cuda", 16, 0)
    if backend == "acme":
        request.getfixturevalue("driver")
    calls = sample_calls(op, count)
    with gems.use(backend, routing="always", ops=op):
        for name, call in calls:
            (args, kwargs), (again, more) = copy_operands(call, device), copy_operands(call, device)
            with conditions(call), contextlib.suppress(NotImplementedError, IndexError):
                first = call.function(*args, **kwargs)
                with python_entries() as entries:
                    second = call.function(*again, **more)
                native += not entries
                # On a GPU, atomics land in any order.
                slack = 0.02 if call.rounds and device != "cpu" else 0
                torch.testing.assert_close(
                    second, first, rtol=slack, atol=slack, equal_nan=True, check_stride=True, msg=name
                )
    assert native > 0


def test_both_sides_measure_a_call_alike(driver, monkeypatch):
    def untaught(router, overload, bound, args, kwargs, teach):
        return stock.call_stock(bound, args, kwargs)

    monkeypatch.setattr(Router, "serve", untaught)
    monkeypatch.setattr(Router, "smallest", lambda *call: 0)
    calls = [(name, call) for op in operators() for name, call in sample_calls(op, 25)]
    measures = set()
    with gems.use("acme"):
        for name, call in calls:
            # Stock refuses a few of the calls, and some out= forms are composites that gems leaves alone.
            with conditions(call), contextlib.suppress(NotImplementedError, IndexError, gems.GemsError):
                reached = capture(call.function, *copy_operands(call, "cpu"))
                override = overrides._installed[reached.overload.qualified_name, "CPU"]
                size = reached.overload.operator.size(reached.args)
                for threshold in (size, size + 1):
                    override.gate.pass_below(threshold)
                    args, kwargs = copy_operands(call, "cpu")
                    with python_entries() as entries:
                        call.function(*args, **kwargs)
                    assert (entries[:1] == [reached.overload.name]) == (threshold == size), name
                measures.add(reached.overload.operator.size)
    assert measures == {operator.size for operator in operators().values()}


def test_a_planned_call_is_launched_by_the_gate(acme, driver, x):
    expected = (x + 1).roll(1, 1)
    with gems.use("acme"):
        x.roll(1, 1)
        with python_entries() as entries:
            result = (x + 1).roll(1, 1)
    assert (entries, len(acme.launched), driver.launches) == ([], 1, 1)
    assert torch.equal(result, expected)


ROWS = torch.tensor([2, 0, 2])
LOOKALIKES = {
    "shift": lambda x, n: x.roll(1 + n, 1),
    "list split": lambda x, n: x.roll(*[((1, 1), (0, 1)), ((1,), (1,))][n]),
    "strides": lambda x, n: (x[:, :4].t() if n else x[:, :4]).flip(0),
    "alignment": lambda x, n: x.view(-1)[n : n + 16].flip(0),
    "dtype": lambda x, n: x.to([torch.int32, torch.float32][n]).masked_fill(x > 3, 1),
    "zero's sign": lambda x, n: x.masked_fill(x > 3, [0.0, -0.0][n]).view(torch.int32),
    "imaginary part": lambda x, n: x.cfloat().masked_fill(x > 3, 1 + n * 1j),
    "text": lambda x, n: x.index_reduce(0, ROWS, x[:3] - 5, ["amax", "amin"][n]),
    "keyword": lambda x, n: x.index_reduce(0, ROWS, x[:3] - 5, "amax", include_self=bool(n)),
    "absent index": lambda x, n: x[:, ROWS] if n else x[ROWS],
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_calls_that_differ_in_one_thing_do_not_share_a_route(name, acme, driver, x):
    call = LOOKALIKES[name]
    expected = [call(x, n) for n in (0, 1)]
    with gems.use("acme", routing="always"):
        assert needs_python(call, x, 0)
        assert needs_python(call, x, 1)
        with python_entries() as entries:
            results = [call(x, n) for n in (0, 1)]
    assert not entries
    assert driver.launches >= 2
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize(("dependent", "attributes"), [(False, []), (True, [(6, 1)])])
def test_only_a_dependent_launch_has_the_drivers_attribute(dependent, attributes, driver, x):
    driver.dependent = dependent
    with gems.use("acme", routing="always"):
        x.flip(0), x.flip(0)
    assert (driver.launches, driver.attributes) == (1, attributes)


def test_the_deterministic_flag_is_part_of_the_route(driver, x):
    with gems.use("acme"):
        x.index_add(0, ROWS, x[:3])
        with stock.deterministic_mode("error"):
            assert needs_python(x.index_add, 0, ROWS, x[:3])


def test_a_route_is_not_learnt_if_the_flag_changed_on_the_way(driver, x, monkeypatch):
    route = Router.route
    with gems.use("acme"), stock.deterministic_mode("error"):
        with monkeypatch.context() as patch:
            patch.setattr(
                Router, "route", lambda *call: torch.set_deterministic_debug_mode(0) or route(*call)
            )
            x.index_add(0, ROWS, x[:3])
        torch.set_deterministic_debug_mode("error")
        with python_entries() as entries:
            x.index_add(0, ROWS, x[:3])
    assert (entries, driver.launches) == (["index_add"], 0)


def test_a_kernel_stays_loaded_though_a_route_holds_only_its_address(acme, x, monkeypatch):
    class Compiled:
        hash = "copy"

    made = []

    def compile_anew(*call):
        made.append(weakref.ref(compiled := Compiled()))
        return compiled

    monkeypatch.setattr(triton_private, "compile_on_device", compile_anew)
    monkeypatch.setattr(triton_private, "direct_launcher", lambda *call: lambda args: None)
    with gems.use("acme"):
        x.flip(0)
        gc.collect()
        assert [kernel() is not None for kernel in made] == [True]


def test_overlapping_operands_get_pytorchs_error(driver, x):
    with gems.use("acme"):
        x.clone().index_add_(0, ROWS, x[:3])
        with pytest.raises(RuntimeError, match="single memory location"):
            x.index_add_(0, ROWS, x[:3])
    assert driver.launches == 0
    assert torch.equal(x, torch.arange(24.0).view(4, 6))


def test_an_update_in_place_returns_its_tensor_and_counts_one_version(driver, x):
    with gems.use("acme"):
        x.masked_fill_(x > 20, 1)
        before = x._version
        assert x.masked_fill_(x > 10, 1) is x
    assert (driver.launches, x._version - before, x.max()) == (1, 1, 10)


def test_gradients_flow_through_it(driver, x):
    weights, x = x.clone(), x.requires_grad_()
    with gems.use("acme"):
        for _ in range(2):
            (gradient,) = torch.autograd.grad((x.flip(1) * weights).sum(), x)
    assert driver.launches == 3
    assert torch.equal(gradient, weights.flip(1))


def test_a_listener_hears_every_call_and_unobserved_calls_stay_with_stock(acme, driver, x):
    with gems.use("acme"):
        for _ in range(2):
            x.flip(0), x[0, :2].flip(0)
        with gems.record() as log:
            x.flip(0), x[0, :2].flip(0)
        with stock.unobserved():
            x.flip(0)
        assert not needs_python(x[0, :2].flip, 0)
    assert [call.outcome for call in log.calls] == ["served", "slower"]
    assert (len(acme.launched), driver.launches) == (2, 1)


@pytest.mark.parametrize("settings", [{"verify": True}, {"check_indices": True}, {"exclude": "flip"}])
def test_new_settings_drop_what_it_has_learnt(settings, driver, x):
    with gems.use("acme"):
        x.flip(0), x[0, :2].flip(0)
        with gems.use("acme", **settings):
            for _ in range(2):
                entered = [needs_python(x.flip, 0), needs_python(x[0, :2].flip, 0)]
    assert entered == ["exclude" not in settings] * 2
    assert driver.launches == 0


def test_the_fallback_policy_speaks_each_time(acme, driver, x, monkeypatch):
    monkeypatch.setattr("gems_core.portable.KERNELS", ())
    acme.add(Copy, lambda *arguments: Decline("not today"))
    with gems.use("acme", fallback="error"):
        for _ in range(2):
            with pytest.raises(gems.FallbackError, match="not today"):
                x.flip(0)
    with gems.use("acme"):
        assert [needs_python(x.roll, (1, 1), (0, 1)) for _ in range(2)] == [True, False]


def test_a_first_launch_that_fails_goes_to_python_and_a_later_one_raises(acme, driver, x):
    expected = x.index_add(0, ROWS, x[:3])
    with gems.use("acme"):
        x.index_add(0, ROWS, x[:3])
        driver.statuses = [201]
        assert torch.equal(x.index_add(0, ROWS, x[:3]), expected)
        driver.statuses = [0, 710]
        with pytest.raises(RuntimeError, match="status 710"):
            x.index_add(0, ROWS, x[:3])


def test_threads_share_it(driver, x):
    def rolled(number):
        return (x + number).roll(number % 3 + 1, 1) - number

    expected = [rolled(number) for number in range(60)]
    with gems.use("acme"), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(rolled, range(60)))
    assert driver.launches > 0
    assert all(map(torch.equal, results, expected))


def test_disabling_takes_it_out(driver):
    before = torch._C._dispatch_dump("aten::flip")
    with gems.use("acme"):
        assert "gate.cpp" in torch._C._dispatch_dump("aten::flip")
    assert torch._C._dispatch_dump("aten::flip") == before


@pytest.fixture
def unfinished(driver, monkeypatch):
    """An event to set when the build should seem to have ended."""
    done, real = threading.Event(), library.current()
    seeming = SimpleNamespace(
        start=lambda: None, loaded=None, fault=None, look=lambda: real.loaded if done.is_set() else None
    )
    monkeypatch.setattr(library, "current", lambda: seeming)
    monkeypatch.setattr(overrides, "_LOOK_EVERY_S", 0)
    return done


def test_a_running_program_takes_it_up_when_the_build_ends(unfinished, driver, x):
    expected = x.flip(0)
    with gems.use("acme"):
        assert [needs_python(x.flip, 0) for _ in range(2)] == [True, True]
        unfinished.set()
        results = [x.flip(0) for _ in range(3)]
    assert driver.launches == 1
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding")
def test_a_kernel_that_someone_put_over_ours_stays_there(unfinished, x):
    seen, expected = [], x.flip(0)
    with gems.use("acme"), torch.library._scoped_library("aten", "IMPL") as theirs:
        ours = torch.library.get_kernel("aten::flip", "CPU").call_boxed
        theirs.impl(
            "flip", lambda *call: seen.append(1) or ours(*call), "CPU", with_keyset=True, allow_override=True
        )
        unfinished.set()
        results = [x.flip(0) for _ in range(3)]
    assert len(seen) == 3
    assert all(torch.equal(result, expected) for result in results)


def test_nothing_is_awaited_once_it_is_in_place(driver):
    with gems.use("acme"):
        assert not overrides._next_look
