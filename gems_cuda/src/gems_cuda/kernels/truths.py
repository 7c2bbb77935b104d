"""Truth, with narrow elements tested several at a time inside 32-bit words."""

# Triton unrolls the loops in which tuples grow, which mypy cannot follow.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from gems_core.plugin.language import lanes, widen
from gems_cuda.kernels.addressing import locate, spread


@triton.jit
def deciding(word, MAGNITUDE: tl.constexpr, LOW: tl.constexpr, EVERY: tl.constexpr):
    """Bits that are set only within the elements that settle the answer: zeros for `EVERY`, else the rest.

    `LOW` covers all but the top bit of each element of a packed word, and is 0 for a lone element.
    """
    bits = widen(word) & MAGNITUDE
    if EVERY:
        if LOW:
            # The sum carries into an element's top bit unless its lower bits are all zero.
            bits = ~(((bits & LOW) + LOW) | bits | LOW)
        else:
            bits = (bits == 0).to(tl.int32)
    elif bits.dtype == tl.int64:
        bits = (bits != 0).to(tl.int32)
    return bits


@triton.jit
def decides(element, MAGNITUDE: tl.constexpr, EVERY: tl.constexpr):
    """`deciding` for one element, under a mask that is packed for a word and so covers its widened sign."""
    return ((widen(element) & MAGNITUDE).to(element.dtype) == 0) == EVERY


@triton.jit
def answer(target, decided, live, EVERY: tl.constexpr, SPLIT: tl.constexpr):
    """With `SPLIT` the output already holds the undecided answer, and all writers agree."""
    if SPLIT:
        live = live & decided
    tl.store(target, (decided != EVERY).to(tl.int8), mask=live)


@triton.jit
def presume(
    out, rows, kept, magics, shifts, out_strides, EVERY: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr
):
    row = lanes(tl.program_id(0), BLOCK, WIDE)
    target = out + locate(tl.minimum(row, rows - 1), kept, magics, shifts, out_strides, WIDE)
    tl.store(target, tl.full((BLOCK,), EVERY, tl.int8), mask=row < rows)


@triton.jit
def share(target, span, tiles, part, EVERY: tl.constexpr, SPLIT: tl.constexpr):
    """A part's first tile, the one where it pauses, its end, and the rows that others have settled."""
    first = (part * span).to(tiles.dtype)
    last = tl.minimum(first + span, tiles).to(tiles.dtype)
    pause, settled = last, False
    if SPLIT:
        pause, settled = first + 1, tl.load(target, volatile=True) != EVERY
    return first, pause, last, settled


@triton.jit
def resume(pause, last, settled):
    """The tiles that are left to read: none, if all rows are settled."""
    return pause, tl.where(tl.min(settled.to(tl.int32), axis=0) == 0, last, pause)


@triton.jit
def any_by_row(found, ROWS: tl.constexpr):
    by_cell = tl.max(found.to(tl.uint32, bitcast=True), axis=1)
    return tl.max(tl.reshape(by_cell, (ROWS, found.shape[0] // ROWS)), axis=1) != 0


@triton.jit
def truth_along(
    out, source, rows, length, span, kept, kept_magics, kept_shifts, reduced, magics, shifts,
    out_strides, kept_strides, reduced_strides,
    MAGNITUDE: tl.constexpr, LOW: tl.constexpr, EVERY: tl.constexpr, SPLIT: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Vectors run along the reduced axes. A program takes `span` tiles of its rows."""
    row_tile = tl.program_id(0) % tl.cdiv(rows, ROWS)
    part = tl.program_id(0) // tl.cdiv(rows, ROWS)
    row = lanes(row_tile, ROWS, WIDE)
    target = out + locate(tl.minimum(row, rows - 1), kept, kept_magics, kept_shifts, out_strides, WIDE)
    begin, end, last, settled = share(target, span, tl.cdiv(length, COLUMNS), part, EVERY, SPLIT)

    cell = tl.arange(0, ROWS * COLUMNS)[:, None]
    cell_row = tl.minimum(lanes(row_tile, 1, WIDE) * ROWS + cell // COLUMNS, rows - 1)
    first = locate(cell_row, kept, kept_magics, kept_shifts, kept_strides, WIDE)
    found = tl.zeros((ROWS * COLUMNS, VECTOR), tl.int32)
    for leg in tl.static_range(1 + SPLIT):
        if leg == 1:
            begin, end = resume(end, last, settled | any_by_row(found, ROWS))
        for tile in range(begin, end):
            column = tl.minimum(lanes(tile, 1, WIDE) * COLUMNS + cell % COLUMNS, length - 1)
            offsets = first + locate(column, reduced, magics, shifts, reduced_strides, WIDE)
            words = tl.load(source + spread(offsets, 1, "run", VECTOR), eviction_policy="evict_first")
            found |= deciding(words, MAGNITUDE, LOW, EVERY)
    answer(target, any_by_row(found, ROWS), row < rows, EVERY, SPLIT)


@triton.jit
def truth_unaligned(
    out, source, rows, length, span, kept, kept_magics, kept_shifts, out_strides, kept_strides,
    MAGNITUDE: tl.constexpr, LOW: tl.constexpr, EVERY: tl.constexpr, SPLIT: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """Contiguous rows at any address: the aligned vectors inside each, and its two ends one by one."""
    EDGE: tl.constexpr = 4 * PACKED
    row_tile = tl.program_id(0) % tl.cdiv(rows, ROWS)
    part = tl.program_id(0) // tl.cdiv(rows, ROWS)
    row = lanes(row_tile, ROWS, WIDE)
    own = tl.minimum(row, rows - 1)
    target = out + locate(own, kept, kept_magics, kept_shifts, out_strides, WIDE)
    begin, end, last, settled = share(target, span, tl.cdiv(length // EDGE, COLUMNS), part, EVERY, SPLIT)
    lane = tl.arange(0, 2 * EDGE)[None, :]
    row_start = source + locate(own, kept, kept_magics, kept_shifts, kept_strides, WIDE)[:, None]
    ends = tl.load(row_start + tl.where(lane < EDGE, lane, length - 2 * EDGE + lane))

    cell = tl.arange(0, ROWS * COLUMNS)[:, None]
    cell_row = tl.minimum(lanes(row_tile, 1, WIDE) * ROWS + cell // COLUMNS, rows - 1)
    start = source + locate(cell_row, kept, kept_magics, kept_shifts, kept_strides, WIDE)
    first = (start.to(tl.int64) + 15) >> 4
    vectors = ((start + length).to(tl.int64) >> 4) - first
    words = tl.multiple_of((first << 4).to(tl.pointer_type(tl.int32)), (16, 16)) + tl.arange(0, 4)[None, :]
    found = tl.zeros((ROWS * COLUMNS, 4), tl.int32)
    for leg in tl.static_range(1 + SPLIT):
        if leg == 1:
            begin, end = resume(end, last, settled | any_by_row(found, ROWS))
        for tile in range(begin, end):
            column = lanes(tile, 1, WIDE) * COLUMNS + cell % COLUMNS
            column = tl.minimum(column, vectors.to(column.dtype) - 1)
            bits = tl.load(words + column * 4, eviction_policy="evict_first")
            found |= deciding(bits, MAGNITUDE, LOW, EVERY)
    at_ends = tl.max(decides(ends, MAGNITUDE, EVERY).to(tl.int32), axis=1) != 0
    answer(target, any_by_row(found, ROWS) | at_ends, row < rows, EVERY, SPLIT)


@triton.jit
def truth_narrow(
    out, source, rows, length, out_step, MAGNITUDE: tl.constexpr, LOW: tl.constexpr, EVERY: tl.constexpr,
    WIDE: tl.constexpr, ROWS: tl.constexpr, STEPS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """Dense rows that lie within `WORDS` aligned words. Rows that are `ROWS` apart lie alike in theirs."""
    WIDTH: tl.constexpr = source.dtype.element_ty.primitive_bitwidth // 8
    tile = tl.program_id(0)
    if tile > 0 and tile < (rows - 2) // (ROWS * STEPS):
        row = lanes(tile * STEPS, ROWS, WIDE)
        start = (source + row * length).to(tl.int64)
        words = (start >> 2 << 2).to(tl.pointer_type(tl.int32))
        begin = (start.to(tl.int32) & 3) * 8
        last = begin + length * (8 * WIDTH) - 1
        found = (tl.zeros((ROWS,), tl.int32),) * STEPS
        for word in tl.static_range(WORDS):
            own = tl.where(last < 32 * word, 0, ~(-2 << tl.minimum(tl.maximum(last - 32 * word, 0), 31)))
            if word == 0:
                own &= -1 << begin
            place, so_far = words + tl.minimum(word, last >> 5), ()
            for step in tl.static_range(STEPS):
                bits = tl.load(place + length * (step * ROWS * WIDTH // 4))
                so_far += (found[step] | deciding(bits, MAGNITUDE, LOW, EVERY) & own,)
            found = so_far
        for step in tl.static_range(STEPS):
            answer(out + (row + step * ROWS) * out_step, found[step] != 0, None, EVERY, False)
    else:
        # The words at the tensor's two ends may hold bytes that are not its own.
        any_row = lanes(tile, ROWS * STEPS, WIDE)
        decided = tl.zeros((ROWS * STEPS,), tl.int1)
        for column in range(length):
            element = tl.load(source + any_row * length + column, mask=any_row < rows, other=0)
            decided |= decides(element, MAGNITUDE, EVERY)
        answer(out + any_row * out_step, decided, any_row < rows, EVERY, False)


@triton.jit
def truth_across(
    out, source, rows, length, span, out_step, period, kept, kept_magics, kept_shifts, reduced,
    magics, shifts, out_strides, kept_strides, reduced_strides,
    MAGNITUDE: tl.constexpr, LOW: tl.constexpr, EVERY: tl.constexpr, SPLIT: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, VECTOR: tl.constexpr,
    PACKED: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Vectors run along the kept axes, `PACKED` elements to a word. A tile is `STEPS` loads of `COLUMNS`.

    With a `period`, there is one kept axis, and places on it that are so far apart share their answer.
    With `RUN`, a vector's answers are an aligned run of the output, and are stored together.
    """
    row_tile = tl.program_id(0) % tl.cdiv(rows, ROWS)
    first_tile = tl.program_id(0) // tl.cdiv(rows, ROWS) * span
    cell = tl.arange(0, COLUMNS * ROWS)[:, None]
    cell_row = tl.minimum(lanes(row_tile, 1, WIDE) * ROWS + cell % ROWS, rows - 1)
    first = locate(cell_row, kept, kept_magics, kept_shifts, kept_strides, WIDE)
    found = tl.zeros((COLUMNS * ROWS, VECTOR), tl.int32)
    for tile in range(first_tile, tl.minimum(first_tile + span, tl.cdiv(length, STEPS * COLUMNS))):
        for step in tl.static_range(STEPS):
            column = tl.minimum((lanes(tile, 1, WIDE) * STEPS + step) * COLUMNS + cell // ROWS, length - 1)
            offsets = first + locate(column, reduced, magics, shifts, reduced_strides, WIDE)
            found |= deciding(tl.load(source + spread(offsets, 1, "run", VECTOR)), MAGNITUDE, LOW, EVERY)

    row = lanes(row_tile, ROWS, WIDE)[:, None]
    first_target = locate(tl.minimum(row, rows - 1), kept, kept_magics, kept_shifts, out_strides, WIDE)
    by_column = tl.reshape(found.to(tl.uint32, bitcast=True), (COLUMNS, ROWS, VECTOR))
    BITS: tl.constexpr = 32 // PACKED
    if RUN:
        above = (32 - BITS * (tl.arange(0, PACKED) + 1)).to(tl.uint32)
        decided = tl.max((by_column[:, :, :, None] << above) >> (32 - BITS), axis=0) != 0
        run = out + spread(first_target, 1, "run", VECTOR * PACKED)
        answer(run, tl.reshape(decided, (ROWS, VECTOR * PACKED)), row < rows, EVERY, SPLIT)
    else:
        out_step = out_step.to(row.dtype)
        target = out + spread(first_target, out_step * PACKED, "each", VECTOR)
        for element in tl.static_range(PACKED):
            own = (by_column << (32 - BITS * (element + 1))) >> (32 - BITS)
            place = target + element * out_step
            if period is not None:
                lane = tl.arange(0, VECTOR)[None, :] * PACKED + element
                place = out + (row * (VECTOR * PACKED) + lane) % period * out_step
            answer(place, tl.max(own, axis=0) != 0, row < rows, EVERY, SPLIT)
