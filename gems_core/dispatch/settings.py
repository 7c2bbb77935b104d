"""Arguments and their environment variables, read and checked."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass

from gems_core.dispatch.discovery import plugins
from gems_core.errors import ConfigError

Names = str | Iterable[str]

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


def choice(argument: str | None, name: str, valid: Iterable[str]) -> str | None:
    value, origin = given(argument, name)
    return None if value is None else one_of(value, valid, name, origin)


def switch(argument: bool | None, name: str, default: bool = False) -> bool:
    value, origin = given(argument, name)
    return default if value is None else _SWITCH[one_of(value, _SWITCH, f"{name} setting", origin)]


def gate_allowed() -> bool:
    return switch(None, "gate", default=True)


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


def operator_names(argument: Names | None, name: str) -> frozenset[str] | None:
    """The operators in a list, or in text separated by commas or spaces; None if the setting is unset."""
    listed = argument is not None and not isinstance(argument, str)
    text, origin = given(",".join(map(str, argument or ())) if listed else argument, name)
    if text is None:
        return frozenset() if listed else None
    words = text.replace(",", " ").split()
    if name == "ops" and not words:
        raise ConfigError(f"{text!r} (from {origin}) names no operator; leave it out to take them all")
    return frozenset(one_of(word, sorted(plugins().operators), "operator", origin) for word in words)


@dataclass(frozen=True)
class Policy:
    """Which calls are taken, and what happens to those that no kernel serves."""

    operators: frozenset[str]
    fallback: str
    routing: str | None
    """None leaves it to the backend: ``always`` when simulated and ``fastest`` otherwise."""
    verify: float
    """The share of served calls that are compared with the reference."""
    check_indices: bool
    gated: bool
    """A compiled gate may take the calls that need no Python."""


def read_policy(
    ops: Names | None = None,
    exclude: Names | None = None,
    fallback: str | None = None,
    routing: str | None = None,
    verify: bool | float | None = None,
    check_indices: bool | None = None,
) -> Policy:
    chosen = operator_names(ops, "ops")
    return Policy(
        operators=frozenset(plugins().operators if chosen is None else chosen)
        - (operator_names(exclude, "exclude") or set()),
        fallback=choice(fallback, "fallback", FALLBACKS) or "allow",
        routing=choice(routing, "routing", ROUTINGS),
        verify=share(verify, "verify"),
        check_indices=switch(check_indices, "check_indices"),
        gated=gate_allowed(),
    )
