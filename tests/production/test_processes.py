import json
import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
GEMS_RUN = ["-m", "gems_core", "run", "--backend=interpreter", "--verify", "--json"]


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GEMS_")}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_and_enabling_load_no_compiler_and_start_no_device():
    program = """
import sys
before = set(sys.modules)
import gems_core as gems, gems_core.startup
print(*sorted(set(sys.modules) - before))
import torch
gems.ops, gems.explain, gems.prepare, gems.enable("interpreter")
print("triton" in sys.modules, "torch._dynamo" in sys.modules, torch.cuda.is_initialized())
"""
    lines = python("-c", program).stdout.splitlines()
    assert lines == ["gems_core gems_core.errors gems_core.startup", "False False False"]


def test_sixteen_processes_start_together_on_an_empty_or_unwritable_cache(tmp_path):
    # Nothing can be created under a file, even by root, which ignores permissions.
    unwritable, empty, passing = Path(__file__) / "cache", tmp_path / "empty", tmp_path / "passing"
    passing.mkdir()
    done = python(HERE / "many_processes.py", tmp_path / "first", empty, unwritable, TMPDIR=str(passing))
    assert done.stdout.split() == ["16", "16"]
    assert list(empty.glob("*/gems_copy.cubin")) and not list(passing.glob("gems-*"))


@pytest.fixture
def port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def served_by_rank(*arguments, **variables):
    """The operators that each rank's report shows as served. Any other process must keep quiet."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    here_only = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "HF_HUB_OFFLINE": "1"}
    done = python(*arguments, PATH=path, CUDA_VISIBLE_DEVICES="", **here_only, **variables)
    reports = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]
    assert sorted(report["rank"] for report in reports) == [0, 1], done.stderr
    assert all(report["verified"] == report["served"] for report in reports)
    assert "gems:" not in done.stderr
    return [{row["op"] for row in report["calls"] if row["outcome"] == "served"} for report in reports]


@pytest.mark.parametrize("outermost", ["torchrun", "gems"])
def test_ddp_and_dtensor_run_under_torchrun_with_a_report_for_each_rank(outermost, port):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun = ["-m", "torch.distributed.run", *options]
    command = [*torchrun, *GEMS_RUN] if outermost == "torchrun" else [*GEMS_RUN, *torchrun]
    for served in served_by_rank(*command, HERE / "distributed_program.py"):
        assert served >= {"roll", "gather", "scatter_add", "any"}


@pytest.mark.skipif(not find_spec("lightning"), reason="needs Lightning")
def test_both_ranks_of_lightnings_ddp_are_served_and_reported(port, tmp_path):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    for served in served_by_rank(*GEMS_RUN, HERE / "lightning_program.py", tmp_path, **rendezvous):
        assert served >= {"roll", "gather", "scatter_add"}


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_both_ranks_of_accelerate_launch_are_served_and_reported(port, tmp_path):
    # Its launcher for CPUs needs MPI. This one starts the ranks itself, and the program chooses the CPU.
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", "--num_machines=1"]
    rendezvous = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    program = HERE / "accelerate_program.py"
    for served in served_by_rank(*GEMS_RUN, *launch, *rendezvous, program, HF_HOME=str(tmp_path)):
        assert served >= {"roll", "gather", "scatter_add"}


@pytest.mark.gpu
def test_a_script_chooses_its_allocator_before_importing_torch_and_its_devices_after():
    program = """
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
import torch
assert not torch.cuda.is_initialized()
if not (child := os.fork()):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os._exit(torch.cuda.is_available())
assert os.waitpid(child, 0)[1] == 0
print(torch.tensor([0, 1, 2, 3], device="cuda").roll(1).tolist(), torch.cuda.get_allocator_backend())
"""
    done = python("-m", "gems_core", "run", "--backend=cuda", "--routing=always", "--report", "-c", program)
    assert done.stdout == "[3, 0, 1, 2] cudaMallocAsync\n"
    assert "1 calls served" in done.stderr and "served by cuda" in done.stderr
