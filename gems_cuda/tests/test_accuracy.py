"""Each scatter kernel is as accurate as stock PyTorch, and repeats its result wherever stock does."""

import math

import numpy as np
import pytest
import torch

import gems_core as gems
from gems_core.conformance.suites.accuracy import hazards
from gems_core.plugin import Sort

on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

bf16, f32, f64 = torch.bfloat16, torch.float32, torch.float64
T = torch.Tensor


@pytest.fixture
def flushing_atomics(monkeypatch):
    """In the simulator, a float32 atomic on global memory flushes a subnormal term, as PTX says it does."""
    from triton.runtime.interpreter import interpreter_builder as builder

    atomic = builder.create_atomic_rmw

    def flushing(operation, pointers, terms, *rest):
        if terms.data.dtype == np.float32:
            normal = np.abs(terms.data) >= np.finfo(np.float32).tiny
            terms = type(terms)(np.where(normal | np.isnan(terms.data), terms.data, 0), terms.dtype)
        return atomic(operation, pointers, terms, *rest)

    monkeypatch.setitem(vars(builder), "create_atomic_rmw", flushing)


def serving(device, **settings):
    simulated = {"simulate": True, "profile": "one-sm"} if device == "cpu" else {}
    return gems.use("cuda", ops="indexing", **simulated, **settings)


def run(kernel, device, function, x, *args, runs=1, **config):
    """The distinct results of so many runs of `kernel`. A single run is also verified against stock."""
    args, results = [arg.to(device) if isinstance(arg, T) else arg for arg in args], {}
    with serving(device, verify=runs == 1), gems.record() as log:
        prepared = gems.prepare(function, x.to(device), *args, config={"kernel": kernel, **config})
        for _ in range(runs):
            result = prepared(x.to(device, copy=True), *args).cpu()
            results[result.view(torch.uint8).numpy().tobytes()] = result
    assert [call.kernel for call in log.calls] == [kernel] * runs
    assert runs > 1 or log.calls[0].verified
    return list(results.values())


# A kernel, the sizes before and after the indexed axis, its updates in the simulator, and its settings.
PATHS = {
    "atomics": ("cuda.scatter_atomic", 1, 8, 96, {}),
    "atomics on copies": ("cuda.scatter_atomic", 1, 1, 8192, {}),
    "lines": ("cuda.scatter_lines", 2, 1, 258, {"warps": 2, "unroll": 2}),
    "slabs": ("cuda.scatter_slabs", 2, 5, 96, {}),
    "tensor cores": ("cuda.scatter_product", 40, 1, 96, {}),
    "strips of vectors": ("cuda.scatter_segments", 1, 128, 96, {}),
    "strips of elements": ("cuda.scatter_segments", 1, 33, 96, {}),
    "narrow strips": ("cuda.scatter_segments", 1, 3, 96, {}),
}


def takes(kernel, how, dtype):
    only = {
        "cuda.scatter_lines": (how == "sum" and dtype != f64),
        "cuda.scatter_product": how == "sum" and dtype == bf16,
    }
    usual = kernel == "cuda.scatter_segments" or (how != "prod" and (dtype != f64 or "atomic" in kernel))
    return only.get(kernel, usual)


@pytest.mark.parametrize(
    ("path", "how", "dtype"),
    [
        pytest.param(path, how, dtype, id=f"{path}-{how}-{dtype}")
        for path, (kernel, *_) in PATHS.items()
        for how, dtype in (("sum", f32), ("sum", bf16), ("sum", f64), ("mean", bf16), ("prod", f32))
        if takes(kernel, how, dtype)
    ],
)
def test_subnormals_overflows_and_long_runs(path, how, dtype, device, request):
    kernel, before, after, count, config = PATHS[path]
    if device == "cuda":
        count *= 128 if path == "atomics on copies" else 4 if "strips" not in path else 100
    elif dtype == bf16:
        request.getfixturevalue("flushing_atomics")
    own, index, source = hazards(how, count, 8, dtype, path)
    own, source = (x[None, :, None].repeat(before, 1, after) for x in (own, source))
    args = 1, index[None, :, None].expand_as(source), source, how
    exact = own.double().scatter_reduce(1, args[1].contiguous(), source.double(), how)
    (result,) = run(kernel, device, T.scatter_reduce_, own, *args, **config)
    # Verification excuses what stock could do too. Stock's float32 atomics flush the second target's terms.
    held = [1, 2, 3] if how == "prod" else [1, 2] if dtype == bf16 or "atomic" not in kernel else [2]
    torch.testing.assert_close(result[:, held], exact[:, held].to(dtype), rtol=2**-6, atol=0)


def test_a_zero_stays_zero_under_factors_that_overflow(device):
    args = 0, torch.zeros(64).long(), torch.full((64, 16), 1e10), "prod"
    (result,) = run("cuda.scatter_segments", device, T.index_reduce_, torch.zeros(1, 16), *args)
    assert result.tolist() == [[0.0] * 16]


@pytest.mark.parametrize("how", ["amax", "amin"])
@pytest.mark.parametrize("kernel", ["atomic", "lines", "slabs", "segments"])
def test_extremes_keep_subnormals_and_always_pick_the_same_zero(kernel, how, device):
    sign = 1 if how == "amax" else -1
    x = sign * torch.tensor([[-0.0, 0.0, -1e-40, 1e-41]] * 2)
    new = sign * torch.tensor([[0.0, -0.0, -1e-41, 1e-40]] * 2)
    index = torch.arange(4).repeat(2, 1)
    (result,) = run(f"cuda.scatter_{kernel}", device, T.scatter_reduce_, x, 1, index, new, how)
    expected = sign * torch.tensor([[0.0, 0.0, -1e-41, 1e-40]] * 2)
    assert torch.equal(result, expected)
    # The simulator's own maximum of two zeros is NumPy's, and only the atomic kernel takes none.
    if device == "cuda" or kernel == "atomic":
        assert torch.equal(result.signbit(), expected.signbit())


@on_gpu
def test_a_mean_has_the_bits_of_one_division(device):
    # The simulator has no fused multiply-add, on which the kernel's correction rests.
    index = torch.arange(1, 301).repeat_interleave(torch.arange(1, 301)) - 1
    scales = torch.tensor([1.0, 2.0**-130, 2.0**100, -0.0]).repeat(16)
    source = torch.randint(1, 99, (len(index), 64), generator=torch.Generator().manual_seed(0)) * scales
    x = torch.zeros(300, 64) * scales
    (result,) = run("cuda.scatter_segments", device, T.index_reduce_, x, 0, index, source, "mean")
    assert torch.equal(result, x.index_reduce(0, index, source, "mean"))


@on_gpu
@pytest.mark.parametrize("kernel", ["atomic", "lines", "slabs", "segments"])
def test_alpha_times_a_lone_update_is_rounded_as_stock_rounds_it(kernel, device):
    torch.manual_seed(0)
    x, index, source = torch.randn(40, 3000), torch.randperm(3000), torch.randn(40, 3000)
    function = lambda x, *args: x.index_add_(*args, alpha=0.3)  # noqa: E731
    (result,) = run(f"cuda.scatter_{kernel}", device, function, x, 1, index, source)
    assert torch.equal(result, function(x.to(device), 1, index.to(device), source.to(device)).cpu())


@on_gpu
@pytest.mark.parametrize(
    ("kernel", "shape", "dim"), [("segments", (2**18, 32), 0), ("lines", (64, 2**14), 1)]
)
def test_equal_terms_give_one_sum(kernel, shape, dim, device):
    source, extent = torch.full(shape, 0.1), 4096 if dim == 0 else 16
    x = torch.zeros(extent, shape[1]) if dim == 0 else torch.zeros(shape[0], extent)
    index = torch.randint(extent, (shape[dim],), generator=torch.Generator().manual_seed(0))
    assert len(run(f"cuda.scatter_{kernel}", device, T.index_add_, x, dim, index, source, runs=8)) == 1


def put(x, index, source):
    return x.index_put_((index,), source, accumulate=True)


@pytest.mark.parametrize(
    ("function", "count"), [(put, 512), (put, 2**20), (lambda x, *rest: x.index_add_(0, *rest), 16)]
)
def test_a_sum_that_stock_repeats_is_grouped_by_a_stable_sort(function, count):
    x, index, source = torch.empty(50, 64), torch.empty(count, dtype=torch.int64), torch.empty(count, 64)
    with gems.use("cuda", simulate=True):
        (chosen,) = (c for c in gems.explain(function, x, index, source).candidates if c.verdict == "chosen")
    first, second, *_ = chosen.plan.steps
    assert chosen.kernel == "cuda.scatter_segments"
    assert isinstance(second, Sort) or first.kernel.__name__ == "rank_all"


def by_default(function, *args):
    """The result under default settings, which must give the call to a kernel."""
    with gems.use("cuda", ops="indexing"), gems.record() as log:
        result = function(*args)
    assert [call.outcome for call in log.calls] == ["served"]
    return result


@on_gpu
@pytest.mark.parametrize("count", [512, 2**17])
def test_an_accumulating_index_put_repeats(count, device):
    index, source = torch.randint(50, (count,), device=device), torch.randn(count, 64, device=device)
    first, *others = (by_default(put, source.new_zeros(50, 64), index, source) for _ in range(6))
    assert all(torch.equal(first, other) for other in others)


@on_gpu
def test_seeded_training_through_a_table_repeats(device):
    def train():
        torch.manual_seed(0)
        table = torch.randn(50, 64, device=device, requires_grad=True)
        for _ in range(30):
            tokens = torch.randint(50, (8, 512), device=device)
            loss = (table[tokens] - torch.randn(8, 512, 64, device=device)).square().mean()
            with torch.no_grad():
                table -= 100 * torch.autograd.grad(loss, table)[0]
        return table

    with gems.use("cuda", ops="indexing"), gems.record() as log:
        first, *others = (train() for _ in range(6))
    assert {call.outcome for call in log.calls if call.op == "index_put"} == {"served"}
    assert all(torch.equal(first, other) for other in others)


@on_gpu
def test_a_long_run_into_one_target_is_as_accurate_as_stocks(device):
    index, source = torch.zeros(2**19, device=device).long(), torch.full((2**19,), 0.1, device=device)
    exact = source.double().sum()
    ours, stocks = (
        by_default(put, source.new_zeros(16), index, source),
        put(source.new_zeros(16), index, source),
    )
    assert abs(ours[0] - exact) <= abs(stocks[0] - exact)


@on_gpu
@pytest.mark.parametrize(
    ("function", "value", "dtype", "extent"),
    [(put, 1e-40, f32, 2**22), (lambda x, *rest: x.index_add_(0, *rest), 1e-39, bf16, 2**20)],
)
def test_subnormal_sums_are_stocks(function, value, dtype, extent, device):
    index = torch.arange(2**24, device=device) % extent
    source = torch.full((2**24,), value, dtype=dtype, device=device)
    expected = function(source.new_zeros(extent), index, source)
    assert expected.all() and math.isclose(expected[0].item(), value * 2**24 / extent, rel_tol=0.05)
    assert torch.equal(by_default(function, source.new_zeros(extent), index, source), expected)
