"""A recorded call runs again on made-up data, which stock must accept and the judge must be able to use."""

from dataclasses import replace

import pytest
import torch

import gems_core as gems
from gems_core.backends.tables import Table
from gems_core.backends.target import resolve
from gems_core.bench.drawn import bench_call
from gems_core.bench.oracle import Oracle, WrongResult
from gems_core.direct.intercept import capture
from gems_core.dispatch.router import Router
from gems_core.plugin import HostScalar
from gems_core.tuning import recorded
from gems_core.tuning.trials import Case, Trial

aten = torch.ops.aten
X, WHOLE = torch.ones(24, 8), torch.ones(24, 8, dtype=torch.int64)
MASK = torch.arange(192).view(24, 8) < 5
IMAGE = torch.ones(1, 1, 4, 4)
POOLED, WINNERS = aten.max_pool2d_with_indices(IMAGE, [2])
ENDS = torch.tensor([0, 8, 24], dtype=torch.int32)

CALLS = {
    "multinomial": lambda: X.multinomial(1),
    "grouped": lambda: aten._grouped_mm(X, torch.empty(3, 8, 8), ENDS),
    "pooling": lambda: aten.max_pool2d_with_indices_backward(
        POOLED, IMAGE, [2], [2], [0], [1], False, WINNERS
    ),
    "divisor": lambda: WHOLE.remainder(WHOLE),
    "repeats": lambda: aten.repeat_interleave.Tensor(WHOLE[0], output_size=11),
    "equal repeats": lambda: aten.repeat_interleave.Tensor(WHOLE[0, :1].expand(5), output_size=10),
    "short source": lambda: X.masked_scatter_(MASK, X[0]),
    "broadcast mask": lambda: X.masked_scatter_(MASK[:, :1], X[:2]),
    "values for a mask": lambda: X.index_put_((MASK,), X[0, :5]),
    "rows for a mask": lambda: X.index_put_((MASK[:, 0],), X[:3]),
    "list in place": lambda: torch._foreach_add_([X[:2], X[2:]], [X[:2], X[2:]], alpha=0.5),
}


def trial_of(function, target=None, **settings):
    target, call = target or resolve("interpreter"), capture(function, (), {}).read("cpu")
    entry = recorded.entry_of(replace(recorded.RecordedCall.of(call), **settings))
    return Trial(Case.of_record("call", target, recorded.call_of(entry)), target)


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_serves_the_made_up_call_and_is_right_also_after_a_timed_run(name):
    trial = trial_of(CALLS[name])
    with gems.record() as log:
        trial.checked(Table())()
        trial.checked(Table())
    assert [call.outcome for call in log.calls] == ["served"] * 3


def test_a_host_scalar_keeps_its_value_which_may_choose_the_kernel():
    call = recorded.RecordedCall.of(capture(X.mul, (X,), {}).read("cpu"))
    trial = trial_of(lambda: X.mul(X), args=[call.args[0], HostScalar(0.5, torch.float64)])
    assert trial.call.args[1].item() == 0.5


def test_groups_are_whole_vectors_that_cover_the_rows():
    assert trial_of(CALLS["grouped"]).call.args[2].tolist() == [8, 16, 24]


def test_a_wrong_update_of_a_later_tensor_in_a_list_is_found(monkeypatch):
    trial, serve = trial_of(CALLS["list in place"]), Router.serve
    monkeypatch.setattr(Router, "serve", lambda router, call: serve(router, call) or call.args[0][1].add_(1))
    with pytest.raises(WrongResult, match=r"result\[1\]"):
        trial.checked(Table())


def test_a_threshold_can_be_judged_on_a_call_that_returns_nothing():
    call = bench_call(capture(torch._foreach_zero_, ([X.clone()],), {}))
    oracle = Oracle(call)
    oracle.prepare()
    with pytest.raises(WrongResult):
        oracle.check(call.args[0])
    oracle.check(call.run())


def test_a_call_that_names_a_dtype_is_held_to_float64_and_not_to_stocks_rounding():
    long = torch.empty(2**22)
    trial = trial_of(lambda: torch.linalg.vector_norm(long, dtype=torch.float32))
    right = torch.linalg.vector_norm(trial.call.args[0].double()).float()
    trial.oracle.check(right)
    with pytest.raises(WrongResult):
        trial.oracle.check(right * 1.01)


def test_a_call_is_tuned_under_the_settings_that_it_was_recorded_under():
    product = trial_of(lambda: X @ X.T, resolve("cuda", simulate=True), allows_tf32=True)
    quotient = trial_of(lambda: WHOLE / WHOLE, default_dtype=torch.bfloat16)
    assert product.lowering.problems[0].problem.tf32
    assert quotient.lowering.allocations[0].dtype == torch.bfloat16
    assert (torch.get_default_dtype(), torch.get_float32_matmul_precision()) == (torch.float32, "highest")
