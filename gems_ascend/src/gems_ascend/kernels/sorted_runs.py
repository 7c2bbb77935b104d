"""Scatter through a sort: number each update's target, and let one task reduce each run of equal numbers."""

import triton
import triton.language as tl

from gems_ascend.kernels.tiles import (
    block,
    clamped,
    corner,
    divided,
    edges,
    locate,
    read,
    spread,
    wide,
    write,
)
from gems_core.plugin.language import accumulate, finish, identity, offset, scaled, widen


@triton.jit
def target_keys(
    keys, index, tasks, extent, counts, shape, keys_strides, index_strides, target_strides,
    WRAP: tl.constexpr, KEYS_WALK: tl.constexpr, INDEX_WALK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The key is ``group * extent + index``, or -1 for an index out of range."""
    down, across = keys_strides[len(shape) - 2], keys_strides[len(shape) - 1]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        outer, row, column = locate(wide(task), counts, ROWS, COLUMNS)
        height, width = edges(row, column, shape, ROWS, COLUMNS)
        picks = index + corner(outer, row, column, counts, index_strides)
        entries = read(picks, index_strides, height, width, INDEX_WALK, ROWS, COLUMNS)
        picked, inside = clamped(entries, extent, WRAP)
        first = corner(outer, row, column, counts, target_strides)
        targets = first + spread(target_strides, height, width, ROWS, COLUMNS) + picked
        numbers = tl.where(inside, targets, -1).to(keys.dtype.element_ty)
        write(
            keys + corner(outer, row, column, counts, keys_strides),
            numbers,
            down,
            across,
            height,
            width,
            KEYS_WALK,
        )


@triton.jit
def _end_of_run(keys, key, position, limit):
    """The first position from `position` whose key is not `key`, or else `limit`."""
    last = limit - 1
    while (position < limit) & (tl.load(keys + tl.minimum(position, last)) == key):
        position += 1
    return position


@triton.jit
def _row(first, strides, width, WALK: tl.constexpr, COLUMNS: tl.constexpr):
    """A row's pointers and mask. A row of one element stays in the scalar unit, which spares a transfer."""
    if COLUMNS == 1:
        pointers, live = first, tl.full((), 1, tl.int1)
    else:
        pointers, live = block(first, 0, strides[len(strides) - 1], 1, width, WALK, 1, COLUMNS)
    return pointers, live


@triton.jit
def _result(total, terms, dtype: tl.constexpr, REDUCE: tl.constexpr):
    if REDUCE != "mean":
        result = total
    elif total.dtype.is_floating():
        # `finish` would call ``div_rn``, which crashes the compiler when given scalars.
        result = total / terms.to(tl.float32)
    else:
        # Integers narrower than 64 bits would be divided in float32.
        result = finish(total.to(dtype).to(tl.int64), terms.to(dtype).to(tl.int64), tl.int64, REDUCE)
    return result.to(dtype)


@triton.jit
def reduce_runs(
    out, source, alpha, keys, order, tasks, tiles, updates, run, count, extent, stride, source_step, own,
    groups, out_groups, source_groups, counts, shape, out_strides, source_strides, REDUCE: tl.constexpr,
    OUT_WALK: tl.constexpr, SOURCE_WALK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A task owns one tile of each output row whose first update is among its `run` of sorted positions.

    `own` is 1 if the row's old values take part, and otherwise 0.
    """
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        batch, tile = divided(wide(task), tiles)
        outer, row, column = locate(tile, counts, ROWS, COLUMNS)
        _, width = edges(row, column, shape, ROWS, COLUMNS)
        target = out + corner(outer, row, column, counts, out_strides)
        targets, written = _row(target, out_strides, width, OUT_WALK, COLUMNS)
        origin = source + corner(outer, row, column, counts, source_strides)
        origins, taken = _row(origin, source_strides, width, SOURCE_WALK, COLUMNS)
        start = batch * run
        limit = tl.minimum(start + run, updates)
        earlier = tl.where(start > 0, tl.load(keys + tl.maximum(start - 1, 0)), -1)
        start = _end_of_run(keys, earlier, start, limit)
        # Bad entries sort first, so they are all behind by now.
        while start < limit:
            key = tl.load(keys + start)
            end = _end_of_run(keys, key, start + 1, wide(updates))
            group, picked = divided(key.to(tl.int64), extent)
            place = targets + (offset(group, groups, out_groups) + picked * stride)
            first = offset(group, groups, source_groups) - group * count * source_step
            if REDUCE == "assign":
                result = tl.load(origins + (first + tl.load(order + (end - 1)) * source_step), mask=taken)
            else:
                total = widen(tl.load(place, mask=written))
                total = tl.where(own != 0, total, identity(total, REDUCE))
                excess = identity(total, "sum")
                for position in range(start, end):
                    values = tl.load(origins + (first + tl.load(order + position) * source_step), mask=taken)
                    total, excess = accumulate(total, excess, scaled(values, alpha), REDUCE)
                result = _result(total, end - start + own, out.dtype.element_ty, REDUCE)
            tl.store(place, result, mask=written)
            start = end
