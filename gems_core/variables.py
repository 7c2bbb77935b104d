"""Reading a setting from its argument, or else from its ``GEMS_*`` variable."""

from __future__ import annotations

import contextlib
import difflib
import os
from collections.abc import Iterable, Iterator

from gems_core.errors import ConfigError

FALLBACKS = ("allow", "warn", "error")
ROUTINGS = ("fastest", "always")

_SWITCH = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


def given(argument: object, name: str) -> tuple[str | None, str]:
    """A setting in lower case, or None if it is unset or blank, and where it came from."""
    variable = f"GEMS_{name.upper()}"
    value, origin = (os.environ.get(variable, ""), variable) if argument is None else (argument, name)
    return str(value).strip().lower() or None, origin


def one_of(value: str, valid: Iterable[str], what: str, origin: str) -> str:
    valid = list(valid)
    if value not in valid:
        raise ConfigError(f"unknown {what} {value!r} (from {origin}); choose from: {', '.join(valid)}")
    return value


def did_you_mean(value: str, valid: Iterable[str]) -> str:
    """For an error, where the valid names are too many to list. Empty if none is close."""
    near = difflib.get_close_matches(value, list(valid))
    return f"did you mean {' or '.join(map(repr, near))}? " if near else ""


def choice(argument: str | None, name: str, valid: Iterable[str]) -> str | None:
    value, origin = given(argument, name)
    return None if value is None else one_of(value, valid, name, origin)


def switch(argument: bool | None, name: str, default: bool = False) -> bool:
    value, origin = given(argument, name)
    return default if value is None else _SWITCH[one_of(value, _SWITCH, f"{name} setting", origin)]


def enables_itself() -> bool:
    """Whether the variables turn gems on in a program that never mentions it."""
    return switch(None, "enable", default=switch(None, "fuse"))


def forget_enabling() -> None:
    """For a process that enables gems by itself, and for its children."""
    for name in ("GEMS_ENABLE", "GEMS_FUSE"):
        os.environ.pop(name, None)


def report_format() -> str | None:
    """``table``, ``json``, or None for no report."""
    value = choice(None, "report", [*_SWITCH, "json"]) or "off"
    return "json" if value == "json" else "table" if _SWITCH[value] else None


def share(argument: bool | float | None, name: str) -> float:
    """A switch, or a fraction such as ``0.01`` or ``1%``."""
    value, origin = given(argument, name)
    if value is None or value in _SWITCH:
        return float(_SWITCH[value or "off"])
    with contextlib.suppress(ValueError):
        fraction = float(value.removesuffix("%")) / (100 if value.endswith("%") else 1)
        if 0 <= fraction <= 1:
            return fraction
    raise ConfigError(
        f"unknown {name} setting {value!r} (from {origin}); give on, off or a share from 0 to 1, such as 0.01"
    )


@contextlib.contextmanager
def with_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for one block."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
