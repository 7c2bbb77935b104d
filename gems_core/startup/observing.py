"""Running the observer of ``gems profile`` inside a program that knows nothing of it.

torch's profiler belongs to the thread that starts it. So a timer asks the main thread to switch windows, as a
signal would, until it is found between two calls.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from types import FrameType
from typing import Any

from gems_core._compat import torch_profiler as profiler
from gems_core._compat.torch_private import after_loader_signal_handlers, hide_from_dynamo
from gems_core.backends.target import resolve
from gems_core.errors import GemsError, one_line
from gems_core.interrupts import raise_if_interrupt
from gems_core.profiling.observer import OTHER_THREADS, Observer
from gems_core.profiling.windows import Window, WindowFile
from gems_core.startup.exits import at_every_exit

OWN_PROFILER = "Watching ended when the program started torch's profiler itself."

# It is never sent: `interrupt_main` only runs its handler, so no system call is interrupted.
_SIGNAL: Any = getattr(signal, "SIGRTMAX", signal.SIGPROF + 2) - 2
_RETRY_S = 0.005
_LONGEST_SLEEP_S = 1.0
_MAIN_THREAD_PATIENCE_S = 5.0


class Observing:
    def __init__(self, folder: str) -> None:
        self._folder, self._target = folder, None
        with contextlib.suppress(GemsError):  # Enabling reports it.
            self._target = resolve()
        if threading.current_thread() is not threading.main_thread():
            WindowFile(folder).add(Window(notes=(OTHER_THREADS,)))
            return
        signal.signal(_SIGNAL, self._on_timer)
        self._begin()
        os.register_at_fork(after_in_child=self._after_fork)
        at_every_exit(self._finish)
        # A loader's workers prepare data on the host, whatever the device.
        after_loader_signal_handlers(lambda: self._finish(keeps=False))
        profiler.before_other_profilers(lambda: self._finish(note=OWN_PROFILER))
        profiler.around_tensor_swaps(self._paused)

    def _begin(self) -> None:
        self._file = WindowFile(self._folder)
        self._observer = Observer(self._target, self._file.add)
        self._main_thread, self._finished = threading.get_ident(), threading.Event()
        self._is_busy = self._must_finish = False
        self._guarded(self._switch)
        threading.Thread(target=self._keep_time, name="gems profile", daemon=True).start()

    def _keep_time(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self._finished.wait(min(max(self._observer.due - monotonic(), _RETRY_S), _LONGEST_SLEEP_S)):
            if monotonic() >= self._observer.due and not self._is_busy and self._observer.is_ready():
                _thread.interrupt_main(_SIGNAL)

    @hide_from_dynamo
    def _on_timer(self, number: int, frame: FrameType | None) -> None:
        if self._must_finish:
            self._finish()
        elif monotonic() >= self._observer.due and profiler.is_between_calls(frame):
            self._guarded(self._switch)

    def _switch(self) -> None:
        observer = self._observer
        if not observer.is_ready():
            return
        # Ranks that stalled in turn would each look slow to the others, so one stands for all.
        is_other_rank = observer.is_timed and os.environ.get("LOCAL_RANK", "").strip() not in ("", "0")
        if is_other_rank or observer.is_over or not self._file.is_wanted():
            self._finished.set()
            observer.stop()
        elif not observer.is_capturing():
            observer.switch()

    @hide_from_dynamo
    def _finish(self, keeps: bool = True, note: str | None = None) -> None:
        def end() -> None:
            self._observer.is_over = True
            try:
                if keeps:
                    self._observer.end_window(is_last=True)
            finally:
                self._finished.set()
                self._observer.stop()

        if note and not self._finished.is_set():
            self._file.add(Window(notes=(note,)))
        if threading.get_ident() == self._main_thread:
            self._is_busy = False  # SIGTERM may have interrupted a switch, whose window this then finishes.
            self._guarded(end)
        elif not self._finished.is_set():
            self._must_finish = True
            _thread.interrupt_main(_SIGNAL)
            self._finished.wait(_MAIN_THREAD_PATIENCE_S)

    def _guarded(self, step: Callable[[], None]) -> None:
        """A fault in watching ends the watching, and not the program."""
        if self._is_busy or self._finished.is_set():
            return
        self._is_busy = True
        try:
            step()
        except Exception as error:
            raise_if_interrupt(error)
            self._finished.set()
            with contextlib.suppress(Exception):
                self._observer.stop()
                self._file.add(Window(notes=(f"Watching ended early: {one_line(error)}",)))
        finally:
            self._is_busy = False

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        if threading.get_ident() != self._main_thread or not self._observer.is_tracing_shapes:
            yield
            return
        self._observer.due = float("inf")
        self._guarded(self._observer.end_window)
        try:
            yield
        finally:
            self._guarded(self._switch)

    def _after_fork(self) -> None:
        """A child can use a device only if its parent had not. It has the forking thread's trace."""
        observer, was_over = self._observer, self._finished.is_set() or self._observer.is_over
        had_started_its_device = observer.needs_a_device and observer.due > 0
        self._finished = threading.Event()
        self._finished.set()
        if threading.get_ident() == self._main_thread and not self._is_busy:
            with contextlib.suppress(Exception):
                observer.forget()
                if not (was_over or observer.is_over or had_started_its_device):
                    self._begin()
