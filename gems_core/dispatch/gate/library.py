"""The gate's shared library: built once for each torch, in the background, and loaded when it is there."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from gems_core.dispatch.settings import gate_allowed
from gems_core.files import cache_folder

_HERE = Path(__file__).parent
_POINTER, _TEXT = ctypes.c_void_p, ctypes.c_char_p
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "gems_open": (_POINTER, [_TEXT, _TEXT, _TEXT, _TEXT, _POINTER]),
    "gems_register": (None, [_POINTER]),
    "gems_close": (None, [_POINTER]),
    "gems_pass_below": (None, [_POINTER, ctypes.c_int64]),
    "gems_learn": (None, [_POINTER, _POINTER]),
    "gems_forget": (None, [_POINTER]),
}


class Library:
    def __init__(self, folder: Path, compiler: str) -> None:
        self._command = _command(compiler)
        sources = sorted([*_HERE.glob("*.cpp"), *_HERE.glob("*.h")])
        inputs = repr((self._command, torch.__version__, torch.version.git_version, platform.machine()))
        digest = hashlib.sha256(b"".join([inputs.encode(), *map(Path.read_bytes, sources)])).hexdigest()
        self.path = folder / f"{digest[:20]}.so"
        self._log = self.path.with_suffix(".log")
        self._started = False
        self.loaded: Any = None
        self.fault: str | None = None

    def look(self) -> Any:
        """The library if it is built. It does not wait, and `fault` says if there is nothing to wait for."""
        if self.loaded is None and self.fault is None:
            try:
                if self.path.exists():
                    self.loaded = _load(self.path)
                elif self._log.exists():
                    self.fault = f"it failed to compile; see {self._log}, and delete that to try again"
            except OSError as error:
                self.fault = str(error)
        return self.loaded

    def start(self) -> None:
        """Begin a build that outlives this process, unless there is no need."""
        if self.look() is None and self.fault is None and not self._started:
            self._started = True
            self._build("detach")

    def wait(self) -> Any:
        """`look`, once any build has ended."""
        if self.look() is None and self.fault is None:
            self._build("wait")
        return self.look()

    def _build(self, mode: str) -> None:
        if not shutil.which(self._command[0]):
            self.fault = f"there is no C++ compiler {self._command[0]!r}; install one, or name it in CXX"
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.with_suffix(".lock").touch()
            script = [sys.executable, "-I", "-S", str(_HERE / "build.py"), mode, str(self.path)]
            silent = subprocess.DEVNULL
            subprocess.run(script + self._command, stdin=silent, stdout=silent, stderr=silent, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.fault = f"it cannot be built: {error}"


def current() -> Library:
    return _library(cache_folder() / "gate", os.environ.get("CXX", "").strip() or "c++")


_library = functools.cache(Library)


def absence() -> str | None:
    """Why there will be no gate, after waiting for its build; None if it is ready."""
    if not gate_allowed():
        return "GEMS_GATE turns it off"
    current().wait()
    return current().fault


def _command(compiler: str) -> list[str]:
    # In conda's builds this is a link to the environment's own folder, and the headers are beside that.
    root = (Path(torch.__file__).parent / "lib" / "libc10.so").resolve().parents[1]
    return [
        *compiler.split(),
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-Wl,--no-undefined"),
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *("-isystem", str(root / "include"), str(_HERE / "gate.cpp")),
        *("-L", str(root / "lib"), "-ltorch_cpu", "-lc10"),
    ]


def _load(path: Path) -> ctypes.CDLL:
    # Its functions keep the interpreter's lock, so none can run while another closes the handle.
    library = ctypes.PyDLL(str(path))
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
