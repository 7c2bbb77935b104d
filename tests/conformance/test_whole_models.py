"""`gems check --models`."""

import importlib.util
import json
import shlex
import sys
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from gems_core.bench.model_steps import STEPS, build
from gems_core.cli.app import app
from gems_core.conformance.models import outcomes
from gems_core.conformance.models.census import NO_OPERATOR
from gems_core.conformance.models.report import models_table
from gems_core.errors import ConfigError
from gems_core.portable import matmul

needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="no transformers"
)


def check_models(options):
    words = ["check", "--backend", "interpreter", "--models", *shlex.split(options)]
    return CliRunner().invoke(app, words, catch_exceptions=False)


@pytest.fixture
def check_script(tmp_path, monkeypatch):
    def run(text, arguments=""):
        (tmp_path / "script.py").write_text(f"import sys, torch\n{text}\n")
        done = check_models(f"--json script.py {arguments}")
        return done.exit_code, json.loads(done.stdout)["models"]["script.py"]

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def short_products(monkeypatch):
    """Every product leaves out its last term."""
    launches = matmul.matmul_launches
    monkeypatch.setattr(
        matmul,
        "matmul_launches",
        lambda problem, *rest: launches(replace(problem, depth=problem.depth - 1), *rest),
    )


@needs_transformers
def test_a_mixture_of_experts_needs_no_stock_kernel(tmp_path):
    run = check_models(f"--only qwen* --output {tmp_path}")
    assert run.exit_code == 0
    assert "1 passed, 0 failed, 0 calls left to stock" in run.stdout
    (path,) = tmp_path.iterdir()
    entry = json.loads(path.read_text())["models"]["qwen_moe_train"]
    assert {"portable.matmul", "portable.attention_backward", "portable.sort"} <= set(entry["kernels"])
    assert f"| qwen_moe_train | {entry['calls']} of {entry['calls']} |" in models_table([path])


@needs_transformers
def test_only_takes_a_models_name_in_any_case_and_with_spaces():
    assert check_models("--list --only ' Llama_Train '").stdout.split() == ["llama_train"]


@needs_transformers
def test_a_wrong_kernel_fails_a_model(short_products, monkeypatch):
    monkeypatch.setenv("GEMS_OPS", "mm,addmm")
    run = check_models("--only vit_train")
    assert run.exit_code == 1
    assert "FAILED vit_train\nthe " in run.stdout


@needs_transformers
@pytest.mark.parametrize("name", STEPS)
def test_the_cpus_results_pass_and_any_spoilt_one_fails(name):
    found = outcomes.run(build(name))
    assert not list(outcomes.faults(found, build(name), build(name)))
    if "loss" in found:
        gradients = [key for key in found if key.startswith("gradient")]
        spoilt = {key: -found[key] for key in ("loss", max(gradients, key=lambda key: found[key].norm()))}
    else:
        spoilt = {key: torch.cat([x[:, :-1], x[:, -1:] + 1], 1) for key, x in found.items()}
    assert len(list(outcomes.faults(found | spoilt, build(name), build(name)))) == 2


@needs_transformers
@pytest.mark.parametrize("name", [name for name in STEPS if name.endswith("train")])
def test_every_gradient_that_is_a_fifth_too_large_fails(name):
    found = outcomes.run(build(name))
    gradients = [key for key in found if "gradient of" in key]
    spoilt = {key: 1.2 * found[key] for key in gradients}
    faults = list(outcomes.faults(found | spoilt, build(name), build(name)))
    weights = {key.split()[-1] for key in gradients}
    assert weights
    missed = [weight for weight in weights if not any(f"gradient of {weight}," in fault for fault in faults)]
    # These are zero, since a softmax ignores what is added to a whole row.
    assert all(weight.endswith(("key.bias", "k_proj.bias")) for weight in missed), missed


def test_a_script_has_each_computing_call_counted_once(check_script):
    status, entry = check_script(
        "x = torch.ones(int(sys.argv[2]), 3, requires_grad=True)\n"  # A fill, inside a composite.
        "print(x.t().view(3, -1)[0, 0].item(), torch.empty(3).shape)\n"
        "x.sum().backward()\n"  # A sum, a fill of its gradient, and a copy into `x.grad`.
        "torch.special.i0(x.detach()), torch.conv1d(x[None].detach(), x[None].detach())\n"
        "with torch.inference_mode(): x.t().reshape(-1)\n"  # A copy.
        "torch.empty(2, dtype=torch.complex64).exp_()",
        "-- --rows 2",
    )
    left = {each["overload"]: (each["calls"], each["reason"]) for each in entry["left"]}
    assert (status, entry["served"], entry["calls"]) == (0, 5, 8)
    assert left["i0"] == left["convolution"] == (1, NO_OPERATOR)
    assert "complex" in left["exp_"][1]


def test_tracing_a_backward_pass_counts_for_nothing(check_script):
    status, entry = check_script(
        "x = torch.ones(3, requires_grad=True)\n"
        "torch.compile(lambda x: (x.sin() * x).sum(), backend='gems')(x).backward()"
    )
    assert (status, entry["left"]) == (0, [])


def test_a_wrong_kernel_fails_a_script(check_script, short_products):
    status, entry = check_script("torch.ones(3, 4) @ torch.ones(4, 5)")
    assert status == 1
    assert "mm gave a wrong result" in entry["faults"][0]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("torch.ones(1); sys.exit(3)", "exited with 3"),
        ("1 / 0", "ZeroDivisionError"),
        ("", "computed nothing"),
    ],
)
def test_a_script_that_does_not_do_its_work_fails(check_script, text, fault):
    status, entry = check_script(text)
    assert status == 1
    assert fault in entry["faults"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "pip install transformers"),
        ("--only mamba", "choose from: llama_train"),
        ("--quick", "takes no"),
        ("absent.py", "there is no script"),
    ],
)
def test_what_cannot_run_is_refused(monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=message):
        check_models(options)
