"""Which calls routing="fastest" gives to a kernel."""

import pytest
import torch

import gems_core as gems
from gems_core.direct.explain import chosen_plans

WINDOWS = torch.empty(2, 7, 7, 768)
TABLE, PICKS, ROWS = torch.empty(169, 3), torch.zeros(2401, dtype=torch.int64), torch.empty(2401, 3)
LOGITS, LONG = torch.empty(128, 2**17), torch.empty(8, 2**21)


@pytest.mark.parametrize(
    ("function", "args", "backend"),
    [
        (torch.roll, (WINDOWS, (3, 3), (1, 2)), "cuda"),
        (torch.roll, (WINDOWS, 3, 1), None),
        (torch.roll, (LOGITS, 3, 1), "cuda"),
        (torch.index_put_, (TABLE, (PICKS,), ROWS, True), "cuda"),
        (torch.index_put_, (TABLE, (PICKS,), ROWS), None),
        (torch.scatter, (LOGITS, 1, torch.empty(LOGITS.shape, dtype=torch.int64), LOGITS), "cuda"),
        (torch.scatter, (LONG, 1, torch.empty(LONG.shape, dtype=torch.int64), LONG), None),
    ],
)
def test_a_kernel_gets_the_calls_that_repay_it(function, args, backend):
    with gems.use("cuda", simulate=True, routing="fastest"):
        assert gems.explain(function, *args).backend == backend


def gather(shape, dim, count, dtype=torch.float32):
    index = torch.empty(*shape[:dim], count, *shape[dim + 1 :], dtype=torch.int64)
    return torch.gather, torch.empty(shape, dtype=dtype), dim, index


def update(function, shape, dim, count, *more, dtype=torch.float32):
    source = torch.empty(*shape[:dim], count, *shape[dim + 1 :], dtype=dtype)
    return (
        function,
        torch.empty(shape, dtype=dtype),
        dim,
        torch.empty(count, dtype=torch.int64),
        source,
        *more,
    )


ADD, COPY, REDUCE = torch.Tensor.index_add_, torch.Tensor.index_copy_, torch.Tensor.index_reduce_
CHOICES = {
    "a long axis is staged": (gather((8192, 1024), 1, 1024), "cuda.gather_staged"),
    "a short one stays in the L1 cache": (gather((2**18, 32), 1, 32), "cuda.gather"),
    "so do a few lanes": (gather((2048, 1024, 5), 1, 1024), "cuda.gather"),
    "short lines share a program": (update(REDUCE, (2**18, 24), 1, 12, "amax"), "cuda.scatter_slabs"),
    "a mean needs counts": (update(REDUCE, (2048, 625), 1, 5000, "mean"), "cuda.scatter_slabs"),
    "wide rows are sorted": (update(REDUCE, (64, 2**16), 0, 200, "mean"), "cuda.scatter_segments"),
    "short lines are stored": (update(COPY, (2**18, 64), 1, 64), "cuda.scatter_store"),
    "sparse 16-bit sums": (update(ADD, (2**24,), 0, 2**23, dtype=torch.bfloat16), None),
    "16-bit sums that crowd the cache": (update(ADD, (2**23,), 0, 2**24, dtype=torch.float16), None),
    "sparse short rows": (update(ADD, (2**18, 48), 0, 2**19, dtype=torch.bfloat16), None),
    "totals past the cache": (update(REDUCE, (2**24,), 0, 2**24, "mean", dtype=torch.float16), None),
    "crowded 16-bit sums": (update(ADD, (2**10,), 0, 2**23, dtype=torch.bfloat16), "cuda.scatter_atomic"),
    "crowded products": (update(REDUCE, (128, 1024), 1, 2**16, "prod"), "cuda.scatter_segments"),
    "sparse products": (update(REDUCE, (2**13, 2048), 1, 512, "prod"), None),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CHOICES)
def test_a_call_gets_the_kernel_that_suits_its_shape(name):
    call, kernel = CHOICES[name]
    with gems.use("cuda", simulate=True, routing="fastest"):
        assert gems.explain(*call).kernel == kernel


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
@pytest.mark.parametrize("side", [21, 32, 50, 64, 144])
@pytest.mark.parametrize("tall", [True, False])
def test_a_transposes_tiles_are_more_than_half_full(tall, side, dtype):
    x = torch.empty((side, 2**16) if tall else (2**16, side), dtype=dtype).t()
    with gems.use("cuda", simulate=True, routing="always"):
        ((plan, _),) = chosen_plans(gems.explain(torch.expand_copy, x, x.shape))
    (launch,) = plan.steps
    assert launch.grid[0] * launch.args["ACROSS"] * launch.args["INNER"] < 2 * x.numel()
