"""A make-believe device: torch's real trace of the calls on the CPU, with kernels on a simulated clock."""

import time
from types import SimpleNamespace

import pytest
import torch
from torch._C import _autograd
from torch.profiler import DeviceType, ProfilerActivity

from gems_core._compat import torch_profiler
from gems_core.planning import routes
from gems_core.profiling import observer, replay

EPOCH_NS = 10**18


def kineto_event(name, start_us, end_us, where=DeviceType.CUDA, op_id=0, stream=7, is_annotation=False):
    answers = {
        "name": name,
        "start_ns": EPOCH_NS + round(start_us * 1e3),
        "end_ns": EPOCH_NS + round(end_us * 1e3),
        "device_type": where,
        "device_index": 0,
        "device_resource_id": stream,
        "linked_correlation_id": op_id,
        "is_user_annotation": is_annotation,
    }
    assert all(hasattr(_autograd._KinetoEvent, question) for question in answers)
    return SimpleNamespace(**{question: lambda x=answer: x for question, answer in answers.items()})


class StandIn:
    """A host's clock and one queue of kernels, in microseconds. `costs` has gems' and stock's by operator."""

    event = staticmethod(kineto_event)

    def __init__(self):
        self.now = self.busy_until = self.worked = self._began = 0.0
        self.costs = {}
        self.events, self._launches = [], {}

    def launch(self, name, us):
        start = max(self.now, self.busy_until)
        self.busy_until, self.worked = start + us, self.worked + us
        self._launches[label := f"launch {len(self._launches)}"] = name, start - self._began, us
        with torch_profiler.marked(label):
            pass

    def synchronize(self):
        asked, self.now = self.now, max(self.now, self.busy_until)
        span = asked - self._began, self.now - self._began
        self.events.append(kineto_event("cudaStreamSynchronize", *span, DeviceType.CPU))

    def time(self, run, reset, repeats):
        reset()
        before = self.worked
        run()
        return self.worked - before

    def enable_profiler(self, *args):
        self._began, self.events, self._launches = self.now, [], {}
        _autograd._enable_profiler(*args)

    def disable_profiler(self):
        """As Kineto does, it links each kernel to the innermost call that was open at its launch."""
        real = _autograd._disable_profiler()
        tree, parents = real.experimental_event_tree(), {}
        waiting = [(event, 0) for event in tree]
        while waiting:
            event, parents[event.name] = waiting.pop()
            waiting += [(child, event.correlation_id) for child in event.children]
        events = self.events + [
            kineto_event(name, start, start + us, op_id=parents.get(label, 0))
            for label, (name, start, us) in self._launches.items()
        ]
        return SimpleNamespace(
            events=lambda: events, experimental_event_tree=lambda: tree, trace_start_ns=lambda: EPOCH_NS
        )


class PoolInProcess:
    def __init__(self, make_handler, size, timeout_s):
        self._handle = make_handler()

    def run(self, jobs):
        return ((job, self._handle(job)[0]) for job in jobs)

    def close(self):
        pass


@pytest.fixture
def device(monkeypatch):
    """Served calls launch one kernel and compute nothing. Their result is a copy of the first tensor."""
    fake = StandIn()

    def run(route, tensors):
        fake.launch("map_kernel", fake.costs[route.record.op][0])
        return tensors[0].clone()

    def call_stock(overload, args, kwargs):
        fake.launch("stock_kernel", fake.costs[overload.operator.name][1])

    ends = {"_enable_profiler": fake.enable_profiler, "_disable_profiler": fake.disable_profiler}
    monkeypatch.setattr(torch_profiler, "_autograd", SimpleNamespace(**vars(_autograd) | ends))
    monkeypatch.setattr(torch_profiler, "_activity", lambda device_type: ProfilerActivity.CPU)
    monkeypatch.setattr(
        torch_profiler, "time", SimpleNamespace(**vars(time) | {"perf_counter": lambda: fake.now / 1e6})
    )
    monkeypatch.setattr(torch.cpu, "synchronize", fake.synchronize)
    monkeypatch.setattr(observer, "monotonic", lambda: fake.now / 1e6)
    monkeypatch.setattr(routes, "run", run)
    monkeypatch.setattr(replay, "call_stock", call_stock)
    monkeypatch.setattr(
        replay, "Device", lambda kind: SimpleNamespace(type=kind, time=fake.time, is_lost=bool)
    )
    monkeypatch.setattr(replay, "WorkerPool", PoolInProcess)
    return fake
