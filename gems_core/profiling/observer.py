"""Watching a program in short windows, so that start-up and the cost of watching stay out of the estimate.

Recording calls slows the host but not the device, so those windows give each operator's device time. Once
nothing new runs, every other window records only the device's kernels, and shows how the program itself runs.
Even that slows a host, so a stretch with no tracing follows each, to show by how much.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from time import monotonic

import torch

from gems_core import runtime
from gems_core._compat import torch_profiler as profiler
from gems_core.backends.target import Target
from gems_core.checking.indices import is_capturing
from gems_core.profiling.attribution import Attribution
from gems_core.profiling.marks import Marker
from gems_core.profiling.windows import Progress, Timeline, Window

OTHER_THREADS = "Calls made outside a process's main thread and its backward passes are not in the table."
CUT_SHORT = "Watching ended early, because a window closed in the middle of a call."

UNTIMED_S = 0.25
SHORTEST_S, LONGEST_S = 0.5, 2.0
# After this many warm windows in a row, the program is left alone for most of the time.
_ENOUGH_WINDOWS = 16
# At first the gate learns routes again, the device's queue is empty, and a data loader has run ahead.
_SETTLING_SHARE = 0.25


class Observer:
    """Its methods are for the thread that runs the program, between two calls."""

    def __init__(self, target: Target | None, keep: Callable[[Window], None]) -> None:
        self._target, self._keep = target, keep
        # With no backend, an NVIDIA card is still watched. Counting the cards does not initialise CUDA.
        self._device_type = target.device_type if target else "cuda" if torch.cuda.device_count() else None
        self.due = 0.0
        """When `switch` should next be called."""
        self.is_over = False
        self.warm_windows = 0
        """In a row, and with work on the device."""
        self._began = monotonic()
        self._tracer: profiler.Tracer | None = None
        self._marker: Marker | None = None
        self._marking = contextlib.ExitStack()
        self._kernel_names: set[str] = set()
        self._compiled = 0
        self._reading: Progress | None = None

    @property
    def needs_a_device(self) -> bool:
        return self._device_type not in (None, "cpu")

    def is_ready(self) -> bool:
        """The profiler would start the device, after which the program could not fork, or choose another."""
        if not self.needs_a_device:
            return True
        module = getattr(torch, str(self._device_type), None)
        return module is not None and getattr(module, "is_initialized", lambda: True)()

    @functools.cached_property
    def is_timed(self) -> bool:
        """Whether torch can trace the device's kernels. Finding out starts the device."""
        return bool(self._device_type and profiler.can_trace(self._device_type))

    @property
    def is_tracing_shapes(self) -> bool:
        return bool(self._tracer) and not self.is_timed

    def is_capturing(self) -> bool:
        """Ending a window waits for the device, which would ruin a graph's capture."""
        return self.needs_a_device and is_capturing(torch.device(str(self._device_type)))

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """For a block that calls `switch` itself, if it is long."""
        self.switch()
        try:
            yield
        finally:
            self.end_window(is_last=True)

    def switch(self) -> None:
        """End the window, if there is one, and begin the next."""
        had_timeline = self._tracer and self._marker is None
        self.end_window()
        if self.is_over:
            return
        length = min(SHORTEST_S * (1 + self.warm_windows // 2), LONGEST_S) if self.is_timed else UNTIMED_S
        if had_timeline and self.warm_windows and self._leave_untraced(length):
            return
        self._marker = None if self.warm_windows % 2 else Marker(self.is_timed)
        if self._marker:
            self._marking.enter_context(self._marker.marking())
        self._compiled = runtime.compiled_variants()
        self._tracer = profiler.Tracer(self._device_type if self.is_timed else None, bool(self._marker))
        self._reading = None if self._marker else self._read_progress()
        self.due = monotonic() + length

    def _leave_untraced(self, length: float) -> bool:
        """Begin a stretch with no tracing, unless it would neither spare a long run nor show its pace."""
        self._reading, is_long = self._read_progress(), self.warm_windows >= _ENOUGH_WINDOWS
        self.due = monotonic() + ((monotonic() - self._began) / 4 if is_long else length)
        return is_long or self._reading is not None

    def _read_progress(self) -> Progress | None:
        """The allocations so far and the time, once the device has caught up. None if it counts none."""
        module = torch.get_device_module(self._device_type) if self.is_timed else None
        if module is None or not hasattr(module, "memory_stats"):
            return None
        with contextlib.suppress(RuntimeError):  # A lost device is for the program to find.
            module.synchronize()
            return Progress(module.memory_stats().get("allocation.all.allocated", 0), monotonic())
        return None

    def _progress_in_the_window(self) -> Progress | None:
        first, self._reading = self._reading, None
        last = first and self._read_progress()
        if not (first and last):
            return None
        return Progress(last.allocations - first.allocations, last.seconds - first.seconds)

    def end_window(self, is_last: bool = False) -> None:
        """A signal's handler may interrupt this and call it again. The window is then kept once."""
        self._marking.close()
        # The last window also holds the program's exit.
        progress = None if is_last else self._progress_in_the_window()
        if tracer := self._tracer:
            trace = tracer.stop(detach=not (self._marker or is_last))
            self.is_over |= trace.ended_in_a_call
            window = self._window(trace, is_last)
            window.progress = progress
            if self._tracer is tracer:
                self._tracer = None
                self._keep(window)
        elif progress:
            self._keep(Window(progress=progress, is_warm=True))

    def stop(self) -> None:
        """End the window without keeping it."""
        tracer, self._tracer = self._tracer, None
        self._marking.close()
        if tracer:
            self.is_over |= tracer.stop().ended_in_a_call

    def forget(self) -> None:
        """In a forked child, drop the window that the parent had begun."""
        if self.needs_a_device and self._tracer:
            self._tracer = None
            profiler.leave_inherited_trace()
        self.stop()

    def _window(self, trace: profiler.Trace, is_last: bool) -> Window:
        names = {kernel.name for kernel in trace.kernels}
        is_warm = names <= self._kernel_names and self._compiled == runtime.compiled_variants()
        self._kernel_names |= names
        is_idle = not names and not self.warm_windows
        self.warm_windows = self.warm_windows + 1 if is_warm and not is_idle else 0
        window = Window(is_warm=is_warm)
        if self.is_timed:
            window.device = self._target.hardware().name if self._target else self._device_type
        if self._marker is None:
            window.timeline = _timeline(trace, is_last)
            return window
        marks = self._marker.marks
        found = Attribution(trace, marks, self._device_type, self.is_timed)
        window.usage = dict(found.usage)
        layouts = self._marker.layouts
        window.layouts = {
            kind.layout: pickle.dumps(layouts[kind.layout]) for kind in found.usage if kind.layout
        }
        window.notes = (OTHER_THREADS,) * (found.marks_found < len(marks))
        window.notes += (CUT_SHORT,) * (trace.ended_in_a_call and not is_last)
        return window


def _timeline(trace: profiler.Trace, is_last: bool) -> Timeline:
    """Of the device that was given the most kernels."""
    devices = Counter(kernel.device for kernel in trace.kernels)
    busiest = max(devices, key=devices.__getitem__, default=None)
    kernels = sorted((k.start, k.end, k.name) for k in trace.kernels if k.device == busiest)
    last = max((end for _, end, _ in kernels), default=0.0)
    # What follows the last kernel of all is the program's exit.
    end = last if is_last else max(last, trace.us)
    start = end * _SETTLING_SHARE
    kept = [(max(began, start), ended, name) for began, ended, name in kernels if ended > start]
    return Timeline(kept, sorted(wait for wait in trace.waits if wait[1] > start), start, end)
