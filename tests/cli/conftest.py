import os
import subprocess
import sys
from typing import NamedTuple

import pytest


class Ended(NamedTuple):
    status: int
    output: str
    errors: str


@pytest.fixture
def write(tmp_path):
    def write(name, text, executable=False):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if executable else 0o644)
        return path

    return write


@pytest.fixture
def python(tmp_path):
    """Runs Python in the test's folder. Its `bin` comes first on the PATH, and its `site` on Python's."""
    (tmp_path / "tmp").mkdir()
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("GEMS_", "PYTHONUNBUF"))
    }
    for name, folder in {"PATH": "bin", "PYTHONPATH": "site"}.items():
        environment[name] = os.pathsep.join(filter(None, [str(tmp_path / folder), os.environ.get(name)]))
    environment |= {"GEMS_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "tmp")}

    def run(*arguments, typed="typed", **variables):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=environment | variables,
            input=typed,
            capture_output=True,
            text=True,
            timeout=180,
        )
        return Ended(done.returncode, done.stdout, done.stderr)

    yield run
    assert not list(tmp_path.glob("tmp/gems-run-*"))


@pytest.fixture
def gems_run(python):
    return lambda *arguments, **named: python("-m", "gems_core", "run", *arguments, **named)


@pytest.fixture
def quick_torch(write):
    """A stand-in that ends its import as torch 2.13 does. `gems.enable` only prints what is imported."""
    source = """
import os, sys
import gems_core

finished = []
gems_core.enable = lambda: print("enabled after", *finished)
if os.getenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
    from importlib.metadata import entry_points
    for entry in sorted(entry_points(group="torch.backends"), key=lambda entry: entry.name):
        if entry.name in ("gems", "vendor"):
            entry.load()()
import torch._native
if os.environ.pop("FAIL_ONCE", None):
    raise ImportError("no library")
finished.append("torch")
"""
    write("site/torch/__init__.py", source)
    write("site/torch/_native.py", "")
