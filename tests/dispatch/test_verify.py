"""Verification: the faults that it finds, the results that it must accept, and its reproducers."""

import json
import math
import pickle
import random
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import gems_core as gems
from gems_core.checking import reproducer, verifier
from gems_core.cli.app import app
from gems_core.plugin import Copy, Plan, Scatter
from gems_core.portable.moves import plan_copy
from gems_core.portable.scatters import plan_plain, plan_sorted

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce", "ignore:The reduce argument")

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@pytest.fixture
def broken_roll(acme):
    acme.add(Copy, lambda p, *rest: plan_copy(replace(p, shifts=(0,) * len(p.shifts)), *rest))


def mismatch(call):
    with gems.use("acme", verify=True), pytest.raises(gems.VerificationError) as caught:
        call()
    return str(caught.value)


def saved(call):
    return Path(shlex.split(mismatch(call).rpartition("gems replay ")[2])[0])


def replay(*arguments):
    return CliRunner().invoke(app, ["replay", *map(str, arguments)])


def test_a_mismatch_names_the_operator_kernel_layout_and_line(broken_roll, x):
    message = mismatch(lambda: x[:, 1::2].roll(1, 0))
    assert (
        "roll gave a wrong result: 12 of 12 values differ, first at [0, 0]: expected 19.0, got 1.0" in message
    )
    assert "kernel: acme.copy, on acme 1.2" in message
    assert "roll(<float32[4, 3] strides [6, 2] offset 1>, [1], [0])" in message
    assert f"{__file__}:" in message and "x[:, 1::2].roll(1, 0))" in message


def test_a_mismatch_in_the_backward_pass_names_its_node(broken_roll, x):
    loss = (x.requires_grad_().roll(1, 0) * x.detach()).sum()
    assert "the backward pass, in RollBackward0" in mismatch(loss.backward)


UPDATES = {
    "sum": lambda base, index, source: base.index_add_(0, index, source),
    "mean": lambda base, index, source: base.index_reduce_(0, index, source, "mean"),
    "prod": lambda base, index, source: base.index_reduce_(0, index, source, "prod"),
    "amax": lambda base, index, source: base.index_reduce_(0, index, source, "amax"),
    "assign": lambda base, index, source: base.index_copy_(0, index, source),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
@pytest.mark.parametrize("reduce", UPDATES)
def test_one_lost_update_is_found(reduce, dtype, acme):
    acme.add(Scatter, lambda p, *rest: plan_sorted(replace(p, count=p.count - 1), *rest))
    index, source = torch.tensor([0, 0, 0, 1]), torch.full((4, 2), 3, dtype=dtype)
    assert "2 of 4 values" in mismatch(lambda: UPDATES[reduce](torch.ones(2, 2, dtype=dtype), index, source))


def test_a_sum_that_races_is_found(acme):
    acme.add(Scatter, lambda p, *rest: plan_plain(replace(p, unique=True), *rest))
    assert "expected 9.0, got 1.0" in mismatch(
        lambda: torch.zeros(1).index_add_(0, torch.zeros(9).long(), torch.ones(9))
    )


@pytest.fixture
def reversed_updates(acme):
    """Applies the updates last to first, as a device may."""

    def plan(problem, hardware, config):
        axis, last = len(problem.groups), problem.count - 1
        keys, sort, reduce = plan_sorted(problem, hardware, config).steps
        steps = []
        for step, role, name in ((keys, "index", "index_strides"), (reduce, "source", "update_strides")):
            strides = step.args[name]
            pointer = replace(step.args[role], offset=last * strides[axis])
            steps.append(
                replace(step, args={**step.args, role: pointer, name: (*strides[:axis], -strides[axis])})
            )
        return Plan([steps[0], sort, steps[1]])

    acme.add(Scatter, plan)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.bool])
def test_any_duplicate_may_win_an_assignment(dtype, reversed_updates, log):
    base, source = torch.zeros(3, 8, dtype=dtype)[:, ::2], torch.randn(4, 4).relu().to(dtype)
    index = torch.tensor([1, -2, 1, 0])
    with gems.use("acme", verify=True):
        base[index] = source
    assert torch.equal(base[1], source[0]) and [call.verified for call in log.calls] == [True]


def test_the_last_duplicate_must_win_under_the_deterministic_flag(reversed_updates, deterministic, x):
    path = saved(lambda: x.index_copy(0, torch.tensor([1, 1, 1, 1]), x))
    torch.set_deterministic_debug_mode("default")
    assert replay(path).exit_code == 1


AWKWARD = {
    "cancelling": [1e4, 1e-3, -1e4, 1e-3],
    "many": [0.1] * 24,
    "overflowing": [3e38, 3e38, -3e38, -3e38, 1],
    "out of range": [1e30, 1e30, 1e-30, 1e-30, 1e-30],
    "not finite": [math.inf, 1, -1, math.nan],
    "infinite": [math.inf, 2, 2],
    "zeros": [0.0, -0.0],
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax"])
def test_another_order_raises_no_false_alarm(reduce, dtype, reversed_updates, log):
    index = torch.tensor([row for row, values in enumerate(AWKWARD.values()) for _ in values])
    source = torch.tensor([value for values in AWKWARD.values() for value in values]).to(dtype)
    with gems.use("acme", verify=True):
        base = torch.ones(len(AWKWARD), dtype=dtype)
        base.scatter_reduce(0, index, source, reduce, include_self=False)
    assert [call.verified for call in log.calls] == [True]


def test_sixteen_bit_sums_are_held_to_float64_and_not_to_stock(acme, log):
    base, index = torch.zeros(2, dtype=torch.bfloat16), torch.zeros(1000, dtype=torch.int64)
    source = torch.tensor([1.0, 3.0]).bfloat16().repeat_interleave(500)
    with gems.use("acme", verify=True):
        assert base.index_reduce(0, index, source, "mean", include_self=False)[0] == 2
        (base + 10).scatter(0, index[:99], -0.1, reduce="add")
        (base + 1).index_add(0, index, source, alpha=-0.0005)
    assert [call.verified for call in log.calls] == [True] * 3


def test_a_share_is_sampled_without_touching_the_programs_generators(acme, x, log):
    states = random.getstate(), torch.get_rng_state().tolist()
    with gems.use("acme", verify=0.5):
        for _ in range(60):
            x.flip(0)
    assert {call.verified for call in log.calls} == {False, True}
    assert states == (random.getstate(), torch.get_rng_state().tolist())


def test_replay_fails_where_the_call_did_and_passes_elsewhere(broken_roll, x, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMS_VERIFY_DIR", str(tmp_path / "a new; folder"))
    path = saved(lambda: x[:, 1::2].expand(2, 4, 3).roll(1, 1))
    again, elsewhere = replay(path, "--json"), replay(path, "--backend", "interpreter")
    report = json.loads(again.stdout)
    assert (again.exit_code, report["matches"], report["kernel"]) == (1, False, "acme.copy")
    assert "strides [0, 6, 2] offset 1" in report["mismatch"] and report["mismatch"] in report["recorded"]
    assert elsewhere.exit_code == 0 and "roll matches the reference" in elsewhere.stdout
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("value", [math.nan, 1 - 2j, torch.tensor(3j)])
def test_a_reproducer_holds_the_operands_as_they_were_before_the_call(value, acme):
    acme.add(Copy, lambda *question: Plan([]))
    x, mask = torch.arange(9).cfloat(), torch.arange(9) > 3
    held = reproducer.load(saved(lambda: x.masked_fill_(mask, value))).call.args
    restored = [item.restored("cpu") if hasattr(item, "restored") else item for item in held]
    torch.testing.assert_close(restored, [x, mask, value], equal_nan=True)


def test_a_mismatch_is_reported_even_if_it_cannot_be_saved(broken_roll, x, tmp_path, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(reproducer, "MAX_BYTES", 95)
        assert "no reproducer was saved: its tensors hold 96 bytes" in mismatch(lambda: x.roll(1, 0))
    with monkeypatch.context() as patches:
        patches.setattr(verifier, "MAX_REPRODUCERS", 0)
        assert "no reproducer was saved: the limit" in mismatch(lambda: x.roll(1, 0))
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("GEMS_VERIFY_DIR", __file__)
    assert "no reproducer was saved" in mismatch(lambda: x.roll(1, 0))


DAMAGE = {
    "not a reproducer": lambda content: pickle.dumps([1, 2]),
    "cut short": lambda content: content[:-1],
    "damaged": lambda content: content[:60],
    "format version 2": lambda content: content.replace(b'"format_version": 1', b'"format_version": 2'),
    "no operator 'aten::add'": lambda content: content.replace(b"aten::roll", b"aten::add"),
    "not a tensor": lambda content: content.replace(b'"float32"', b'"load"'),
    "Dimension out of range": lambda content: content.replace(b"[1], [0]]", b"[1], [7]]"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_reproducer_is_refused_with_the_cause(cause, broken_roll, x):
    path = saved(lambda: x.roll(1, 0))
    path.write_bytes(DAMAGE[cause](path.read_bytes()))
    error = replay(path).exception
    assert isinstance(error, gems.ConfigError) and cause in str(error)


def test_a_missing_or_oversized_reproducer_is_refused(broken_roll, x):
    path = saved(lambda: x.roll(1, 0))
    with path.open("ab") as file:
        file.truncate(2 * reproducer.MAX_BYTES)
    assert "the limit is 256 MiB" in str(replay(path).exception)
    path.unlink()
    assert "No such file" in str(replay(path).exception)
