"""Timing a program's served layouts on stock and on gems, in a worker, once the program has ended."""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

import gems_core as gems
from gems_core.backends.target import Target, resolve
from gems_core.bench.timing import Device
from gems_core.errors import GemsError, one_line
from gems_core.planning.calls import Call, written_tensors
from gems_core.planning.stock import call_stock
from gems_core.profiling.marks import Layout
from gems_core.tuning.recorded import call_of
from gems_core.tuning.synthesis import restorer, synthesise
from gems_core.workers import Handler, WorkerLost, WorkerPool

REPEATS = 7
_JOB_TIMEOUT_S = 120
# A replay that is this many times faster or slower than the program's call did other work, as for a mask.
_PLAUSIBLE_RATIO = 4
# An allowance for the two device events between which a replay is timed.
_EVENTS_US = 10.0


class Job(NamedTuple):
    layout: bytes
    seen_us: float
    """What one such call took in the program."""


Answer = float | str
"""The microseconds that a call saves, or why that could not be measured."""


def replay(jobs: Mapping[str, Job], seconds: float) -> Iterator[tuple[str, Answer]]:
    """In order, until `seconds` after the first answer. A call that loses the device costs only itself."""
    keys = {job: key for key, job in jobs.items()}
    with contextlib.closing(WorkerPool(make_handler, 1, _JOB_TIMEOUT_S)) as pool:
        deadline = None
        for job, answer in pool.run(jobs.values()):
            yield keys[job], answer.reason if isinstance(answer, WorkerLost) else answer
            deadline = deadline or time.monotonic() + seconds
            if time.monotonic() >= deadline:
                return


def make_handler() -> Handler[Job, Answer]:
    device_of = functools.cache(Device)

    def handle(job: Job) -> tuple[Answer, bool]:
        device = None
        try:
            layout: Layout = pickle.loads(job.layout)
            target = resolve(*(layout.settings[name] for name in ("backend", "simulate", "profile")))
            assert target is not None
            device = device_of(target.device_type)
            return _saved_us(layout, job.seen_us, target, device), True
        except Exception as error:
            return f"{one_line(error):.200}", not (device and device.is_lost())

    return handle


def _saved_us(layout: Layout, seen_us: float, target: Target, device: Device) -> float:
    """A scatter's time depends on its indices, so it takes those under which gems is nearest to `seen_us`."""
    recorded, times = call_of(layout.entry), []
    for skewed in (False, True):
        with torch.device(device.type):
            call = synthesise(target, recorded, skewed)
        with recorded.torch_settings():
            times.append(_times(call, layout, device))
        if not any(x.dtype in (torch.int32, torch.int64) for x in call.tensors):
            break
        del call
    stock_us, gems_us = min(times, key=lambda pair: abs(pair[1] - seen_us))
    if not seen_us / _PLAUSIBLE_RATIO < gems_us < (seen_us + _EVENTS_US) * _PLAUSIBLE_RATIO:
        raise GemsError(f"it takes {gems_us:.0f} us on made-up data, and took {seen_us:.0f} in the program")
    return stock_us - gems_us


def _times(call: Call, layout: Layout, device: Device) -> tuple[float, float]:
    overload, args, kwargs = call.overload, call.args, call.kwargs
    reset = restorer(written_tensors(overload, args, kwargs))
    stock_us = device.time(lambda: call_stock(overload, args, kwargs), reset, REPEATS)
    run = functools.partial(overload.function, *args, **kwargs)
    # Through the gate, since Python would take longer over a long list than the device can be kept waiting.
    unchecked: dict[str, Any] = {"fallback": "allow", "verify": False, "check_indices": False}
    with gems.use(**layout.settings, **unchecked, ops=[overload.operator.name], exclude=[]):
        with gems.record() as log:
            run()
        if not log.calls or log.calls[-1].outcome != "served":
            raise GemsError("gems does not serve it on made-up data")
        return stock_us, device.time(run, reset, REPEATS)
