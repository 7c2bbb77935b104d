"""A make-believe accelerator: CPU tensors, the interpreter's kernels and simulated clocks."""

import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer
from torch.autograd.profiler_util import Interval
from torch.profiler import DeviceType
from typer.testing import CliRunner

from gems_core.bench import (
    calls,
    changing,
    measure,
    measure_changing,
    measure_losses,
    measure_whole_steps,
    runner,
    side_by_side,
    timing,
    workloads,
)
from gems_core.bench.model_steps import ModelStep
from gems_core.bench.models import training_step
from gems_core.cli.bench import bench


class FakeAccelerator:
    """A device module with a host clock and one queue of work, both in microseconds."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.event_us, self.reading_us = 100.0, 10_000.0
        self.allocated = self.peak = 0
        self.lost = False
        self.traced = []

    def launch(self, device_us, host_us=0.0):
        self.now += host_us
        self.busy_until = max(self.now, self.busy_until) + device_us
        self.trace(DeviceType.CPU, self.now, host_us)
        self.trace(DeviceType.CUDA, self.busy_until, device_us)

    def trace(self, where, end, us):
        self.traced.append(SimpleNamespace(device_type=where, time_range=Interval(end - us, end)))

    @contextmanager
    def profile(self, *, activities):
        self.traced = []
        yield SimpleNamespace(events=lambda: self.traced)

    def perf_counter(self):
        self.now += self.reading_us
        return self.now / 1e6

    def synchronize(self):
        if self.lost:
            raise RuntimeError("an illegal memory access was encountered")
        self.now = max(self.now, self.busy_until)

    def Event(self, *, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: (end.at - event.at) / 1e3)

        def record():
            self.launch(self.event_us)
            event.at = self.busy_until if enable_timing else None

        event.record = record
        return event

    def allocate(self, count):
        self.allocated += count
        self.peak = max(self.peak, self.allocated)

    def reset_peak_memory_stats(self):
        self.peak = self.allocated

    def max_memory_allocated(self):
        return self.peak

    def memory_allocated(self):
        return self.allocated

    def empty_cache(self):
        self.synchronize()


def small_model():
    layer, x = torch.nn.Linear(4, 4), calls.values(3, 4)
    return training_step(layer, lambda: layer(x).roll(1, 0) * x)


def small_step():
    layer = torch.nn.Linear(4, 4)
    return changing._training(layer, lambda x: (layer(x).roll(1, 0) * x).sum(), SMALL_CALL.draw)


class SmallModel(torch.nn.Module):
    """Called as those of transformers are, which take seconds to import."""

    config = SimpleNamespace(vocab_size=11, model_type="small")

    def __init__(self, dropout):
        super().__init__()
        self.table, self.dropout = torch.nn.Embedding(11, 16), torch.nn.Dropout(dropout)

    def forward(self, input_ids, labels):
        x = self.dropout(self.table(input_ids)).roll(1, 1)[:, None]
        logits = torch.nn.functional.scaled_dot_product_attention(x, x, x)[:, 0] @ self.table.weight.T
        return SimpleNamespace(loss=torch.nn.functional.cross_entropy(logits.mT.float(), labels))


def small_whole_step(dropout=0.0):
    tokens = calls.uniform(11, 4, 9)
    return ModelStep(SmallModel(dropout), {"input_ids": tokens, "labels": tokens}, bool(dropout))


def crowded_whole_step():
    """Runs out of memory in the first process that builds it."""
    if not (mark := Path(os.environ["CROWDED_MARK"])).exists():
        mark.touch()
        raise torch.OutOfMemoryError("CUDA out of memory")
    assert not Path(os.environ["TRITON_CACHE_DIR"]).exists()
    return small_whole_step()


SMALL_CALL = changing.ChangingCall(
    lambda x: x.flip(0), lambda random: (calls.values(random.randint(2, 9), 4),)
)
FEW_CHANGING_ROUNDS = {
    "WARM_UP_INPUTS": 3,
    "ROUNDS": 3,
    "PATIENCE_S": 0.0,
    "ROUND_INPUTS": 2,
    "CHECKED_CALLS": 2,
    "CHECKED_STEPS": 2,
    "HOST_WARM_UP_SHAPES": 2,
    "HOST_ROUNDS": 3,
    "HOST_ROUND_CALLS": 2,
}
SMALL_SETS = {
    "variants": {"roll/lengths": workloads.SETS["variants"]["roll/lengths"]},
    "core": {
        "roll/small": lambda: calls.unary(lambda x: x.roll(1, 1), calls.values(4, 9)),
        "flip/small": lambda: calls.unary(lambda x: x.flip(1), calls.values(4, 9)),
        "index_reduce/small": lambda: calls.graph("mean", torch.bfloat16, 4, nodes=5, edges=30),
    },
    "tiny": {"roll/tiny": workloads.SETS["tiny"]["roll/tiny"]},
    "large": {"roll/small_x10": lambda scale: calls.unary(lambda x: x.roll(1), calls.values(scale, 8))},
    "models": {"model/small": small_model},
    "changing": {
        "call/small": lambda: SMALL_CALL,
        "host/index_add": changing.CHANGING["host/index_add"],
        "step/small": small_step,
    },
}

WHOLE_SETS = {
    "models": {
        "whole/small": small_whole_step,
        "whole/broken": lambda: 1 / 0,
        "whole/crowded": crowded_whole_step,
    },
    "losses": {"loss/small": lambda: small_whole_step(dropout=0.5)},
}


def install_accelerator(patch):
    fake = FakeAccelerator()
    patch.setattr(timing, "torch", SimpleNamespace(**{**vars(torch), "get_device_module": lambda _: fake}))
    patch.setattr(timing.profiler, "profile", fake.profile)
    patch.setattr(timing, "perf_counter", fake.perf_counter)
    patch.setattr(timing, "FLUSH_BYTES", 1024)
    return fake


def install_small_sets(patch):
    patch.setattr(workloads, "SETS", {name: dict(members) for name, members in SMALL_SETS.items()})
    patch.setattr(workloads, "DEFAULT_SETS", ("core",))
    patch.setattr(measure, "SWEEP_LENGTHS", 5)
    patch.setattr(measure, "ROUNDS", {"tiny": (2, 0.01), "models": (2, 0.01)})
    patch.setattr(timing, "REPEATS", 2)
    patch.setattr(changing, "HOST_LENGTHS", range(9, 24))
    for name, value in FEW_CHANGING_ROUNDS.items():
        patch.setattr(measure_changing, name, value)


def install_whole_steps(patch):
    patch.setattr(workloads, "SETS", {name: dict(members) for name, members in WHOLE_SETS.items()})
    patch.setattr(measure_whole_steps, "ROUNDS", (2, 0.01))
    patch.setattr(measure_losses, "STEPS", 4)


def make_whole_step_handler(*args):
    patch = pytest.MonkeyPatch()
    install_accelerator(patch)
    install_whole_steps(patch)
    return side_by_side.make_handler(*args)


def make_handler(subject):
    """Run in a worker, this gives it the same accelerator and workloads."""
    patch = pytest.MonkeyPatch()
    install_accelerator(patch)
    install_small_sets(patch)
    return runner.make_handler(subject)


@pytest.fixture
def accelerator(monkeypatch):
    return install_accelerator(monkeypatch)


@pytest.fixture
def bench_machine(accelerator, monkeypatch, request):
    """Lets `gems bench` take the interpreter for real hardware, and gives it small workloads."""
    install_small_sets(monkeypatch)
    target = SimpleNamespace(
        backend=SimpleNamespace(name="interpreter"),
        hardware=lambda: SimpleNamespace(name="Fake 100"),
        device_type="cpu",
        simulated=False,
        version="1.0",
    )
    monkeypatch.setattr(runner, "resolve", lambda **_: target)
    monkeypatch.setattr(runner, "make_handler", make_handler)
    monkeypatch.syspath_prepend(request.config.rootpath)
    return accelerator


@pytest.fixture
def whole_steps_machine(bench_machine, monkeypatch):
    install_whole_steps(monkeypatch)
    monkeypatch.setattr(side_by_side, "make_handler", make_whole_step_handler)
    return bench_machine


@pytest.fixture
def gems_bench():
    """Runs the command. The errors that `gems` prints as messages are raised."""
    app = typer.Typer()
    app.command()(bench)
    return lambda *args: CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
