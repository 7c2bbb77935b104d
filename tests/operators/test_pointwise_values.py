"""The pointwise kernels on special numbers: stock's bits where those are promised, and else its accuracy."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import gems_core as gems
from gems_core.checking.comparison import beyond

from .backends import DEVICES
from .pointwise_calls import DTYPES, OVERLOADS, Faults, arguments, options, serving, value_fault

aten = torch.ops.aten
# The interpreter is slow, so it takes the first two that an operator has. The kit sweeps the others.
ON_THE_CPU = (torch.bfloat16, torch.int8, torch.float32)
DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


def special(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True] * 4)
    if not dtype.is_floating_point:
        limits, bits = torch.iinfo(dtype), 8 * dtype.itemsize
        return torch.tensor(
            [0, 1, -1, 2, -2, 3, 7, -7, bits - 1, bits, 100, limits.min, limits.max, -3, 5, 6]
        ).to(dtype)
    limits = torch.finfo(dtype)
    sizes = [
        0,
        limits.tiny / 4,
        limits.tiny,
        1e-3,
        0.1,
        0.3,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        7.3,
        30,
        limits.max,
        math.inf,
    ]
    return torch.tensor(
        [*sizes, *(-float(size) for size in sizes[:-2]), -math.inf, math.nan], dtype=torch.float64
    ).to(dtype)


def numbers(parameter, dtype, device):
    if parameter.name == "exponent" and dtype.is_floating_point:
        return (2, 3, 0.5, -0.5, -1, -2, 0, 1, 1.7)
    usual = (True,) if dtype == torch.bool else (0.3,) if dtype.is_floating_point else (3,)
    if "float" in parameter.kind:
        return (0.3, None)
    is_operand = parameter.name in ("self", "other", "exponent")
    more = ((0, -3, 7, 1e-3, math.inf) if device != "cpu" else (21,)) if is_operand else (1,)
    return (*usual, *more)


def calls(overload, dtype, device):
    """Each special number meets each other one."""
    values = special(dtype).to(device)
    if device == "cpu" and dtype in (torch.int32, torch.int64) and overload.operator.name in DIVISIONS:
        values = values.clamp(min=-torch.iinfo(dtype).max)  # The least integer over -1 kills the process.
    x, y = values.repeat_interleave(len(values)), values.repeat(len(values))
    tensors, choices = iter((x, y, y.roll(5))), []
    for p in overload.schema.inputs:
        if p.name == "condition":
            choices.append([torch.arange(len(x), device=device) % 3 == 0])
        elif "Tensor" in p.kind:
            choices.append([within_domain(overload, p, next(tensors))])
        else:
            choices.append(options(p) or numbers(p, dtype, device))
    if overload.operator.name == "gelu_backward" and dtype.itemsize == 2:
        # The tanh form's far tail cancels to 0 even in stock's float64, which a huge gradient then shows.
        choices[-1] = ["none"]
    if sum("Tensor" not in p.kind for p in overload.schema.inputs) > 2:
        return [[each[n % len(each)] for each in choices] for n in range(2)]
    return itertools.product(*choices)


def within_domain(overload, parameter, values):
    """Without what the operator's own draw leaves out. A GPU's stock is at least consistent about floats."""
    restrict = overload.operator.draw.keywords["examples"].get(parameter.name)
    return (
        restrict(values)
        if callable(restrict) and (values.is_cpu or not values.is_floating_point())
        else values
    )


@pytest.mark.parametrize("device", DEVICES)
def test_special_numbers(device):
    faults = Faults()
    for overload in (each for each in OVERLOADS if not each.schema.destinations):
        on_the_cpu = [dtype for dtype in ON_THE_CPU if dtype in overload.operator.lower.dtypes][:2]
        for dtype in on_the_cpu if device == "cpu" else DTYPES:
            for values in calls(overload, dtype, device):
                faults.add(overload, values, value_fault(overload, *arguments(overload, values), device))
    faults.check()
    assert not faults.never_served


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_all_but_correctly_rounded_for_every_16_bit_input(device, dtype, approximate):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x[x.abs() < 1e15 if dtype == torch.bfloat16 else x.isfinite()]
    with serving(device, "gelu,gelu_backward"), gems.record() as log:
        on_device = x.to(device)
        value = F.gelu(on_device, approximate=approximate)
        slope = aten.gelu_backward(torch.ones_like(on_device), on_device, approximate=approximate)
    assert [call.outcome for call in log.calls] == ["served"] * 2

    # Unlike stock's float64, these have no cancellation in the negative tail.
    wide = x.double().requires_grad_()
    inner = math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)
    exact = wide * (torch.erfc(-wide / math.sqrt(2)) / 2 if approximate == "none" else inner.sigmoid())
    (exact_slope,) = torch.autograd.grad(exact.sum(), wide)
    limits = torch.finfo(dtype)
    for actual, wanted in ((value, exact.detach()), (slope, exact_slope)):
        # The tanh form's exponential overflows just short of bfloat16's subnormals.
        error = wanted.abs() * limits.eps / 16 + (1e-35 if approximate == "tanh" else 1e-43)
        error += 1e-7 * ((x + 0.75).abs() < 0.01)  # The slope crosses zero here.
        assert x[beyond(wanted, actual.cpu(), error)].tolist() == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_least_integer_over_minus_one_does_not_trap(device, dtype):
    least = torch.iinfo(dtype).min
    x, y = (torch.tensor(each, dtype=dtype, device=device) for each in ([least, 7], [-1, -1]))
    with serving(device, "div,fmod"), gems.record() as log:
        results = torch.div(x, y, rounding_mode="trunc"), torch.fmod(x, y)
    assert [call.outcome for call in log.calls] == ["served"] * 2
    assert [result.tolist() for result in results] == [[least, -7], [0, 0]]


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_an_integer_divisor_of_zero_raises_in_simulation(divide):
    x = torch.tensor([4, 5])
    with serving("cpu", DIVISIONS), gems.record() as log:
        divide(x, torch.tensor([2, 3]))
        for zero in (torch.tensor([2, 0]), 0):
            with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                divide(x, zero)
    assert [call.outcome for call in log.calls] == ["served", "invalid", "invalid"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_number_or_a_0d_tensor_on_either_side(device):
    faults, x = Faults(), special(torch.bfloat16).to(device)
    for overload in OVERLOADS:
        if overload.name in ("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "lt.Tensor", "maximum"):
            for number in (0.1, torch.tensor(0.1, dtype=torch.float64), torch.tensor(259, device=device)):
                if isinstance(number, torch.Tensor) or overload.operator.name not in ("lt", "maximum"):
                    for pair in ([x, number], [number, x]):
                        faults.add(overload, pair, value_fault(overload, pair, {}, device))
    faults.check()
    assert faults.served.total() == 32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_gcd_finishes_on_the_pairs_that_take_the_most_steps(device, dtype):
    fibonacci = [1, 2]
    while sum(fibonacci[-2:]) <= torch.iinfo(dtype).max:
        fibonacci.append(sum(fibonacci[-2:]))
    x = torch.tensor([*fibonacci[-2:], torch.iinfo(dtype).min, 0, 84, 36], dtype=dtype, device=device)
    with serving(device, "gcd"), gems.record() as log:
        result = torch.gcd(x[:, None], x)
    assert [call.outcome for call in log.calls] == ["served"]
    # CUDA's C++ leaves the size of the least int32 undefined.
    assert torch.equal(result.cpu(), torch.gcd(x.cpu()[:, None], x.cpu()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_frexp_splits_subnormals_and_keeps_what_is_not_finite(device, dtype):
    least = torch.zeros(1, dtype=dtype).nextafter(torch.ones(1, dtype=dtype))
    x = torch.cat([special(dtype), least, -3 * least])
    with serving(device, "frexp"), gems.record() as log:
        mantissa, exponent = (each.cpu() for each in x.to(device).frexp())
    assert [call.outcome for call in log.calls] == ["served"]
    assert repr(list(zip(mantissa.tolist(), exponent.tolist(), strict=True))) == repr(
        [math.frexp(value) for value in x.tolist()]
    )
