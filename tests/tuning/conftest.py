"""A tunable plugin on the benchmark's make-believe accelerator, whose launches cost what a test says."""

import importlib
import os
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gems_core as gems
from gems_core._compat import triton_compile, triton_interpreter
from gems_core.backends import discovery, interpreter
from gems_core.bench import calls, timing, workloads
from gems_core.direct import intercept
from gems_core.plugin import Copy, Decline, Kernel, Plan, Scatter, hookimpl
from gems_core.portable import moves, scatters
from gems_core.runtime import compiler
from gems_core.tuning import trials

from .commands import run_command

install_accelerator = runpy.run_path(Path(__file__).parents[1] / "bench/conftest.py")["install_accelerator"]

HARDWARE = replace(interpreter.BACKEND.hardware(0), name="Acme 100")
SPACE = {"warps": (1, 2, 4), "unroll": (1, 2)}


class Acme:
    """Its kernels are the portable ones, with their name and settings carried as launch options.

    A "shy" kernel declines unless the config names it, so only the tuner or a table can choose it.
    """

    GEMS_API = ">=1,<2"

    def __init__(self, shipped, clock):
        self.shipped, self.clock = shipped, clock
        self.launched = []
        self.cost = lambda launch: 1000
        self.stock_us, self.host_us = 100_000, 0
        self.refuses = self.skips = lambda launch: False

    @hookimpl
    def gems_backend(self):
        return replace(
            interpreter.BACKEND,
            name="acme",
            priority=100,
            hardware=lambda index: HARDWARE,
            stock_wins_below={"roll": 8, "flip": 8},
            tables=self.shipped,
        )

    @hookimpl
    def gems_kernels(self, backend):
        return [
            self._kernel("acme.shy_copy", Copy, moves.plan_copy),
            self._kernel("acme.copy", Copy, moves.plan_copy),
            self._kernel("acme.shy_scatter", Scatter, scatters.plan_atomic),
            self._kernel("acme.scatter", Scatter, scatters.plan_atomic),
        ] * (backend == "acme")

    def _kernel(self, name, kind, portable):
        def plan(problem, hardware, config):
            if "shy" in name and config.get("kernel") != name:
                return Decline("it was not asked for")
            options = {"kernel": name, "warps": 1, "unroll": 1, **config, "elements": problem.elements}
            answer = portable(problem, hardware, {})
            if isinstance(answer, Decline):
                return answer
            return Plan([replace(step, options=options) for step in answer.steps])

        return Kernel(name, kind, plan, space=lambda problem, hardware: SPACE)

    def compile(self, kernel, grid, args, options):
        settings = SimpleNamespace(**{"kernel": "portable", **options})
        if self.refuses(settings):
            raise RuntimeError("out of registers")

        def launch(grid, values):
            self.launched.append(settings)
            self.clock.launch(self.cost(settings), self.host_us)
            typed = [
                triton_compile.Address(value.dtype, value.data_ptr())
                if isinstance(value, torch.Tensor)
                else value
                for value in values
            ]
            if not self.skips(settings):
                triton_interpreter.interpret(kernel, grid, typed, {})

        return launch

    def settings_of(self, function, **options):
        """The kernel, warps and unroll of the last launch that `function` makes; None if stock ran."""
        self.launched.clear()
        expected = function()
        with gems.use("acme", **options):
            assert torch.equal(function(), expected)
        return next(((last.kernel, last.warps, last.unroll) for last in self.launched[-1:]), None)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("GEMS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GEMS_GATE", "0")
    monkeypatch.setenv("GEMS_CACHE_DIR", str(tmp_path / "cache"))
    yield
    gems.disable()
    intercept._session_for.cache_clear()


@pytest.fixture
def acme(monkeypatch, tmp_path):
    plugin = Acme(tmp_path / "shipped", install_accelerator(monkeypatch))
    plugin.shipped.mkdir()
    plugin.clock.event_us = plugin.clock.reading_us = 1.0
    call_stock = trials.call_stock
    monkeypatch.setattr(
        trials, "call_stock", lambda *a: plugin.clock.launch(plugin.stock_us) or call_stock(*a)
    )
    monkeypatch.setattr(timing, "REPEATS", 1)
    monkeypatch.setattr(timing, "_LEAST_HEAD_START_US", 1)
    monkeypatch.setattr(triton_compile, "compile_on_device", plugin.compile)
    monkeypatch.setattr(compiler, "_loaded", {})
    core = {
        "roll/short": lambda: calls.unary(lambda x: x.roll(1, 0), calls.values(3, 9)),
        "roll/long": lambda: calls.unary(lambda x: x.roll(1, 0), calls.values(7, 9)),
        "index_add/graph": lambda: calls.graph("add", torch.float32, 4, "uniform", nodes=5, edges=30),
    }
    monkeypatch.setattr(workloads, "SETS", {"core": core, "family": {}, "odd": {}})
    discovery.plugins().add(plugin, "acme", "gems-acme", "1.2")
    yield plugin
    discovery.plugins.cache_clear()


@pytest.fixture
def wide_plugin(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "plugin")
    return importlib.import_module("wide_plugin")


@pytest.fixture
def wide(acme, wide_plugin):
    """Installs a plugin whose `cat` has a `draw` and lowers to Copy."""
    discovery.plugins().add(wide_plugin, "wide", "gems-wide", "1.0")


@pytest.fixture
def own_table(tmp_path):
    return tmp_path / "cache/tuning/acme/acme-100.json"


@pytest.fixture
def gems_tune():
    return partial(run_command, "tune")
