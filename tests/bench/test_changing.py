"""The `changing` set, on a stand-in whose calls cost what each test says."""

import copy
from itertools import count
from random import Random

import pytest
import torch

import gems_core as gems
from gems_core.bench import changing, measure_changing, workloads
from gems_core.bench.changing import CHANGING, ChangingCall, ShapeFamily
from gems_core.bench.measure import measure
from gems_core.bench.report import load
from gems_core.bench.subject import BenchSubject
from gems_core.bench.timing import Device

SUBJECT = BenchSubject("interpreter", "cpu", "fastest")


def measured(name, work):
    workloads.SETS["changing"][name] = lambda: work
    return measure(name, "gems", SUBJECT, Device("cpu"))


@pytest.fixture
def priced(bench_machine):
    """Makes a call whose host and device times are `price(length, served, seen)`, in µs."""
    bench_machine.reading_us = 0.0

    def make(price):
        lengths, history = count(2), []

        def run(x):
            with gems.record() as log:
                result = x.roll(1)
            call = len(x), bool(log.calls)
            host_us, device_us = price(*call, call in history)
            history.append(call)
            bench_machine.launch(device_us, host_us)
            return result

        return ChangingCall(run, lambda random: (torch.randn(next(lengths)),)), history

    return make


@pytest.mark.parametrize(("us", "turns"), [(10, [range(5, 11)]), (40_000, [(5, 6, 7), (8, 9, 10)])])
def test_gems_meets_each_timed_input_for_the_first_time_between_two_passes_of_stock(priced, us, turns):
    work, history = priced(lambda *call: (0, us))
    measured("call/priced", work)
    warm_up, timed = [2, 3, 4], [5, 6, 7, 8, 9, 10]
    passes = [
        (warm_up[:2], False),
        (warm_up[:2], True),
        (warm_up + timed, False),
        (warm_up, True),
        *((turn, served) for turn in turns for served in (False, True, False)),
        (timed, True),
    ]
    assert history == [(length, served) for lengths, served in passes for length in lengths]


def test_a_host_that_halves_its_speed_for_seconds_at_a_time_hardly_moves_a_round(priced, monkeypatch):
    monkeypatch.setattr(measure_changing, "ROUND_INPUTS", 6)
    work, history = priced(lambda *call: (100_000 * (1 + len(history) // 16 % 2), 0))
    result = measured("call/priced", work).result("gems")
    assert result.round_speedups == pytest.approx([1, 1, 1], abs=0.08)


def test_planning_for_a_new_size_counts_and_stocks_first_call_does_not(priced):
    work, _ = priced(lambda length, served, seen: (0 if seen else 400, 0 if served else 100))
    row = measured("call/priced", work)
    assert (row.result("stock").us, row.speedup("gems")) == pytest.approx((100, 0.25))


def test_the_figure_is_the_median_round_and_the_spread_is_shown(priced):
    def price(length, served, seen):
        return 0, {5: 350, 7: 30, 8: 10}.get(length, 50) if served else 100

    result = measured("call/priced", priced(price)[0]).result("gems")
    assert result.round_speedups == pytest.approx([0.5, 5, 2])
    assert result.stock_us / result.us == pytest.approx(2)
    assert result.margin == pytest.approx(1.34, abs=0.01)


def test_rounds_that_disagree_are_repeated_on_new_inputs_until_they_settle(priced, monkeypatch):
    monkeypatch.setattr(measure_changing, "PATIENCE_S", 600.0)
    work, history = priced(lambda length, served, seen: (0, 100 + 8 * (served and length == 5)))
    result = measured("call/priced", work).result("gems")
    assert len(result.round_speedups) == 9 and result.margin < 0.01
    assert {length for length, served in history if served} == set(range(2, 23))


def test_a_host_that_slows_down_is_averaged_out_and_reported(priced):
    def price(length, served, seen):
        return 150 if served else 200 if (10, True) in history else 100, 0

    work, history = priced(price)
    row = measured("call/priced", work)
    assert (row.speedup("gems"), row.result("gems").stock_drift) == pytest.approx((1, 2))


@pytest.mark.parametrize("extra_us", [0, 1.5, 400])
@pytest.mark.parametrize("device_us", [0, 5000])
def test_the_hosts_cost_of_a_new_shape_is_not_hidden_by_the_device(priced, extra_us, device_us):
    call, _ = priced(lambda length, served, seen: (8 + extra_us * (not seen), device_us))
    row = measured("host/priced", ShapeFamily(call, lambda length: (torch.randn(length),)))
    assert (row.repeat_us, row.new_shape_extra_us()) == pytest.approx((8, extra_us), abs=1e-6)
    assert row.kernels == ["portable.copy"]


def test_a_host_row_whose_calls_stock_runs_has_no_figure(bench_machine, monkeypatch):
    monkeypatch.setenv("GEMS_OPS", "flip")
    row = measure("host/index_add", "gems", SUBJECT, Device("cpu"))
    assert row.result("gems").failure.endswith("stock PyTorch ran instead") and row.repeat_us is None


@pytest.mark.parametrize("name", ["call/wrong", "host/wrong"])
def test_a_result_that_is_wrong_after_the_first_shape_is_never_timed(bench_machine, name):
    served = []

    def run(x):
        with gems.record() as log:
            result = x.roll(1)
        served.extend(log.calls)
        return result + (len(served) > 1)

    call = ChangingCall(run, lambda random: (torch.randn(random.randint(2, 9)),))
    row = measured(name, call if name == "call/wrong" else ShapeFamily(call, lambda n: (torch.randn(n),)))
    assert row.result("gems").failure.startswith("wrong result") and row.result("gems").us is None


def test_a_step_with_a_wrong_gradient_is_never_timed(bench_machine):
    def forward(x):
        with gems.record() as log:
            loss = layer(x).roll(1, 0).square().mean()
        return loss + len(log.calls) * (layer.bias - layer.bias.detach()).sum()

    layer = torch.nn.Linear(4, 4)
    row = measured("step/wrong", changing._training(layer, forward, lambda random: (torch.randn(3, 4),)))
    assert "the gradient of bias differs" in row.result("gems").failure


def test_a_fused_step_counts_its_fused_calls_and_the_graphs_traced_after_the_warm_up(bench_machine):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4))

        def forward(self, x):
            return (x * self.weight).sin() if len(x) < 9 else (x * self.weight).cos()

    def make():
        model, lengths = Model().requires_grad_(False), iter([5, 6, 7, 8, 8, 8, 8, 9, 9])
        return changing.ChangingStep(model, lambda random: (torch.randn(next(lengths), 4),), model)

    workloads.SETS["changing"]["step/fused"] = make
    subject = BenchSubject("interpreter", "cpu", "always")
    result = measure("step/fused", "gems.fuse", subject, Device("cpu")).result("gems.fuse")
    assert (result.failure, result.new_graphs, result.fused_calls, result.unfused) == (None, 1, 2, [])


def test_checking_a_step_repeats_its_dropout_and_leaves_its_weights():
    model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Dropout())
    step, inputs = changing._training(model, lambda x: model(x).sum(), None), (torch.randn(3, 4),)
    weights = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(step.outcome(inputs), step.outcome(inputs), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    step.run(*inputs)
    assert not torch.equal(model[0].weight, weights["0.weight"]) and model[0].weight.grad is None


def test_the_command_reports_calls_host_times_and_steps_apart(bench_machine, gems_bench, tmp_path):
    stored, chart = tmp_path / "a.json", tmp_path / "a.svg"
    result = gems_bench("--set", "changing", "--peers", "torch.compile", "--output", stored, "--chart", chart)
    _, calls, host, steps = result.stdout.split("\nchanging ")

    assert result.exit_code == 0 and "torch.compile" not in result.output
    assert "gems: 1.00x stock (geometric mean of 1), worst 1.00x (call/small)" in calls
    assert "a new shape against a repeated one: at worst" in host
    assert "worst 1.00x (step/small)" in steps
    assert all("portable." in table for table in (calls, host))
    assert load(stored).rows[-1].kernels
    assert gems_bench("--from", stored).stdout == result.stdout
    assert load(stored).rows[-1].result("gems").deviation == 0
    assert "step/small" in chart.read_text()


@pytest.mark.parametrize("name", [name for name in CHANGING if name.startswith("call/")])
def test_every_call_is_valid_and_its_sizes_are_seeded(name):
    def sizes():
        work, random = workloads.build(name, "meta"), Random(0)
        with torch.device("meta"):
            return [work.run(*work.draw(random)).shape for _ in range(5)]

    assert sizes() == sizes() and len(set(sizes())) == 5


@pytest.mark.parametrize("name", [name for name in CHANGING if name.startswith("host/")])
def test_a_familys_inputs_allocate_nothing_and_its_outputs_are_small_blocks(name):
    family, lengths = workloads.build(name, "cpu"), changing.HOST_LENGTHS
    shortest, longest = family.inputs(lengths[0]), family.inputs(lengths[-1])
    assert [x.data_ptr() for x in shortest] == [x.data_ptr() for x in longest]
    assert family.call.run(*shortest).nbytes < family.call.run(*longest).nbytes < 2**20
    shapes_used = measure_changing.HOST_ROUNDS * (measure_changing.HOST_ROUND_CALLS + 1)
    assert measure_changing.HOST_WARM_UP_SHAPES + shapes_used < len(lengths)
