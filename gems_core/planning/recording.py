"""Telling listeners which kernel, or stock PyTorch, ran each call."""

from __future__ import annotations

import contextlib
import ctypes
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from gems_core.locks import fork_safe_lock

Outcome = Literal["served", "cannot", "slower", "invalid"]


@dataclass(frozen=True)
class CallRecord:
    op: str
    overload: str
    outcome: Outcome
    """Unless ``served``, stock ran: no kernel can, stock is faster, or PyTorch rejects the call."""
    backend: str | None = None
    kernel: str | None = None
    """The kernels that ran, each once and joined by ``+``; ``none`` if there was nothing to launch."""
    reason: str | None = None
    verified: bool = False
    """The result was compared with the reference."""


def join_kernels(names: Iterable[str]) -> str:
    """As `CallRecord.kernel`. A call on a list may launch one kernel hundreds of times."""
    return "+".join(dict.fromkeys(names)) or "none"


def split_kernels(joined: Iterable[str]) -> list[str]:
    """The distinct kernels that these values of `CallRecord.kernel` name, sorted."""
    return sorted({name for names in joined for name in names.split("+")} - {"none"})


@dataclass
class Log:
    calls: list[CallRecord] = field(default_factory=list)


MAX_TALLIED = 2048

listeners: list[Callable[[CallRecord], None]] = []
listener_count = ctypes.c_int64()
"""The gate reads it by address, and sends every call to Python while it is not zero."""
_lock = fork_safe_lock()


def announce(call: CallRecord) -> None:
    for listener in tuple(listeners):
        listener(call)


@contextlib.contextmanager
def listening(listener: Callable[[CallRecord], None]) -> Iterator[None]:
    with _lock:
        listeners.append(listener)
        listener_count.value = len(listeners)
    try:
        yield
    finally:
        with _lock:
            listeners.remove(listener)
            listener_count.value = len(listeners)


@contextlib.contextmanager
def record() -> Iterator[Log]:
    """Collect the calls that reach gems, from all threads, in ``log.calls``."""
    log = Log()
    with listening(lambda call: log.calls.append(call)):
        yield log


@contextlib.contextmanager
def tally() -> Iterator[Counter[CallRecord]]:
    """Count equal calls, in bounded memory even if a plugin puts sizes in its reasons."""
    counts: Counter[CallRecord] = Counter()

    def count(call: CallRecord) -> None:
        with _lock:
            if len(counts) >= MAX_TALLIED and call.reason and call not in counts:
                call = replace(call, reason="other reasons")
            counts[call] += 1

    with listening(count):
        yield counts
