"""Which calls routing="fastest" gives to a kernel."""

import pytest
import torch

import gems_core as gems

WINDOWS = torch.empty(2, 7, 7, 768)
TABLE, PICKS, ROWS = torch.empty(169, 3), torch.zeros(2401, dtype=torch.int64), torch.empty(2401, 3)
LOGITS = torch.empty(128, 2**17)


@pytest.mark.parametrize(
    ("function", "args", "backend"),
    [
        (torch.roll, (WINDOWS, (3, 3), (1, 2)), "cuda"),
        (torch.roll, (WINDOWS, 3, 1), None),
        (torch.roll, (LOGITS, 3, 1), "cuda"),
        (torch.index_put_, (TABLE, (PICKS,), ROWS, True), "cuda"),
        (torch.index_put_, (TABLE, (PICKS,), ROWS), None),
        (torch.scatter, (LOGITS, 1, torch.empty(LOGITS.shape, dtype=torch.int64), LOGITS), "cuda"),
        (torch.scatter, (LOGITS, 0, torch.empty(LOGITS.shape, dtype=torch.int64), LOGITS), None),
    ],
)
def test_a_kernel_gets_the_calls_that_repay_it(function, args, backend):
    with gems.use("cuda", simulate=True, routing="fastest"):
        assert gems.explain(function, *args).backend == backend
