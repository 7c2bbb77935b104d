"""Scatter by plain stores, by atomics on a wide copy of the output, and by runs of sorted indices."""

import triton
import triton.language as tl

from gems_core.plugin.language import (
    accumulate,
    checked_index,
    combine,
    finish,
    from_ordered,
    identity,
    lanes,
    offset,
    scaled,
    to_ordered,
    widen,
)


@triton.jit
def scatter_plain(
    out, source, index, alpha, total, extent, stride, shape, out_strides, source_strides, index_strides,
    REDUCE: tl.constexpr, SELF: tl.constexpr, WRAP: tl.constexpr, CHECK: tl.constexpr, WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        position = lanes(tile, BLOCK, WIDE)
        live = position < total
        position = tl.minimum(position, total - 1)
        picked = tl.load(index + offset(position, shape, index_strides))
        row, live = checked_index(picked, extent, live, WRAP, CHECK, WIDE)
        target = out + offset(position, shape, out_strides) + row * stride
        value = scaled(tl.load(source + offset(position, shape, source_strides)), alpha)
        count = tl.full((BLOCK,), 1, tl.int32)
        if SELF:
            value = combine(widen(tl.load(target)), value, REDUCE)
            count += 1
        tl.store(target, finish(value, count, out.dtype.element_ty, REDUCE), mask=live)


@triton.jit
def encoded(value, totals, REDUCE: tl.constexpr, ENCODING: tl.constexpr):
    if ENCODING == "ordered":
        result = to_ordered(value, REDUCE)
    elif ENCODING == "bits":
        result = value.to(totals.dtype.element_ty, bitcast=True)
    else:
        result = value.to(totals.dtype.element_ty)
    return result


@triton.jit
def start_totals(
    out, totals, counts, total, row_length, shape, out_strides,
    REDUCE: tl.constexpr, ENCODING: tl.constexpr, SELF: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        cell = lanes(tile, BLOCK, WIDE)
        value = widen(tl.load(out + offset(tl.minimum(cell, total - 1), shape, out_strides)))
        if not SELF:
            value = identity(value, REDUCE)
        tl.store(totals + cell, encoded(value, totals, REDUCE, ENCODING), mask=cell < total)
        tl.store(counts + cell, tl.zeros((BLOCK,), tl.int32), mask=cell < total // row_length)


@triton.jit
def swap_in(pointer, value, live, REDUCE: tl.constexpr):
    """Combine by compare-and-swap on bits, where NaN equals itself. Idle lanes swap like for like."""
    seen = tl.load(pointer)
    waiting = live
    while tl.max(waiting.to(tl.int32), axis=0) != 0:
        wanted = combine(seen.to(value.dtype, bitcast=True), value, REDUCE).to(seen.dtype, bitcast=True)
        found = tl.atomic_cas(pointer, seen, tl.where(waiting, wanted, seen))
        waiting = waiting & (found != seen)
        seen = found


@triton.jit
def scatter_atomic(
    totals, counts, source, index, alpha, total, extent, row_length, shape, total_strides, source_strides,
    index_strides, REDUCE: tl.constexpr, ENCODING: tl.constexpr, WRAP: tl.constexpr, CHECK: tl.constexpr,
    WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        position = lanes(tile, BLOCK, WIDE)
        live = position < total
        position = tl.minimum(position, total - 1)
        picked = tl.load(index + offset(position, shape, index_strides))
        row, live = checked_index(picked, extent, live, WRAP, CHECK, WIDE)
        cell = offset(position, shape, total_strides) + row * row_length
        value = scaled(tl.load(source + offset(position, shape, source_strides)), alpha)
        if ENCODING == "bits":
            swap_in(totals + cell, value, live, REDUCE)
        elif REDUCE == "amax":
            tl.atomic_max(totals + cell, to_ordered(value, REDUCE), mask=live)
        elif REDUCE == "amin":
            tl.atomic_min(totals + cell, to_ordered(value, REDUCE), mask=live)
        else:
            tl.atomic_add(totals + cell, encoded(value, totals, REDUCE, ENCODING), mask=live)

        count = counts + cell // row_length
        once = live & (position % row_length == 0)
        one = tl.full((BLOCK,), 1, tl.int32)
        if REDUCE != "mean":
            tl.store(count, one, mask=once)
        elif ENCODING == "bits":
            swap_in(count, one, once, "sum")
        else:
            tl.atomic_add(count, one, mask=once)


@triton.jit
def finish_totals(
    out, totals, counts, total, row_length, shape, out_strides,
    REDUCE: tl.constexpr, ENCODING: tl.constexpr, SELF: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        cell = lanes(tile, BLOCK, WIDE)
        live = cell < total
        cell = tl.minimum(cell, total - 1)
        target = out + offset(cell, shape, out_strides)
        own = tl.load(target)
        if ENCODING == "ordered":
            value = from_ordered(tl.load(totals + cell), widen(own).dtype)
        elif ENCODING == "bits":
            value = tl.load(totals + cell).to(widen(own).dtype, bitcast=True)
        else:
            value = tl.load(totals + cell).to(widen(own).dtype)
        count = tl.load(counts + cell // row_length)
        result = finish(value, count + SELF, own.dtype, REDUCE)
        tl.store(target, tl.where(count > 0, result, own), mask=live)


@triton.jit
def target_keys(
    keys, index, total, extent, count, shape, index_strides,
    WRAP: tl.constexpr, CHECK: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Number each update's target among all groups; -1 for an index out of range."""
    for tile in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        update = lanes(tile, BLOCK, WIDE)
        live = update < total
        clamped = tl.minimum(update, total - 1)
        picked = tl.load(index + offset(clamped, shape, index_strides))
        row, inside = checked_index(picked, extent, live, WRAP, CHECK, WIDE)
        tl.store(keys + update, tl.where(inside, clamped // count * extent + row, -1), mask=live)


@triton.jit
def reduce_runs(
    out, source, alpha, keys, order, total, updates, row_length, update_shape, target_shape, columns,
    update_strides, target_strides, source_columns, out_columns,
    REDUCE: tl.constexpr, SELF: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One lane owns each run of equal keys in each column: the first, or for ``assign`` the last."""
    for tile in range(tl.program_id(0), tl.cdiv(total, BLOCK), tl.num_programs(0)):
        position = lanes(tile, BLOCK, WIDE)
        live = position < total
        position = tl.minimum(position, total - 1)
        rank = position // row_length
        column = position % row_length
        key = tl.load(keys + rank)
        target = (
            out
            + offset(tl.maximum(key, 0), target_shape, target_strides)
            + offset(column, columns, out_columns)
        )
        values = source + offset(column, columns, source_columns)
        if REDUCE == "assign":
            owner = (rank == updates - 1) | (tl.load(keys + tl.minimum(rank + 1, updates - 1)) != key)
            result = tl.load(values + offset(tl.load(order + rank), update_shape, update_strides))
        else:
            owner = (rank == 0) | (tl.load(keys + tl.maximum(rank - 1, 0)) != key)
            running = widen(tl.load(target))
            if not SELF:
                running = identity(running, REDUCE)
            count = tl.zeros((BLOCK,), tl.int32)
            excess = identity(running, "sum")
            active = owner & live
            while tl.max(active.to(tl.int32), axis=0) != 0:
                update = tl.load(order + tl.minimum(rank + count, updates - 1))
                value = scaled(tl.load(values + offset(update, update_shape, update_strides)), alpha)
                further, excess = accumulate(running, excess, value, REDUCE)
                running = tl.where(active, further, running)
                count += active.to(tl.int32)
                following = tl.load(keys + tl.minimum(rank + count, updates - 1))
                active = active & ((rank + count < updates) & (following == key))
            result = finish(running, count + SELF, out.dtype.element_ty, REDUCE)
        tl.store(target, result, mask=(owner & live) & (key >= 0))
