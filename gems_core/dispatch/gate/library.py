"""Building a shared library once for each machine, and loading only one that is whole and is this user's."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import itertools
import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from gems_core.files import make_private_folder
from gems_core.interrupts import raise_if_interrupt
from gems_core.runtime.progress import waiting

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_loads = itertools.count(1)


class BuildFailure(Exception):
    """Nothing remembers it on disk, so the next process tries again."""


def compiler() -> str:
    return os.environ.get("CXX", "").strip() or "c++"


def load(
    source: Path, compiler: str, cache: Path, with_torch: bool, options: Sequence[str] = ()
) -> ctypes.PyDLL:
    """The library built from `source` and the headers beside it.

    Its functions keep the interpreter's lock, so none can run while another closes a handle.
    """
    flags = [
        "-std=c++20",
        "-O2",
        "-DNDEBUG",
        "-fPIC",
        "-shared",
        *options,
        *(_torch_flags() if with_torch else []),
    ]
    # The compiler is not among these, so an image that was built with one runs without.
    stack = repr((flags, torch.__version__, torch.version.git_version, platform.machine())).encode()
    sources = map(Path.read_bytes, [source, *sorted(source.parent.glob("*.h"))])
    name = f"{source.stem}-{hashlib.sha256(b''.join([stack, *sources])).hexdigest()[:20]}.so"
    # The second serves where the cache is read-only, or another user's.
    paths = [cache / "gate" / name, Path(tempfile.gettempdir(), f"gems-{os.geteuid()}", name)]
    if library := next(filter(None, map(_load_if_trusted, paths)), None):
        return library
    content, fault = None, ""
    for path in paths:
        try:
            make_private_folder(path.parent)
            with _locked(path.parent):
                if library := _load_if_trusted(path):  # Another process has built it meanwhile.
                    return library
                content = content or _build(source, compiler, flags, announce=with_torch)
                _store(path, content)
                return _load(os.open(path, os.O_RDONLY), path)
        except OSError as error:
            raise_if_interrupt(error)
            fault = fault or f"it cannot be kept in {path.parent}: {error.strerror or error}"
    raise BuildFailure(fault)


def _torch_flags() -> list[str]:
    # In conda's builds this is a link to the environment's own folder, and the headers are beside that.
    root = (Path(torch.__file__).parent / "lib" / "libc10.so").resolve().parents[1]
    return [
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *("-isystem", str(root / "include"), "-L", str(root / "lib")),
        *("-Wl,--no-undefined", "-ltorch_cpu", "-lc10"),
    ]


def _build(source: Path, compiler: str, flags: list[str], announce: bool) -> bytes:
    try:
        words = shlex.split(compiler)
    except ValueError as error:
        raise BuildFailure(f"CXX is not a command: {error}") from None
    if not shutil.which(words[0]):
        raise BuildFailure(f"there is no C++ compiler {words[0]!r}; install one, or name it in CXX")
    if announce:
        print("gems: compiling its gate for this torch, which takes about 20 seconds once", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="gems-") as folder:
        built = Path(folder, "library.so")
        command = [*words, str(source), *flags, "-o", str(built)]
        with waiting(lambda: f"compiling {source.name}"):
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"the compiler ended with status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise BuildFailure(f"{source.name} failed to compile: {cause.strip():.400}")
        if not built.exists():
            raise BuildFailure(f"{words[0]!r} wrote no library")
        return built.read_bytes()


def _checksum(content: bytes, path: Path) -> bytes:
    """It ends the library's file, and covers the file's name too, so that no other library passes for it."""
    return hashlib.sha256(path.name.encode() + content).digest()


def _store(path: Path, content: bytes) -> None:
    """A new file replaces whatever is there, with none of its owner, mode or links."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o644)
            file.write(content + _checksum(content, path))
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _load_if_trusted(path: Path) -> ctypes.PyDLL | None:
    try:
        return _load(os.open(path, os.O_RDONLY | os.O_NONBLOCK), path)
    except OSError as error:
        raise_if_interrupt(error)
        return None


def _load(descriptor: int, path: Path) -> ctypes.PyDLL:
    """Check and load one open file, so that nobody can put another in its place in between."""
    try:
        status = os.fstat(descriptor)
        if (
            not stat.S_ISREG(status.st_mode)
            or status.st_uid not in (0, os.geteuid())
            or status.st_mode & 0o022
        ):
            raise OSError("another user could write the library")
        content = os.pread(descriptor, status.st_size, 0)
        if content[-_CHECKSUM_BYTES:] != _checksum(content[:-_CHECKSUM_BYTES], path):
            raise OSError("the library is damaged")
        # The loader knows a library by its path, so this one is one that no later library can have.
        return ctypes.PyDLL(f"/proc/self/fd/{'./' * next(_loads)}{descriptor}")
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The ranks of one job wait for one build. Where folders cannot be locked, each makes its own."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            raise_if_interrupt(error)
        yield
    finally:
        os.close(descriptor)
