"""Building and loading the gate's libraries, and doing without them."""

import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gems_core as gems
from gems_core.backends.target import resolve
from gems_core.dispatch import gate
from gems_core.dispatch.gate import library

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    gate._warn_of_no_gate.cache_clear()


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        (" no-such-compiler ", "no C++ compiler 'no-such-compiler'"),
        ("false", "failed to compile: the compiler ended with status 1"),
        ("'unclosed", "CXX"),
        ("true", "wrote no library"),
    ],
)
def test_without_it_python_serves_and_one_warning_names_the_cause(
    compiler, cause, acme, x, tmp_path, monkeypatch
):
    monkeypatch.setenv("GEMS_GATE", "1")
    monkeypatch.setenv("GEMS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    expected = x.flip(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with gems.use("acme"):
                assert torch.equal(x.flip(0), expected)
    assert len(acme.launched) == 2
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert cause in gate.unavailable_reason(resolve("acme"))


def test_turning_it_off_is_no_cause_for_a_warning(acme, monkeypatch):
    monkeypatch.setenv("GEMS_GATE", " Off ")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gems.enable("acme")
    assert gate.unavailable_reason(resolve("acme")) == "GEMS_GATE turns it off"


class Project:
    """A library of one function, and a compiler that counts its runs and is killed while `killed` exists."""

    def __init__(self, folder):
        self.source, self.cache, self.killed = (
            folder / "source" / "answer.cpp",
            folder / "cache",
            folder / "killed",
        )
        self._runs, self.compiler = folder / "runs", folder / "compiler"
        self.source.parent.mkdir()
        self.source.write_text('extern "C" int answer() { return 42; }')
        self.compiler.write_text(
            f'#!/bin/sh\necho >> {self._runs}\n[ -e {self.killed} ] && kill -9 $$\nexec c++ "$@"\n'
        )
        self.compiler.chmod(0o755)

    def answer(self):
        return library.load(self.source, str(self.compiler), self.cache, with_torch=False).answer()

    @property
    def builds(self):
        return len(self._runs.read_text())

    @property
    def path(self):
        (path,) = self.cache.glob("gate/*.so")
        return path


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_one_build_serves_all_who_ask_and_later_ones_need_no_compiler(project):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: project.answer(), range(4))) == [42] * 4
    project.compiler.unlink()
    assert (project.answer(), project.builds) == (42, 1)


def test_two_libraries_are_not_taken_for_each_other(project):
    assert project.answer() == 42
    project.source.write_text('extern "C" int answer() { return 43; }')
    assert project.answer() == 43


@pytest.mark.parametrize("damage", ["cut short", "empty", "one bit", "a named pipe"])
def test_a_damaged_library_is_built_again(damage, project):
    project.answer()
    path = project.path
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()
    if damage == "a named pipe":
        os.mkfifo(path)
    else:
        path.write_bytes({"cut short": content[:4096], "empty": b"", "one bit": content}[damage])
    assert (project.answer(), project.answer(), project.builds) == (42, 42, 2)


@pytest.mark.parametrize(
    ("mode", "owner"), [(0o666, -1), (0o664, -1), pytest.param(0o644, 54321, marks=as_root)]
)
def test_a_library_that_another_user_could_write_is_never_loaded(mode, owner, project):
    project.answer()
    project.path.chmod(mode)
    os.chown(project.path, owner, -1)
    assert (project.answer(), project.builds) == (42, 2)
    assert (project.path.stat().st_mode & 0o777, project.path.stat().st_uid) == (0o644, os.geteuid())


def test_nothing_it_makes_is_writable_by_others_under_any_umask(project):
    before = os.umask(0)
    try:
        project.answer()
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o022 for path in (project.cache, *project.cache.rglob("*"))] == [0] * 3


def test_a_failed_build_is_tried_again(project):
    project.killed.touch()
    with pytest.raises(library.BuildFailure, match="status -9"):
        project.answer()
    project.killed.unlink()
    assert project.answer() == 42


def test_a_cache_that_cannot_be_written_gives_way_to_the_temporary_folder(project):
    project.cache.write_text("not a folder")
    assert (project.answer(), project.answer(), project.builds) == (42, 42, 1)


BUSY_THREAD = """
import asyncio, threading, torch, gems_core as gems
from dataclasses import replace
from gems_core.backends import discovery, interpreter
from gems_core.plugin import hookimpl

class Acme:
    GEMS_API = ">=1,<2"
    @hookimpl
    def gems_backend(self):
        return replace(interpreter.BACKEND, name="acme")

discovery.plugins().add(Acme(), "acme", "gems-acme", "1")
threading.Thread(target=asyncio.new_event_loop().run_forever, daemon=True).start()
gems.enable("acme")
print([line for line in torch._C._dispatch_dump("aten::flip").splitlines() if line.startswith("CPU:")])
"""


def test_a_program_has_the_gate_as_soon_as_it_is_enabled_whatever_its_threads_do(built):
    done = subprocess.run([sys.executable, "-c", BUSY_THREAD], capture_output=True, text=True)
    assert done.returncode == 0 and "gems' gate" in done.stdout, done.stderr
    assert len(done.stderr.splitlines()) <= 1


IDLE_LOOP = """
import asyncio, sys, threading, torch, gems_core as gems
from gems_core.dispatch import overrides

def note(frame, event, argument):
    if event == "call" and frame.f_code is overrides._Override._kernel.__code__:
        print("Python")

threading.Thread(target=asyncio.new_event_loop().run_forever, daemon=True).start()
x = torch.arange(2**24, dtype=torch.int32).view(4096, 4096)
expected, x = x.flip(0), x.cuda()
gems.enable("cuda", routing="always")
x.flip(0)
sys.setprofile(note)
result = x.flip(0)
print("recording")
with gems.record() as log:
    x.flip(0)
sys.setprofile(None)
print(log.calls[0].outcome, torch.equal(result.cpu(), expected))
"""


@pytest.mark.gpu
def test_a_gpus_first_run_launches_from_the_gate_beside_an_idle_event_loop(tmp_path):
    empty = {"GEMS_GATE": "1", "GEMS_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "tmp")}
    done = subprocess.run(
        [sys.executable, "-c", IDLE_LOOP], env=os.environ | empty, capture_output=True, text=True, timeout=300
    )
    assert "compiling its gate" in done.stderr
    # A recorded call does enter Python, which shows that `note` would have seen the other.
    assert done.stdout.split() == ["recording", "Python", "served", "True"], done.stderr
