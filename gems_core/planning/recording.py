"""Telling listeners which kernel, or stock PyTorch, ran each call."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from gems_core.locks import fork_safe_lock
from gems_core.planning.watchers import watchers

Outcome = Literal["served", "cannot", "slower", "invalid"]


@dataclass(frozen=True)
class Call:
    op: str
    overload: str
    outcome: Outcome
    """Unless ``served``, stock ran: no kernel can, stock is faster, or PyTorch rejects the call."""
    backend: str | None = None
    kernel: str | None = None
    """The kernels that ran, joined by ``+``; ``none`` if there was nothing to launch."""
    reason: str | None = None
    verified: bool = False
    """The result was compared with the reference."""


@dataclass
class Log:
    calls: list[Call] = field(default_factory=list)


MAX_TALLIED = 2048

listeners: list[Callable[[Call], None]] = []
_tally_lock = fork_safe_lock()


def announce(call: Call) -> None:
    for listener in tuple(listeners):
        listener(call)


@contextlib.contextmanager
def _listening(listener: Callable[[Call], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        with watchers:
            yield
    finally:
        listeners.remove(listener)


@contextlib.contextmanager
def record() -> Iterator[Log]:
    """Collect the calls that reach gems, from all threads, in ``log.calls``."""
    log = Log()
    with _listening(lambda call: log.calls.append(call)):
        yield log


@contextlib.contextmanager
def tally() -> Iterator[Counter[Call]]:
    """Count equal calls, in bounded memory even if a plugin puts sizes in its reasons."""
    counts: Counter[Call] = Counter()

    def count(call: Call) -> None:
        with _tally_lock:
            if len(counts) >= MAX_TALLIED and call.reason and call not in counts:
                call = replace(call, reason="other reasons")
            counts[call] += 1

    with _listening(count):
        yield counts
