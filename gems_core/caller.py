"""Finding the line of the program that made a call."""

from __future__ import annotations

import inspect
import linecache
from types import FrameType

from gems_core._compat.torch_private import running_backward_node

_LIBRARIES = ("gems_core", "torch", "contextlib")


def caller() -> tuple[FrameType | None, int]:
    """The nearest frame outside gems and torch, and its level as ``warnings.warn`` counts from the asker."""
    frame, level = inspect.currentframe(), 0
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return frame, level


def location() -> str:
    frame, places = caller()[0], []
    if frame:
        file, line = frame.f_code.co_filename, frame.f_lineno
        places.append(f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": "))
    # On a device, autograd runs in threads that have no Python frames.
    if node := running_backward_node():
        places.append(f"the backward pass, in {node}")
    return "; ".join(places) or "a thread with no Python caller"
