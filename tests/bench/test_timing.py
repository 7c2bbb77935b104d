import gc
import math
import random
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
from torch.profiler import DeviceType

from gems_core.bench.timing import Device


@pytest.fixture
def device(accelerator):
    accelerator.event_us = accelerator.reading_us = 0.0
    device = Device("cpu")
    device._flush = lambda: accelerator.launch(device_us=65, host_us=10)
    return device


@pytest.mark.parametrize("host_us", [0, 15, 300, 1200])
def test_device_time_leaves_out_the_hosts(device, accelerator, host_us):
    assert device.time(lambda: accelerator.launch(30, host_us)) == pytest.approx(30)


@pytest.mark.parametrize("host_us", [0, 5000])
def test_busy_time_leaves_out_gaps_overlaps_and_the_first_call(device, accelerator, host_us):
    durations = [9000]

    def step():
        accelerator.launch(durations.pop() if durations else 30, host_us)
        accelerator.synchronize()
        accelerator.launch(12, host_us)
        accelerator.trace(DeviceType.CUDA, accelerator.busy_until - 2, 5)

    assert device.busy_us(step) == pytest.approx(42)


def test_device_time_is_the_median_of_15_after_warming_up(device, accelerator):
    durations = [9000, 9000, 5000, *range(1, 15)]
    assert device.time(lambda: accelerator.launch(durations.pop(0))) == pytest.approx(8)
    assert not durations


def test_every_repeat_resets_then_flushes_outside_the_timed_region(device, accelerator):
    steps = []

    def work(letter, device_us):
        return lambda: (steps.append(letter), accelerator.launch(device_us))

    device._flush = work("f", 500)
    assert device.time(work("c", 20), reset=work("r", 700), repeats=3) == pytest.approx(20)
    assert "".join(steps).endswith("rfc" * 3)


def test_interleaving_cancels_a_drifting_host_and_leaves_out_scopes(device, accelerator):
    entered = []

    @contextmanager
    def slow_scope():
        entered.append(True)
        accelerator.now += 1000
        yield

    def call(cost_us):
        return lambda: accelerator.launch(0, cost_us * (1 + accelerator.now / 200_000))

    times = device.interleave((nullcontext, call(10)), (slow_scope, call(13)), 15, 0.005)
    assert times.stock_us > 10
    assert times.us / times.stock_us == pytest.approx(1.3, rel=0.05)
    assert len(entered) == 15


def on_a_busy_host(accelerator, until_us):
    """Stock's step of 100 ms and a contender's of 90, each slowed by chance until the host goes quiet."""
    noise = random.Random(0)

    def step(cost_us):
        accelerator.launch(0, cost_us * (noise.uniform(1.1, 2) if accelerator.now < until_us else 1))

    return [(nullcontext, partial(step, cost_us)) for cost_us in (1e5, 9e4)]


def test_rounds_go_on_until_a_busy_host_has_been_quiet_for_both(device, accelerator):
    times = device.interleave(*on_a_busy_host(accelerator, 9e6), 5, 0.05, 45)
    assert (times.stock_us, times.us) == pytest.approx((1e5, 9e4))
    assert times.margin <= 0.01
    assert 9e6 < accelerator.now < 15e6


def test_a_host_that_stays_busy_shows_in_the_margin(device, accelerator):
    times = device.interleave(*on_a_busy_host(accelerator, math.inf), 5, 0.05, 45)
    assert 0.01 < times.margin < 0.1
    assert times.us / times.stock_us == pytest.approx(0.9, rel=times.margin)
    assert 45e6 < accelerator.now < 46e6


def test_wall_time_waits_for_its_own_work_only(device, accelerator):
    accelerator.launch(9e6)
    assert device.wall_s(lambda: accelerator.launch(2e6))[1] == pytest.approx(2)


def test_extra_memory_is_the_scratch_alone(device, accelerator):
    for change in (9000, -8000):
        accelerator.allocate(change)

    def call():
        for change in (400, 64, -64):
            accelerator.allocate(change)

    assert device.extra_bytes(call) == 64


def test_extra_memory_leaves_out_an_earlier_workloads_garbage(device, accelerator):
    class Workload:
        def __init__(self):
            self.cycle = self
            accelerator.allocate(9000)
            weakref.finalize(self, accelerator.allocate, -9000)

    def call():
        accelerator.allocate(64)
        gc.collect()
        accelerator.allocate(-64)

    Workload()
    assert device.extra_bytes(call) == 64
