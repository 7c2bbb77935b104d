"""Tuning tables: their format, where they are kept, and which entries are in force for a device."""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gems_core.backends.discovery import plugins
from gems_core.caller import warn_at_caller
from gems_core.errors import ConfigError
from gems_core.files import cache_folder, locked, read_versioned, update_versioned
from gems_core.plugin import Backend

T = TypeVar("T")

FORMAT = "gems-tuning"
VERSION = 1
SETTING_TYPES = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Table:
    configs: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """By size class, then by the kernel that the planners choose by default. Empty keeps the defaults."""
    stock_wins: dict[str, dict[str, bool]] = field(default_factory=dict)
    """By the size class of a call's last problem, then by operator."""
    stock_wins_below: dict[str, int] = field(default_factory=dict)
    """As `Backend.stock_wins_below`."""

    def __or__(self, other: Table) -> Table:
        """The entries of both, and `other`'s where both have one."""
        return Table(
            _united(self.configs, other.configs),
            _united(self.stock_wins, other.stock_wins),
            self.stock_wins_below | other.stock_wins_below,
        )


def _united(first: dict[str, dict[str, T]], second: dict[str, dict[str, T]]) -> dict[str, dict[str, T]]:
    return {key: first.get(key, {}) | second.get(key, {}) for key in first | second}


def user_folder(backend: Backend) -> Path:
    return cache_folder() / "tuning" / backend.name


def folders(backend: Backend) -> list[Path]:
    """Those that exist, with the one that takes precedence last."""
    return [Path(path) for path in (backend.tables, user_folder(backend)) if path and os.path.isdir(path)]


def file_name(device: str) -> str:
    return "-".join(re.findall(r"\w+", device.lower())) + ".json"


def in_force(backend: Backend, device: str) -> Table:
    """The plugin's entries for `device`, under the user's."""
    table = Table()
    for path in (folder / file_name(device) for folder in folders(backend)):
        if stamp := _file_stamp(path):
            table |= _read_or_warn(path, device, stamp, shipped=path.parent != user_folder(backend))
    return table


def thresholded(backend: Backend) -> set[str]:
    """The operators and families that have a threshold in the table of any device."""
    paths = (path for folder in folders(backend) for path in folder.glob("*.json"))
    return {name for path in paths for name in _thresholded(path, _file_stamp(path))}


@functools.lru_cache(maxsize=64)
def _thresholded(path: Path, stamp: tuple[int, ...]) -> list[str]:
    try:
        return read_versioned(path, FORMAT, VERSION, lambda data: [*_by_operator(data["stock_wins_below"])])
    except ConfigError:
        return []  # `in_force` warns of it, if it is this device's.


def _file_stamp(path: Path) -> tuple[int, ...]:
    """What changes when the file does; empty if there is none."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size


@functools.lru_cache(maxsize=64)
def _read_or_warn(path: Path, device: str, stamp: tuple[int, ...], shipped: bool) -> Table:
    try:
        table = read(path, device)
    except ConfigError as error:
        warn_at_caller(f"{error}; gems runs without it")
        return Table()
    if unknown := ", ".join(_unknown_operators(table, shipped)):
        message = f"{path} names operators that are misspelt or not installed: {unknown}; gems uses the rest"
        warn_at_caller(message)
    return table


def _unknown_operators(table: Table, shipped: bool) -> Iterator[str]:
    """A plugin's table may cover other plugins' operators, so there only a near miss counts."""
    known = [*plugins().operators, *plugins().families]
    named = (table.stock_wins_below.keys() - {"*"}).union(*table.stock_wins.values())
    for name in sorted(named.difference(known)):
        if near := difflib.get_close_matches(name, known, n=1, cutoff=0.75):
            yield f"{name!r} (did you mean {near[0]!r}?)"
        elif not shipped:
            yield repr(name)


def read(path: Path, device: str) -> Table:
    """The table in `path`, which is empty if there is no such file."""

    def parse(data: dict[str, Any]) -> Table:
        if data["device"] != device:
            raise ValueError(f"it is for the device {data['device']!r}, not {device!r}")
        _require_nested("configs", data["configs"], 3, SETTING_TYPES)
        _require_nested("stock_wins", data["stock_wins"], 2, (bool,))
        _require_nested("stock_wins_below", data["stock_wins_below"], 1, (int, float))
        sizes = {name: _whole(name, size) for name, size in data["stock_wins_below"].items()}
        stock_wins = {kind: _by_operator(entries) for kind, entries in data["stock_wins"].items()}
        return Table(data["configs"], stock_wins, _by_operator(sizes))

    return read_versioned(path, FORMAT, VERSION, parse) if os.path.exists(path) else Table()


def _whole(name: str, size: float) -> int:
    """JSON has one kind of number, so a tool may well write 65536 as 65536.0."""
    if size % 1:
        raise ValueError(f"{name!r} cannot be {size!r}, which is not a whole number")
    return int(size)


def _by_operator(entries: dict[str, T]) -> dict[str, T]:
    return {name.strip().lower(): value for name, value in entries.items()}


def _require_nested(name: str, value: object, depth: int, leaves: tuple[type, ...]) -> None:
    if depth and isinstance(value, dict):
        for key, item in value.items():
            _require_nested(key, item, depth - 1, leaves)
    elif depth or type(value) not in leaves:
        raise ValueError(f"{name!r} cannot be {value!r:.40}")


def add(path: Path, device: str, entries: Table) -> None:
    """Put `entries` in the table in `path`. A file that cannot be read is refused and left as it is."""
    with locked(path):
        update_versioned(path, FORMAT, VERSION, {"device": device, **asdict(read(path, device) | entries)})
