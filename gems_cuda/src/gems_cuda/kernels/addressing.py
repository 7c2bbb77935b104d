"""Offsets from flat positions, with sizes known only at run time.

Triton emits a wide access only where it can prove alignment. Sizes are never specialised, so
kernels work on tiles of ``[vectors, VECTOR]`` and state alignment through `aligned`.
"""

import triton
import triton.language as tl


@triton.jit
def divide(position, size, magic, shift, WIDE: tl.constexpr):
    """``position // size``; below 2**31 by a multiplication, with the constants of `tiling.divisors`."""
    if WIDE:
        quotient = position // size
    else:
        product = position.to(tl.uint32).to(tl.uint64) * magic.to(tl.uint32).to(tl.uint64)
        quotient = (product >> shift.to(tl.uint32).to(tl.uint64)).to(tl.int32)
    return quotient


@triton.jit
def locate(position, shape, magics, shifts, strides, WIDE: tl.constexpr):
    """The offset of a flat, row-major `position`. Calls on one position share their divisions.

    Each quotient corrects the sum for the rows that it has passed. Terms may wrap, but not the result.
    """
    result = position * strides[len(shape) - 1]
    for axis in tl.static_range(len(shape) - 1, 0, -1):
        position = divide(position, shape[axis], magics[axis], shifts[axis], WIDE)
        result += position * (strides[axis - 1] - shape[axis].to(position.dtype) * strides[axis])
    return result.to(position.dtype)


@triton.jit
def aligned(value, MULTIPLE: tl.constexpr):
    """`value`, which is a multiple of `MULTIPLE`, in a form from which the compiler can tell."""
    return value // MULTIPLE * MULTIPLE


@triton.jit
def fetch(operand, offsets, live, POLICY: tl.constexpr, VECTOR: tl.constexpr):
    """The values of an input of a Map or a Reduce."""
    if operand.kind == "memory":
        offsets, live = tl.broadcast(offsets, live)
        values = tl.load(operand.base + offsets, mask=live, eviction_policy=POLICY)
    elif operand.kind == "coordinate":
        values = operand.base + offsets
    else:
        values = aligned(operand.base, VECTOR) + offsets
    return values


@triton.jit
def spread(first, step, ACCESS: tl.constexpr, VECTOR: tl.constexpr):
    """The offsets of each vector's elements, from a column of their `first` offsets."""
    if ACCESS == "run":
        result = aligned(first, VECTOR) + tl.arange(0, VECTOR)[None, :]
    elif ACCESS == "same":
        result = first
    else:
        result = first + tl.arange(0, VECTOR)[None, :].to(first.dtype) * step
    return result


@triton.jit
def straddle(position, elements, shape, magics, shifts, VECTOR: tl.constexpr, WIDE: tl.constexpr):
    """For vectors that ignore row ends: the first and last flat position, and the first one's column.

    A vector that would pass the end moves back, so that every one is whole.
    """
    first = tl.minimum(position * VECTOR, elements - VECTOR)
    last = first + (VECTOR - 1)
    row = divide(first, shape[len(shape) - 1], magics[len(shape) - 1], shifts[len(shape) - 1], WIDE)
    return first, last, first - row * shape[len(shape) - 1]


@triton.jit
def bridge(source, first, last, before, step, VECTOR: tl.constexpr):
    """The elements from `first` on for `before` lanes, then those that lead up to `last`.

    A `step` of None stands for 1.
    """
    lane = tl.arange(0, VECTOR)[None, :]
    early = (lane == 0) | ((lane < VECTOR - 1) & (lane < before))
    if step is None:
        place = source + tl.where(early, first, last - (VECTOR - 1)) + lane
    else:
        step = step.to(first.dtype)
        place = source + (tl.where(early, first, last - (VECTOR - 1) * step) + lane * step)
    return tl.load(place)


@triton.jit
def write_dense(out, value, position, elements, POLICY: tl.constexpr):
    """Only the last tile is masked, so that the others get wide stores. Its vectors lie as in `straddle`."""
    lane = tl.arange(0, value.shape[1])[None, :]
    first = position * value.shape[1]
    if tl.program_id(0) < elements // (value.shape[0] * value.shape[1]):
        tl.store(out + (first + lane), value, eviction_policy=POLICY)
    elif value.shape[1] == 1:
        tl.store(out + first, value, mask=first < elements)
    else:
        moved = tl.minimum(first, elements - value.shape[1]) + lane
        tl.store(out + moved, value, mask=moved >= first)


@triton.jit
def write(
    out, value, position, total, shape, magics, shifts, strides,
    DENSE: tl.constexpr, POLICY: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Store a tile of vectors. In a `DENSE` output, neighbouring lone elements join into wide stores."""
    if DENSE:
        write_dense(out, value, position, total, POLICY)
    else:
        first = locate(tl.minimum(position, total - 1), shape, magics, shifts, strides, WIDE)
        target = out + spread(first, 1, "run", value.shape[1])
        tl.store(target, value, mask=position < total, eviction_policy=POLICY)


@triton.jit
def report_bad_index(valid):
    """Last in a kernel, since an assert is also a barrier."""
    tl.device_assert(valid, "gems: index out of range")
