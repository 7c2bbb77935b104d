"""Scatter's reductions, without the chip's float comparisons or its bfloat16 conversion.

With `BFLOAT`, elements are the int16 bits of bfloat16. A non-zero `INFINITY` means that they are the bits
of floats that are only compared, and is the pattern of their infinity.
"""

import triton
import triton.language as tl

from gems_core.plugin.language import accumulate, finish, identity, scaled


@triton.jit
def decoded(stored, alpha, BFLOAT: tl.constexpr):
    """A stored element in the form in which it is combined."""
    if BFLOAT:
        value = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = stored
    return scaled(value, alpha)


@triton.jit
def neutral(like, REDUCE: tl.constexpr, INFINITY: tl.constexpr):
    """A block like the decoded `like` that changes nothing under `REDUCE`."""
    if INFINITY == 0:
        result = identity(like, REDUCE)
    elif REDUCE == "amax":
        result = tl.full(like.shape, INFINITY - (INFINITY | (INFINITY - 1)) - 1, tl.int32)
    else:
        result = tl.full(like.shape, INFINITY, tl.int32)
    return result


@triton.jit
def merit(bits, REDUCE: tl.constexpr, INFINITY: tl.constexpr):
    """An integer that is larger for the float that wins `REDUCE`: largest for NaN, equal for both zeros."""
    magnitude = bits & (INFINITY | (INFINITY - 1))
    if REDUCE == "amax":
        signed = tl.where(bits < 0, -magnitude, magnitude)
    else:
        signed = tl.where(bits < 0, magnitude, -magnitude)
    return tl.where(magnitude > INFINITY, INFINITY + 1, signed)


@triton.jit
def folded(total, excess, value, REDUCE: tl.constexpr, INFINITY: tl.constexpr):
    """As `accumulate`."""
    if INFINITY == 0:
        result, excess = accumulate(total, excess, value, REDUCE)
    else:
        result = tl.where(merit(value, REDUCE, INFINITY) > merit(total, REDUCE, INFINITY), value, total)
    return result, excess


@triton.jit
def encoded(total, count, dtype: tl.constexpr, REDUCE: tl.constexpr, BFLOAT: tl.constexpr):
    """The element to store, from the `total` of `count` values."""
    if total.dtype.is_int():
        result = finish(total, count, dtype, REDUCE)
    else:
        if REDUCE == "mean":
            total = total / tl.maximum(count, 1).to(tl.float32)
        if BFLOAT:
            bits = total.to(tl.int32, bitcast=True)
            to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            result = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, to_even).to(dtype)
        else:
            result = total.to(dtype)
    return result
