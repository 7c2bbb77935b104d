"""Sums, extremes, variances and norms in the forms that drawn calls do not take."""

import math
from functools import partial

import pytest
import torch
from torch.linalg import vector_norm

import gems_core as gems
from gems_core.checking.judge import Judge

aten = torch.ops.aten


def test_each_dtype_of_input_and_result(tester):
    x = (tester.noise(5, 70) * 3).round()
    dtypes = (torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64)
    for source in dtypes:
        y = x.abs().to(source)
        for result in (None, torch.bool, torch.int8, torch.float32):
            tester.agrees(f"sum {source} {result}", partial(y.sum, 1, dtype=result), "sum")
        tester.agrees(f"prod {source}", partial(y[:, :3].prod, 1), "prod")
        tester.agrees(f"mean {source}", partial(y.mean, 0, dtype=torch.float32), "mean")
        tester.agrees(f"logsumexp {source}", partial(y.logsumexp, 1), "logsumexp")
    tester.agrees("out= gives the dtype", lambda: torch.sum(x.half(), 1, out=x.new_empty(5)), "sum")
    tester.agrees(
        "wider norm", partial(vector_norm, x.half() * 200, dtype=torch.float32), "linalg_vector_norm"
    )
    assert not tester.faults, "\n".join(tester.faults)


def test_narrow_integers_are_summed_in_64_bits_where_32_could_overflow(tester):
    x = torch.full((1,), -(2**15), dtype=torch.int16, device=tester.device)
    for length in (2**15 - 1, 2**16 + 1):
        tester.agrees(length, x.expand(length).sum, "sum")
    assert not tester.faults, "\n".join(tester.faults)


def test_scalars_empty_rows_and_empty_lists_of_dims(tester):
    scalar, empty, x = tester.noise(), tester.noise(3, 0, 2), tester.noise(3, 4)
    programs = {
        "sum": lambda: (scalar.sum(-1, True), empty.sum(1), empty.sum(0), x.sum([], True)),
        "prod": lambda: (scalar.prod(0), empty.prod(1), empty.prod()),
        "mean": lambda: (scalar.mean(), empty.mean(1), x.mean(())),
        "amax": lambda: (scalar.amax(0), empty.amax(2), x.amax((), True)),
        "aminmax": lambda: tuple(x.aminmax()),
        "argmin": lambda: (scalar.argmin(), x.t().argmin(keepdim=True)),
        "max": lambda: (*scalar.max(0), *empty.max(0), *x.t().max(1, True), x.max()),
        "var_mean": lambda: (*torch.var_mean(scalar, correction=0), *torch.var_mean(x, [], correction=-2.5)),
        "linalg_vector_norm": lambda: (vector_norm(empty, 3, 1), vector_norm(x[:, :1] * 1e30, 2, 1)),
        "logsumexp": lambda: (scalar.logsumexp(0), empty.logsumexp(1), (x / 0).logsumexp(0)),
        "count_nonzero": lambda: (empty.count_nonzero(1), x.relu().count_nonzero(())),
        "nansum": lambda: (x.log().nansum(1), empty.nansum()),
    }
    for op, program in programs.items():
        tester.agrees(op, program, op)
    assert not tester.faults, "\n".join(tester.faults)


def test_what_stock_rejects_or_warns_of_reaches_it(tester):
    x, empty = tester.noise(3, 4), tester.noise(3, 0)
    programs = [
        ("sum", lambda: x.sum((1, -1))),
        ("sum", lambda: torch.sum(x, 0, dtype=torch.float64, out=x.new_empty(4))),
        ("sum", lambda: x.view(3, 4, *[1] * 63).sum(1)),
        ("mean", lambda: x.long().mean()),
        ("amax", lambda: empty.amax(1)),
        ("max", lambda: empty.max()),
        ("argmax", lambda: (x > 0).argmax()),
        ("var", lambda: x.var(1, correction=4)),
        ("std", lambda: x.long().std()),
        ("linalg_vector_norm", lambda: vector_norm(empty, -1, 1)),
        ("linalg_vector_norm", lambda: vector_norm(empty, math.inf)),
        ("linalg_vector_norm", lambda: vector_norm(x.half(), dtype=torch.bfloat16)),
        ("_softmax", lambda: aten._softmax(x.bfloat16(), 1, True)),
        ("_log_softmax", lambda: x.long().log_softmax(1)),
    ]
    for number, (op, program) in enumerate(programs):
        tester.leaves_to_stock(f"{op} {number}", program, op)
    assert not tester.faults, "\n".join(tester.faults)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_equal_values_have_exactly_their_mean_and_no_variance(tester, dtype):
    info = torch.finfo(dtype)
    sizes = (info.tiny * 100, 1000, info.max**0.5, info.max**0.7, info.max / 8)
    values = torch.cat([tester.noise(4, 1, dtype=dtype) * size for size in sizes])
    values[-1] = info.min
    for length in (7, 197, 5003):
        x = values.repeat(1, length)
        columns = x.t().contiguous()
        with tester.serving() as log:
            results = torch.var_mean(x, 1), torch.var_mean(columns, 0)
        assert [call.outcome for call in log.calls] == ["served"] * 2
        for variance, mean in results:
            assert torch.equal(mean, x[:, 0]) and not variance.any(), length


def test_huge_unequal_values_have_their_mean_and_a_variance_that_may_overflow(tester):
    x = (tester.noise(3, 197) + 1000) * torch.tensor([[1e17], [1e25], [1e35]], device=tester.device)
    with tester.serving() as log:
        found = torch.var_mean(x, 1)
    assert [call.outcome for call in log.calls] == ["served"]
    torch.testing.assert_close(found, tuple(each.float() for each in torch.var_mean(x.double(), 1)))


def test_each_norm_of_huge_equal_values_is_zero(tester):
    x = torch.full((3, 4, 197), torch.finfo(torch.float32).min, device=tester.device)
    with tester.serving("normalization") as log:
        results = (
            torch.layer_norm(x, [197]),
            torch.group_norm(x, 2),
            torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[0],
        )
    assert [call.outcome for call in log.calls] == ["served"] * 3
    assert not any(result.any() for result in results)


def test_no_length_or_number_is_pinned(tester):
    x = tester.noise(6, 50)
    with tester.serving():
        explanations = [
            gems.explain(torch.var, x, 1, correction=0.5),
            gems.explain(vector_norm, x, 2.5, 1),
            gems.explain(torch.native_batch_norm, x, None, None, x[0].clone(), x[1].clone(), True, 0.3, 1e-3),
        ]
    assert [(each.reason, each.pins) for each in explanations] == [(None, ())] * 3


def test_the_judge_forgives_only_the_rows_that_overflow_in_some_order():
    x = torch.tensor([[1e-30, 1e30, 1e-30, 1e30], [2.0, 3.0, 0.5, 0.25]])

    def stock(change):
        return {"result": (x if change is None else change.tensor(x, is_first=True)).cumprod(1)[:, -1]}

    with gems.use("interpreter", ops="prod"):
        problem = gems.explain(torch.prod, x, 1).candidates[-1].problem
    judge = Judge(stock, problem=problem, tolerance=4)
    assert judge.fault({"result": torch.tensor([math.nan, 0.75])}) is None
    assert judge.fault({"result": torch.tensor([1.0, 0.7501])})
