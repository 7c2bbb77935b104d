from dataclasses import replace

import pytest
import torch

import gems_core as gems
from gems_core.dispatch import router

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

# Each takes a tensor of four rows, and an index into them.
CALLS = {
    "gather": lambda x, i: x.gather(0, i[:, None].expand(-1, x.shape[1])),
    "index_select": lambda x, i: x.index_select(0, i.int()),
    "index": lambda x, i: x[i],
    "index_reduce": lambda x, i: x.index_reduce_(0, i, x[:2] + 1, "amax"),
    "index_add": lambda x, i: x.index_add_(0, i, x[:2] + 1),
    "index_copy": lambda x, i: x.index_copy_(0, i, x[:2] + 1),
    "index_fill": lambda x, i: x.index_fill_(0, i, 7),
    "scatter": lambda x, i: x.scatter_(0, i[:, None].expand(-1, x.shape[1]), 7),
    "scatter_add": lambda x, i: x.scatter_add_(0, i[:, None].expand(-1, x.shape[1]), x + 1),
    "scatter_reduce": lambda x, i: x.scatter_reduce_(0, i[:, None].expand(-1, x.shape[1]), x + 1, "sum"),
    "index_put": lambda x, i: x.index_put_((i,), torch.tensor(7.0)),
}
WRAPPING = ("index", "index_fill", "index_put")


@pytest.mark.parametrize("columns", [1, 6], ids=["small", "served"])
@pytest.mark.parametrize("op", CALLS)
def test_a_bad_index_is_named_with_its_bound_before_anything_runs(op, columns, acme):
    x, low = torch.zeros(4, columns), -4 if op in WRAPPING else 0
    with gems.use("acme", check_indices=True):
        for bad in (4, low - 1):
            with pytest.raises(IndexError, match=f"{op}: index {bad} is out of bounds .* size 4") as caught:
                CALLS[op](x, torch.tensor([1, bad]))
            assert caught.type is gems.IndexRangeError and __file__ in str(caught.value)
        assert not acme.launched and not x.count_nonzero()
        CALLS[op](x, torch.tensor([3, low]))
    assert bool(acme.launched) == (columns == 6)


def test_forms_that_no_kernel_takes_are_checked_too(acme, outcomes):
    x, rows = torch.zeros(2, 3, 5), torch.tensor([0, 1])
    with gems.use("acme", check_indices=True):
        with pytest.raises(gems.IndexRangeError, match=r"index 5 .* size 5"):
            x[rows, :, rows + 4]
        with pytest.raises(gems.IndexRangeError, match=r"index -6 .* size 5"):
            x[x[..., 0] == 0, torch.tensor([-6])]
        assert x[rows[:0], torch.tensor([9])].shape == (0, 5)
    assert [outcome for _, outcome in outcomes()] == ["invalid", "invalid", "slower"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=["served", "declined"])
def test_a_token_and_a_class_are_checked_too(acme, x, dtype):
    with gems.use("acme", routing="always", check_indices=True):
        with pytest.raises(gems.IndexRangeError, match="embedding: index 4"):
            torch.nn.functional.embedding(torch.tensor([4]), x.to(dtype))
        with pytest.raises(gems.IndexRangeError, match="nll_loss_forward: index 6"):
            torch.nn.functional.nll_loss(x, torch.tensor([0, 1, 6, -100]))


def test_other_faults_keep_pytorchs_own_error(acme, x):
    with gems.use("acme", check_indices=True), pytest.raises(IndexError, match="Dimension out of range"):
        x.index_select(3, torch.tensor([9]))


def test_the_variable_reaches_direct_calls(x, monkeypatch):
    monkeypatch.setenv("GEMS_BACKEND", "interpreter")
    monkeypatch.setenv("GEMS_CHECK_INDICES", "Yes")
    with pytest.raises(gems.IndexRangeError, match=r"index -7 .*allowed: -6 to 5"):
        gems.ops.gather(x, 1, torch.tensor([[-7]]), wrap_negative=True)


def test_nothing_is_read_back_while_a_graph_is_captured(acme, x, log, monkeypatch):
    acme.enable_device_asserts()
    monkeypatch.setattr(router, "is_capturing", lambda device: True)
    monkeypatch.setattr(router, "first_fault", None)
    with gems.use("acme", check_indices=True, verify=True):
        x[torch.tensor([0, 1])], x[torch.tensor([0])]
    assert [(call.outcome, call.verified) for call in log.calls] == [("served", False), ("slower", False)]


@pytest.mark.parametrize("op", CALLS)
def test_a_bad_index_is_an_error_by_default_where_the_device_has_no_assert(op, acme, either_runner):
    x = torch.zeros(4, 6)
    with gems.use("acme"):
        for _ in range(2):
            CALLS[op](x.clone(), torch.tensor([1, 3]))
        with pytest.raises(gems.IndexRangeError, match=f"{op}: index 7 is out of bounds"):
            CALLS[op](x, torch.tensor([1, 7]))
    assert not x.count_nonzero()


def test_an_assert_that_the_compiler_would_drop_is_no_assert(acme, x):
    acme.hardware = replace(acme.hardware, device_assert=True)
    with gems.use("acme"), pytest.raises(gems.IndexRangeError):
        x[torch.tensor([1, 7])]


@pytest.mark.parametrize("how", ["argument", "variable", "device assert"])
def test_the_host_does_not_wait_if_told_not_to_or_if_the_device_asserts(how, acme, x, monkeypatch, log):
    monkeypatch.setattr(router, "first_fault", None)
    if how == "variable":
        monkeypatch.setenv("GEMS_CHECK_INDICES", " Off")
    elif how == "device assert":
        acme.enable_device_asserts()
    with gems.use("acme", check_indices=False if how == "argument" else None):
        assert x[torch.tensor([1, 3])][1, 0] == 18
    assert log.calls[0].outcome == "served"


def test_without_an_assert_a_captured_call_that_has_indices_is_stocks(acme, x, log, monkeypatch):
    monkeypatch.setattr(router, "is_capturing", lambda device: True)
    with gems.use("acme"):
        x.flip(0)
        with pytest.raises(IndexError, match="index 7 is out of bounds for dimension 0"):
            x[torch.tensor([1, 7])]
    assert [call.outcome for call in log.calls] == ["served", "invalid"]
    assert acme.launched == ["gems_copy"]
