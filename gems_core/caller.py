"""Finding the line of the program that made a call, to name it in a warning or an error."""

from __future__ import annotations

import inspect
import linecache
import warnings
from types import FrameType

from gems_core._compat.torch_private import running_backward_node
from gems_core.errors import GemsWarning

_LIBRARIES = ("gems_core", "torch", "contextlib")


def _caller() -> tuple[FrameType | None, int]:
    """The nearest frame outside gems and torch, and its ``stacklevel`` for the function that asks."""
    frame, level = inspect.currentframe(), 0
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return frame, level


def warn_at_caller(message: str) -> None:
    warnings.warn(message, GemsWarning, stacklevel=_caller()[1])


def location() -> str:
    frame, places = _caller()[0], []
    if frame:
        file, line = frame.f_code.co_filename, frame.f_lineno
        places.append(f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": "))
    # On a device, autograd runs in threads that have no Python frames.
    if node := running_backward_node():
        places.append(f"the backward pass, in {node}")
    return "; ".join(places) or "a thread with no Python caller"
