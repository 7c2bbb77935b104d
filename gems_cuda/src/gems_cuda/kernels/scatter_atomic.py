"""Scatter with one lane for each update: plain stores, or atomics on the output or a wide copy of it."""

import triton
import triton.language as tl

from gems_core.plugin.language import (
    checked_index,
    combine,
    finish,
    identity,
    lanes,
    scaled,
    to_ordered,
    widen,
)
from gems_cuda.kernels.addressing import aligned, locate, report_bad_index, spread

# A float32 atomic flushes subnormals, as stock's does, but stock's bfloat16 one keeps them. So a bfloat16
# below `TINY` goes to a copy of its own, divided by `TINY`. No sum in either copy is then subnormal.
TINY = tl.constexpr(2.0**-64)


@triton.jit
def is_tiny(value):
    return (tl.abs(value) < TINY) & (value != 0)


@triton.jit
def is_huge(value):
    """Whether 2**31 such terms could overflow."""
    return tl.abs(value) >= (2.0**990 if value.dtype.is_fp64() else 2.0**94)


@triton.jit
def atomic_extreme(target, value, live, REDUCE: tl.constexpr):
    """An atomic maximum or minimum in which NaN wins. `target` holds no NaN of the losing sign."""
    if value.dtype.is_floating():
        if value.dtype.is_fp64():
            bits = value.to(tl.int64, bitcast=True)
            unsigned = target.to(tl.pointer_type(tl.uint64), bitcast=True)
        else:
            bits = value.to(tl.int32, bitcast=True)
            unsigned = target.to(tl.pointer_type(tl.uint32), bitcast=True)
        signed = target.to(tl.pointer_type(bits.dtype), bitcast=True)
        # Positive floats order as signed integers, and negative ones in reverse as unsigned.
        if REDUCE == "amax":
            bits = tl.where(value != value, identity(bits, "amin"), bits)
            tl.atomic_max(signed, bits, mask=live & (bits >= 0), sem="relaxed")
            tl.atomic_min(unsigned, bits.to(unsigned.dtype.element_ty), mask=live & (bits < 0), sem="relaxed")
        else:
            bits = tl.where(value != value, -1, bits)
            tl.atomic_min(signed, bits, mask=live & (bits >= 0), sem="relaxed")
            tl.atomic_max(unsigned, bits.to(unsigned.dtype.element_ty), mask=live & (bits < 0), sem="relaxed")
    elif REDUCE == "amax":
        tl.atomic_max(target, value, mask=live, sem="relaxed")
    else:
        tl.atomic_min(target, value, mask=live, sem="relaxed")


@triton.jit
def scatter(
    out, counts, source, index, alpha, total, extent, stride, source_step, hop, count_column, cells,
    shape, magics, shifts, out_strides, source_strides, index_strides, count_strides, column_strides,
    REDUCE: tl.constexpr, ATOMIC: tl.constexpr, SELF: tl.constexpr, SOURCE: tl.constexpr,
    COPIES: tl.constexpr, TINY_COPY: tl.constexpr, WRAP: tl.constexpr, WIDE: tl.constexpr,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """A vector's elements share an index. `counts`, if given, learns which rows were reached.

    A narrow mean counts in an extra column, number `count_column`, so that one atomic request carries both.
    Programs take turns among `COPIES` of `out`, `cells` apart, since atomics on one address queue up.
    With `TINY_COPY`, the copy for tiny terms follows them.
    """
    tile = tl.program_id(0)
    if hop is not None:
        tile = (tile.to(tl.int64) * hop % tl.num_programs(0)).to(tl.int32)
    position = lanes(tile, BLOCK, WIDE)[:, None]
    read = tl.minimum(position, total - 1)
    picked = tl.load(index + locate(read, shape, magics, shifts, index_strides, WIDE))
    offsets = spread(locate(read, shape, magics, shifts, source_strides, WIDE), source_step, SOURCE, VECTOR)
    if count_column is None:
        value = tl.load(source + offsets, eviction_policy="evict_first")
    else:
        real = (
            spread(locate(read, shape, magics, shifts, column_strides, WIDE), 1, "run", VECTOR) < count_column
        )
        value = tl.where(
            real, widen(tl.load(source + offsets, mask=real, eviction_policy="evict_first")), 1.0
        )
    row, valid = checked_index(picked, extent, True, WRAP, False, WIDE)
    live = valid & (position < total)
    target = out + spread(
        locate(read, shape, magics, shifts, out_strides, WIDE) + row * stride, 1, "run", VECTOR
    )
    value = tl.broadcast_to(scaled(value, alpha), (BLOCK, VECTOR))
    if counts is not None:
        counts += locate(read, shape, magics, shifts, count_strides, WIDE) + row
        noted = live & (locate(read, shape, magics, shifts, column_strides, WIDE) == 0)

    if not ATOMIC:
        if SELF:
            value = combine(widen(tl.load(target, mask=live)), value, REDUCE)
        count = tl.full((BLOCK, VECTOR), 1 + SELF, tl.int32)
        tl.store(target, finish(value, count, out.dtype.element_ty, REDUCE), mask=live)
    elif REDUCE == "sum" or REDUCE == "mean":
        if TINY_COPY:
            tiny = is_tiny(value)
            apart = target + COPIES * aligned(cells, VECTOR)
            tl.atomic_add(apart, value * (1 / TINY), mask=live & tiny, sem="relaxed")
            value = tl.where(tiny, 0.0, value)
        if COPIES > 1:
            if value.dtype.is_floating():
                # Only the first copy has the output's own value, without which huge terms could overflow.
                huge = is_huge(value)
                tl.atomic_add(target, value, mask=live & huge, sem="relaxed")
                value = tl.where(huge, 0.0, value)
            target += tile % COPIES * aligned(cells, VECTOR)
        tl.atomic_add(target, value, mask=live, sem="relaxed")
    else:
        # Most updates change nothing, and a read is far cheaper than an atomic. A stale read is safe.
        # Comparing as integers tells the two zeros apart, so the same one always wins.
        offered, seen = to_ordered(value, REDUCE), to_ordered(tl.load(target), REDUCE)
        atomic_extreme(target, value, live & (offered > seen if REDUCE == "amax" else offered < seen), REDUCE)
        if counts is not None:
            # Any other value shows in the total itself.
            noted = live & (value == identity(value, REDUCE))
    if counts is not None:
        if REDUCE == "mean":
            tl.atomic_add(counts, 1, mask=noted, sem="relaxed")
        else:
            tl.store(counts, 1, mask=noted)
    report_bad_index(valid)


@triton.jit
def merged(first, cells, COPIES: tl.constexpr):
    total = tl.load(first)
    for copy in tl.static_range(1, COPIES):
        total += tl.load(first + copy * cells)
    return total


@triton.jit
def stage(
    out, totals, counts, finishing, total, targets, count_column, shape, magics, shifts, out_strides,
    count_strides, REDUCE: tl.constexpr, SELF: tl.constexpr, COPIES: tl.constexpr, TINY_COPY: tl.constexpr,
    WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Start the wide copy of the output, or write it back. One kernel, so that it compiles once."""
    cell = lanes(tl.program_id(0), BLOCK, WIDE)
    live = cell < total
    read = tl.minimum(cell, total - 1)
    target = out + locate(read, shape, magics, shifts, out_strides, WIDE)
    real = live
    if count_column is not None:
        column = read % (count_column + 1)
        real &= column < count_column
    if finishing:
        count = tl.full((BLOCK,), 1, tl.int32)
        if counts is not None:
            count = tl.load(counts + locate(read, shape, magics, shifts, count_strides, WIDE))
        if count_column is not None:
            count = merged(totals + read - column + count_column, total, COPIES).to(tl.int32)
        combined = merged(totals + read, total, COPIES)
        if TINY_COPY:
            combined += tl.load(totals + COPIES * total + read) * TINY
        reached = count > 0
        if REDUCE == "amax" or REDUCE == "amin":
            reached |= combined != identity(combined, REDUCE)
        tl.store(target, finish(combined, count + SELF, out.dtype.element_ty, REDUCE), mask=real & reached)
    else:
        start = identity(tl.zeros((BLOCK,), totals.dtype.element_ty), REDUCE)
        nothing = start * -1  # Adding -0.0 changes no float, not even a zero's sign.
        for copy in tl.static_range(1, COPIES):
            tl.store(totals + copy * total + cell, nothing, mask=live)
        if SELF:
            start = tl.where(real, widen(tl.load(target, mask=real)), start)
        if TINY_COPY:
            tiny = is_tiny(start)
            tl.store(totals + COPIES * total + cell, tl.where(tiny, start * (1 / TINY), nothing), mask=live)
            start = tl.where(tiny, nothing, start)
        tl.store(totals + cell, start, mask=live)
        if counts is not None:
            tl.store(counts + cell, 0, mask=cell < targets)
