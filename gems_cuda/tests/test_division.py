"""Division by multiplication, with sizes and positions far beyond what a simulated tensor reaches."""

import random

import pytest
import torch
import triton
import triton.language as tl

from gems_core._compat.triton_compile import Address
from gems_core._compat.triton_interpreter import interpret
from gems_cuda.kernels.addressing import divide
from gems_cuda.plans.tiling import divisors

LAST = 2**31 - 1
LANES = 64


@triton.jit
def divide_in_place(positions, size, magic, shift, LANES: tl.constexpr):
    lanes = positions + tl.arange(0, LANES)
    tl.store(lanes, divide(tl.load(lanes), size, magic, shift, False))


@pytest.mark.parametrize("bits", range(31))
def test_the_quotient_is_exact_for_every_32_bit_position(bits):
    draw = random.Random(bits)
    low, high = 2**bits, 2 ** (bits + 1) - 1
    for size in {low, low + 1, high, *(draw.randint(low, high) for _ in range(5))}:
        # The error grows with the position, and shows first just below a multiple.
        multiples = [size, LAST // size * size, *(draw.randint(1, LAST // size) * size for _ in range(29))]
        positions = torch.tensor([0, LAST, *multiples, *(m - 1 for m in multiples)], dtype=torch.int32)
        expected = positions // size
        (magic,), (shift,) = divisors((size,))
        assert -(2**31) <= magic <= LAST
        address = Address(positions.dtype, positions.data_ptr())
        interpret(divide_in_place, (1,), [address, size, magic, shift, LANES], {})
        assert torch.equal(positions, expected), size
