import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from gems_core.backends.discovery import plugins
from gems_core.backends.target import resolve_card
from gems_core.dispatch import gate
from gems_core.dispatch.gate import library
from gems_core.errors import BackendError, ConfigError, GemsWarning
from gems_core.files import update_versioned
from gems_core.plugin import HostScalar, Operand
from gems_core.runtime import compiler
from gems_core.tuning import program_kernels, recorded, warming
from gems_cuda import hardware

from .commands import run_command

pytestmark = pytest.mark.skipif(not hardware.cards(), reason="gems-cuda lists no card for this Triton")

HERE = Path(__file__).parent
PROGRAM = """
import torch

import gems_core

x = torch.ones(64, 48)
for rows in (64, 8, 7, 6, 5):
    x[:rows].flip(0)
x[:5, 1:].flip(0)  # A later layout of that kind, with a kernel of its own.
torch.cat([x, x**0.5, x**0.3]).to(torch.bfloat16).softmax(1)
torch._foreach_add_([x[:2], x[2:]], [0.25, 0.5])
x @ x.T
torch.nn.functional.gelu(x, approximate="tanh").nonzero()


class Gated(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.silu(x * 0.3) * (x + 1)


gems_core.fuse(Gated())(x)
"""


@pytest.fixture
def calls(tmp_path):
    return tmp_path / "calls.json"


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Each launch and target that `gems warm` would compile."""
    seen = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(compiler, "compile_to_disk", lambda *job: seen.append(job))
    warming._target.cache_clear()
    return seen


gems_warm = partial(run_command, "warm")


def matrix(rows=2048, columns=2048):
    return Operand((rows, columns), (columns, 1), torch.float32, 16, 0)


def call_of(name, *args, routing="always", **kwargs):
    return recorded.RecordedCall(plugins().overloads[f"aten::{name}"], args, kwargs, routing=routing)


def store(path, *calls):
    update_versioned(path, recorded.FORMAT, recorded.VERSION, {"calls": list(map(recorded.entry_of, calls))})
    return path


def test_a_program_that_starts_on_a_warmed_cache_compiles_nothing_and_needs_no_compiler(tmp_path, calls):
    (script := tmp_path / "program.py").write_text(PROGRAM)

    def run(*args, cache, seed, **variables):
        variables |= {"TRITON_CACHE_DIR": str(tmp_path / cache), "PYTHONHASHSEED": seed}
        command = [sys.executable, "-Werror::UserWarning", *map(str, args)]
        return json.loads(subprocess.check_output(command, env=os.environ | variables, cwd=tmp_path))

    first = run(HERE / "stand_in_card.py", script, calls, cache="first", seed="1")
    warmed = run("-m", "gems_core", "warm", calls, "--card=h200", "--json", cache="image", seed="2")
    later = run(HERE / "stand_in_card.py", script, cache="image", seed="3", PATH="", CC="false")
    assert (warmed["kernels"], warmed["failures"]) == (first["compiled"], [])
    assert (later["served"], later["compiled"]) == (first["served"], 0)
    assert later["found"] >= first["compiled"] >= 10
    assert "gems::fused" in [call.overload.qualified_name for call in recorded.load(calls)]


@pytest.mark.parametrize("card", ["h200", " H200 ", "nvidia  h200", "NVIDIA-H200"])
def test_a_card_goes_by_either_name_and_each_kernel_is_compiled_once(compiled, calls, card):
    store(calls, call_of("neg", matrix()), call_of("neg", matrix(4096)), call_of("exp", matrix()))
    outcome = gems_warm(calls, "--card", card)
    assert (outcome.status, outcome.device, outcome.calls, outcome.kernels) == (0, "NVIDIA H200", 3, 2)
    assert [target for _, target in compiled] == [("cuda", 90, 32)] * 2


def test_a_call_that_the_card_would_leave_to_stock_compiles_nothing(compiled, calls):
    store(calls, call_of("neg", matrix(4, 4), routing="fastest"), call_of("exp", matrix(4, 4)))
    assert gems_warm(calls, "--card=l4").kernels == 1
    assert [target for _, target in compiled] == [("cuda", 89, 32)]


def test_a_file_of_version_1_is_compiled_with_a_warning_that_it_may_lack_kernels(compiled):
    with pytest.warns(GemsWarning, match="record a new file"):
        outcome = gems_warm(HERE / "calls_version_1.json", "--card=h200")
    assert outcome.failures == [] and outcome.kernels == len(compiled) > 0


def test_each_kind_of_argument_comes_back_from_the_file(calls):
    stored = [
        call_of("_foreach_add.ScalarList", [matrix(), matrix(7)], [2, -float("inf")]),
        call_of("gelu", matrix(), approximate='"\n' * 50_000),
        call_of("sum", matrix(), dtype=torch.float64),
        call_of("mul.Tensor", matrix(), HostScalar(0.5, torch.float64)),
        call_of("mul.Scalar", matrix(), 1 - 2j),
    ]
    loaded = recorded.load(store(calls, *stored))
    assert list(map(recorded.entry_of, loaded)) == list(map(recorded.entry_of, stored))
    assert loaded[0].args[1] == [2, -float("inf")] and loaded[3].args[1].value == 0.5
    assert (loaded[1].kwargs, loaded[2].kwargs) == (stored[1].kwargs, stored[2].kwargs)


@pytest.mark.parametrize(
    ("field", "value"),
    [("routing", "quick"), ("values_read", ["3"]), ("tunable", "no"), ("default_dtype", 3), ("colour", 1)],
)
def test_a_damaged_field_is_named(calls, field, value):
    entry = recorded.entry_of(call_of("neg", matrix())) | {field: value}
    update_versioned(calls, recorded.FORMAT, recorded.VERSION, {"calls": [entry]})
    with pytest.raises(ConfigError, match=f"{calls.name}.*{field}"):
        recorded.load(calls)


def test_a_kernel_that_fails_fails_the_command_and_the_rest_are_compiled(calls, monkeypatch, tmp_path):
    def compile_kernel(launch, target):
        if "reduce" in launch.kernel.__name__:
            raise RuntimeError("out of registers")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_compiled", compile_kernel)
    store(calls, call_of("_softmax", matrix(), 1, False), call_of("neg", matrix()))
    outcome = gems_warm(calls, "--card=h200")
    assert (outcome.status, outcome.kernels) == (1, 1)
    assert [text.split(": ")[::3] for text in outcome.failures] == [["aten::_softmax", "out of registers"]]


def test_an_unknown_card_is_refused_with_those_there_are(calls):
    with pytest.raises(ConfigError, match="h200"):
        gems_warm(calls, "--card=h2000")
    with pytest.raises(BackendError, match="its device must be present"):
        gems_warm(calls, "--card=h200", "--backend=interpreter")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine with no device")
def test_with_no_device_a_card_must_be_named(calls):
    with pytest.raises(BackendError, match=r"--card: .*h200"):
        gems_warm(calls)
    with pytest.raises(BackendError, match=r"cannot run here.*--card: .*h200") as refusal:
        gems_warm(calls, "--backend=cuda")
    assert "simulate" not in str(refusal.value)


def test_a_cache_that_cannot_be_written_is_refused(compiled, calls, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(store(calls, call_of("neg", matrix())) / "kernels"))
    with pytest.raises(ConfigError, match="name another in TRITON_CACHE_DIR"):
        gems_warm(calls, "--card=h200")


def test_a_gate_that_cannot_be_built_fails_the_command(compiled, calls, monkeypatch):
    monkeypatch.setenv("GEMS_GATE", "1")
    monkeypatch.setenv("CXX", "no-such-compiler")
    outcome = gems_warm(store(calls, call_of("neg", matrix())), "--card=h200")
    assert (outcome.status, outcome.kernels, outcome.gate_cache) == (1, 1, None)
    assert "there is no C++ compiler 'no-such-compiler'" in outcome.failures[0]


@pytest.mark.skipif(not shutil.which("c++"), reason="it needs a C++ compiler")
def test_a_library_goes_to_the_cache_though_the_temporary_folder_has_it(monkeypatch, tmp_path):
    source, cache = tmp_path / "answer.cpp", tmp_path / "image"
    source.write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    library.load(source, "c++", source / "unwritable", with_torch=False)
    monkeypatch.setattr(
        gate, "unavailable_reason", lambda _: library.load(source, "c++", cache, False) and None
    )
    assert program_kernels.build_gate(resolve_card("h200")) is None
    shutil.rmtree(tmp_path / f"gems-{os.geteuid()}")
    assert library.load(source, "no-such-compiler", cache, with_torch=False).answer() == 42


@pytest.mark.gpu
def test_the_listed_card_is_the_device_itself():
    found = hardware.of_device(0)
    listed = [card.hardware for card in hardware.cards().values() if card.hardware.name == found.name]
    if not listed:
        pytest.skip(f"the {found.name} is not listed")
    assert replace(listed[0], primitives=found.primitives) == found


@pytest.mark.gpu
def test_on_a_gpu_a_warmed_program_adds_nothing_to_the_caches_and_needs_no_compiler(tmp_path, calls):
    card = torch.cuda.get_device_name(0)
    if card not in [each.hardware.name for each in hardware.cards().values()]:
        pytest.skip(f"the {card} is not listed")
    (script := tmp_path / "program.py").write_text(f"import torch\ntorch.set_default_device('cuda'){PROGRAM}")
    image = tmp_path / "image"

    def gems(*args, **variables):
        variables = {
            "TRITON_CACHE_DIR": str(image),
            "GEMS_CACHE_DIR": str(image),
            "GEMS_GATE": "1",
        } | variables
        command = [sys.executable, "-m", "gems_core", *map(str, args)]
        return subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True)

    run = ("run", "--backend=cuda", "--routing=always")
    gems(*run, "--record-calls", calls, script, TRITON_CACHE_DIR=str(tmp_path / "first"), GEMS_GATE="0")
    gems("warm", calls, "--card", card, CUDA_VISIBLE_DEVICES="")
    files = set(image.rglob("*"))
    assert "gems" not in gems(*run, script, CC="false", CXX="false").stderr
    assert set(image.rglob("*")) == files and len(list(image.rglob("*.cubin"))) >= 10
