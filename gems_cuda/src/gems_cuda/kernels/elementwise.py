"""Scatter with one lane for each update: plain stores, or atomics on the output or a wide copy of it."""

import triton
import triton.language as tl

from gems_core.plugin.language import checked_index, combine, finish, identity, lanes, scaled, widen
from gems_cuda.kernels.addressing import aligned, locate, report_bad_index, spread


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
    out, counts, source, index, alpha, total, extent, stride, source_step, hop, tally, cells,
    shape, magics, shifts, out_strides, source_strides, index_strides, count_strides, column_strides,
    REDUCE: tl.constexpr, ATOMIC: tl.constexpr, SELF: tl.constexpr, SOURCE: tl.constexpr,
    COPIES: tl.constexpr, WRAP: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """A vector's elements share an index. `counts`, if given, learns which rows were reached.

    A narrow mean counts in an extra column, number `tally`, so that one atomic request carries both.
    Programs take turns among `COPIES` of `out`, `cells` apart, since atomics on one address queue up.
    """
    tile = tl.program_id(0)
    if hop is not None:
        tile = (tile.to(tl.int64) * hop % tl.num_programs(0)).to(tl.int32)
    if COPIES > 1:
        out += tile % COPIES * aligned(cells, VECTOR)
    position = lanes(tile, BLOCK, WIDE)[:, None]
    read = tl.minimum(position, total - 1)
    picked = tl.load(index + locate(read, shape, magics, shifts, index_strides, WIDE))
    offsets = spread(locate(read, shape, magics, shifts, source_strides, WIDE), source_step, SOURCE, VECTOR)
    if tally is None:
        value = tl.load(source + offsets, eviction_policy="evict_first")
    else:
        real = spread(locate(read, shape, magics, shifts, column_strides, WIDE), 1, "run", VECTOR) < tally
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
        tl.atomic_add(target, value, mask=live, sem="relaxed")
    else:
        # Most updates change nothing, and a read is far cheaper than an atomic. A stale read is safe.
        seen = tl.load(target)
        if REDUCE == "amax":
            settled = value <= seen
        else:
            settled = value >= seen
        atomic_extreme(target, value, live & ~settled & (seen == seen), REDUCE)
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
    out, totals, counts, finishing, total, targets, tally, shape, magics, shifts, out_strides, count_strides,
    REDUCE: tl.constexpr, SELF: tl.constexpr, COPIES: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Start the wide copy of the output, or write it back. One kernel, so that it compiles once."""
    cell = lanes(tl.program_id(0), BLOCK, WIDE)
    live = cell < total
    read = tl.minimum(cell, total - 1)
    target = out + locate(read, shape, magics, shifts, out_strides, WIDE)
    real = live
    if tally is not None:
        column = read % (tally + 1)
        real &= column < tally
    if finishing:
        count = tl.full((BLOCK,), 1, tl.int32)
        if counts is not None:
            count = tl.load(counts + locate(read, shape, magics, shifts, count_strides, WIDE))
        if tally is not None:
            count = merged(totals + read - column + tally, total, COPIES).to(tl.int32)
        combined = merged(totals + read, total, COPIES)
        reached = count > 0
        if REDUCE == "amax" or REDUCE == "amin":
            reached |= combined != identity(combined, REDUCE)
        tl.store(target, finish(combined, count + SELF, out.dtype.element_ty, REDUCE), mask=real & reached)
    else:
        start = identity(tl.zeros((BLOCK,), totals.dtype.element_ty), REDUCE)
        for copy in tl.static_range(1, COPIES):
            tl.store(totals + copy * total + cell, start, mask=live)
        if SELF:
            start = tl.where(real, widen(tl.load(target, mask=real)), start)
        tl.store(totals + cell, start, mask=live)
        if counts is not None:
            tl.store(counts + cell, 0, mask=cell < targets)
