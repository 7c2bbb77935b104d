"""`gems demo` and the Swin-T example."""

import json
import math
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import gems_core as gems
from gems_core.bench.demo_model import TINY
from gems_core.cli import demo
from gems_core.cli.app import app

SWIN = Path(__file__).parents[1] / "examples" / "swin_train.py"


def run_demo(*args, **variables):
    return CliRunner().invoke(app, ["demo", *args], env=variables, catch_exceptions=False)


def test_the_demo_trains_a_transformer_as_stock_does_and_profiles_it(monkeypatch):
    monkeypatch.setattr(demo, "WARM_WINDOWS", 2)
    result = run_demo("--json")
    report = json.loads(result.stdout)
    served = {row["op"] for row in report["calls"] if row["outcome"] == "served"}
    profiled = {row["op"] for row in report["profile"]["rows"]}

    assert result.exit_code == 0 and report["matches"]
    assert served & profiled >= {"native_layer_norm", "gelu_backward", "_log_softmax", "_foreach_lerp"}
    assert report["loss"] == pytest.approx(report["stock_loss"], rel=1e-4)
    assert report["loss"] < math.log(TINY.vocabulary)
    assert (report["profile"]["gain"] is None) == report["simulated"]


def test_a_mismatch_fails_the_demo(monkeypatch):
    noise = SimpleNamespace(model=torch.nn.Identity(), step=lambda: torch.rand(4).roll(1).sum())
    monkeypatch.setattr(demo, "Training", lambda sizes: noise)
    result = run_demo(GEMS_BACKEND=" Interpreter ")
    assert result.exit_code == 1
    assert "served by interpreter" in result.stdout and "MISMATCH: the loss of step 1" in result.stdout


def test_the_demo_does_not_replace_a_backend_that_was_named():
    with pytest.raises(gems.ConfigError, match="unknown backend 'abacus'"):
        run_demo(GEMS_BACKEND="abacus")


def test_swin_trains_a_step_with_stocks_loss_and_gradients(tmp_path, monkeypatch, capsys):
    saved = tmp_path / "stock.pt"

    def train(option):
        monkeypatch.setattr(sys, "argv", [str(SWIN), "--small", option, str(saved)])
        runpy.run_path(str(SWIN), run_name="__main__")

    train("--save")
    backend = "auto" if torch.accelerator.is_available() else "interpreter"
    with gems.use(backend, routing="always", ops="indexing"), gems.record() as log:
        train("--compare")
    assert "matches the saved run" in capsys.readouterr().out
    assert {call.outcome for call in log.calls if call.op == "roll"} == {"served"}

    torch.save({name: x * 1.01 for name, x in torch.load(saved).items()}, saved)
    with pytest.raises(SystemExit, match="differs from the saved run"):
        train("--compare")
