"""Whatever a pointwise lowering would serve, stock accepts, with the same dtype, shape and strides."""

import itertools
import random

import pytest
import torch

from .backends import DEVICES
from .pointwise_calls import DTYPES, OVERLOADS, Faults, layout_fault, options

NUMBERS = (True, 3, -1, 300, 2.5, 1e6)
TAKES_NUMBERS = ("add", "sub", "mul", "div", "floor_divide")
TRIES = {"cpu": 15, "cuda": 200}


def operands(overload, device):
    """Each pair of a first operand and a second, which also stands for any later ones."""
    tensors = [torch.ones(2, dtype=dtype, device=device) for dtype in DTYPES]
    scalars = [x[0] for x in tensors] + [x[0].cpu() for x in tensors if device != "cpu"]
    if device == "cpu" and overload.schema.destinations:
        scalars = scalars[-2:-1]  # These forms promote as the functional one does.
    count = sum("Tensor" in p.kind and p.name != "condition" for p in overload.schema.inputs)
    if count == 1:
        return [(x, x) for x in tensors]
    numbers = NUMBERS if overload.schema.base_name.rstrip("_") in TAKES_NUMBERS else ()
    return [
        *itertools.product(tensors, (*tensors, *scalars, *numbers)),
        *itertools.product(scalars[::3], tensors),
    ]


def calls(overload, device, chance):
    inputs = overload.schema.inputs
    has_numbers = any("Tensor" not in p.kind for p in inputs)
    for first, second in operands(overload, device):
        is_exhaustive = has_numbers and first is second
        for number in NUMBERS if is_exhaustive else (chance.choice((1, 1, *NUMBERS)),):
            given = itertools.chain([first.clone()], itertools.repeat(second))
            values = []
            for p in inputs:
                if p.name == "condition":
                    values.append(torch.ones(2, dtype=torch.bool, device=device))
                elif "Tensor" in p.kind:
                    values.append(next(given))
                else:
                    values.append(
                        chance.choice(options(p) or (float(number) if "float" in p.kind else number,))
                    )
            if len(inputs) == len(overload.schema.parameters):
                yield values
                continue
            for dtype in (
                DTYPES if first is second and (number == 3 or not has_numbers) else (chance.choice(DTYPES),)
            ):
                yield [*values, torch.ones(2, dtype=dtype, device=device)]


@pytest.mark.parametrize("device", DEVICES)
def test_every_pair_of_dtypes(device):
    faults, chance = Faults(), random.Random(0)
    for overload in OVERLOADS:
        for values in calls(overload, device, chance):
            faults.add(overload, values, layout_fault(overload, values))
    faults.check()
    assert not faults.never_served


def laid_out(chance, shape, dtype, device):
    """Permuted, with gaps and broadcast axes, and with any stride on an axis of size one."""
    order, strides, step = list(range(len(shape))), [0] * len(shape), 1
    style = chance.choice(("contiguous", "channels last", "permuted", "any"))
    if style == "channels last" and len(shape) > 2:
        order = [0, *order[2:], 1]
    elif style != "contiguous":
        chance.shuffle(order)
    for axis in reversed(order):
        strides[axis] = step
        if style == "any" or (shape[axis] == 1 and chance.random() < 0.3):
            strides[axis] *= chance.choice((0, 1, 1, 2))
        step = max(step, strides[axis] * shape[axis])
    return torch.ones(step, dtype=dtype, device=device).as_strided(shape, strides)


@pytest.mark.parametrize("device", DEVICES)
def test_random_layouts(device):
    faults, chance = Faults(), random.Random(0)
    for overload in (each for each in OVERLOADS if not each.schema.in_place):
        name = overload.operator.name
        pair = (
            (torch.int32, torch.int8) if "bitwise" in name or "shift" in name else (torch.float32, torch.half)
        )
        for _ in range(TRIES[device] * (20 if name in ("mul", "where") else 1)):
            shape = [
                chance.choice((1, 1, 2, 2, 3, 3, 4, 0)) for _ in range(chance.choice((1, 2, 3, 4, 4, 5)))
            ]
            values = []
            for p in overload.schema.inputs:
                if "Tensor" not in p.kind:
                    values.append(chance.choice(options(p) or (0.25 if "float" in p.kind else 2,)))
                    continue
                part = [chance.choice((1, size, size)) for size in shape[chance.randrange(len(shape) + 1) :]]
                dtype = torch.bool if p.name == "condition" else pair[chance.random() < 0.2]
                values.append(laid_out(chance, part if chance.random() < 0.25 else shape, dtype, device))
            if overload.schema.destinations:
                dtype = overload.operator.lower.promotion.result_dtype(pair[0])
                values.append(torch.empty(0, dtype=dtype, device=device))
            faults.add(overload, values, layout_fault(overload, values))
    faults.check()
    assert faults.served.total() > 1000
