"""Reading the program on the command line of ``gems run``, as ``python`` or else a shell would."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Sequence

from gems_core.errors import ConfigError

_LONG_OPTION = "--check-hash-based-pycs"

# In a group of Python's flags, such as -uWerror, the first that takes a value has the rest of the word.
_FLAGS = re.compile(r"-([^-cmWX]*)(?:([cmWX])(.*))?", re.DOTALL)
_PYTHON = re.compile(r"(python|pypy)[\d.]*[td]?")


def take_flags(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Python's flags at the start of `words`, one to a word, and the rest, from -c, -m or the script on."""
    flags: list[str] = []
    rest = list(words)
    while rest and rest[0] != "-":
        if rest[0] == _LONG_OPTION:
            flags, rest = flags + rest[:2], rest[2:]
            continue
        if not (match := _FLAGS.fullmatch(rest[0])):
            break
        plain, valued, value = match.groups()
        flags += [f"-{letter}" for letter in plain]
        rest[:1] = [f"-{valued}", *filter(None, [value])] if valued else []
        if valued in ("c", "m"):
            break
        if valued:
            flags, rest = flags + rest[:2], rest[2:]
    return flags, rest


def command_for(words: Sequence[str]) -> list[str]:
    """The command line to execute. It starts with this Python, unless `words` name another program."""
    flags, rest = take_flags(words)
    if not flags and not rest[0].startswith("-") and not _is_script(rest[0]):
        found = os.path.abspath(rest[0]) if _is_program(rest[0]) else shutil.which(rest[0])
        if found is None:
            raise ConfigError(f"there is no script {rest[0]!r}, and no such command on the PATH")
        return [found, *rest[1:]]
    # torchrun starts its ranks with `python -u -m gems_core`.
    own_flags, own_rest = take_flags(sys.orig_argv[1:])
    return [sys.executable, *(own_flags if own_rest[:1] == ["-m"] else ()), *words]


def python_flags(command: Sequence[str]) -> list[str] | None:
    """The flags of the Python that `command` starts with, or None if it is another kind of program."""
    words = list(command)
    if (start := _start_of(command[0])).startswith(b"#!"):
        words = [*start[2:].partition(b"\n")[0].decode(errors="replace").split(), *words]
    for position, word in enumerate(words[:2]):  # The first may be env.
        if word == sys.executable or _PYTHON.fullmatch(os.path.basename(word)):
            return take_flags(words[position + 1 :])[0]
    return None


def _is_script(name: str) -> bool:
    if os.path.isdir(name):  # A folder named python or accelerate must not hide the command.
        return os.path.exists(os.path.join(name, "__main__.py")) or not shutil.which(name)
    # A script may also lie inside an archive.
    return (os.path.exists(name) or os.path.isfile(os.path.dirname(name))) and not _is_program(name)


def _is_program(name: str) -> bool:
    executable = os.access(name, os.X_OK) and not os.path.splitext(name)[1].startswith(".py")
    return executable and _start_of(name).startswith((b"#!", b"\x7fELF"))


def _start_of(name: str) -> bytes:
    if os.path.isfile(name):  # Reading a pipe would use it up.
        with contextlib.suppress(OSError), open(name, "rb") as file:
            return file.read(256)
    return b""
