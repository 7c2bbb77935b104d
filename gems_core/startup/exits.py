"""Running a function as a process ends: normally, by ``os._exit`` as forked workers do, or by SIGTERM."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import _thread
import atexit
import contextlib
import ctypes
import faulthandler
import os
import sys
from collections.abc import Callable
from typing import NoReturn

_SIGTERM = _signal.SIGTERM
_registered: list[Callable[[], None]] = []


def at_every_exit(on_exit: Callable[[], None]) -> None:
    """Also in forked children. `on_exit` may be called twice, from any thread, and must import nothing."""
    _registered.append(on_exit)
    if len(_registered) == 1:
        _install(_run_registered)


def _run_registered() -> None:
    with contextlib.ExitStack() as stack:  # One that raises must not silence the others.
        for on_exit in _registered:
            stack.callback(on_exit)


def _install(on_exit: Callable[[], None]) -> None:
    usual_exit = os._exit

    def _exit(status: int) -> NoReturn:
        try:
            on_exit()
        finally:
            usual_exit(status)

    _exit.__module__, _exit.__qualname__ = "os", "_exit"  # So that it can still be pickled.
    os._exit = _exit
    atexit.register(_after_workers, on_exit)
    # Process 1 does not die of SIGTERM, and only the main thread may set a handler.
    if _signal.getsignal(_SIGTERM) == _signal.SIG_DFL and os.getpid() != 1:
        with contextlib.suppress(ValueError):
            _DefaultAction().install(on_exit)


def _after_workers(on_exit: Callable[[], None]) -> None:
    """multiprocessing ends its daemons in an exit function of its own, which may be yet to run."""
    util = sys.modules.get("multiprocessing.util")
    if util and not util.is_exiting() and util.process.active_children():
        util.Finalize(None, on_exit, exitpriority=-1)  # Below 0, it runs once they have ended.
    else:
        on_exit()


def in_loader_worker(on_exit: Callable[[], None]) -> None:
    """Take SIGTERM back from the handler that torch gives a DataLoader's worker, which ends it in C."""

    def end_quietly() -> None:
        try:
            on_exit()
        finally:
            # As torch does for the parent's signal. The parent would raise for any other status.
            os._exit(0)

    faulthandler.unregister(_SIGTERM)  # It believes that its handler is still in place.
    _DefaultAction().install(end_quietly)


class _DefaultAction(int):
    """A handler for SIGTERM that equals ``SIG_DFL``, and so is what `signal.getsignal` reports as that.

    A program that handles the signal only if nothing else does, or that calls the handler before its own,
    as Lightning does, then behaves as it does without gems.
    """

    def install(self, on_exit: Callable[[], None]) -> None:
        self._on_exit = on_exit
        self._masks: dict[int, set[int]] = {}
        _signal.signal(_SIGTERM, self)  # The public function would turn it into a plain 0.
        self._watch()
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._in_child)

    def __call__(self, *details: object) -> None:
        try:
            self._on_exit()
        finally:
            ctypes.CDLL(None).signal(_SIGTERM, None)  # Unlike Python's, it works in any thread.
            os.kill(os.getpid(), _SIGTERM)

    def _watch(self) -> None:
        """Python runs no handler while its main thread hangs in a collective, so a thread listens too."""
        self._pipe = reader, writer = os.pipe()
        # It writes from the C handler. The text is of no interest.
        faulthandler.register(_SIGTERM, writer, all_threads=False, chain=True)
        os.set_blocking(writer, False)

        def listen() -> None:
            with contextlib.suppress(OSError):
                if os.read(reader, 1) and _signal.getsignal(_SIGTERM) is self:
                    self()

        # The thread inherits this mask, so it never takes a signal that the program has blocked.
        usual = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(listen, ())
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, usual)

    def _block(self) -> None:
        """Until a child has a pipe of its own, its signal would end the parent."""
        self._masks[_thread.get_ident()] = _signal.pthread_sigmask(_signal.SIG_BLOCK, {_SIGTERM})

    def _unblock(self) -> None:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._masks.pop(_thread.get_ident()))

    def _in_child(self) -> None:
        try:
            if _signal.getsignal(_SIGTERM) is self:
                inherited = self._pipe
                self._watch()
                for end in inherited:
                    os.close(end)
        finally:
            self._unblock()
