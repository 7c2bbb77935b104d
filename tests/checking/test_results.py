"""The judge of results: the wrong ones that it must reject, and the right ones that it must not."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import gems_core as gems
from gems_core.checking.judge import Judge
from gems_core.checking.reference import last_problem, lowering_of, results_of
from gems_core.direct.intercept import capture

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

bf16, f32, f64 = torch.bfloat16, torch.float32, torch.float64


def add(x, index, source):
    return x.index_add(0, index, source)


def put(x, index, source):
    return x.index_put((index,), source, accumulate=True)


def multiply(x, index, source):
    return x.index_reduce(0, index, source, "prod")


def run_of(function, args):
    def run(change):
        return results_of(function(*(change.tensor(x, x is args[0]) if change else x for x in args)))

    return run


def fault(result, function, *args, on_device=None):
    """For a scatter, with `on_device` standing for the device's stock kernel."""
    reached = capture(function, args, {})
    problem = last_problem(lowering_of(reached))
    judge = Judge(run_of(function, args), on_device and run_of(on_device, args), problem=problem)
    return judge.fault(results_of(torch.as_tensor(result).to(args[0].dtype).reshape(args[0].shape)))


def into_one(own, terms, dtype=f32):
    terms = torch.as_tensor(terms, dtype=f64).to(dtype)
    return torch.tensor([own], dtype=dtype), torch.zeros(len(terms), dtype=torch.int64), terms


def in_lanes(lanes, x, index, source):
    """Sums in so many chains. ATen's `indexing_backward_kernel_stride_1` has 32, and atomics have one."""
    chains = np.cumsum(source.numpy().reshape(-1, lanes), axis=0)[-1]
    return x + torch.tensor(chains).sum()


def flushing(x, index, source):
    """As CUDA's atomics, which flush float32 subnormals and keep those of bfloat16."""
    return add(x, index, source * (source.abs() >= torch.finfo(f32).tiny) if x.dtype == f32 else source)


@pytest.mark.parametrize("dtype", [bf16, f32, f64])
def test_a_product_that_starts_at_zero_must_stay_there(dtype):
    args = into_one(0, [torch.finfo(dtype).max ** 0.3] * 64, dtype)
    assert fault(0, multiply, *args) is None
    assert "expected 0.0, got nan" in fault(math.nan, multiply, *args)


@pytest.mark.parametrize(
    ("function", "own", "terms", "right", "wrong"),
    [
        (multiply, 1e30, [1e-25, 1e-25], 1e-20, 0),
        (multiply, 1e-30, [1e25, 1e25], 1e20, math.inf),
        (add, -3e38, [3e38, 3e38], 3e38, math.inf),
        (put, 0, [3e38, -3e38, 3e38, -3e38], 0, math.nan),
    ],
)
def test_leaving_the_range_where_stock_cannot_is_wrong(function, own, terms, right, wrong):
    assert fault(right, function, *into_one(own, terms)) is None
    assert "1 of 1 values differ" in fault(wrong, function, *into_one(own, terms))


def test_where_stock_races_any_of_its_orders_is_right():
    assert fault(math.inf, add, *into_one(0, [3e38, -3e38, 3e38, -3e38])) is None
    assert fault(math.nan, multiply, *into_one(1, [0, 1e30, 1e30])) is None


@pytest.mark.parametrize(
    ("dtype", "device", "is_right"), [(f32, flushing, True), (f32, add, False), (bf16, flushing, False)]
)
def test_subnormals_may_be_flushed_only_where_stock_flushes_them(dtype, device, is_right):
    args = into_one(0, [1e-39] * 4, dtype)
    assert fault(add(*args), add, *args, on_device=device) is None
    assert (fault(0, add, *args, on_device=device) is None) == is_right


def test_a_long_run_is_held_to_the_error_of_stock_on_the_device():
    args = into_one(0, [0.1] * 2**19)
    one_chain = in_lanes(1, *args)
    assert fault(one_chain, put, *args, on_device=partial(in_lanes, 1)) is None
    assert "against float64" in fault(one_chain, put, *args, on_device=partial(in_lanes, 32))


@pytest.mark.parametrize("seed", range(24))
def test_stocks_luck_on_one_element_raises_no_false_alarm(seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(500, 4000)) * 4
    terms = [np.full(count, random.random()), random.random(count), random.standard_normal(count)][seed % 3]
    x, index, source = args = into_one(0, terms)
    for result in (in_lanes(4, *args), in_lanes(1, x, index, source.flip(0))):
        assert fault(result, add, *args, on_device=partial(in_lanes, 1)) is None
    factors = into_one(1, 1 + random.standard_normal(count) / 512)
    assert fault(multiply(*factors[:2], factors[2].flip(0)), multiply, *factors) is None


def test_one_lost_update_among_thousands_is_wrong():
    args = into_one(0, [1, 2, 3] * 3000)
    assert "expected 18000.0, got 17999.0" in fault(17999, add, *args)


def generic(returned, function, *args, tolerance):
    return Judge(run_of(function, args), tolerance=tolerance).fault(results_of(returned))


@pytest.mark.parametrize("dtype", [bf16, f32, f64])
def test_a_tolerance_is_a_factor_on_stocks_own_error(dtype):
    x = torch.linspace(-6, 6, 500, dtype=dtype)
    silu, eps = torch.nn.functional.silu, torch.finfo(dtype).eps
    other_formula = (x.double() * x.double().sigmoid()).to(dtype).nextafter(x * 2)
    assert "values differ" in generic(other_formula, silu, x, tolerance=0)
    assert generic(other_formula, silu, x, tolerance=4) is None
    assert "against float64" in generic(
        silu(x) * (1 + (1e4 if dtype == f64 else 40) * eps), silu, x, tolerance=4
    )


@pytest.mark.parametrize("op", ["cosh", "sinh", "_foreach_cosh", "_foreach_sinh"])
def test_a_float_that_comes_from_integers_is_held_to_float64(op):
    # The CPU's vector code overflows at 89, though the result fits in float32.
    x = torch.arange(60, 124)
    with gems.use("interpreter", ops=op, verify=True), gems.record() as log:
        getattr(torch, op)([x, x.float()] if "foreach" in op else x)
    assert [call.verified for call in log.calls] == [True]
    assert "against float64" in generic(x.double().cosh().float() * 1.001, torch.cosh, x, tolerance=4)


def test_no_tolerance_excuses_a_flushed_subnormal():
    x = torch.tensor([0.0, 1.0, -95.0])
    assert "first at [2]" in generic(x.exp() * (x > -90), torch.exp, x, tolerance=4)


def test_each_of_several_results_is_judged_by_its_own_kind():
    x = torch.randn(8, 300, generator=torch.Generator().manual_seed(0))

    def function(x):
        return torch.native_layer_norm(x, [300], None, None, 1e-5), [x.argmax(1)]

    norms, indices = function(x.double())
    right = [result.float() for result in norms]
    assert generic((right, indices), function, x, tolerance=4) is None
    assert generic((right, [indices[0] + 1]), function, x, tolerance=4).startswith("result[1][0]: 8 of 8")
    assert generic(([*right[:2], right[2] * 1.001], indices), function, x, tolerance=4).startswith(
        "result[0][2]:"
    )
    assert generic(right, function, x, tolerance=4).startswith("expected ['result[0][0]'")


def test_an_argument_that_is_written_but_not_returned_is_a_result():
    def run(change):
        tensors = [torch.ones(2), torch.ones(3)]
        return results_of(torch._foreach_add_(tensors, 1) and None, tensors, written=(0, 1))

    second_not_updated = results_of(None, [torch.full((2,), 2.0), torch.ones(3)], (0, 1))
    assert Judge(run).fault(second_not_updated).startswith("tensor 1: 3 of 3")


@pytest.mark.parametrize("terms", [[5, 0, 0], [complex(math.inf, 2), 2j]])
def test_a_complex_mean_is_left_to_stock_and_so_has_its_bits(terms):
    source = torch.tensor(terms, dtype=torch.complex64)
    mean = partial(
        source[:1].scatter_reduce, 0, torch.zeros(len(terms)).long(), source, "mean", include_self=False
    )
    with gems.use("interpreter"), gems.record() as log:
        result = mean()
    assert [call.outcome for call in log.calls] == ["cannot"]
    torch.testing.assert_close(*map(torch.view_as_real, (result, mean())), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("backend", "width"), [("interpreter", 1), ("ascend", 1), ("kunlunxin", 512)])
def test_a_sorted_sum_keeps_terms_that_one_chain_would_round_away(backend, width):
    x, index, source = torch.ones(1, width), torch.zeros(64).long(), torch.full((64, width), 2.0**-25)
    with gems.use(backend, simulate=True), gems.record() as log:
        x.index_put_((index,), source, accumulate=True)
    assert [call.outcome for call in log.calls] == ["served"]
    assert x.unique().tolist() == [1 + 2.0**-19]
