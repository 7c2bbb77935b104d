"""Each way through the planners of Map and Reduce, and the primitives that work on bit patterns."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import gems_core as gems
from gems_core.problems import layout
from gems_core.runtime import flatten
from gems_kunlunxin.kernels import loops

BF16 = torch.bfloat16
SPECIAL = torch.tensor([0.0, 1e-45, 1.0, 1.00390625, 1.01171875, 3.4e38, math.inf, math.nan])
SPECIAL = torch.cat([SPECIAL, -SPECIAL])


def values(*shape, dtype=torch.float32):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def check(function, *args, **tolerances):
    """Compare the call with stock's, and give the launches of its last problem."""
    expected = function(*args)
    with gems.use("kunlunxin", simulate=True, fallback="error"):
        with gems.record() as log:
            actual = function(*args)
        explanation = gems.explain(function, *args)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    assert {call.kernel for call in log.calls} in ({"kunlunxin.map"}, {"kunlunxin.reduce"})
    assert not explanation.pins
    assert not any(offer.kernel.startswith("portable.") for offer in explanation.candidates)
    return explanation.candidates[-1].plan.steps


def batch_norm(x):
    weight = values(x.shape[1])
    return torch.native_batch_norm, x, weight, weight, None, None, True, 0.1, 1.0


PATHS = {
    "map_rows": [
        (torch.add, values(3, 1500, dtype=BF16), values(3, 1)),
        (torch.mul, values(2, 600)[:, ::2], values(300)),
        (torch.tril, values(3, 70)),
    ],
    "map_elements": [(torch.add, values(70, 5, 3), values(5, 1)), (torch.triu, values(400, 3, dtype=BF16))],
    "reduce_long": [
        (torch.softmax, values(3, 1500, dtype=BF16), 1),
        (torch.argmax, values(2, 600)[:, ::2], 1),
    ],
    "reduce_long reduce_short": [(torch.sum, values(9000)), (torch.amax, values(3, 2, 200), (0, 2))],
    "reduce_long reduce_short map_rows": [(torch.log_softmax, values(2, 9000), 1)],
    "reduce_short": [(torch.max, values(600, 5, dtype=BF16), 1), (torch.var, values(70, 100), 1)],
    "reduce_short reduce_short map_elements": [batch_norm(values(30, 3, 7))],
    "reduce_across": [(torch.min, values(2, 5, 70), 1)],
    "reduce_across reduce_across": [(torch.sum, values(130, 70, dtype=BF16), 0)],
    "reduce_across reduce_across map_rows": [batch_norm(values(9, 70))],
}


@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "wide"])
@pytest.mark.parametrize("path", PATHS)
def test_a_path(monkeypatch, path, wide):
    if wide:
        monkeypatch.setattr(layout, "_INT32_REACH", 0)
    for call in PATHS[path]:
        launches = check(*call)
        assert " ".join(launch.kernel.__name__ for launch in launches) == path
        assert {launch.args["WIDE"] for launch in launches} == {wide}


@pytest.mark.parametrize("compare", [torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne])
def test_floats_are_compared_as_integers(compare):
    (launch,) = check(compare, SPECIAL[:, None], SPECIAL)
    assert {value.op for value in launch.args["BODY"].values if value.dtype.is_floating_point} == {
        "parameter"
    }


def test_a_bfloat16_is_rounded_by_its_bits_and_held_as_an_integer():
    launches = [
        *check(torch.Tensor.bfloat16, SPECIAL, rtol=0, atol=0),
        *check(torch.Tensor.float, SPECIAL.bfloat16(), rtol=0, atol=0),
        *check(F.pad, SPECIAL.bfloat16().view(4, 4), (1, 2), "constant", -math.inf, rtol=0, atol=0),
    ]
    assert BF16 not in {getattr(value, "dtype", None) for launch in launches for value in launch.values}


@pytest.mark.parametrize("extreme", [torch.amax, torch.amin])
def test_every_extreme_is_a_minimum_of_integers(extreme):
    limits = torch.tensor([-(2**31), 2**31 - 1], dtype=torch.int32)
    for numbers in (SPECIAL, limits):
        (launch,) = check(extreme, torch.cartesian_prod(numbers, numbers), 1, rtol=0, atol=0)
        folds = {(x.op, x.dtype) for x in launch.args["STEPS"].reduce.values if x.op.startswith("fold")}
        assert folds == {("fold_min", torch.int32)}


def test_a_body_calls_the_forks_libdevice_where_there_is_one(monkeypatch):
    monkeypatch.setattr(loops, "libdevice", SimpleNamespace(acosh=lambda x: x + 7), raising=False)
    monkeypatch.setattr(flatten, "_specialised", flatten._specialised.__wrapped__)
    with gems.use("kunlunxin", simulate=True, ops="acosh"):
        result = torch.acosh(torch.zeros(3))
    assert result.tolist() == [7, 7, 7]


def test_a_scan_takes_no_bfloat16():
    with gems.use("kunlunxin", simulate=True, ops="cumsum"), gems.record() as log:
        SPECIAL.cumsum(0), SPECIAL.bfloat16().cumsum(0), SPECIAL.cumsum(0, dtype=BF16)
    assert [call.kernel for call in log.calls] == ["portable.scan_lanes", None, None]
