"""Scatter over runs of updates that a stable sort has put together by target."""

import triton
import triton.language as tl

from gems_core.plugin.language import checked_index, finite_bits, identity, offset
from gems_kunlunxin.kernels.arithmetic import decoded, encoded, folded, neutral
from gems_kunlunxin.kernels.rows import flat_positions, load_row, row_and_columns, store_flat, store_row


@triton.jit
def number_targets(
    keys, index, total, extent, count, shape, strides, WRAP: tl.constexpr, WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """An index out of range gets the key -1, which no writer owns."""
    position, update = flat_positions(total, BLOCK, WIDE)
    picked = tl.load(index + offset(update, shape, strides))
    picked, inside = checked_index(picked, extent, True, WRAP, False, WIDE)
    tl.store(keys + position, tl.where(inside, update // count * extent + picked, -1), mask=position < total)


@triton.jit
def find_runs(
    found, keys, total, updates, halvings, ENDS: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr
):
    """By bisection: where each target's run starts, or with `ENDS` where each sorted update's run ends."""
    position, clamped = flat_positions(total, BLOCK, WIDE)
    if ENDS:
        bound = tl.load(keys + clamped) + 1
    else:
        bound = clamped
    low = clamped * 0
    high = low + updates
    for _ in range(halvings):
        middle = low + ((high - low) >> 1)
        below = (tl.load(keys + tl.minimum(middle, updates - 1)) < bound) & (low < high)
        low = tl.where(below, middle + 1, low)
        high = tl.where(below, high, middle)
    tl.store(found + position, low, mask=position < total)


@triton.jit
def update_offset(order, rank, shape, strides):
    if order is not None:
        rank = tl.load(order + rank).to(rank.dtype)
    return offset(rank, shape, strides)


@triton.jit
def scatter_rows(
    out, source, alpha, keys, order, ends, length, chunks, rows, out_step, source_step, target_shape,
    target_strides, update_shape, update_strides, shape, out_strides, source_strides, OUT: tl.constexpr,
    SOURCE: tl.constexpr, REDUCE: tl.constexpr, SELF: tl.constexpr, BFLOAT: tl.constexpr,
    INFINITY: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Without `order` and `ends` no target repeats, and the keys are not sorted."""
    task, column = row_and_columns(chunks, BLOCK, WIDE)
    rank = task // rows
    row = task % rows
    key = tl.load(keys + rank)
    owner = key >= 0
    end = rank + 1
    if ends is not None:
        owner = owner & ((rank == 0) | (tl.load(keys + tl.maximum(rank - 1, 0)) != key))
        end = tl.load(ends + rank)
    if owner:
        target = out + (offset(key, target_shape, target_strides) + offset(row, shape, out_strides))
        values = source + offset(row, shape, source_strides)
        if REDUCE == "assign":
            last = values + update_offset(order, end - 1, update_shape, update_strides)
            result = load_row(last, column, length, source_step, SOURCE)
        else:
            if SELF:
                total = decoded(load_row(target, column, length, out_step, OUT), None, BFLOAT)
            else:
                blank = tl.zeros((BLOCK,), out.dtype.element_ty)
                total = neutral(decoded(blank, None, BFLOAT), REDUCE, INFINITY)
            member, excess = rank, identity(total, "sum")
            for _ in range(end - rank):
                first = values + update_offset(order, member, update_shape, update_strides)
                value = decoded(load_row(first, column, length, source_step, SOURCE), alpha, BFLOAT)
                total, excess = folded(total, excess, value, REDUCE, INFINITY)
                member += 1
            result = encoded(total, end - rank + SELF, out.dtype.element_ty, REDUCE, BFLOAT)
        store_row(target, column, length, out_step, result, OUT)


@triton.jit
def run_of(cell, starts, extent, count, shape, target_strides):
    """An output element's sorted updates, as a start and an end, and the number of its group's first."""
    target = offset(cell, shape, target_strides)
    return tl.load(starts + target), tl.load(starts + target + 1), target // extent * count


@triton.jit
def fetched(values, order, rank, present, group_start, update_stride):
    """The update at `rank` among the sorted. Lanes that are not `present` read their group's first."""
    update = tl.load(order + tl.where(present, rank, 0)).to(rank.dtype)
    return tl.load(values + tl.where(present, update - group_start, 0) * update_stride)


@triton.jit
def fold_run(
    total, values, alpha, order, rank, end, step, group_start, update_stride,
    REDUCE: tl.constexpr, BFLOAT: tl.constexpr, INFINITY: tl.constexpr,
):  # fmt: skip
    """Fold every `step`-th update from `rank` to `end` into `total`."""
    excess = identity(total, "sum")
    for _ in range(0, tl.max(end - rank, axis=0), step):
        present = rank < end
        value = decoded(fetched(values, order, rank, present, group_start, update_stride), alpha, BFLOAT)
        further, excess = folded(total, excess, value, REDUCE, INFINITY)
        total = tl.where(present, further, total)
        rank = tl.where(present, rank + step, rank)
    return total


@triton.jit
def fold_parts(
    partials, source, alpha, order, starts, total, parts, extent, count, update_stride, shape, source_strides,
    target_strides, REDUCE: tl.constexpr, BFLOAT: tl.constexpr, INFINITY: tl.constexpr, WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Split each output element's updates among `parts` lanes, into ``partials[part, element]``."""
    position, clamped = flat_positions(total, BLOCK, WIDE)
    cells = total // parts
    cell = clamped % cells
    start, end, group_start = run_of(cell, starts, extent, count, shape, target_strides)
    values = source + offset(cell, shape, source_strides)
    result = neutral(tl.zeros((BLOCK,), partials.dtype.element_ty), REDUCE, INFINITY)
    if result.dtype.is_floating():
        # Only sums are split as floats. They start from -0.0, since 0.0 would change a total of -0.0.
        result = tl.full((BLOCK,), -(2**31), tl.int32).to(tl.float32, bitcast=True)
    result = fold_run(
        result, values, alpha, order, start + clamped // cells, end, parts, group_start, update_stride,
        REDUCE, BFLOAT, INFINITY,
    )  # fmt: skip
    tl.store(partials + position, result, mask=position < total)


@triton.jit
def scatter_elements(
    out, source, alpha, partials, order, starts, total, parts, extent, count, update_stride, shape,
    out_strides, source_strides, target_strides, DENSE: tl.constexpr, REDUCE: tl.constexpr,
    SELF: tl.constexpr, BFLOAT: tl.constexpr, INFINITY: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Every element is stored, those without updates as they were, so that the only mask is the tail's."""
    position, cell = flat_positions(total, BLOCK, WIDE)
    start, end, group_start = run_of(cell, starts, extent, count, shape, target_strides)
    values = source + offset(cell, shape, source_strides)
    if DENSE:
        own = tl.load(out + position, mask=position < total)
    else:
        own = tl.load(out + offset(cell, shape, out_strides))
    if REDUCE == "assign":
        result = fetched(values, order, end - 1, start < end, group_start, update_stride)
    else:
        running = decoded(own, None, BFLOAT)
        if not SELF:
            running = neutral(running, REDUCE, INFINITY)
        if partials is None:
            running = fold_run(
                running, values, alpha, order, start, end, 1, group_start, update_stride,
                REDUCE, BFLOAT, INFINITY,
            )  # fmt: skip
        else:
            joined, excess = running, identity(running, "sum")
            for part in range(parts):
                partial = tl.load(partials + part * total + position, mask=position < total)
                joined, excess = folded(joined, excess, partial, REDUCE, INFINITY)
            if joined.dtype.is_floating():
                # A part can overflow where the whole does not, so such a sum is taken again, in order.
                again = (finite_bits(joined) == 0) & (position < total)
                running = fold_run(
                    running, values, alpha, order, start, tl.where(again, end, start), 1, group_start,
                    update_stride, REDUCE, BFLOAT, INFINITY,
                )  # fmt: skip
                joined = tl.where(again, running, joined)
            running = joined
        result = encoded(running, end - start + SELF, own.dtype, REDUCE, BFLOAT)
    store_flat(out, position, total, tl.where(start < end, result, own), shape, out_strides, DENSE)
