import errno
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import gems_core as gems
from gems_core.cli.app import app

ROOT = Path(__file__).parents[2]


@pytest.fixture
def new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: CliRunner().invoke(app, ["new", name], catch_exceptions=False).stdout


@pytest.mark.parametrize("typed", ["acme_x1", " Acme_X1 ", "gems-acme_x1", "gems_acme_x1"])
def test_the_name_is_taken_as_people_type_it(new, tmp_path, typed):
    assert "gems check --backend acme_x1 --simulate" in new(typed)
    project = (tmp_path / "gems_acme_x1/pyproject.toml").read_text()
    assert 'name = "gems-acme-x1"' in project and 'acme_x1 = "gems_acme_x1"' in project
    assert (tmp_path / "gems_acme_x1/src/gems_acme_x1/py.typed").exists()
    assert (tmp_path / "gems_acme_x1/tests/test_gems_acme_x1.py").exists()


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        *(
            (name, "start with a letter")
            for name in ("", "3d", "my-chip", "a b", "../up", 'a"b', "acme_", "é")
        ),
        *((name, "reserves") for name in ("auto", "Interpreter", "gems-core")),
        *((name, "gems-cuda is installed") for name in ("cuda", " Gems-CUDA")),
        ("swiglu", "gems-swiglu is installed"),
        ("a" * 41, "40 characters at most"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(new, tmp_path, typed, cause):
    with pytest.raises(gems.ConfigError, match=cause):
        new(typed)
    assert not list(tmp_path.iterdir())


def test_an_existing_folder_is_left_as_it_is(new, tmp_path):
    new("acme")
    readme = tmp_path / "gems_acme/README.md"
    readme.write_text("mine")
    with pytest.raises(gems.ConfigError, match="gems_acme exists already"):
        new("acme")
    assert readme.read_text() == "mine"


def test_a_failed_write_leaves_no_part_of_a_plugin(new, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(gems.ConfigError, match="No space left"):
        new("acme")
    assert not list(tmp_path.iterdir())


def test_the_scaffolds_probe_finds_the_device_without_starting_it(new, tmp_path, monkeypatch):
    new("acme")
    source = tmp_path / "gems_acme/src/gems_acme/hardware.py"
    assert "torch finds no acme device" in runpy.run_path(source)["probe"]().reason
    monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: SimpleNamespace(type="acme"))
    monkeypatch.setattr(torch, "get_device_module", lambda device: pytest.fail("the probe asked the device"))
    assert runpy.run_path(source)["probe"]() is None
    source.write_text(source.read_text().replace("= ()", '= ("acme0",)'))
    probe = runpy.run_path(source)["probe"]
    assert "acme0 does not exist" in probe().reason
    (tmp_path / "acme0").touch()
    assert probe() is None


# The order of its imports depends on the plugin's name.
@pytest.mark.parametrize("command", [["check", "--ignore", "I001"], ["format", "--check"]])
def test_the_scaffold_is_clean_under_ruff(new, command):
    pytest.importorskip("ruff")
    new("acme")
    ruff = [sys.executable, "-m", "ruff", *command, "--no-cache", "--config", ROOT / "pyproject.toml"]
    ran = subprocess.run([*ruff, "gems_acme"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout
