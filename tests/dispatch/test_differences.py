"""Where docs/differences.md says that a served call is not as stock's."""

import warnings

import pytest
import torch

import gems_core as gems

SOURCE = torch.arange(48.0).view(3, 16)
ROWS = torch.tensor([1, 0, 1])
CALLS = {
    "scatter_add": lambda base, index: base.scatter_add(0, index, SOURCE),
    "scatter_reduce": lambda base, index: base.scatter_reduce(0, index, SOURCE, "amax"),
    "gather": lambda base, index: base.gather(0, index),
}


@pytest.mark.parametrize(("width", "dtype"), [(20, torch.int64), (16, torch.int32)])
@pytest.mark.parametrize("op", CALLS)
def test_an_index_broadcast_along_rows_acts_as_its_contiguous_copy(op, width, dtype, outcomes):
    base, index = torch.randn(2, width), ROWS.to(dtype)[:, None].expand(SOURCE.shape)
    expected = CALLS[op](base, index.contiguous())
    with gems.use("interpreter"):
        result = CALLS[op](base, index)
    assert outcomes() == [(op, "served")]
    torch.testing.assert_close(result, expected)


@pytest.fixture
def warn_always():
    """PyTorch otherwise gives these warnings once in a process."""
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(before)


@pytest.mark.usefixtures("warn_always")
@pytest.mark.parametrize(
    ("call", "notice"),
    [
        (lambda: SOURCE.index_reduce(0, ROWS, SOURCE, "amax"), "in beta"),
        (lambda: SOURCE.scatter(0, ROWS[:, None], SOURCE, reduce="add"), "deprecated"),
    ],
)
def test_stocks_warnings_come_only_from_calls_that_it_runs(acme, call, notice, outcomes, monkeypatch):
    with gems.use("acme", routing="always"), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        call()
    monkeypatch.setattr("gems_core.portable.KERNELS", ())
    with gems.use("acme", routing="always"), pytest.warns(UserWarning, match=notice):
        call()
    assert [outcome for _, outcome in outcomes()] == ["served", "cannot"]
