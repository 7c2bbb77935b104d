"""Running a program as a child that gets this process's signals, and then ending as it did."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from gems_core.errors import ConfigError
from gems_core.startup.enabling import PID_VARIABLE

GRACE_S = 15.0
_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_FROM_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_PR_SET_PDEATHSIG = 1


class ChildExit(NamedTuple):
    status: int
    """Below zero for a signal."""
    was_stopped: bool


def supervise(command: list[str], seconds: float | None, stdout: int | None) -> ChildExit:
    """Wait for `command`. After `seconds` it gets SIGTERM, and if it outlasts `GRACE_S`, SIGKILL."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored, it would take the status with it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def in_child() -> None:
        os.environ[PID_VARIABLE] = str(os.getpid())
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        try:
            child = subprocess.Popen(command, stdout=stdout, close_fds=False, preexec_fn=in_child)
        except OSError as error:
            raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from error
        deadline, was_stopped = time.monotonic() + (seconds or float("inf")), False
        while child.poll() is None:
            if time.monotonic() >= deadline:
                child.send_signal(signal.SIGKILL if was_stopped else signal.SIGTERM)
                deadline, was_stopped = time.monotonic() + GRACE_S, True
            got = signal.sigtimedwait(awaited, min(max(deadline - time.monotonic(), 0), 60))
            # A terminal signals the program too, as does the program when it signals its own group.
            if got and got.si_signo in _PASSED_ON and got.si_pid != child.pid:
                if not (got.si_signo in _FROM_KEYS and got.si_code > 0):
                    child.send_signal(got.si_signo)
        while signal.sigtimedwait(awaited, 0):
            pass
        return ChildExit(child.returncode, was_stopped)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def stop_all(running: Callable[[], Iterable[int]]) -> None:
    """End the processes that a stopped program left behind, as a shell script leaves its Python."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in running():
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        deadline = time.monotonic() + GRACE_S
        while list(running()) and time.monotonic() < deadline:
            time.sleep(0.05)


def exit_with(status: int) -> NoReturn:
    if status < 0:
        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The program's own core must not be replaced.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
