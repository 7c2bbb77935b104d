"""Bringing the updates of each target together, as edges: ``target << 32 | update``."""

import triton
import triton.language as tl

from gems_core.plugin.language import checked_index, lanes, offset
from gems_cuda.kernels.addressing import report_bad_index

CHECK_ORDER = tl.constexpr(0)
COUNT = tl.constexpr(1)
PLACE = tl.constexpr(2)


@triton.jit
def target_of(index, update, count, extent, targets, shape, strides, WRAP: tl.constexpr, WIDE: tl.constexpr):
    """An update's target among all groups; `targets` itself stands for an index out of range."""
    if WIDE:
        update = update.to(tl.int64)
    row, valid = checked_index(
        tl.load(index + offset(update, shape, strides)), extent, True, WRAP, False, False
    )
    if len(shape) > 1:
        row += (update // count * extent).to(tl.int32)
    return tl.where(valid, row, targets)


@triton.jit
def count_tile(keys, ranks, shard, update, live):
    """Give each update its rank among those that share its counter."""
    counter = shard + tl.load(keys + update, mask=live, other=0)
    tl.store(ranks + update, tl.atomic_add(counter, 1, mask=live, sem="relaxed"), mask=live)


@triton.jit
def is_unsorted(disorder, checkers, MAX_CHECKERS: tl.constexpr):
    checker = tl.arange(0, MAX_CHECKERS)
    return tl.max(tl.load(disorder + checker, mask=checker < checkers, other=0), axis=0) != 0


@triton.jit
def run_lengths(counters, target, buckets, SPREAD: tl.constexpr):
    lengths = tl.zeros(target.shape, tl.int32)
    for part in tl.static_range(SPREAD):
        lengths += tl.load(counters + part * buckets + target, mask=target < buckets, other=0)
    return lengths


@triton.jit
def allot_tile(counters, target, first, buckets, SPREAD: tl.constexpr):
    """Turn each counter into the start of a range, from `first` on. Returns where the last range ends."""
    live = target < buckets
    lengths = run_lengths(counters, target, buckets, SPREAD)
    starts = first + tl.cumsum(lengths, axis=0) - lengths
    for part in tl.static_range(SPREAD):
        size = tl.load(counters + part * buckets + target, mask=live, other=0)
        tl.store(counters + part * buckets + target, starts, mask=live)
        starts += size
    return first + tl.sum(lengths, axis=0)


@triton.jit
def place_tile(edges, keys, ranks, shard, update, live, first_target, window):
    """Write the edges whose targets lie in one window."""
    key = tl.load(keys + update, mask=live, other=0, eviction_policy="evict_first")
    rank = tl.load(ranks + update, mask=live, other=0, eviction_policy="evict_first")
    live &= (key - first_target).to(tl.uint32) < window.to(tl.uint32)
    rank += tl.load(shard + key, mask=live, other=0)
    tl.store(edges + rank, key.to(tl.int64) << 32 | update, mask=live)


@triton.jit
def bucket(
    edges, keys, ranks, counters, disorder, index, phase, updates, count, extent, targets, checkers,
    window, shape, strides, WRAP: tl.constexpr, WIDE: tl.constexpr,
    MAX_CHECKERS: tl.constexpr, SPREAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A counting sort in three phases, with `allot` before the last. It does nothing if the index is sorted.

    Each target has `SPREAD` counters far apart, since atomics on one address take turns. `PLACE`
    passes over the updates once for each `window` of targets, so that its random writes meet in the cache.
    """
    program = tl.program_id(0)
    buckets = targets + 1
    if phase == CHECK_ORDER:
        descents = tl.zeros((BLOCK,), tl.int32)
        for tile in range(program, tl.cdiv(updates, BLOCK), checkers):
            mine = lanes(tile, BLOCK, False)
            own = tl.minimum(mine, updates - 1)
            target = target_of(index, own, count, extent, targets, shape, strides, WRAP, WIDE)
            before = target_of(
                index, tl.maximum(own - 1, 0), count, extent, targets, shape, strides, WRAP, WIDE
            )
            descents |= (target < before).to(tl.int32) | (target == targets).to(tl.int32) << 1
            tl.store(keys + mine, target, mask=mine < updates)
            if counters is not None:
                # Final if the index is sorted; if not, it brings the lines into the cache for `PLACE`.
                tl.store(edges + mine, target.to(tl.int64) << 32 | mine, mask=mine < updates)
        if counters is not None:
            tl.store(disorder + program, tl.max(descents, axis=0))
            for tile in range(program, tl.cdiv(SPREAD * buckets, BLOCK), checkers):
                counter = lanes(tile, BLOCK, False)
                tl.store(counters + counter, 0, mask=counter < SPREAD * buckets)
        report_bad_index(descents < 2)
    elif counters is not None:
        if is_unsorted(disorder, checkers, MAX_CHECKERS):
            tiles = tl.cdiv(updates, BLOCK)
            update = lanes(program % tiles, BLOCK, False)
            shard = counters + program % tiles % SPREAD * buckets
            if phase == COUNT:
                count_tile(keys, ranks, shard, update, update < updates)
            else:
                first_target = program // tiles * window
                place_tile(edges, keys, ranks, shard, update, update < updates, first_target, window)


@triton.jit
def allot(
    counters, disorder, shares, measuring, targets, checkers,
    MAX_CHECKERS: tl.constexpr, SPREAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A scan in two launches: each program measures its share of the targets, and then gives them ranges.

    Only the order within a run varies then, as in stock's kernel. Each run's place is fixed, so the
    strips always cut it alike, and a sum of equal terms repeats as stock's does.
    """
    if is_unsorted(disorder, checkers, MAX_CHECKERS):
        program, buckets = tl.program_id(0), targets + 1
        tiles = tl.cdiv(buckets, BLOCK)
        each = tl.cdiv(tiles, tl.num_programs(0))
        begin, end = program * each, tl.minimum(program * each + each, tiles)
        if measuring:
            lengths = tl.zeros((BLOCK,), tl.int32)
            for tile in range(begin, end):
                lengths += run_lengths(counters, lanes(tile, BLOCK, False), buckets, SPREAD)
            tl.store(shares + program, tl.sum(lengths, axis=0))
        else:
            earlier = tl.arange(0, MAX_CHECKERS)
            first = tl.sum(tl.load(shares + earlier, mask=earlier < program, other=0), axis=0)
            for tile in range(begin, end):
                first = allot_tile(counters, lanes(tile, BLOCK, False), first, buckets, SPREAD)


@triton.jit
def rank_all(
    edges, index, updates, count, extent, targets, shape, strides,
    WRAP: tl.constexpr, WIDE: tl.constexpr, OWN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A stable sort of few updates in one launch: an edge's place is the number of smaller ones."""
    own = lanes(tl.program_id(0), OWN, False)
    target = target_of(
        index, tl.minimum(own, updates - 1), count, extent, targets, shape, strides, WRAP, WIDE
    )
    smaller = tl.zeros((OWN, BLOCK), tl.int32)
    for tile in range(0, tl.cdiv(updates, BLOCK), 4):
        for ahead in tl.static_range(4):
            other = lanes(tile + ahead, BLOCK, False)[None, :]
            read = tl.minimum(other, updates - 1)
            key = target_of(index, read, count, extent, targets, shape, strides, WRAP, WIDE)
            key = tl.where(other < updates, key, targets)
            smaller += (key < target[:, None] + (other < own[:, None]).to(tl.int32)).to(tl.int32)
    tl.store(edges + tl.sum(smaller, axis=1), target.to(tl.int64) << 32 | own, mask=own < updates)
    report_bad_index(target < targets)


@triton.jit
def pair(edges, keys, order, updates, BLOCK: tl.constexpr):
    """Edges from the result of a stable sort."""
    rank = lanes(tl.program_id(0), BLOCK, False)
    live = rank < updates
    key = tl.load(keys + rank, mask=live, other=0)
    tl.store(edges + rank, key.to(tl.int64) << 32 | tl.load(order + rank, mask=live, other=0), mask=live)
