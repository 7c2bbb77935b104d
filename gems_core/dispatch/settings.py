"""The settings that say which calls gems takes, and what it does with them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from gems_core.backends.discovery import plugins
from gems_core.errors import ConfigError
from gems_core.variables import FALLBACKS, ROUTINGS, choice, did_you_mean, given, share, switch

Names = str | Iterable[str]


def gate_allowed() -> bool:
    return switch(None, "gate", default=True)


def operator_names(argument: Names | None, name: str) -> frozenset[str] | None:
    """The operators that a list or a text names, alone or by family; None if the setting is unset."""
    listed = argument is not None and not isinstance(argument, str)
    text, origin = given(",".join(map(str, argument or ())) if listed else argument, name)
    if text is None:
        return frozenset() if listed else None
    words = text.replace(",", " ").split()
    if name == "ops" and not words:
        raise ConfigError(f"{text!r} (from {origin}) names no operator; leave it out to take them all")
    operators, families = plugins().operators, plugins().families
    for word in words:
        if word not in operators and word not in families:
            raise ConfigError(
                f"unknown operator {word!r} (from {origin}); {did_you_mean(word, [*operators, *families])}"
                f"docs/operators.md lists them, and their families are {', '.join(families)}"
            )
    members = (member for word in words for member in families.get(word, ()))
    return frozenset((*members, *filter(operators.__contains__, words)))


@dataclass(frozen=True)
class Policy:
    """Which calls are taken, and what happens to those that no kernel serves."""

    operators: frozenset[str]
    fallback: str
    routing: str | None
    """None leaves it to the backend: ``always`` when simulated and ``fastest`` otherwise."""
    verify: float
    """The share of served calls that are compared with the reference."""
    check_indices: bool | None
    """None checks the served calls of a device that has no reliable assert."""
    gated: bool
    """A compiled gate may take the calls that need no Python."""


@functools.lru_cache(maxsize=64)
def _interned(names: frozenset[str]) -> frozenset[str]:
    """Each call of a fused part looks its traces up by these, which is quick only for the same object."""
    return names


def read_policy(
    ops: Names | None = None,
    exclude: Names | None = None,
    fallback: str | None = None,
    routing: str | None = None,
    verify: bool | float | None = None,
    check_indices: bool | None = None,
) -> Policy:
    chosen = operator_names(ops, "ops")
    allowed = frozenset(plugins().operators if chosen is None else chosen)
    return Policy(
        operators=_interned(allowed - (operator_names(exclude, "exclude") or set())),
        fallback=choice(fallback, "fallback", FALLBACKS) or "allow",
        routing=choice(routing, "routing", ROUTINGS),
        verify=share(verify, "verify"),
        check_indices=_switch_or_none(check_indices, "check_indices"),
        gated=gate_allowed(),
    )


def _switch_or_none(argument: bool | None, name: str) -> bool | None:
    return switch(argument, name) if given(argument, name)[0] else None
