"""The words in shared memory that stand for a scatter's output elements while updates arrive."""

import triton
import triton.language as tl

from gems_core.plugin.language import combine, finish, from_ordered, identity, to_ordered, widen
from gems_cuda.kernels.shared_memory import fetch


@triton.jit
def untouched(like, REDUCE: tl.constexpr):
    """The word that a cell starts as. It changes no result, and no float's extreme leaves it there."""
    return identity(tl.zeros(like.shape, tl.int32), REDUCE)


@triton.jit
def as_word(value, REDUCE: tl.constexpr):
    return to_ordered(value, REDUCE) if REDUCE == "amax" or REDUCE == "amin" else value


@triton.jit
def write_back(
    target, address, live, REDUCE: tl.constexpr, SELF: tl.constexpr, HELD: tl.constexpr, BITS: tl.constexpr,
    COUNT_OFFSET: tl.constexpr,
):  # fmt: skip
    """Store the results of the cells at `address`. Their counts lie `COUNT_OFFSET` bytes on, if it is not 0.

    `HELD` cells began as the output's elements, and the others as `untouched`.
    """
    total = fetch(address, BITS)
    count = total * 0
    if REDUCE != "assign":
        like = widen(tl.zeros(total.shape, target.dtype.element_ty))
        if COUNT_OFFSET:
            count = fetch(address + COUNT_OFFSET, 32)
            live &= count > 0
        elif not HELD:
            live &= total != untouched(like, REDUCE)
        if REDUCE == "amax" or REDUCE == "amin":
            total = from_ordered(total, like.dtype)
        else:
            total = total.to(like.dtype, bitcast=True)
        if HELD:
            if target.dtype.element_ty != like.dtype:
                # Narrowing would change the bits of a NaN that was there all along.
                own = widen(tl.load(target, mask=live & (total != total), other=0.0))
                live &= own == own
        elif SELF:
            total = combine(widen(tl.load(target, mask=live)), total, REDUCE)
    tl.store(target, finish(total, count + SELF, target.dtype.element_ty, REDUCE), mask=live)
