"""Whole steps and their losses, from the contenders' processes to the tables."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from gems_core.bench import model_steps, peers, runner, workloads
from gems_core.bench.measure import Job, empty_row, measure
from gems_core.bench.measure_whole_steps import stages
from gems_core.bench.oracle import WrongResult
from gems_core.bench.peers import PEERS, Contender
from gems_core.bench.report import Report, Result, Row, load
from gems_core.bench.subject import BenchSubject
from gems_core.bench.timing import Device
from gems_core.bench.whole_steps import WholeStep
from gems_core.errors import ConfigError, GemsError

SUBJECT = BenchSubject("interpreter", "cpu", "fastest")
GIB = 2**30


def measured(contender, name="whole/small"):
    row = empty_row(Job(name, contender))
    list(stages(row, contender, SUBJECT, Device("cpu")))
    return row


def test_steps_start_together_and_one_without_memory_runs_again_alone(
    whole_steps_machine, gems_bench, tmp_path, monkeypatch
):
    monkeypatch.setenv("CROWDED_MARK", str(tmp_path / "mark"))
    ran = gems_bench("broken", "crowded", "--peers=none", "--jobs=2", "--output", tmp_path / "a.json")
    broken, crowded = (row.result("gems") for row in load(tmp_path / "a.json").rows)

    assert ran.exit_code == 1
    assert (broken.failure, broken.side_by_side) == ("ZeroDivisionError: division by zero", 2)
    assert crowded.us and crowded.first_call_s and crowded.side_by_side == 1
    assert "up to 2 first steps ran side by side" in ran.stdout


def test_gems_row_names_its_kernels(whole_steps_machine):
    row = measured("gems")
    assert "portable.copy" in row.kernels and row.speedup("gems") == pytest.approx(1)


def test_a_contender_changes_its_own_model_and_is_timed_against_the_other(whole_steps_machine, monkeypatch):
    def slow_down(model):
        def work(*_):
            whole_steps_machine.launch(device_us=30_000)
            whole_steps_machine.allocate(GIB)
            whole_steps_machine.allocate(-GIB)

        whole_steps_machine.launch(device_us=2e6)
        model.register_forward_hook(work)

    monkeypatch.setitem(PEERS, "slow", Contender(change=slow_down))
    row = measured("slow")
    assert row.speedup("slow") == pytest.approx(0.25)
    assert row.result("slow").first_call_s == pytest.approx(2.05)
    assert (row.result("slow").extra_bytes, row.result("stock").extra_bytes) == (GIB, 0)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_wrong_gradient_is_never_timed_even_behind_dropout(whole_steps_machine, monkeypatch, dropout):
    def spoil(model):
        model.table.weight.register_hook(lambda gradient: gradient * 1.3)

    workloads.SETS["models"]["whole/small"] = partial(workloads.SETS["models"]["whole/small"], dropout)
    monkeypatch.setitem(PEERS, "wrong", Contender(change=spoil, with_gems=True))
    with pytest.raises(WrongResult, match=r"gradient of table\.weight differs"):
        measured("wrong")


def test_a_peer_may_draw_other_dropout_masks(whole_steps_machine, monkeypatch):
    def draw(*_):
        torch.rand(9)

    workloads.SETS["models"]["whole/small"] = partial(workloads.SETS["models"]["whole/small"], 0.5)
    other = Contender(change=lambda model: model.register_forward_pre_hook(draw))
    monkeypatch.setitem(PEERS, "other", other)
    result = measured("other").result("other")
    assert result.us and result.deviation > 0.1


def test_losses_stand_beside_stocks_under_another_attention_kernel(whole_steps_machine):
    row = measure("loss/small", "gems", SUBJECT, Device("cpu"))
    assert row.kernels and row.other_attention == "math"
    assert len(set(row.result("stock").losses)) == 4
    assert max(row.loss_gaps("gems")) < 1e-5 < max(row.loss_gaps("stock, other attention")) < 0.1


def test_results_stay_readable_after_a_loss_of_stocks_that_is_not_finite(
    whole_steps_machine, gems_bench, monkeypatch, tmp_path
):
    losses = iter([3.0, 2.0, 1.0, 0.5, 3.0, torch.nan])
    monkeypatch.setattr(WholeStep, "run", lambda step: torch.tensor(next(losses)))
    assert gems_bench("loss/small", "--peers=none", "--output", tmp_path / "out.json").exit_code == 1
    (row,) = load(tmp_path / "out.json").rows
    assert row.result("gems").failure == "wrong result: under stock, the loss of step 2 is nan"
    assert row.result("stock").losses == [3.0]


@pytest.mark.parametrize("name", ["llama_sampling", "resnet_train"])
def test_checking_a_real_step_repeats_and_only_running_it_trains(name):
    step = WholeStep(model_steps.build(name))
    weights = torch.nn.utils.parameters_to_vector(weight.contiguous() for weight in step.model.parameters())
    torch.testing.assert_close(step.outcome(), step.outcome(), rtol=0, atol=0)
    step.run()
    after = torch.nn.utils.parameters_to_vector(weight.contiguous() for weight in step.model.parameters())
    assert torch.equal(weights, after) == (name == "llama_sampling")


def test_liger_changes_one_model_and_leaves_its_module_to_the_other(monkeypatch):
    module = sys.modules[__name__]

    class Model(torch.nn.Module):
        config = SimpleNamespace(model_type="known")

        def forward(self):
            return GIB

    functions = {"known": lambda model: setattr(module, "GIB", 1)}
    patcher = SimpleNamespace(MODEL_TYPE_TO_APPLY_LIGER_FN=functions)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.monkey_patch", patcher)
    changed, stock = Model(), Model()
    PEERS["liger"].change(changed)
    assert (changed(), stock()) == (1, 2**30)
    functions.clear()
    with pytest.raises(GemsError, match="Liger has no kernels for known"):
        PEERS["liger"].change(stock)


def test_a_run_can_be_limited_to_some_contenders(bench_machine, gems_bench, monkeypatch):
    with pytest.raises(ConfigError, match="nothing to measure"):
        gems_bench("roll/small", "--peers=gems.fuse", "--peers-only")
    monkeypatch.undo()
    names = ["whole/t5_train", "loss/gpt2_train", "call/roll", "step/small_mlp"]
    assert runner.schedule(names, peers.choose_peers([" Gems.Fuse,torch.compile"]), peers_only=True) == [
        ("whole/t5_train", "gems.fuse"),
        ("loss/gpt2_train", "gems.fuse"),
        ("step/small_mlp", "gems.fuse"),
        ("whole/t5_train", "torch.compile"),
    ]


def stored(path, peers, *rows, device="Card"):
    path.write_text(Report("cuda", device, "fastest", "2026-01-02", {}, peers, list(rows)).to_json())
    return f"--from={path}"


def step(name, contender, us, stock_us, gib):
    results = {"stock": Result(stock_us, extra_bytes=4 * GIB), contender: Result(us, stock_us, 9, gib * GIB)}
    return Row(f"whole/{name}", "models", results)


def test_runs_merge_into_one_table_and_chart(gems_bench, tmp_path):
    losses = {"stock": [3.0, 2.0], "stock, other attention": [3.0, 2.5], "gems": [3.0, 2.25]}
    unfused = stored(
        tmp_path / "a.json",
        [],
        step("one", "gems", 4000, 8000, 4),
        step("two", "gems", 1000, 2000, 5),
        Row(
            "loss/one", "losses", {who: Result(losses=x) for who, x in losses.items()}, other_attention="math"
        ),
    )
    fused = stored(
        tmp_path / "b.json",
        ["gems.fuse"],
        step("one", "gems.fuse", 4000, 16_000, 2),
        step("two", "gems.fuse", 2000, 2000, 3),
    )
    gems_bench(unfused, fused, "--markdown", tmp_path / "a.md", "--chart", tmp_path / "a.svg")
    text = (tmp_path / "a.md").read_text()
    for expected in [
        "| whole/one | stock | 8.00 |  | 4.0 |  |",
        "| whole/one | gems.fuse | 2.00 | 4.00x | 2.0 | 9.0 |",
        "gems.fuse: 2.00x stock (geometric mean of 2), worst 1.00x (whole/two)",
        "gems.fuse against gems unfused: at worst 0.50x (whole/two)",
        "gems: peak memory at most 1.25x stock (whole/two)",
        "gems is fastest on whole/two\n- gems.fuse is fastest on whole/one",
        "loss/one: gems is 0.50x as far from stock as stock's math kernel is",
    ]:
        assert expected in text
    assert "4.00x" in (tmp_path / "a.svg").read_text()

    with pytest.raises(ConfigError, match=r"cannot merge .*a\.json.*Other"):
        gems_bench(unfused, stored(tmp_path / "c.json", [], device="Other"))
