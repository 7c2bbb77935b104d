"""A plugin whose device is the CPU, so that calls take the path of real hardware and not the simulator's."""

import contextlib
import ctypes
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import gems_core as gems
from gems_core._compat import triton_compile, triton_interpreter
from gems_core.backends import discovery, interpreter
from gems_core.direct import intercept
from gems_core.dispatch import overrides
from gems_core.planning import stock
from gems_core.plugin import Kernel, hookimpl
from gems_core.runtime import compiler
from gems_cuda import driver as cuda_driver

SMALL = 8


class Acme:
    """Its compiler hands kernels to the interpreter. Tests add kernels, and make the compiler fail."""

    GEMS_API = ">=1,<2"

    def __init__(self):
        self.kernels, self.compiled, self.launched = [], [], []
        self.compiler_error = self.driver = None
        self.hardware = interpreter.BACKEND.hardware(0)
        self.backend = replace(
            interpreter.BACKEND,
            name="acme",
            priority=100,
            hardware=lambda index: self.hardware,
            stock_wins_below={"*": SMALL},
        )

    @hookimpl
    def gems_backend(self):
        return self.backend

    @hookimpl
    def gems_kernels(self, backend):
        return self.kernels if backend == "acme" else []

    @hookimpl
    def gems_driver(self, backend):
        return self.driver

    def add(self, problem, plan):
        self.kernels.append(Kernel(f"acme.{problem.__name__.lower()}", problem, plan))

    def enable_device_asserts(self):
        self.hardware = replace(self.hardware, device_assert=True, options=frozenset({"debug"}))

    def set_thresholds(self, sizes):
        """Replaces the installed backend's `stock_wins_below`."""
        found = discovery.plugins().found
        found[-1] = replace(found[-1], backend=replace(self.backend, stock_wins_below=sizes))

    def compile(self, kernel, grid, args, options):
        self.compiled.append(kernel.__name__)
        if self.compiler_error:
            raise self.compiler_error

        def launch(grid, values):
            self.launched.append(kernel.__name__)
            typed = [
                triton_compile.Address(value.dtype, value.data_ptr())
                if isinstance(value, torch.Tensor)
                else value
                for value in values
            ]
            triton_interpreter.interpret(kernel, grid, typed, {})

        return launch


POINTER = ctypes.c_void_p
WORD_TYPES = {"i1": ctypes.c_bool, "i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


class Libcuda:
    """NVIDIA's driver, with the interpreter for a card. `statuses` are its next answers to the gate."""

    def __init__(self, acme):
        self.acme, self.kernels, self.launches, self.statuses, self.attributes = acme, [None], 0, [], []
        self.cuLaunchKernelEx = ctypes.CFUNCTYPE(ctypes.c_int, *[POINTER] * 4)(self.launch)
        self.current_stream = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32, POINTER)(lambda *_: 0)

    def compile(self, kernel, args, options, target):
        self.acme.compiled.append(kernel.__name__)
        self.kernels.append((kernel, args))
        metadata = SimpleNamespace(name=kernel.__name__, num_ctas=1, num_warps=4, shared=0)
        return SimpleNamespace(hash=kernel.__name__, metadata=metadata, asm={"cubin": len(self.kernels) - 1})

    def launch(self, config, function, parameters, extra):
        from_python = stock.thread.in_gems
        if self.statuses and not from_python and (status := self.statuses.pop(0)):
            return status
        (kernel, examples), config = self.kernels[function], cuda_driver._LaunchConfig.from_address(config)
        self.attributes = [(each.id, each.value[0]) for each in config.attributes[: config.attribute_count]]
        places, args = iter(ctypes.cast(parameters, ctypes.POINTER(POINTER))), []
        for name, example in zip(triton_compile.parameter_types(kernel, examples), examples, strict=True):
            if name[0] == "*":
                args.append(replace(example, address=ctypes.c_int64.from_address(next(places)).value))
            else:
                args.append(
                    example if name == "constexpr" else WORD_TYPES[name].from_address(next(places)).value
                )
        triton_interpreter.interpret(kernel, tuple(config.grid), args, {})
        if from_python:
            self.acme.launched.append(kernel.__name__)
        else:
            self.launches += 1
        return 0


@pytest.fixture(autouse=True)
def fresh_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("GEMS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GEMS_GATE", "0")
    monkeypatch.setenv("GEMS_VERIFY_DIR", str(tmp_path))
    torch.manual_seed(0)
    yield
    gems.disable()
    intercept._session_for.cache_clear()


@pytest.fixture
def acme(monkeypatch):
    plugin = Acme()
    monkeypatch.setattr(triton_compile, "compile_on_device", plugin.compile)
    monkeypatch.setattr(compiler, "_loaded", {})
    discovery.plugins().add(plugin, "acme", "gems-acme", "1.2")
    yield plugin
    discovery.plugins.cache_clear()


@pytest.fixture
def removable(monkeypatch):
    """Overrides are taken out at once, as they are in a program with no other thread."""
    monkeypatch.setattr(overrides, "_other_threads_busy", lambda: False)
    gems.disable()


@pytest.fixture
def built(removable, monkeypatch, tmp_path_factory):
    """The gate is on, with one build for all workers of a run."""
    run = tmp_path_factory.getbasetemp()
    monkeypatch.setenv("GEMS_CACHE_DIR", str(run.parent if run.name.startswith("popen") else run))
    monkeypatch.setenv("GEMS_GATE", "1")


@pytest.fixture
def driver(acme, built, monkeypatch):
    """gems-cuda's own driver for acme. `launches` counts the gate's, and `acme.launched` lists Python's."""
    libcuda = Libcuda(acme)
    acme.driver = replace(cuda_driver.DRIVER, target=lambda device: ("cuda", 90, 32), prologue=None)
    monkeypatch.setattr(cuda_driver, "_libraries", lambda: (libcuda, libcuda.current_stream))
    monkeypatch.setattr(cuda_driver, "_function", lambda number, *_: POINTER(number))
    monkeypatch.setattr(triton_compile, "compile_offline", libcuda.compile)
    monkeypatch.setattr(triton_compile, "fill_disk_cache", lambda *_: None)
    return libcuda


@pytest.fixture(params=["acme", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, built):
    """One whose kernels the gate launches."""
    if request.param == "acme":
        request.getfixturevalue("driver")
    return request.param


@pytest.fixture
def device(backend):
    return "cpu" if backend == "acme" else "cuda"


@pytest.fixture
def assert_gate_launched(request, backend):
    """A call that the gate gives to stock needs no Python either. Only acme's driver counts launches."""

    def check(at_least):
        if backend == "acme":
            assert request.getfixturevalue("driver").launches >= at_least

    return check


@pytest.fixture(params=["with the gate", "without it"])
def either_runner(request, acme):
    if request.param == "with the gate":
        request.getfixturevalue("driver")


@pytest.fixture
def python_entries():
    """Gives a context that lists each call of this thread that reaches an override's Python kernel."""

    @contextlib.contextmanager
    def listing():
        entries = []

        def note(frame, event, argument):
            if event == "call" and frame.f_code is overrides._Override._kernel.__code__:
                entries.append(frame.f_locals["self"].overload.name)

        sys.setprofile(note)
        try:
            yield entries
        finally:
            sys.setprofile(None)

    return listing


@pytest.fixture
def needs_python(python_entries):
    def ask(function, *args, **kwargs):
        with python_entries() as entries:
            function(*args, **kwargs)
        return bool(entries)

    return ask


@pytest.fixture
def log():
    with gems.record() as recorded:
        yield recorded


@pytest.fixture
def outcomes(log):
    """Returns the operator and outcome of each call since it was last asked."""

    def drain():
        calls, log.calls = log.calls, []
        return [(call.op, call.outcome) for call in calls]

    return drain


@pytest.fixture
def deterministic():
    torch.set_deterministic_debug_mode("error")
    yield
    torch.set_deterministic_debug_mode("default")


@pytest.fixture
def x():
    return torch.arange(24.0).view(4, 6)
