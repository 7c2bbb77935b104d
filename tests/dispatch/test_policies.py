"""Fallback, routing, and calls that PyTorch rejects."""

import math
import warnings
from dataclasses import replace

import pytest
import torch

import gems_core as gems
from gems_core.plugin import Copy
from gems_core.portable.moves import plan_copy

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

ROWS, FIRST = torch.tensor([0, 2]), torch.arange(6) == 0


def test_allow_runs_stock_and_records_why(x, log):
    with gems.use("interpreter", ops="indexing"):
        assert x.masked_fill(FIRST, ROWS[1])[1].tolist() == [2, 7, 8, 9, 10, 11]
    (call,) = log.calls
    assert (call.outcome, call.backend, call.kernel) == ("cannot", None, None)
    assert "the same dtype" in call.reason


def test_warn_warns_once_for_each_operator_and_reason_at_the_callers_line(x):
    wide = x.to(torch.complex128)
    with gems.use("interpreter", fallback="warn"), pytest.warns(gems.GemsWarning) as caught:
        warnings.simplefilter("always")
        x.masked_fill(FIRST, ROWS[1]), x[1:].masked_fill(FIRST, ROWS[0])
        gems.ops.masked_fill(wide, FIRST, 1), gems.ops.masked_fill(wide, FIRST, 2)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert "cannot serve masked_fill: the elements are wider" in str(caught[1].message)


def test_error_refuses_and_leaves_the_destination_untouched(x):
    before = x.clone()
    with gems.use("interpreter", fallback="error"), pytest.raises(gems.FallbackError, match="index_put"):
        x[:, :3][ROWS, ROWS] = -1.0
    assert torch.equal(x, before)


def test_stocks_inner_calls_are_not_the_programs(acme, outcomes):
    acme.add(Copy, lambda *question: replace(plan_copy(*question), slower="stock wins"))
    with gems.use("acme", fallback="error"):
        torch.ones(2, 2).roll((1, 1), (0, 1))
    assert outcomes() == [("roll", "slower")]


def test_fastest_leaves_small_calls_to_stock_under_every_policy(acme, x, outcomes):
    with gems.use("acme", fallback="error"):
        assert x[0].roll(1).tolist() == [5, 0, 1, 2, 3, 4]
        x.roll(1)
    with gems.use("acme", routing="always"):
        x[0].roll(1)
    assert outcomes() == [("roll", "slower"), ("roll", "served"), ("roll", "served")]


def test_fastest_takes_a_planners_word_that_stock_is_faster(acme, x, log):
    acme.add(Copy, lambda *question: replace(plan_copy(*question), slower="a memcpy wins"))
    for routing in ("fastest", "always"):
        with gems.use("acme", routing=routing, fallback="error"):
            x.roll(1)
    assert [(call.kernel, call.reason) for call in log.calls] == [
        (None, "acme.copy: a memcpy wins"),
        ("acme.copy", None),
    ]


def test_a_layout_is_planned_once_and_shared_by_no_other(acme, x):
    problems = []
    acme.add(Copy, lambda problem, *rest: problems.append(problem) or plan_copy(problem, *rest))
    views = [x, x.t(), x.int(), torch.arange(25.0)[1:].view(4, 6)]
    expected = [view.flip(0) for view in views]
    with gems.use("acme"):
        for _ in range(2):
            assert all(map(torch.equal, [view.flip(0) for view in views], expected))
    # The second layout of one signature is planned twice more: watched, and on traced sizes.
    assert (len(problems), len(acme.launched)) == (4 + 2, 8)


INVALID = {
    "dim": lambda x: x.index_add_(2, ROWS, x[:2].clone()),
    "dtype": lambda x: x.index_copy_(0, ROWS, x[:2].double()),
    "shape": lambda x: x.scatter_add_(1, ROWS, x.clone()),
    "reduction": lambda x: x.index_reduce_(0, ROWS, x[:2].clone(), "median"),
    "overlap": lambda x: x.index_add_(0, ROWS, x[1:3]),
    "out": lambda x: torch.gather(x.int(), 0, ROWS[None], out=x),
    "index": lambda x: x.index_fill_(0, torch.tensor([0, 4]), -1),
    "value": lambda x: x.masked_fill_(x > 0, 1e300),
    "shifts": lambda x: x.roll((1, 2), 0),
}


@pytest.mark.parametrize("fallback", ["allow", "warn", "error"])
@pytest.mark.parametrize("fault", INVALID)
def test_a_rejected_call_raises_pytorchs_error_and_changes_nothing(fault, fallback, x, outcomes):
    with pytest.raises((RuntimeError, IndexError)) as stock:
        INVALID[fault](x.clone())
    before = x.clone()
    with gems.use("interpreter", fallback=fallback), pytest.raises(stock.type) as ours:
        warnings.simplefilter("error", gems.GemsWarning)
        INVALID[fault](x)
    assert (ours.type, str(ours.value)) == (stock.type, str(stock.value))
    assert torch.equal(x, before)
    # The arguments of the call may have been made by served calls.
    *earlier, last = (outcome for _, outcome in outcomes())
    assert last == "invalid" and set(earlier) <= {"served"}


SCALARS = [
    (torch.int64, 2**63 - 1),
    (torch.int64, -(2**63)),
    (torch.int64, 2**53 + 1),
    (torch.int32, 2.7),
    (torch.bool, True),
    (torch.float64, 0.1),
    (torch.float64, 2**63 + 2**20),
    (torch.float32, -0.0),
    (torch.float32, 0.0),
    (torch.float16, -math.inf),
    (torch.bfloat16, math.nan),
    (torch.complex64, 1 - 2j),
]


@pytest.mark.parametrize(("size", "outcome"), [(3, "slower"), (30, "served")])
def test_python_scalars_arrive_intact(acme, size, outcome, outcomes):
    mask, index = torch.arange(size) != 1, torch.arange(1, size)

    def results():
        for dtype, value in SCALARS:
            base = torch.ones(size, dtype=dtype)
            filled = (
                base.masked_fill(mask, value),
                base.index_fill(0, index, value),
                base.scatter(0, index, value),
            )
            yield [repr(result.tolist()) for result in filled]

    expected = list(results())
    with gems.use("acme"):
        assert list(results()) == expected
    assert {seen for _, seen in outcomes()} == {outcome}


@pytest.mark.parametrize("profile", ["atomics", "no-atomics"])
def test_the_deterministic_flag_picks_a_plan_with_a_fixed_order(profile, log, request):
    index, values, base = torch.randint(3, (40,)), torch.randn(40), torch.zeros(3)
    with gems.use("interpreter", profile=profile):
        base.index_add(0, index, values)
        request.getfixturevalue("deterministic")
        first, second = base.index_add(0, index, values), base.index_add(0, index, values)
        assigned = base.index_copy(0, index, values)
    assert torch.equal(first, second)
    assert assigned.tolist() == [values[index == row][-1] for row in range(3)]
    assert {call.kernel for call in log.calls[1:4]} == {"portable.copy+portable.scatter_sorted"}
