"""torch's profiler, beneath ``torch.profiler``, whose events take far longer to build than the calls ran."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._C import _autograd, _profiler

from gems_core.variables import with_variable

marked = _profiler._RecordFunctionFast
"""A block that the trace shows as a call of this name. Kernels launched in it are linked to it."""

_PYTHON_DISPATCH = ("PythonDispatchMode", "PythonSubclass")
_END = "gems: the end of the trace"
_LOG_LEVEL, _TEARDOWN = "KINETO_LOG_LEVEL", "TEARDOWN_CUPTI"
# Earlier releases of CUDA can crash when a program with graphs is traced again.
_DETACHES_FROM = (12, 6)
_DETACHING_S = 1.0
# These keep a `marked` block open from Python.
_MARKING_MODULES = ("torch._dynamo", "torch._functorch", "torch._inductor", "gems_core.profiling.marks")
_DEEPEST_STACK = 4096
_libc = ctypes.PyDLL(None)


class Op:
    """A call in a trace."""

    __slots__ = ("_event", "id", "name")

    def __init__(self, event: Any) -> None:
        self._event, self.id, self.name = event, event.correlation_id, event.name

    @property
    def children(self) -> list[Op]:
        return list(_ops(self._event.children))

    @property
    def function(self) -> Any:
        """The operator's overload; None for a call of something else, such as an autograd node."""
        return _overload(self.name, self._event.overload_name)

    @property
    def was_intercepted(self) -> bool:
        """By a dispatch mode or a tensor subclass. torch 2.9 shows only that a fake result was made last."""
        return any(
            last.name in _PYTHON_DISPATCH or any(device_type == "meta" for device_type, _ in last.tensors())
            for last in _ops(self._event.children[-1:])
        )

    def tensors(self) -> list[tuple[str, int]]:
        """The device type and the bytes of each tensor that it was given, if the trace has shapes."""
        given = (
            x for each in self._event.extra_fields.inputs for x in (each if type(each) is list else [each])
        )
        tensors = (x for x in given if type(x) is _profiler._TensorMetadata)
        return [(x.device.type, stored_bytes(x.sizes, x.strides, x.dtype)) for x in tensors]


class Kernel(NamedTuple):
    """Work on a device, which may also be a copy or a fill. Times are microseconds into the trace."""

    name: str
    start: float
    end: float
    device: int
    op_id: int
    """Of the innermost call that launched it, or 0."""


class Trace(NamedTuple):
    ops: list[Op]
    kernels: list[Kernel]
    waits: list[tuple[float, float]]
    """The spans in which the host waited for the device."""
    us: float
    ended_in_a_call: bool
    """No trace may follow it: that call would end by writing to this one's freed memory."""


def can_trace(device_type: str) -> bool:
    """Whether this torch can record the kernels of such a device. To tell, it starts CUDA's driver."""
    activity = _activity(device_type)
    return activity is not None and activity in _autograd._supported_activities()


class Tracer:
    """It traces a device's kernels, or with None the shapes of the calls, from now until `stop`.

    `ops` records the calls of this thread and of its backward passes.
    """

    def __init__(self, device_type: str | None, ops: bool) -> None:
        self._device_type, self._has_ops = device_type, ops
        self._results: list[Any] = []
        details = _profiler._ExperimentalConfig(capture_overload_names=True)
        config = _profiler.ProfilerConfig(
            _profiler.ProfilerState.KINETO, device_type is None, False, False, False, False, details
        )
        activities = {_profiler.ProfilerActivity.CPU} if ops else set()
        activities |= {_activity(device_type)} if device_type else set()
        # Kineto reads its level once, and below 6 it may print a line for each start and stop.
        with with_variable(_LOG_LEVEL, os.environ.get(_LOG_LEVEL, "6")), with_variable(_TEARDOWN, "0"):
            _autograd._prepare_profiler(config, activities)
        # Without the program's own ranges, which may stay open across many traces.
        _autograd._enable_profiler(config, activities, {_profiler.RecordScope.FUNCTION})  # type: ignore[call-arg]
        self._began = self._ended = time.perf_counter()

    def stop(self, detach: bool = False) -> Trace:
        """In the thread that started it. If a signal interrupts this, calling it again loses nothing.

        NVIDIA's tracer goes on slowing each launch after a trace, unless it is told to `detach`.
        """
        if not self._results:
            with marked(_END):
                pass
            if self._device_type:
                with contextlib.suppress(RuntimeError):  # A lost device is for the program to find.
                    torch.get_device_module(self._device_type).synchronize()
            self._ended = time.perf_counter()
            with _detaching_cupti() if detach and self._can_detach() else with_variable(_TEARDOWN, "0"):
                # A handler that became due in this long call would run before an assignment could.
                self._results.extend(itertools.starmap(_autograd._disable_profiler, [()]))
        (result,) = self._results
        kernels, waits = _device_events(result) if self._device_type else ([], [])
        roots = list(_ops(result.experimental_event_tree())) if self._has_ops else []
        ended_in_a_call = self._has_ops and all(op.name != _END for op in roots)
        return Trace(roots, kernels, waits, (self._ended - self._began) * 1e6, ended_in_a_call)

    def _can_detach(self) -> bool:
        cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
        return self._device_type == "cuda" and cuda >= _DETACHES_FROM and os.environ.get(_TEARDOWN) != "0"


@contextlib.contextmanager
def _detaching_cupti() -> Iterator[None]:
    """Kineto starts a thread, which waits for a call to CUDA. A trace begun before it ends stays empty."""
    threads = _thread_ids()
    with with_variable(_TEARDOWN, "1"):
        yield
        started, deadline = _thread_ids() - threads, time.monotonic() + _DETACHING_S
        with contextlib.suppress(RuntimeError):  # A lost device is for the program to find.
            while started & _thread_ids() and time.monotonic() < deadline:
                torch.cuda.synchronize()
                time.sleep(0.002)


def _thread_ids() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def _device_events(result: Any) -> tuple[list[Kernel], list[tuple[float, float]]]:
    kernels, waits, zero = [], [], result.trace_start_ns()
    reached: dict[tuple[int, int], float] = {}
    for event in sorted(result.events(), key=lambda event: event.start_ns()):
        name, start, end = event.name(), (event.start_ns() - zero) / 1e3, (event.end_ns() - zero) / 1e3
        if event.device_type() == _autograd.DeviceType.CPU:
            if name.endswith("Synchronize"):
                waits.append((start, end))
        elif not event.is_user_annotation():
            # A dependent launch starts while the kernel before it on its stream still runs, and waits for it.
            stream = event.device_index(), event.device_resource_id()
            if end > (start := max(start, reached.get(stream, start))):
                reached[stream] = end
                kernels.append(Kernel(name, start, end, stream[0], event.linked_correlation_id()))
    return kernels, waits


def leave_inherited_trace() -> None:
    """In a forked child, which cannot stop its parent's trace of a device, and would add to it for ever."""
    _autograd._enable_record_function(False)


def is_between_calls(frame: FrameType | None) -> bool:
    """Whether a signal handler that interrupted `frame` can stop a trace and start another.

    Python's own stack cannot tell: an operator runs handlers and autograd's hooks with no frame of its own.
    """
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(_MARKING_MODULES):
            return False
        frame = frame.f_back
    addresses = (ctypes.c_void_p * _DEEPEST_STACK)()
    return not any(map(_is_in_torch, addresses[: _libc.backtrace(addresses, _DEEPEST_STACK)]))


@functools.cache
def _is_in_torch(address: int | None) -> bool:
    info = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the path of the library.
    _libc.dladdr(ctypes.c_void_p(address), info)
    return os.path.basename(info[0] or b"").startswith(b"libtorch")


def before_other_profilers(first: Callable[[], None]) -> None:
    """Call `first` whenever the program is about to start torch's profiler, of which there is only one."""
    from torch.autograd import profiler, profiler_legacy

    def preceded(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        first()
        return usual(*args, **kwargs)

    starts = {
        profiler: ("_prepare_profiler", "_enable_profiler"),
        profiler_legacy: ("_enable_profiler_legacy",),
    }
    for module, names in starts.items():
        for name in names:
            setattr(module, name, functools.partial(preceded, getattr(module, name)))


def around_tensor_swaps(scope: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """A trace with shapes refers weakly to each tensor, and ``swap_tensors`` refuses such a one."""
    usual = torch._C._swap_tensor_impl

    def swap(first: torch.Tensor, second: torch.Tensor) -> None:
        with scope():
            usual(first, second)

    vars(torch._C)["_swap_tensor_impl"] = swap


def _ops(events: list[Any]) -> Iterator[Op]:
    for event in events:
        if event.tag == _profiler._EventType.TorchOp:
            yield Op(event)
        else:
            yield from _ops(event.children)


@functools.lru_cache(maxsize=4096)
def _overload(name: str, form: str) -> Any:
    namespace, _, operator = name.partition("::")
    if not (namespace.isidentifier() and operator.isidentifier()):
        return None
    return getattr(getattr(getattr(torch.ops, namespace), operator, None), form or "default", None)


def stored_bytes(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """A broadcast value counts once. A sparse tensor has no strides, and counts as nothing."""
    if len(sizes) != len(strides):
        return 0
    counts = (size if stride else min(size, 1) for size, stride in zip(sizes, strides, strict=True))
    return math.prod(counts) * dtype.itemsize


def _activity(device_type: str) -> Any:
    return None if device_type == "cpu" else getattr(_profiler.ProfilerActivity, device_type.upper(), None)
