"""Casts, copies, fills and the operators that join or pad tensors give stock's bits and strides."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import pad

import gems_core as gems

from .backends import DEVICES, cuda_kernels

aten = torch.ops.aten
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def differences(device, cases, is_cast=False):
    """A line for each case that gems does not serve, or not as stock does. A case makes its own operands."""
    lines = []
    for name, (function, make) in cases.items():
        expected, operands = function(*make()), make()
        try:
            with cuda_kernels(device, ops="layout,creation"), gems.record() as log:
                actual = function(*operands)
        except Exception as error:
            lines.append(f"{name}: {error!r:.300}")
            continue
        if {call.outcome for call in log.calls} != {"served"}:
            lines.append(f"{name}: not served: {[call.reason for call in log.calls]}")
        elif (layouts := [(x.dtype, x.shape, x.stride()) for x in (expected, actual)])[0] != layouts[1]:
            lines.append(f"{name}: expected {layouts[0]}, got {layouts[1]}")
        else:
            word = WORDS[actual.element_size()]
            wrong = (expected.view(word) != actual.view(word)) & ~(
                expected.isnan() & actual.isnan() & is_cast
            )
            places = map(tuple, wrong.nonzero()[:6].tolist())
            labels = {at: operands[0][at].item() if is_cast else at for at in places}
            if shown := [f"{x}: {expected[at].item()} != {actual[at].item()}" for at, x in labels.items()]:
                lines.append(
                    f"{name}: {int(wrong.sum())} differ ({log.calls[-1].kernel}), {', '.join(shown)}"
                )
    return "\n".join(lines)


def noise(device, *shape, dtype=torch.bfloat16):
    """Any bits at all, so NaNs with payloads too."""
    generator = torch.Generator().manual_seed(sum(shape))
    raw = torch.randint(256, (math.prod(shape) * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    return raw.view(dtype).view(shape).to(device)


def heads(x):
    return x.transpose(1, 2)


def channels_last(x):
    return x.permute(0, 3, 1, 2)


def into_view(write):
    return lambda canvas, *others: (write(canvas[1:, ::2], *others), canvas)[1]


MOVES = {
    "heads made contiguous": (lambda x: heads(x).contiguous(), (2, 9, 4, 16)),
    "clone of a view with gaps": (lambda x: heads(x)[..., 3::2].clone(), (2, 9, 4, 16)),
    "to channels last": (lambda x: x.contiguous(memory_format=torch.channels_last), (2, 5, 4, 6)),
    "to channels last in 3d": (lambda x: x.clone(memory_format=torch.channels_last_3d), (2, 3, 2, 4, 5)),
    "copy that broadcasts": (into_view(torch.Tensor.copy_), (5, 14), (7,)),
    "copy of a number": (into_view(lambda x: aten.copy_(x, 3)), (5, 14)),
    "fill": (into_view(lambda x: x.fill_(-7)), (5, 14)),
    "fill from a tensor": (into_view(torch.Tensor.fill_), (5, 14), ()),
    "zero": (into_view(torch.Tensor.zero_), (5, 14)),
    "full_like": (lambda x: torch.full_like(x.t(), 5), (5, 14)),
    "rotary halves": (
        lambda a, b: torch.cat((heads(a), heads(b)[..., :16]), -1),
        (2, 5, 3, 16),
        (2, 5, 3, 32),
    ),
    "one more key": (lambda a, b: torch.cat((a, heads(b)), 2), (2, 3, 7, 16), (2, 1, 3, 16)),
    "odd parts": (lambda *xs: torch.cat(xs, 1), (4, 3, 5), (0,), (4, 1, 5), (4, 0, 5), (4, 6, 5)),
    "long parts": (lambda a, b: torch.cat((a, b.t()), 1), (3, 700), (601, 3)),
    "many parts": (lambda x: torch.cat(x.split(2, 1)[::-1], 1), (3, 21)),
    "parts with channels last": (
        lambda *xs: torch.cat([*map(channels_last, xs)], 1),
        (2, 3, 4, 8),
        (2, 3, 4, 5),
    ),
    "cat into a view": (into_view(lambda out, *xs: torch.cat(xs, 1, out=out)), (5, 14), (4, 3), (4, 4)),
    "coordinates": (lambda *xs: torch.stack(xs, -1), (70,), (70,), (70,)),
    "stack with channels last": (lambda x: torch.stack([channels_last(x)] * 2, 2), (2, 3, 4, 5)),
    "stack of scalars": (lambda *xs: torch.stack(xs), (), ()),
    "padded image": (lambda x: pad(x, (1, 1, 1, 1)), (2, 3, 8, 8)),
    "padded by vectors": (lambda x: pad(x, (16, 32, 0, 2), value=-3), (2, 3, 16)),
    "padded and cropped": (lambda x: pad(channels_last(x), (-1, 2, 2, -3), value=9), (2, 6, 5, 3)),
    "only cropped": (lambda x: pad(x.t(), (-1, 0, 0, -2)), (6, 7)),
    "half a head": (lambda g: aten.slice_backward(g, (3, 5, 32), 2, 16, 2**63 - 1, 1), (3, 5, 16)),
    "every other": (lambda g: aten.slice_backward(g, (3, 10), 1, 3, 9, 2), (3, 3)),
    "every third": (lambda g: aten.slice_backward(g, (3, 10), -1, -9, 99, 3), (1, 3)),
    "first token": (lambda g: aten.select_backward(g, (3, 5, 16), 1, 0), (3, 16)),
    "last column": (lambda g: aten.select_backward(g, (7, 5), 1, -1), (7,)),
    "tril in vectors": (lambda x: x.tril(3), (2, 37, 48)),
    "triu in vectors": (lambda x: x.triu(-5), (2, 37, 48)),
    "tril of odd rows": (lambda x: x.tril(-1), (9, 11)),
    "triu of a transpose": (lambda x: x.mT.triu(1), (2, 16, 9)),
    "tril in place": (into_view(lambda x: x.tril_(1)), (9, 32)),
}


@pytest.mark.parametrize("device", DEVICES)
def test_a_move_keeps_every_bit(device):
    dtypes = (torch.bfloat16, torch.float32, torch.float64, torch.int8)
    # Simulation is slow, so there the dtypes take turns.
    pairs = zip(MOVES, itertools.cycle(dtypes)) if device == "cpu" else itertools.product(MOVES, dtypes)

    def case(function, *shapes, dtype):
        return function, lambda: [noise(device, *shape, dtype=dtype) for shape in shapes]

    cases = {f"{name}, {dtype}": case(*MOVES[name], dtype=dtype) for name, dtype in pairs}
    assert not (found := differences(device, cases)), found


@pytest.mark.parametrize("device", DEVICES)
def test_a_true_byte_is_kept_or_made_one_as_stock_does(device):
    functions = {
        "clone": torch.clone,
        "transpose": lambda x: x.t().contiguous(),
        "cast": lambda x: x.to(torch.uint8),
        "cat": lambda x: torch.cat((x, x), 1),
        "pad": lambda x: pad(x, (1, 1), value=True),
    }
    cases = {name: (f, lambda: [noise(device, 4, 64, dtype=torch.bool)]) for name, f in functions.items()}
    assert not (found := differences(device, cases)), found


@pytest.mark.parametrize("device", DEVICES)
def test_parts_are_cast_straight_to_the_results_dtype(device):
    def parts():
        wide = torch.full((3, 2), 2**24 + 1, dtype=torch.int32, device=device)
        return wide, torch.full((3, 5), 0.1, device=device), wide > 0, wide.new_empty(0, dtype=torch.float64)

    cases = {
        "promoted": (lambda *xs: torch.cat(xs[:3], 1), parts),
        "promoted by an empty part": (lambda *xs: torch.cat(xs, 1), parts),
        "out": (lambda *xs: torch.cat(xs[:3], 1, out=xs[3]), parts),
    }
    assert not (found := differences(device, cases)), found


def boundary_values(device, dtype):
    if not dtype.is_floating_point:
        near = [
            sign * (2**bits + step)
            for bits in (7, 8, 11, 15, 24, 31, 53)
            for step in (-1, 0, 1)
            for sign in (1, -1)
        ]
        return torch.tensor([0, 1, 2**63 - 1, -(2**63), 2**32 + 2**24 + 1, *near]).to(device, dtype)
    sizes = [
        0.0,
        0.5,
        1.5,
        127.9,
        128,
        255.5,
        256,
        300,
        40000,
        65519,
        65520,
        2**31,
        3e9,
        2**63,
        1e19,
        3.4e38,
        1e300,
    ]
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 2**-11 + 2**-40, 1e-7, 1e-40, math.inf, math.nan]
    values = [sign * value for value in (*sizes, *ties) for sign in (1, -1)]
    return torch.tensor(values, dtype=torch.float64).to(dtype).to(device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cast_of_any_value_is_stocks(device):
    pairs = itertools.permutations((*FLOATS, *INTEGERS, torch.bool), 2)
    if device == "cpu":
        # C leaves a float that no integer holds undefined, so only a GPU can show what it does with one.
        pairs = [(a, b) for a, b in pairs if not (a in FLOATS and b in INTEGERS)][::2]
    cases = {
        f"{a} to {b}": (lambda x, b=b: x.to(b), lambda a=a: [boundary_values(device, a)]) for a, b in pairs
    }
    assert not (found := differences(device, cases, is_cast=True)), found


@pytest.mark.parametrize("device", DEVICES)
def test_arange_has_stocks_length_and_values(device):
    whole = [(70,), (4, 4), (10, -90, -3), (-5, 200, 7)]
    ranges = [(span, dtype) for span in whole for dtype in (None, torch.bfloat16, torch.int8)]
    ranges += [((2**40, 2**40 + 99, 2), None), ((9, -9, -0.25), None), ((0, 1, 2**-5), torch.float64)]
    if device == "cuda":
        rounded = [(0.1, 0.5, 0.05), (-2.0, 2.0, 0.01), (1e-3, 900, 1 / 777), (0, 20_000_001, 1)]
        ranges += itertools.product(rounded, FLOATS)

    def case(span, dtype):
        return lambda: torch.arange(*span, dtype=dtype, device=device), tuple

    assert not (found := differences(device, {str(each): case(*each) for each in ranges})), found
