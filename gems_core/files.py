"""Stored files: no reader ever sees a part of one, and each names its format and version."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from gems_core.errors import ConfigError

T = TypeVar("T")

_LOCK_WAIT_S = 60


def cache_folder() -> Path:
    cache = os.environ.get("GEMS_CACHE_DIR", "").strip() or platformdirs.user_cache_dir("gems")
    return Path(os.path.expanduser(cache))


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error


def require_writable(path: Path) -> None:
    """Refuse, before minutes of work, a file that could not be written."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise ConfigError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise ConfigError(f"cannot write {path}: its folder is read-only")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes and threads out while this one reads `path` and writes it back."""
    from filelock import FileLock  # It imports asyncio, which a program that only reads never needs.

    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_WAIT_S):
            yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror or error}") from error


def read_versioned(path: Path, kind: str, version: int, parse: Callable[[dict[str, Any]], T]) -> T:
    """What `parse` makes of the other fields of a JSON file whose format is `kind`, at `version`."""
    try:
        if not (content := path.read_bytes()).strip():
            raise ValueError("it is empty")
        data = json.loads(content)
        if not isinstance(data, dict) or data.pop("format", None) != kind:
            raise ValueError(f"its format is not {kind!r}")
        if (found := data.pop("version")) != version:
            raise ValueError(f"its format is version {found!r}, and this gems reads version {version}")
        return parse(data)
    except KeyError as error:
        raise ConfigError(f"cannot read {path}: it has no {error}") from error
    except json.JSONDecodeError as error:
        raise ConfigError(f"cannot read {path}: it is not valid JSON ({error})") from error
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (TypeError, AttributeError) as error:
        raise ConfigError(f"cannot read {path}: it is damaged ({error})") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
