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


REDUCING = {
    "index_reduce amax": (lambda x, at: x.index_reduce(0, at, x, "amax"), "served"),
    "scatter_reduce prod": (lambda x, at: x.scatter_reduce(0, at, x, "prod"), "served"),
    "scatter multiply": (lambda x, at: x.scatter(0, at, x, reduce="multiply"), "served"),
    "scatter_reduce sum": (lambda x, at: x.scatter_reduce(0, at, x, "sum"), "slower"),
    "scatter_reduce amax": (lambda x, at: x.scatter_reduce(0, at, x, "amax"), "slower"),
    "scatter add": (lambda x, at: x.scatter(0, at, x, reduce="add"), "slower"),
}


@pytest.mark.filterwarnings("ignore:index_reduce", "ignore:The reduce argument")
@pytest.mark.parametrize("name", REDUCING)
@pytest.mark.parametrize("backend", ["acme", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_small_call_is_served_if_stock_has_no_deterministic_kernel(backend, name, request, outcomes):
    if backend == "acme":
        request.getfixturevalue("acme")
    (call, outcome), operands = REDUCING[name], (torch.tensor([2.0, 3.0, 5.0]), ROWS)
    expected = call(*operands)
    operands = [operand.to("cpu" if backend == "acme" else "cuda") for operand in operands]
    with gems.use(backend):
        call(*operands)
        request.getfixturevalue("deterministic")
        assert torch.equal(call(*operands).cpu(), expected)
        assert (gems.explain(call, *operands).backend is not None) == (outcome == "served")
    assert [outcome for _, outcome in outcomes()] == ["slower", outcome]
