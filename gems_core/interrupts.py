"""Telling an exception that a signal handler raised from a failure of the code that it interrupted."""

from __future__ import annotations

import signal
import traceback
from types import FrameType


def raise_if_interrupt(error: BaseException) -> None:
    """Call it before working around `error`. A compiler may have wrapped the exception."""
    cause: BaseException | None = error
    seen = set()
    while cause is not None and id(cause) not in seen:
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        if any(map(_is_handler, frames[1:], frames)):
            raise cause
        seen.add(id(cause))
        # An exception that was being handled before the work began is not this one's cause.
        inner = cause.__cause__ or cause.__context__
        cause = inner if inner and _caught_within(inner, frames) else None


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts. One that deletes the argument is still installed."""
    given = (
        item for value in frame.f_locals.values() for item in (value if type(value) is tuple else [value])
    )
    installed = (getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals())
    return any(item is caller for item in given) or any(code is frame.f_code for code in installed)


def _caught_within(error: BaseException, frames: list[FrameType]) -> bool:
    return error.__traceback__ is not None and error.__traceback__.tb_frame in frames
