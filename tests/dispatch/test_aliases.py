"""An elementwise problem may write the very tensor that it reads, and no other overlap."""

import pytest
import torch

import gems_core as gems
from gems_core.backends import discovery

from .declarations import WIDE, declared, plugin_of

library = torch.library.Library("gems_alias", "FRAGMENT")
library.define("add_to(Tensor(a!) base, Tensor other) -> ()")
library.impl("add_to", lambda base, other: (base.add_(other), None)[1], "CPU")


@pytest.fixture(autouse=True)
def wide(acme, removable):
    discovery.plugins().add(WIDE, "wide", "gems-wide", "1")


@pytest.mark.parametrize("simulate", [False, True])
def test_a_tensor_is_added_to_itself(simulate, x, log):
    expected = x * 4
    with gems.use("acme", ops="add_", simulate=simulate, verify=True):
        x.add_(x).t().add_(x.t())
    assert torch.equal(x, expected)
    assert [(call.kernel, call.verified) for call in log.calls] == [("wide.add", True)] * 2


def test_the_gate_launches_it_for_any_size(driver, python_entries):
    tensors = [torch.ones(rows, 9) for rows in range(3, 8)]
    with gems.use("acme", ops="add_"):
        for x in tensors[:2]:
            x.add_(x)
        with python_entries() as entries:
            for x in tensors[2:]:
                x.add_(x)
    assert (entries, driver.launches) == ([], 3)
    assert all(x.eq(2).all() for x in tensors)


@pytest.mark.parametrize(
    "pair",
    [lambda x, y: (x[:4], y[1:5]), lambda x, y: (x, y.t()), lambda x, y: (x, y[:1])],
    ids=["another address", "other strides", "another shape"],
)
def test_any_other_overlap_goes_to_stock(pair, driver, acme):
    x = torch.ones(8, 8)
    with gems.use("acme", ops="add_"):
        torch.Tensor.add_(*pair(x, x.clone()))
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.Tensor.add_(*pair(x, x))
    assert (len(acme.launched), driver.launches) == (1, 0)


def test_a_problem_that_does_not_say_so_has_no_alias(monkeypatch, x, outcomes):
    monkeypatch.setattr(WIDE.Add, "allows_exact_alias", False)
    with gems.use("acme", ops="add_"):
        x.add_(x)
    assert outcomes() == [("add_", "invalid")]


def test_a_call_that_returns_nothing_is_verified_on_the_tensor_that_it_writes(x, log):
    add_to = declared(
        torch.ops.gems_alias.add_to.default,
        lambda base, other: WIDE.lower_add_(base, other, alpha=1),
        WIDE.Add,
    )
    discovery.plugins().add(plugin_of(add_to), "alias", "gems-alias", "1")
    with gems.use("acme", ops="add_to", verify=True):
        add_to.function(x, x)
    assert x[0, 1] == 2 and log.calls[0].verified
