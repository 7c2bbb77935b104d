from types import SimpleNamespace

import pytest
import torch

from gems_core.bench import calls
from gems_core.bench.drawn import bench_call
from gems_core.bench.oracle import Oracle, WrongResult, check_step
from gems_core.bench.workloads import seeded
from gems_core.direct.intercept import capture


def graph(how, dtype):
    return seeded(lambda: calls.graph(how, dtype, 4, nodes=40, edges=3000), "cpu")


def accumulated_in_float32(call):
    call.reset()
    x, index, source = call.args
    return call.fn(x.float(), index.flip(0), source.float().flip(0)).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["add", "mean", "prod", "amax", "scatter_add", "scatter_mean"])
def test_any_order_passes_and_one_wrong_element_fails(how, dtype):
    call = graph(how, dtype)
    oracle, result = Oracle(call), accumulated_in_float32(call)
    oracle.check(result)
    for wrong in (result[7, 2] * 1.05, torch.nan):
        result[7, 2] = wrong
        with pytest.raises(WrongResult, match="1 of 160 "):
            oracle.check(result)


def test_saturating_like_stock_is_allowed_only_when_not_strict():
    source = torch.tensor([1.0, 3.0], dtype=torch.bfloat16).repeat_interleave(500)
    call = calls.index_reduce(source[:1].clone(), 0, torch.zeros(1000).long(), source, "mean", False)
    oracle = Oracle(call)
    oracle.check(source.new_tensor([2]))
    oracle.check(source.new_tensor([4]), strict=False)
    for value, strict in [(4, True), (40, False), (torch.nan, False)]:
        with pytest.raises(WrongResult, match="float64"):
            oracle.check(source.new_tensor([value]), strict=strict)


def test_a_gradient_that_names_its_dtype_is_held_to_float64_and_not_to_stocks_rounding():
    function, grad = torch.ops.aten._softmax_backward_data.default, torch.randn(64, 4)
    y, seen = grad.flip(0).softmax(0), []
    call = capture(function, (grad, y, 0, torch.float32), {})
    call.overload = SimpleNamespace(
        function=lambda *args: seen.append(args[3]) or function(*args),
        schema=call.overload.schema,
        is_random=False,
    )
    bench_call(call).fn(grad.double(), y.double())
    assert seen == [torch.float32, torch.float64]


def test_an_in_place_call_that_does_nothing_is_wrong():
    call = graph("amax", torch.float32)
    oracle = Oracle(call)
    oracle.prepare()
    with pytest.raises(WrongResult):
        oracle.check(call.args[0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.to(torch.uint8), "torch.uint8"),
        (lambda x: x[None], r"\[1, 3, 4\]"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: (x.view(torch.uint8) * 2).view(torch.bool), "12 of 12"),
    ],
)
def test_type_shape_strides_and_bool_bytes_count(spoil, message):
    call = calls.unary(lambda x: x.any(-1), torch.ones(3, 4, 2))
    with pytest.raises(WrongResult, match=message):
        Oracle(call).check(spoil(call.run()))


def test_steps_agree_within_rounding_on_every_gradient():
    expected = {"output": torch.tensor(2.0), "big": torch.full((4,), 1e4), "usual": torch.ones(4)}
    expected["noise"] = torch.full((4,), 1e-9)
    assert check_step({**expected, "noise": -expected["noise"]}, expected) < 1e-8
    for name, value in [("usual", 1.01), ("noise", torch.nan), ("output", 2.1)]:
        with pytest.raises(WrongResult, match=name):
            check_step({**expected, name: torch.full_like(expected[name], value)}, expected)
    with pytest.raises(WrongResult, match="only one run has the big"):
        check_step({name: x for name, x in expected.items() if name != "big"}, expected)


def test_tokens_must_be_the_same():
    tokens = torch.arange(50_000, 50_100)
    with pytest.raises(WrongResult, match="1 of 100"):
        check_step({"output": tokens.clamp(min=50_001)}, {"output": tokens})


def test_each_part_of_a_complex_sum_is_held_to_its_own_size():
    source = torch.full((50, 2), 1e6 + 1j)
    call = calls.BenchCall(
        lambda x, i, s: x.index_add(0, i, s),
        (source[:1], torch.zeros(50).long(), source),
        0,
    )
    oracle, result = Oracle(call), call.run()
    oracle.check(result)
    with pytest.raises(WrongResult, match="2 of 4 "):
        oracle.check(result + 1j)
