"""What was seen in each short stretch of a run, as plain data, and the files that carry it out of a process.

A process writes each window as it ends, so a crash loses only the last. Reading them imports no torch.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Kind(NamedTuple):
    """What some calls have in common."""

    op: str
    outcome: str
    """A `CallRecord`'s, or ``off``, ``lacking`` or ``outside``."""
    detail: str
    """The kernels that served them, or the reason why none did."""
    backend: str | None = None
    layout: str | None = None
    """A key of `Window.layouts`, for calls that were served on a device."""


@dataclass
class Usage:
    calls: int = 0
    bytes: int = 0
    us: Counter[str] = field(default_factory=Counter)
    """The device's time, by the name of the kernel."""

    def add(self, other: Usage) -> None:
        self.calls += other.calls
        self.bytes += other.bytes
        self.us.update(other.us)


class Timeline(NamedTuple):
    """One device's work while the program ran at its own speed, in microseconds and in order."""

    kernels: list[tuple[float, float, str]]
    waits: list[tuple[float, float]]
    start: float
    end: float


class Progress(NamedTuple):
    """How far the program got, from one moment at which the device had no work left to the next."""

    allocations: int
    seconds: float


@dataclass
class Window:
    """It has the calls, which slows the host; or a timeline and `progress`; or, untraced, only `progress`."""

    device: str | None = None
    """The name of the device that was timed."""
    usage: dict[Kind, Usage] = field(default_factory=dict)
    layouts: dict[str, bytes] = field(default_factory=dict)
    timeline: Timeline | None = None
    progress: Progress | None = None
    is_warm: bool = False
    """No kernel was compiled in it, or ran for the first time."""
    notes: tuple[str, ...] = ()

    @property
    def device_us(self) -> float:
        if self.timeline:
            return sum(end - start for start, end, _ in self.timeline.kernels)
        return sum(usage.us.total() for usage in self.usage.values())


class WindowFile:
    """This process's windows. It holds a lock on the file for as long as it lives."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, f"{os.getpid()}-{os.urandom(4).hex()}")
        self._file = open(self._path, "xb")
        with contextlib.suppress(OSError):
            fcntl.lockf(self._file, fcntl.LOCK_EX)

    def add(self, window: Window) -> None:
        self._file.write(pickle.dumps(window))
        self._file.flush()

    def is_wanted(self) -> bool:
        """False once the report has been made, as it is for a process that outlives the program."""
        return os.path.exists(self._path)


def read_windows(folder: Path) -> list[list[Window]]:
    """Each process's. Only this user can write to `folder`, which makes its pickles safe to load."""
    return [list(_windows_in(path)) for path in sorted(folder.iterdir())]


def _windows_in(path: Path) -> Iterator[Window]:
    # The last is cut short if the process was killed as it wrote.
    with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)


def running_writers(folder: Path) -> Iterator[int]:
    """The ids of the processes that still have a file open there."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                yield int(path.name.partition("-")[0])
            except OSError:
                continue  # The folder has no locks.
