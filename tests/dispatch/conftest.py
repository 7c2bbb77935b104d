"""A plugin whose device is the CPU, so that calls take the path of real hardware and not the simulator's."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import gems_core as gems
from gems_core._compat import triton_private
from gems_core.backends import discovery, interpreter
from gems_core.direct import intercept as direct
from gems_core.operators.registry import operators
from gems_core.plugin import Kernel, hookimpl
from gems_core.runtime import device

SMALL = 8


class Acme:
    """Its compiler hands kernels to the interpreter. Tests add kernels, and make the compiler fail."""

    GEMS_API = ">=1,<2"

    def __init__(self):
        self.kernels, self.compiled, self.launched = [], [], []
        self.compiler_error = None

    @hookimpl
    def gems_backend(self):
        thresholds = dict.fromkeys(operators(), SMALL)
        return replace(interpreter.BACKEND, name="acme", priority=100, stock_wins_below=thresholds)

    @hookimpl
    def gems_kernels(self, backend):
        return self.kernels if backend == "acme" else []

    def add(self, problem, plan):
        self.kernels.append(Kernel(f"acme.{problem.__name__.lower()}", problem, plan))

    def compile(self, kernel, grid, args, options):
        self.compiled.append(kernel.__name__)
        if self.compiler_error:
            raise self.compiler_error
        return SimpleNamespace(hash=kernel.__name__, kernel=kernel, args=args)

    def launcher(self, compiled, grid, index):
        def launch(args):
            self.launched.append(compiled.kernel.__name__)
            typed = [
                replace(example, address=value) if isinstance(example, triton_private.Address) else value
                for example, value in zip(compiled.args, args, strict=True)
            ]
            triton_private.interpret(compiled.kernel, grid, typed, {})

        return launch


@pytest.fixture(autouse=True)
def fresh_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("GEMS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GEMS_GATE", "0")
    monkeypatch.setenv("GEMS_VERIFY_DIR", str(tmp_path))
    torch.manual_seed(0)
    yield
    gems.disable()
    direct._session_for.cache_clear()


@pytest.fixture
def acme(monkeypatch):
    plugin = Acme()
    monkeypatch.setattr(triton_private, "compile_on_device", plugin.compile)
    monkeypatch.setattr(triton_private, "direct_launcher", plugin.launcher)
    monkeypatch.setattr(device, "_refused", {})
    discovery.plugins().add(plugin, "acme", "gems-acme", "1.2")
    yield plugin
    discovery.plugins.cache_clear()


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
