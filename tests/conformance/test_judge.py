"""The judge, on programs that misbehave only while a backend is serving."""

import itertools
from dataclasses import replace

import pytest
import torch

from gems_core.conformance.catalog import Selection, select
from gems_core.conformance.checks import Check, CheckCall
from gems_core.conformance.judge import judge
from gems_core.conformance.observe import copy_operands
from gems_core.conformance.runner import run_here
from gems_core.dispatch import router
from gems_core.dispatch.session import active


def verdict(subject, spoil, *, runs=1, served_by="kernel", **traits):
    def function(x):
        result = x.flip(0)
        return spoil(x, result) if active() else result

    x = torch.tensor([[0.0, 1.0, 9.0], [2.0, 3.0, 9.0]])[:, :2]
    check = Check(
        "flip/test/spoilt", lambda: CheckCall(function, (x,), **traits), runs=runs, served_by=served_by
    )
    return judge(check, subject)


def write_beside(x, result):
    x.as_strided((1,), (1,), 2).zero_()
    return result


def test_a_right_answer_passes_and_names_its_kernel(subject):
    result = verdict(subject, lambda x, y: y)
    assert (result.status, result.kernels) == ("passed", ("portable.copy",))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda x, y: y.nextafter(y + 1), "4 of 4 values differ"),
        (lambda x, y: torch.where(y == 0, -0.0, y), "expected 0.0, got -0.0"),
        (lambda x, y: y.double(), "expected dtype"),
        (lambda x, y: y.flatten(), "expected shape"),
        (lambda x, y: y.t().contiguous().t(), "expected strides"),
        (lambda x, y: (y, y), "expected ['result']"),
        (lambda x, y: x.as_strided((2, 2), (2, 1)), "expected memory shared with []"),
        (write_beside, "the memory of args[0]: 1 of 6 values differ"),
        (lambda x, y: y[5], "expected no error, got IndexError"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cpu:0"], ids=["simulated", "as_a_device"])
def test_each_kind_of_difference_fails(subject, device, spoil, complaint):
    result = verdict(replace(subject, device=device), spoil)
    assert result.status == "failed"
    assert complaint in result.reason


def test_rounding_is_forgiven_unless_it_varies_where_stocks_does_not(subject):
    errors = itertools.cycle([2e-7, 4e-7])

    def drift(x, y):
        return y * (1 + next(errors))

    assert verdict(subject, drift, tolerance=4).status == "passed"
    assert (
        "two runs differ, and stock PyTorch's do not" in verdict(subject, drift, runs=2, tolerance=4).reason
    )
    assert "must repeat" in verdict(subject, drift, runs=2, tolerance=4, deterministic=True).reason
    assert not torch.are_deterministic_algorithms_enabled()


def test_another_error_than_stocks_fails(subject):
    def function():
        raise RuntimeError("ours" if active() else "stock's")

    result = judge(Check("flip/test/error", lambda: CheckCall(function, ())), subject)
    assert result.reason.startswith("expected RuntimeError: stock's, got RuntimeError: ours")


def test_half_precision_is_held_to_float64_and_not_to_stock(subject):
    def mean(x, source):
        result = x.index_reduce(0, torch.zeros(1000, dtype=torch.int64), source, "mean", include_self=False)
        return result.fill_(4) if active() else result

    source = torch.tensor([1.0] * 500 + [3.0] * 500, dtype=torch.bfloat16)
    call = CheckCall(mean, (source[:1].clone(), source), rounds=True)
    assert "expected 2.0, got 4.0" in judge(Check("index_reduce/test/mean", lambda: call), subject).reason


@pytest.mark.parametrize(("alpha", "status"), [(1, "failed"), (3, "passed")])
def test_a_formula_may_be_one_rounding_off_only_if_chips_round_it_differently(subject, alpha, status):
    def add(x):
        result = torch.add(x, x, alpha=alpha)
        return result.nextafter(result * 2) if active() else result

    assert (
        judge(Check("add/test/off", lambda: CheckCall(add, (torch.rand(9) + 1,))), subject).status == status
    )


@pytest.mark.parametrize(("error", "status"), [(1e-4, "passed"), (1e-2, "failed")])
def test_a_sum_that_cancels_is_held_to_the_size_of_its_terms(subject, error, status):
    def total(x):
        return x.sum().add_(error if active() else 0)

    call = CheckCall(total, (torch.tensor([512.0, -512.0, 0.25]),))
    assert judge(Check("sum/test/off", lambda: call), subject).status == status


def test_routing_must_be_proved(subject):
    bypass = Check("flip/test/bypass", lambda: CheckCall(torch.neg, (torch.ones(2),)))
    assert "no call of flip reached the backend" in judge(bypass, subject).reason
    assert "must reach stock" in verdict(subject, lambda x, y: y, served_by="stock").reason


def test_the_environment_cannot_exclude_an_operator(subject, monkeypatch):
    monkeypatch.setenv("GEMS_OPS", "roll")
    monkeypatch.setenv("GEMS_EXCLUDE", "flip")
    assert verdict(subject, lambda x, y: y).kernels == ("portable.copy",)


def test_a_bad_index_on_a_device_needs_a_process_of_its_own(subject):
    device = replace(subject, device="cpu:0", device_assert=True)
    checks = select(device, Selection(only=("gather/bounds/*",)))
    assert [result.status for result in run_here(device, checks)] == ["skipped", "skipped"]
    assert "expected a device-side assert" in next(run_here(device, checks[:1])).reason
    assert judge(replace(checks[0], out_of_range=False), device).status == "skipped"


def test_copies_keep_layout_and_shared_memory():
    base = torch.arange(24.0).view(4, 6)
    views = (base[1:, ::2], base[2].expand(3, 6))
    (first, second), _ = copy_operands(CheckCall(torch.add, views), "cpu")
    assert [(x.stride(), x.storage_offset()) for x in (first, second)] == [((6, 2), 6), ((0, 1), 12)]
    first.zero_()
    assert (second[0, 0], base[2, 0]) == (0, 12)


def test_an_exponential_tail_may_outlast_the_zero_that_stock_cancels_to(subject):
    call = CheckCall(torch.nn.functional.gelu, (torch.tensor([-10.375]).bfloat16(),), rounds=True)
    result = judge(Check("gelu/test/tail", lambda: call), subject)
    assert (result.status, result.kernels) == ("passed", ("portable.map",))


@pytest.mark.parametrize("op", ["nll_loss_backward", "nll_loss2d_backward", "embedding_dense_backward"])
def test_a_bad_index_is_checked_without_stock_where_it_would_follow_it(op, subject, monkeypatch):
    checks = select(subject, Selection(ops=(op,), only=("*/bounds/*",)))
    results = list(run_here(subject, checks))
    assert [result.status for result in results] == ["passed"] * 4
    assert [bool(result.kernels) for result in results] == [False, True] * 2
    monkeypatch.setattr(router, "first_fault", lambda *_: None)
    assert "expected an IndexRangeError" in judge(checks[0], subject).reason
