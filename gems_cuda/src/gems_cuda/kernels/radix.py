"""A radix sort, a byte of the key at a time: count each tile's digits, total the counts, and move the tiles.

Every block here has exactly one element for each of the 256 threads, so a thread's items are a tuple.
`extremes` holds the least and the largest key if they were found, and then only the bytes of their
difference get a pass. The host cannot know that, so the other passes are launched and return at once.
"""

import triton
import triton.language as tl

from gems_cuda.kernels.shared_memory import fetch, put, ranked_increment, reserve, update
from gems_cuda.kernels.sorts import place


@triton.jit
def row_and_tile(task, tiles, WIDE: tl.constexpr):
    row = task // tiles
    tile = task - row * tiles
    if WIDE:
        row = row.to(tl.int64)
    return row, tile


@triton.jit
def remaining(extremes, shift, BITS: tl.constexpr):
    """The least key, whether the pass at `shift` is needed, and whether it is the last that is."""
    if extremes is None:
        least, is_needed, is_last = -(2 ** (BITS - 1)), True, shift == BITS - 8
    else:
        least = tl.load(extremes)
        spread = (tl.load(extremes + 1) - least).to(tl.int64).to(tl.uint64, bitcast=True)
        spread = (spread << (64 - BITS) >> (64 - BITS)) >> shift.to(tl.uint64)
        is_needed, is_last = (spread != 0) | (shift == 0), spread < 256
    return least, is_needed, is_last


@triton.jit
def digit_of(bits, least, shift, KEY: tl.constexpr):
    (key,) = KEY(bits)
    return ((key - least) >> shift).to(tl.int32) & 255


@triton.jit
def find_extremes(
    source, extremes, rows, length, kept, KEY: tl.constexpr, WIDE: tl.constexpr, TILE: tl.constexpr
):
    """Each program stores the least and the largest key of its tiles."""
    tiles = tl.cdiv(length, TILE)
    (least,) = KEY(tl.load(source.base + tl.zeros((TILE,), tl.int32)))
    largest = least
    for task in range(tl.program_id(0), rows * tiles, tl.num_programs(0)):
        row, tile = row_and_tile(task, tiles, WIDE)
        column = tl.minimum(tile * TILE + tl.arange(0, TILE), length - 1)
        (key,) = KEY(tl.load(place(source, row, column, kept, WIDE)))
        least, largest = tl.minimum(least, key), tl.maximum(largest, key)
    tl.store(extremes + 2 * tl.program_id(0), tl.min(least))
    tl.store(extremes + 2 * tl.program_id(0) + 1, tl.max(largest))


@triton.jit
def count_digits(
    source, counts, extremes, length, shift, kept,
    KEY: tl.constexpr, BITS: tl.constexpr, WIDE: tl.constexpr, ITEMS: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    least, is_needed, _ = remaining(extremes, shift, BITS)
    if is_needed:
        row, tile = row_and_tile(tl.program_id(0), tl.cdiv(length, 256 * len(ITEMS)), WIDE)
        thread = tl.arange(0, 256)
        columns = [(tile * len(ITEMS) + item) * 256 + thread for item in ITEMS]
        loaded = [tl.load(place(source, row, x, kept, WIDE), mask=x < length) for x in columns]
        counters = reserve(BYTES)
        put(counters + 4 * thread, thread * 0, True, 32)
        tl.debug_barrier()
        for column, bits in zip(columns, loaded):
            update(
                counters + 4 * digit_of(bits, least, shift, KEY), thread * 0 + 1, column < length, "add.s32"
            )
        tl.debug_barrier()
        tl.store(counts + tl.program_id(0).to(tl.int64) * 256 + thread, fetch(counters + 4 * thread, 32))


@triton.jit
def total_counts(
    counts, extremes, tiles, shift, BITS: tl.constexpr, TILES: tl.constexpr, DIGITS: tl.constexpr
):
    """In place: how often each digit occurs in a row, up to the end of each tile."""
    _, is_needed, _ = remaining(extremes, shift, BITS)
    if is_needed:
        row, block = tl.program_id(0) // (256 // DIGITS), tl.program_id(0) % (256 // DIGITS)
        start = counts + row.to(tl.int64) * tiles * 256 + block * DIGITS + tl.arange(0, DIGITS)[None, :]
        carry = tl.zeros((1, DIGITS), tl.int32)
        for first in range(0, tiles, TILES):
            tile = first + tl.arange(0, TILES)[:, None]
            own = tl.load(start + tile * 256, mask=tile < tiles, other=0)
            tl.store(start + tile * 256, carry + tl.cumsum(own, 0), mask=tile < tiles)
            carry += tl.sum(own, 0, keep_dims=True)


@triton.jit
def stage(address, bits, PLANE: tl.constexpr):
    """The high half of a wide element lies `PLANE` bytes further on."""
    put(address, bits.to(tl.int32), True, 32)
    if bits.dtype.primitive_bitwidth == 64:
        put(address + PLANE, (bits >> 32).to(tl.int32), True, 32)


@triton.jit
def staged(address, like, PLANE: tl.constexpr):
    bits = fetch(address, 32)
    if like.dtype.primitive_bitwidth == 64:
        bits = (fetch(address + PLANE, 32).to(tl.int64) << 32) | bits.to(tl.uint32).to(tl.int64)
    return bits.to(like.dtype)


@triton.jit
def move_tiles(
    source, positions, moved, moved_positions, values, indices, counts, extremes, length, count, shift, kept,
    KEY: tl.constexpr, BITS: tl.constexpr, WIDE: tl.constexpr, ITEMS: tl.constexpr, WARPS: tl.constexpr,
    BYTES: tl.constexpr,
):  # fmt: skip
    """A tile is put in order in shared memory first, so that the elements of one digit are stored together.

    Shared memory has a counter for each warp and digit, a shift for each digit, the positions and the bits.
    `positions` is empty in the first pass, and otherwise has one pointer.
    """
    least, is_needed, is_last = remaining(extremes, shift, BITS)
    if is_needed:
        TILE: tl.constexpr = 256 * len(ITEMS)
        tiles = tl.cdiv(length, TILE)
        row, tile = row_and_tile(tl.program_id(0), tiles, WIDE)
        thread = tl.arange(0, 256)
        # A warp takes neighbours, so that the order of its counts is that of the elements.
        first = tile * TILE + thread // 32 * (32 * len(ITEMS)) + thread % 32
        columns = [first + 32 * item for item in ITEMS]
        loaded = [tl.load(place(source, row, x, kept, WIDE), mask=x < length) for x in columns]
        of_row = counts + (row.to(tl.int64) * tiles - 1) * 256 + thread
        in_row, earlier = tl.load(of_row + tiles * 256), tl.load(of_row + tile * 256, mask=tile > 0, other=0)

        counters = reserve(BYTES)
        shifts = counters + 1024 * len(WARPS)
        held = shifts + 1024
        for warp in WARPS:
            put(counters + 1024 * warp + 4 * thread, thread * 0, True, 32)
        tl.debug_barrier()
        own = counters + thread // 32 * 1024
        digits = [tl.where(x < length, digit_of(y, least, shift, KEY), 255) for x, y in zip(columns, loaded)]
        ranks = [ranked_increment(own + 4 * digit, digit) for digit in digits]
        origins = columns
        for earlier_pass in positions:
            origins = [tl.load(earlier_pass + (row * length + x), mask=x < length) for x in columns]
        tl.debug_barrier()

        # Here each thread stands for a digit.
        in_warps = [fetch(counters + 1024 * warp + 4 * thread, 32) for warp in WARPS]
        in_tile = thread * 0
        for in_warp in in_warps:
            in_tile += in_warp
        start = tl.cumsum(in_tile, 0) - in_tile
        tl.debug_barrier()
        put(shifts + 4 * thread, tl.cumsum(in_row, 0) - in_row + earlier - start, True, 32)
        for warp, in_warp in zip(WARPS, in_warps):
            put(counters + 1024 * warp + 4 * thread, start, True, 32)
            start += in_warp
        tl.debug_barrier()

        slots = [held + 4 * (fetch(own + 4 * digit, 32) + rank) for digit, rank in zip(digits, ranks)]
        tl.debug_barrier()
        for slot, origin, bits in zip(slots, origins, loaded):
            put(slot, origin, True, 32)
            stage(slot + 4 * TILE, bits, 4 * TILE)
        tl.debug_barrier()

        elements = [staged(held + 4 * (TILE + 256 * item + thread), loaded[0], 4 * TILE) for item in ITEMS]
        sources = [fetch(held + 4 * (256 * item + thread), 32) for item in ITEMS]
        targets = [
            fetch(shifts + 4 * digit_of(x, least, shift, KEY), 32) + (256 * item + thread)
            for item, x in zip(ITEMS, elements)
        ]
        left = length - tile * TILE - thread
        if is_last:
            for item, target, element, origin in zip(ITEMS, targets, elements, sources):
                live = (256 * item < left) & (target < count)
                tl.store(place(values, row, target, kept, WIDE), element, mask=live)
                tl.store(place(indices, row, target, kept, WIDE), origin.to(tl.int64), mask=live)
        else:
            for item, target, element, origin in zip(ITEMS, targets, elements, sources):
                tl.store(moved + (row * length + target), element, mask=256 * item < left)
                tl.store(moved_positions + (row * length + target), origin, mask=256 * item < left)
