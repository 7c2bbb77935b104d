"""Stored files: no reader ever sees a part of one, and each names its format and version."""

import contextlib
import itertools
import json
import os
import stat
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


def make_private_folder(path: Path) -> None:
    """Make `path` and its missing parents so that only this user can write to them, whatever the umask."""
    for folder in reversed([path, *itertools.takewhile(lambda parent: not parent.exists(), path.parents)]):
        folder.mkdir(mode=0o755, exist_ok=True)


def _behind_links(path: Path) -> Path:
    return Path(os.path.realpath(path)) if os.path.islink(path) else path


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A file that exists keeps its mode, owner and symlinks. A new one gets `mode`, less the umask."""
    target = _behind_links(path)
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        require_writable(path)
        old = target.stat() if target.exists() else None
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else mode), "wb") as file:
            file.write(content)
        if old:
            for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                with contextlib.suppress(OSError):  # Only root may give a file away.
                    os.chown(draft, *owner)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(target)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def require_writable(path: Path) -> None:
    """Refuse, before minutes of work, a file that could not be written."""
    target = _behind_links(path)
    if os.path.lexists(target) and not target.is_file():
        raise ConfigError(f"cannot write {path}: it is not a regular file")
    if not os.path.isdir(target.parent):
        raise ConfigError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise ConfigError(f"cannot write {path}: its folder is read-only")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes and threads out while this one reads `path` and writes it back."""
    from filelock import FileLock  # It imports asyncio, which a program that only reads never needs.

    target = _behind_links(path)
    try:
        with FileLock(target.with_name(f".{target.name}.lock"), timeout=_LOCK_WAIT_S):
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


def is_blank(path: Path) -> bool:
    """Whether there is nothing to lose at `path`, as after ``mktemp`` or ``echo >``."""
    try:
        return not path.read_bytes().strip()
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def update_versioned(path: Path, kind: str, version: int, fields: dict[str, Any]) -> None:
    """Set `fields` in a `read_versioned` file and keep its others. The caller must hold `locked(path)`."""
    stored = {} if is_blank(path) else read_versioned(path, kind, version, dict)
    data = {"format": kind, "version": version, **stored, **fields}
    write_atomically(path, json.dumps(data, indent=1, sort_keys=True).encode() + b"\n", mode=0o644)
