"""Probing and registration. Each needs a process of its own, since a device cannot be taken away again."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def run(script, *args):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GEMS_")}
    command = [sys.executable, Path(__file__).parent / "stand_in" / script, *args]
    # With a GPU in sight, ``auto`` could take another backend.
    done = subprocess.run(
        command,
        env={**environment, "CUDA_VISIBLE_DEVICES": "", "GEMS_GATE": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    return run("install_and_probe.py", tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def observed():
    return run("register.py")


def test_loading_the_plugin_imports_no_triton(verdicts):
    assert verdicts["loading imports triton"] is False


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ("nothing", "torch_npu is not installed"),
        ("no CANN", "libhccl.so"),
        ("no device", "finds no NPU"),
        ("stock Triton", "the installed Triton has no Ascend backend"),
        ("no Triton", "triton-ascend is not installed"),
        ("gutted", "triton-ascend has lost its files"),
        ("overwritten", "triton-ascend has been overwritten by stock Triton"),
        ("mixed", "triton-ascend failed to load (ImportError: no backend named amd)"),
        ("another chip", "Ascend310P3 is not an Ascend A2, A3 or 950"),
    ],
)
def test_the_probe_names_what_is_wrong(verdicts, stage, cause):
    assert cause in verdicts[stage]


def test_naming_the_backend_without_a_chip_says_what_is_missing_and_mentions_simulation(verdicts):
    assert "torch_npu is not installed" in verdicts["named"]
    assert "GEMS_SIMULATE=1" in verdicts["named"]


def test_a_whole_stack_gives_the_chip_with_its_own_cores_and_options(verdicts):
    assert verdicts["whole"] is None
    options = ["force_simt_only", "multibuffer", "num_warps"]
    assert verdicts["chip"] == ["Ascend950PR_9599", 56, 248 * 1024, options]


def test_auto_finds_the_device_and_overrides_its_kernels_and_its_fallback(observed):
    kernels = {
        "roll": "ascend.copy",
        "gather": "ascend.gather_rows",
        "any": "ascend.truth",
        "expand_copy": "ascend.copy",
        "index_reduce": "ascend.copy+ascend.scatter_sorted",
    }
    assert observed["enabled"] == {op: {"gems": [kernel], "device": []} for op, kernel in kernels.items()}


def test_a_declined_call_reaches_the_devices_fallback(observed):
    assert "the chip has no torch.float64" in observed["float64"]["gems"][0]
    assert observed["float64"]["device"] == ["fallback"]


def test_a_tensor_in_an_internal_format_goes_to_stock_though_its_route_is_known(observed):
    refused = "an operand is in one of torch_npu's internal formats"
    assert observed["formats"]["gems"] == ["ascend.copy", refused, "ascend.copy", "ascend.copy"]
    assert observed["formats"]["right"] == [True] * 3


def test_results_are_contiguous_as_the_devices_own_are(observed):
    operators = ["flip", "index", "index_fill", "index_put"]
    assert observed["layouts"]["served"] == operators
    contiguous = {op: [6, 2, 1] for op in operators}
    assert observed["layouts"]["strides"] == observed["stock layouts"]["strides"] == contiguous


UNTOUCHED = [-1] * 4 + [10, 20, 30, 40] + [-1] * 4


@pytest.mark.parametrize(("op", "index"), [("index", 7), ("index_add", 4)])
def test_a_bad_index_raises_by_default_before_anything_is_written(observed, op, index):
    seen = observed["bad indices"][op]
    assert seen["result"].startswith(f"{op}: index {index} is out of bounds for an axis of size 4")
    assert (seen["gems"], seen["memory"]) == (["invalid"], UNTOUCHED)


def test_unchecked_a_kernel_keeps_a_bad_index_inside_the_tensor(observed):
    assert observed["unchecked"] == {
        "index": {"gems": ["served"], "result": [20, 40], "memory": UNTOUCHED},
        "index_add": {
            "gems": ["served"],
            "result": [10, 21, 30, 40],
            "memory": [21 if value == 20 else value for value in UNTOUCHED],
        },
    }


def test_cpu_tensors_are_left_alone(observed):
    assert observed["cpu"] == 0


def test_disabling_restores_the_device(observed):
    stock = {"roll": {"gems": [], "device": ["kernel"]}, "index_reduce": {"gems": [], "device": ["fallback"]}}
    assert observed["before"] == observed["after"] == stock


def test_a_device_with_no_kernel_of_its_own_is_served(observed):
    assert observed["bare"] == observed["enabled"]["roll"]
    assert observed["bare"]["gems"][0].startswith("ascend.")
