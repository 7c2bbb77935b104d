"""gems as others get it: built, and installed in an environment that cannot see this checkout."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import importlib_metadata
import pytest
import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PLUGINS = [
    path.parent.relative_to(ROOT)
    for pattern in ("gems_*/pyproject.toml", "plugins/*/pyproject.toml")
    for path in sorted(ROOT.glob(pattern))
]
GUIDE = (ROOT / "docs/write-a-plugin.md").read_text()
# The interpreter's tests give the portable kernels the rest of ``--quick``, which takes minutes.
EACH_OPERATOR_ONCE = " --only '*/dtype/float32' --only '*/dtype/int32' --only '*/dtype/bool*' --only 'roll/*'"
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A copy to build in, since building leaves files behind."""
    copy = tmp_path_factory.mktemp("sources")
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    for folder in ("gems_core", *PLUGINS):
        shutil.copytree(ROOT / folder, copy / folder, ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def dist(sources, tmp_path_factory):
    """Every distribution's sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    for project in (".", *PLUGINS):
        command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, sources / project]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert built.returncode == 0, built.stdout + built.stderr
    return folder


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Links to everything that is installed here but gems, so that torch need not be fetched again."""
    folder = tmp_path_factory.mktemp("libraries")
    found = [each for each in importlib.metadata.distributions() if not each.name.startswith("gems")]
    for site in dict.fromkeys(Path(each.locate_file("")) for each in found):
        for path in site.iterdir():
            if not (path.name.startswith(("gems", "__")) or (folder / path.name).exists()):
                (folder / path.name).symlink_to(path)
    return folder


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def shell(libraries, work, tmp_path):
    """Runs a command line in a new virtual environment with no index, and returns what it printed."""
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (next(home.glob("lib/*/site-packages")) / "libraries.pth").write_text(f"{libraries}\n")
    for tool in ("pip", "pytest"):
        (home / "bin" / tool).write_text(f'#!/bin/sh\nexec python -m {tool} "$@"\n')
        (home / "bin" / tool).chmod(0o755)
    variables = {
        k: v for k, v in os.environ.items() if not k.startswith(("GEMS_", "GIT_", "PIP_", "PYTHONPATH"))
    }
    variables |= {
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "COLUMNS": "200",
        "GEMS_CACHE_DIR": str(tmp_path / "cache"),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        # pip reads this as the value of "build isolation".
        "PIP_NO_BUILD_ISOLATION": "0",
    }

    def run(command, *parameters, status=0):
        arguments = ["sh", "-c", command, "sh", *parameters]
        done = subprocess.run(arguments, cwd=work, env=variables, capture_output=True, text=True)
        assert done.returncode == status, f"$ {command}\n{done.stdout}{done.stderr}"
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("project", [Path("gems_core"), *PLUGINS], ids=lambda path: path.name)
def test_a_distribution_holds_its_own_package_whole_and_nothing_else(project, sources, dist):
    (wheel,) = dist.glob(f"{project.name}-*.whl")
    (sdist,) = dist.glob(f"{project.name}-*.tar.gz")
    parent = sources if project.name == "gems_core" else sources / project / "src"
    own = {
        path.relative_to(parent).as_posix() for path in (parent / project.name).rglob("*") if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive, tarfile.open(sdist) as source_archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == own
        assert any(name.endswith("/LICENSE") for name in source_archive.getnames())
    assert f"{project.name}/py.typed" in own


def test_the_demo_runs_from_wheels(shell, dist):
    shell('pip install --find-links "$1" gems-core gems-ascend', dist)
    printed = shell("gems demo --backend ascend --simulate")
    assert "ascend.copy" in printed and "gradients match" in printed


def test_the_demo_runs_from_a_git_url(shell, sources, tmp_path):
    repository = shutil.copytree(
        sources, tmp_path / "repository", ignore=shutil.ignore_patterns("*.egg-info")
    )
    commit = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -m gems"
    shell(f'cd "$1" && git init && git add . && {commit}', repository)
    url = f"git+{repository.as_uri()}"
    shell('pip install "$1" "$1#subdirectory=gems_cuda"', url)
    printed = shell("gems demo")
    assert f"Backend {'cuda' if torch.cuda.is_available() else 'interpreter'}" in printed
    assert "gradients match" in printed and "who ran it" in printed


def section(heading):
    return GUIDE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def commands(text):
    """Each command in the text's console blocks, with the lines that it should print."""
    consoles = "".join(body for language, _, body in BLOCK.findall(text) if language == "console")
    found = [entry.splitlines() for entry in re.split(r"^\$ ", consoles, flags=re.MULTILINE)[1:]]
    assert found
    return found


def follow(heading, shell, work):
    """Do what a section of the guide says."""
    blocks, printed = list(BLOCK.finditer(section(heading))), ""
    assert blocks
    for block in blocks:
        language, title, body = block.groups()
        if language == "console":
            for command, *expected in commands(block[0]):
                printed = shell(command + EACH_OPERATOR_ONCE if command.endswith("--quick") else command)
                assert all(line in printed for line in expected), printed
        elif language == "text":
            assert body in printed
        elif title:
            with (work / title.split()[-1]).open("a" if title.startswith("add to") else "w") as file:
                file.write(body)
        else:
            printed = shell('python -c "$1"', body)


def test_the_guide_leads_from_an_unedited_scaffold_to_a_wheel(shell, work, dist):
    shell('pip install --find-links "$1" gems-core gems-cuda', dist)
    for heading in (
        "Start from the scaffold",
        "Write a kernel",
        "Check it",
        "Write a loop for every formula",
        "Tile products and attention",
    ):
        follow(heading, shell, work)
    # With no device, the benchmark finds its workload and gets as far as the scaffold's probe.
    for command, *_ in commands(section("Measure it on a device")):
        if command.startswith("gems bench"):
            assert "torch finds no acme device" in shell(command, status=2)
    follow("Build a wheel", shell, work)
    follow("Add kernels to another vendor's backend", shell, work)
    for command, *expected in commands(section("Run a Llama")):
        printed = shell(command)
        assert all(line in printed for line in expected), printed


@pytest.mark.gpu
def test_the_guide_measures_its_kernel_on_a_gpu(shell, work, dist):
    shell('pip install --find-links "$1" gems-core && gems new acme && pip install -e gems_acme', dist)
    hardware = work / "gems_acme/src/gems_acme/hardware.py"
    hardware.write_text(hardware.read_text().replace('= "acme"', '= "cuda"').replace("PrivateUse1", "CUDA"))
    for heading in ("Write a kernel", "Measure it on a device", "Build a wheel"):
        follow(heading, shell, work)
    with zipfile.ZipFile(next(work.glob("dist/*.whl"))) as wheel:
        assert "gems_acme/tuning/acme-1.json" in wheel.namelist()


@pytest.mark.parametrize(("python", "is_needed"), [("3.11", True), ("3.12", False)])
def test_the_check_extra_brings_setuptools_where_pytorchs_samples_import_it(python, is_needed):
    wanted = map(Requirement, importlib_metadata.requires("gems-core"))
    (setuptools,) = (requirement for requirement in wanted if requirement.name == "setuptools")
    assert setuptools.marker.evaluate({"extra": "check", "python_version": python}) == is_needed
