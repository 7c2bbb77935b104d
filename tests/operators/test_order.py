"""What the conformance kit cannot see of scans, sorts and sampling."""

from dataclasses import replace

import pytest
import torch

import gems_core as gems
from gems_core.backends.target import resolve
from gems_core.conformance.compiling import compile_all
from gems_core.direct.explain import chosen_plans
from gems_core.direct.intercept import capture
from gems_core.planning.kernels import Choices
from gems_core.planning.planner import Planner
from gems_core.runtime.steps import NativeLaunch, SortStep


def served(function, *args, **settings):
    with gems.use("interpreter", ops="order", fallback="error", **settings), gems.record() as log:
        result = function(*args)
    assert {call.outcome for call in log.calls} == {"served"}
    return result


def steps(choices, function, *args):
    call = capture(function, args, {}).read("cpu")
    return Planner(choices, call.signature, function, compiles=False).route(call.inputs).steps


@pytest.mark.parametrize(
    ("routing", "has_stock_sort", "is_stocks"),
    [("fastest", True, True), ("fastest", False, False), ("always", True, False)],
)
def test_whose_sort_a_scatter_uses(routing, has_stock_sort, is_stocks):
    choices = Choices(resolve("interpreter", True, "no-atomics"), routing, {}, has_stock_sort=has_stock_sort)
    found = steps(choices, torch.index_add, torch.ones(5), 0, torch.arange(5), torch.ones(5))
    assert {type(step) for step in found} == ({NativeLaunch, SortStep} if is_stocks else {NativeLaunch})


@pytest.mark.parametrize(("samples", "replacement"), [(1, False), (2, False), (3, True)])
def test_multinomial_draws_each_category_as_often_as_it_should(samples, replacement):
    p = torch.tensor([1.0, 0, 4, 3, 0]).expand(1000, 5)
    torch.manual_seed(0)
    picks = served(torch.multinomial, p, samples, replacement)
    firsts = picks if replacement else picks[:, 0]
    shares = firsts.flatten().bincount(minlength=5) / firsts.numel()
    torch.testing.assert_close(shares, p[0] / 8, rtol=0, atol=0.05)
    assert p[0, picks].all()
    assert replacement or picks.diff().all()


@pytest.mark.parametrize("row", [[1, -1], [1, torch.nan], [1, torch.inf], [0, 0]])
def test_multinomial_refuses_what_is_no_distribution(row):
    with gems.use("interpreter"), pytest.raises(RuntimeError, match="probabilit"):
        torch.multinomial(torch.tensor([[1.0, 1], row]), 1)


@pytest.mark.parametrize("ordered", [True, False])
def test_verification_allows_other_ties_but_no_other_values(ordered):
    x = (torch.arange(120.0) * 7 % 5).view(3, 40)
    values, indices = served(torch.topk, x, 11, 1, True, ordered, verify=True)
    assert not torch.equal(indices, x.topk(11, sorted=ordered).indices)
    with gems.use("interpreter"):
        problem = gems.explain(torch.topk, x, 11, sorted=ordered).candidates[0].problem
    operands = {"source": x, "values": values, "indices": indices}
    assert problem.leeway.is_possible_winner(operands, indices)
    assert not problem.leeway.is_possible_winner(operands | {"indices": indices.flip(1)}, indices)
    assert not replace(problem, descending=False).leeway.is_possible_winner(operands, indices)


@pytest.mark.parametrize("backend", ["interpreter", "cuda"])
@pytest.mark.parametrize(
    "function", [lambda x: x.cumsum(1), lambda x: x.sort(stable=True), lambda x: x.topk(2)]
)
def test_rows_of_any_length_compile_few_kernels(backend, function):
    choices = Choices(resolve(backend, True), "always", {})
    lengths = [2**power + extra for power in range(1, 11) for extra in (0, 1)]
    assert len({step.kernel for n in lengths for step in steps(choices, function, torch.empty(300, n))}) <= 12


@pytest.mark.parametrize("target", [("cuda", 90, 32), ("hip", "gfx942", 64)])
def test_the_portable_kernels_compile(target):
    with gems.use("interpreter"):
        explained = gems.explain(torch.cumsum, torch.empty(5000), 0), gems.explain(torch.sort, torch.empty(8))
    binaries = compile_all([plan for each in explained for plan in chosen_plans(each)], target)
    assert {binary.name for binary in binaries} == {"gems_scan_rows", "gems_merge_runs"}
