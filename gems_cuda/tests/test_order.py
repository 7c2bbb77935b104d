"""Each path of the scans and the sorts, in simulation and on a GPU."""

import pytest
import torch

import gems_core as gems
from gems_core.conformance.compiling import compile_all
from gems_core.direct.explain import chosen_plans
from gems_cuda.driver import DRIVER


def served(function, x, profile="one-sm"):
    """The results, and the kernels that gave them."""
    settings = {"simulate": True, "profile": profile} if x.is_cpu else {}
    with gems.use("cuda", ops="order", routing="always", **settings), gems.record() as log:
        results = function(x)
    return results, [call.kernel for call in log.calls]


def integers(low, high, *shape, dtype=torch.float32):
    values = torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0))
    return values.to(dtype)


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "profile"),
    [
        ((70, 24), 1, torch.float32, "one-sm"),
        ((3, 9001), 1, torch.float32, "one-sm"),
        ((2, 20_000), 1, torch.float32, "h100"),
        ((9001,), 0, torch.bool, "h100"),
        ((2, 300, 36), 1, torch.int32, "one-sm"),
        ((900, 5), 0, torch.float32, "h100"),
        ((1100, 3), 0, torch.int64, "h100"),
        ((19, 1028), 0, torch.float32, "one-sm"),
    ],
)
def test_scans(device, shape, dim, dtype, profile):
    x = integers(0, 4, *shape, dtype=dtype).to(device)
    result, kernels = served(lambda x: x.cumsum(dim), x, profile)
    assert kernels == ["cuda.scan"]
    assert torch.equal(result, x.cumsum(dim))


@pytest.mark.parametrize(
    ("x", "kernel"),
    [
        (integers(-9, 9, 37, 50), "cuda.sort"),
        (integers(-9, 9, 300, 3, dtype=torch.bfloat16).t(), "cuda.sort"),
        (integers(-3, 3, 5, 40, dtype=torch.int64) * (2**31 + 5), "cuda.sort"),
        (integers(-300, 300, 2, 4100, dtype=torch.float16), "cuda.sort_radix"),
        (integers(2**40 - 300, 2**40 + 300, 3200, dtype=torch.int64), "cuda.sort_radix"),
        (integers(-(2**31), 2**31, 4100, dtype=torch.int32), "cuda.sort_radix"),
    ],
)
def test_sorts(device, x, kernel):
    x, descending = x.to(device), x.dim() == 2
    results, kernels = served(lambda x: x.sort(stable=True, descending=descending), x)
    assert kernels == [kernel]
    assert all(map(torch.equal, results, x.sort(stable=True, descending=descending)))


def stocks_picks(row, k, ordered):
    """The positions that CUDA's ``topk`` gives for a list of numbers."""
    best = sorted(range(len(row)), key=lambda at: -row[at])[:k]
    picks = sorted(best, key=lambda at: (row[at] == row[best[-1]], at))
    if not ordered or k > 32:
        return best if ordered else picks
    picks += [None] * (32 - k)
    for size, stride in ((2**level, 2**step) for level in range(1, 6) for step in reversed(range(level))):
        for first in (at for at in range(32) if not at & stride):
            a, b = picks[first], picks[first + stride]
            if (b is None or (a is not None and row[a] > row[b])) == bool(first & size):
                picks[first], picks[first + stride] = b, a
    return picks[:k]


@pytest.mark.parametrize(
    ("length", "k", "ordered"),
    [(20, 6, True), (100, 19, True), (100, 7, False), (1100, 50, True), (1201, 3, True)],
)
def test_topk_has_stocks_ties(device, length, k, ordered):
    x = integers(0, length // 4, 3, length).to(device)
    (values, indices), kernels = served(lambda x: x.topk(k, sorted=ordered), x)
    assert kernels == ["cuda.sort"]
    assert torch.equal(values, x.gather(1, indices))
    assert indices.tolist() == [stocks_picks(row, k, ordered) for row in x.tolist()]
    assert x.is_cpu or torch.equal(indices, x.topk(k, sorted=ordered).indices)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "length", "samples"), [(300, 5, 1), (40, 50_257, 1), (40, 1000, 7)])
def test_multinomial_draws_what_stock_does(dtype, rows, length, samples):
    p = integers(0, 3, rows, length, dtype=dtype).cuda().index_fill_(1, torch.tensor([0]).cuda(), 1)
    torch.manual_seed(0)
    picks, kernels = served(lambda p: p.multinomial(samples), p)
    state = torch.cuda.get_rng_state()
    torch.manual_seed(0)
    assert "cuda.reduce" in kernels[0]
    assert torch.equal(picks, p.multinomial(samples))
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_every_kernel_compiles():
    calls = [
        (torch.cumsum, torch.empty(2, 20_000), 1),
        (torch.cumprod, torch.empty(8, 1000), 0),
        (torch.topk, torch.empty(2, 2000), 2),
        (torch.sort, torch.empty(5000, dtype=torch.int32)),
    ]
    with gems.use("cuda", simulate=True):
        plans = [plan for call in calls for plan in chosen_plans(gems.explain(*call))]
    compiled = {binary.name.removeprefix("gems_") for binary in compile_all(plans, ("cuda", 90, 32), DRIVER)}
    assert compiled == {
        *("scan_tiles", "scan_held", "least_of_groups", "sort_held", "order_ties"),
        *("find_extremes", "count_digits", "total_counts", "move_tiles"),
    }
