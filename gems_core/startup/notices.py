"""Messages for which there is no line of the user's to point at."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

from gems_core.errors import GemsWarning


def say(text: str) -> None:
    """One write to standard error, so that ranks do not interleave. It is safe in a signal handler."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each `GemsWarning` as the command's own message. Filters apply as ever."""
    usual = warnings.formatwarning

    def plain(message: Warning | str, category: type[Warning], *place: Any, **named: Any) -> str:
        if issubclass(category, GemsWarning):
            return f"gems: warning: {message}\n"
        return usual(message, category, *place, **named)

    vars(warnings)["formatwarning"] = plain
    try:
        yield
    finally:
        warnings.formatwarning = usual
