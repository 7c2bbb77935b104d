"""Profiles of programs on the make-believe device, from the trace to the words."""

import itertools
import json
import os
import threading
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

import gems_core as gems
from gems_core._compat import torch_profiler
from gems_core.backends.target import resolve
from gems_core.cli import demo
from gems_core.cli.app import app
from gems_core.profiling import chart, replay
from gems_core.profiling.observer import Observer
from gems_core.profiling.report import NO_KERNELS, UNLINKED, make_profile
from gems_core.profiling.table import as_text

MS = 1000.0
X = torch.ones(4, 4)
CONVOLUTION = "void cutlass::(anonymous namespace)::Kernel<float, 4>(cutlass::Params)"


@pytest.fixture
def convolve(device):
    """An operator that gems lacks, whose kernel takes 20 ms."""
    with torch.library._scoped_library("acme", "FRAGMENT") as library:
        library.define("convolve(Tensor x) -> ()")
        library.impl("convolve", lambda x: device.launch(CONVOLUTION, 20 * MS), "CPU")
        yield lambda: torch.ops.acme.convolve(X)


def watch(device, step, seconds=8, ops=("flip", "roll"), start=lambda: None):
    windows = []
    observer = Observer(resolve("interpreter"), windows.append)
    with gems.use("interpreter", ops=ops), observer.observing():
        start()
        while device.now < seconds * 1e6:
            step()
            if device.now / 1e6 >= observer.due:
                observer.switch()
    return windows


def profile_of(*args, **named):
    profile = make_profile([watch(*args, **named)])
    return profile, {row.op: row for row in profile.rows}, " ".join(as_text(profile).split())


def stepping(device, *calls, host_ms=0):
    """The host queues the calls, waits for their result, and then works alone."""

    def step():
        for call in calls:
            call()
        device.synchronize()
        device.now += host_ms * MS

    return step


@pytest.mark.parametrize(("host_ms", "gain", "busy"), [(5, 1.5, 1), (12, 1.25, 10 / 12), (40, 1, 0.25)])
def test_the_time_that_tracing_costs_the_host_is_not_taken_for_the_programs(
    host_ms, gain, busy, device, monkeypatch
):
    def step():
        device.now += (host_ms + 15 * torch.autograd._profiler_enabled()) * MS
        X.flip(0)
        stats["allocation.all.allocated"] += 3
        device.now = max(device.now, device.busy_until - 50 * MS)  # The device's queue is full.

    device.costs, stats = {"flip": (10 * MS, 15 * MS)}, {"allocation.all.allocated": 0}
    monkeypatch.setattr(torch.cpu, "memory_stats", lambda: stats, raising=False)
    profile, _, _ = profile_of(device, step)
    assert (profile.gain, profile.busy) == pytest.approx((gain, busy), abs=0.04)


@pytest.mark.parametrize(
    ("cuda", "asked", "detaches"),
    [("13.0", None, True), ("12.6", "1", True), ("13.0", "0", False), ("12.4", None, False)],
)
def test_nvidias_tracer_is_detached_only_on_request_and_before_the_program_goes_on(
    cuda, asked, detaches, device, monkeypatch
):
    def as_kineto(usual):
        def call(*args):
            if os.environ.get("TEARDOWN_CUPTI") == "1":
                called.clear()
                threads.append(threading.Thread(target=called.wait, daemon=True))
                threads[-1].start()
            return usual(*args)

        return call

    called, threads = threading.Event(), []
    for name in ("_prepare_profiler", "_disable_profiler"):
        monkeypatch.setattr(
            torch_profiler._autograd, name, as_kineto(getattr(torch_profiler._autograd, name))
        )
    monkeypatch.setattr(torch.cuda, "synchronize", called.set)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(os, "environ", {"TEARDOWN_CUPTI": asked} if asked else {})

    torch_profiler.Tracer("cuda", ops=True).stop()
    assert not threads
    torch_profiler.Tracer("cuda", ops=False).stop(detach=True)
    assert [thread.is_alive() for thread in threads] == [False] * detaches
    assert os.environ.get("TEARDOWN_CUPTI") == asked


def test_rows_have_each_operators_time_and_saving_and_the_gain_is_their_sum(device, convolve):
    device.costs = {"flip": (25 * MS, 40 * MS), "roll": (10 * MS, 8 * MS)}
    calls = (lambda: X.flip(0), lambda: X.flip(1), lambda: X.roll(1), convolve)
    outside = lambda: device.launch(CONVOLUTION, 20 * MS)  # noqa: E731
    profile, rows, text = profile_of(device, stepping(device, *calls, outside))
    steps = rows["roll"].calls

    assert [(row.op, row.outcome, row.calls / steps, round(row.share, 3)) for row in profile.rows] == [
        ("flip", "served", 2, 0.5),
        ("Kernel", "outside", 1, 0.2),
        ("acme::convolve", "lacking", 1, 0.2),
        ("roll", "served", 1, 0.1),
    ]
    assert rows["flip"].device_us == pytest.approx(50 * MS * steps)
    assert [row.saved_us and round(row.saved_us / steps / MS) for row in profile.rows] == [30, None, None, -2]
    assert profile.device_gain == pytest.approx(1.28) and profile.gain == pytest.approx(1.28, abs=0.01)
    assert "served by interpreter: portable.copy" in text and "stock: gems has no such operator" in text
    assert "gems served 60%, left 0% to stock PyTorch, and has no operator for 40%" in text
    assert text.endswith(f"Expected gain: {profile.gain:.2f}x the speed of stock PyTorch.")

    data = json.loads(profile.to_json())
    assert (data["format"], data["version"], data["gain"]) == ("gems-profile", 1, profile.gain)
    drawn = chart.draw(profile, "svg").decode()
    assert ElementTree.fromstring(drawn).tag.endswith("svg")
    assert all(words in drawn for words in ("acme::convolve", "saved against stock", "Expected gain: 1.2"))


def test_the_hosts_own_time_dilutes_the_gain(device):
    device.costs = {"flip": (20 * MS, 40 * MS)}
    profile, _, text = profile_of(device, stepping(device, lambda: X.flip(0), host_ms=80))
    assert profile.gain == pytest.approx(1.2, abs=0.02) and profile.busy == pytest.approx(0.2, abs=0.02)
    assert "bound by its host" in text and "If the device never waited, the gain would be 2.00x" in text


def test_a_host_that_never_waits_for_its_idle_device_gains_nothing(device):
    def step():
        X.flip(0)
        device.now += 100 * MS

    device.costs = {"flip": (20 * MS, 40 * MS)}
    text = profile_of(device, step)[2]
    assert "bound by its host" in text and text.endswith("none. gems does not make this program faster.")


def test_a_loss_is_said_plainly(device):
    device.costs = {"flip": (100 * MS, 80 * MS)}
    text = profile_of(device, stepping(device, lambda: X.flip(0)))[2]
    assert text.endswith("none. gems makes this program slower, at 0.80x the speed of stock PyTorch.")


def test_a_declined_call_is_a_row_with_its_reason_and_saves_nothing(device, convolve):
    z = torch.ones(3, 3, dtype=torch.complex64)
    with gems.use("interpreter", ops="sigmoid"), gems.record() as log:
        z.sigmoid()
    profile, rows, text = profile_of(
        device, stepping(device, z.sigmoid, convolve, host_ms=200), ops="sigmoid"
    )

    assert (rows["sigmoid"].outcome, rows["sigmoid"].details) == ("cannot", [log.calls[0].reason])
    assert rows["sigmoid"].saved_us is None and profile.gain == 1
    assert f"stock: {log.calls[0].reason}" in text and "Expected gain: none." in text


def test_start_up_is_left_out_of_the_table_and_the_gain(device):
    def start():
        X.roll(1)
        device.launch("initialise", 900 * MS)
        device.synchronize()

    device.costs = {"flip": (100 * MS, 150 * MS), "roll": (500 * MS, 9000 * MS)}
    profile, rows, _ = profile_of(device, stepping(device, lambda: X.flip(0)), start=start)
    assert list(rows) == ["flip"] and profile.gain == pytest.approx(1.5)


def test_a_run_too_short_to_be_steady_gets_an_upper_bound(device):
    device.costs = {"flip": (100 * MS, 150 * MS)}
    profile, rows, text = profile_of(device, stepping(device, lambda: X.flip(0)), seconds=0.3)
    assert rows["flip"].calls == 3 and profile.gain is None
    assert "never ran steadily" in text and "Expected gain: at most 1.50x" in text


def test_kernels_that_a_graph_launches_save_what_they_did_before_its_capture(device):
    device.costs = {"flip": (100 * MS, 150 * MS)}
    graph = stepping(device, lambda: device.launch("map_kernel", 100 * MS))
    profile, rows, _ = profile_of(device, graph, start=lambda: X.flip(0))
    assert (rows["map_kernel"].outcome, rows["map_kernel"].details) == ("served", [UNLINKED])
    assert profile.gain == pytest.approx(1.5) and profile.device_gain == pytest.approx(1.5)


def test_a_long_run_is_left_alone_for_most_of_its_time(device):
    device.costs = {"flip": (2000 * MS, 3000 * MS)}
    windows = watch(device, stepping(device, lambda: X.flip(0)), seconds=600)
    assert 0 < sum(window.device_us for window in windows) < 0.25 * device.now
    assert make_profile([windows]).gain == pytest.approx(1.5)


def test_layouts_beyond_the_replays_time_are_scaled_up_and_marked(device, monkeypatch):
    device.costs = {"flip": (50 * MS, 75 * MS), "roll": (10 * MS, 20 * MS)}
    shapes, clock = itertools.cycle(range(2, 8)), itertools.count()
    step = stepping(device, lambda: torch.ones(next(shapes), 3).flip(0), lambda: X.roll(1))
    windows = watch(device, step, seconds=5)
    monkeypatch.setattr(replay, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    profile = make_profile([windows], replay_s=2)
    flip, roll = profile.rows

    assert flip.replayed < 0.5 and roll.replayed == 1
    assert flip.saved_us == pytest.approx(flip.device_us / 2) and "marked ~" in as_text(profile)


def test_a_layout_that_cannot_be_replayed_costs_only_its_own_saving(device):
    device.costs = {"flip": (50 * MS, 75 * MS), "roll": (50 * MS,)}
    profile, rows, text = profile_of(device, stepping(device, lambda: X.flip(0), lambda: X.roll(1)))
    assert rows["roll"].saved_us is None and profile.gain == pytest.approx(1.25, abs=0.01)
    assert "A layout of roll could not be replayed: IndexError" in text and "marked ?" in text


def test_an_interrupted_replay_keeps_the_table(device, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    device.costs = {"flip": (100 * MS, 150 * MS)}
    monkeypatch.setattr(replay, "call_stock", interrupt)
    profile, rows, text = profile_of(device, stepping(device, lambda: X.flip(0)), seconds=4)
    assert rows["flip"].device_us and "The replay was interrupted." in profile.notes
    assert "Expected gain: unknown" in text


def test_a_device_whose_kernels_go_unseen_gives_calls_and_says_why(device):
    def step():
        X.to(torch.complex64).sigmoid()
        device.now += 100 * MS

    profile, rows, _ = profile_of(device, step, seconds=1, ops="sigmoid")
    assert rows["sigmoid"].calls == 10 and profile.device is None and NO_KERNELS in profile.notes


def test_kinetos_events_become_kernels_that_do_not_overlap_on_a_stream(device):
    tracer, event = torch_profiler.Tracer("cpu", ops=False), device.event
    device.events += [
        event("dependent", 8, 15),
        event("first", 0, 10),
        event("copy", 5, 12, stream=9),
        event("Optimizer.step", 0, 20, is_annotation=True),
        event("cudaLaunchKernel", 0, 1, torch.profiler.DeviceType.CPU),
        event("cudaEventSynchronize", 2, 15, torch.profiler.DeviceType.CPU),
    ]
    trace = tracer.stop()
    assert [kernel[:3] for kernel in trace.kernels] == [
        ("first", 0, 10),
        ("copy", 5, 12),
        ("dependent", 10, 15),
    ]
    assert trace.waits == [(0, 0), (2, 15)]


def test_on_a_device_the_demo_ends_with_the_gain_of_a_larger_model(device, monkeypatch):
    def training(sizes, autocast=False):
        step = stepping(device, lambda: X.flip(0)) if autocast else lambda: torch.empty(0).sum()
        return SimpleNamespace(model=torch.nn.Identity(), step=step)

    device.costs = {"flip": (100 * MS, 125 * MS)}
    monkeypatch.setattr(demo, "Training", training)
    monkeypatch.setattr(demo, "monotonic", lambda: device.now / 1e6)
    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
    variables = {"GEMS_OPS": "flip", "GEMS_BACKEND": "interpreter"}
    printed = CliRunner().invoke(app, ["demo"], env=variables, catch_exceptions=False).stdout
    assert printed.endswith("Expected gain: 1.25x the speed of stock PyTorch.\n")
    assert "a longer run is more exact" not in printed
