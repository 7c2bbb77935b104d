"""Every portable kernel heeds what a chip declares of its compiler."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import gems_core as gems
from gems_core.backends import interpreter
from gems_core.plugin import Launch, Plan
from gems_core.portable import KERNELS

X = torch.arange(600.0).view(3, 200) % 7
INDEX = torch.tensor([2, 0, 2])
HEADS = X.view(1, 1, 75, 8)
ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
CALLS = [
    (torch.roll, X, 1),
    (torch.index_select, X, 0, INDEX),
    (torch.any, X, 1),
    (torch.index_fill, X, 0, INDEX, 1),
    (torch.index_add, X.int(), 0, INDEX, X.int()),
    (torch.neg, X),
    (torch.sum, X, 1),
    (torch.cumsum, X, 1),
    (torch.sort, X[:, :4].unique(), 0),
    (torch.nonzero, X),
    (torch.mm, X, X.t()),
    (F.scaled_dot_product_attention, HEADS, HEADS, HEADS),
]


@pytest.fixture
def chip(monkeypatch):
    quirky = replace(
        interpreter.BACKEND.profiles["atomics"],
        options=frozenset({"no_offset_analysis"}),
        indirect_options={"no_offset_analysis": True},
        exact_int32_division=False,
        max_reduce_elements=100,
    )
    monkeypatch.setitem(interpreter.BACKEND.profiles, "quirky", quirky)
    return lambda: gems.use("interpreter", profile="quirky")


def test_each_launch_has_the_chips_options_and_divides_in_64_bits(chip):
    backward = (ATTENTION_BACKWARD, *[HEADS] * 5, HEADS[..., 0], 0.0, False)
    with chip():
        offers = [offer for call in (*CALLS, backward) for offer in gems.explain(*call).candidates]
    plans = {offer.kernel: offer.plan for offer in offers if isinstance(offer.plan, Plan)}
    assert plans.keys() == {kernel.name for kernel in KERNELS}
    for name, plan in plans.items():
        for step in (step for step in plan.steps if isinstance(step, Launch)):
            assert step.options["no_offset_analysis"] and step.args.get("WIDE", True), name


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].__name__)
def test_a_limit_on_reductions_need_not_be_a_power_of_two(chip, call):
    function, *args = call
    with chip(), gems.record() as log:
        result = function(*args)
    assert {record.outcome for record in log.calls} == {"served"}
    torch.testing.assert_close(result, function(*args))
