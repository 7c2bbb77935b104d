"""Truth, on bit patterns: the chip's float comparison takes -0.0 for non-zero."""

import triton
import triton.language as tl

from gems_core.plugin.language import lanes, offset, widen
from gems_kunlunxin.kernels.rows import has_chunk, load_row, row_and_columns


@triton.jit
def decisive(word, FIELDS: tl.constexpr, MAGNITUDE: tl.constexpr, EVERY: tl.constexpr):
    """1 where one of the word's `FIELDS` elements settles the answer: if `EVERY` a false one, else a true."""
    word_width: tl.constexpr = word.dtype.primitive_bitwidth
    width: tl.constexpr = word_width // FIELDS
    bits = widen(word)
    if FIELDS == 1:
        if EVERY:
            found = (bits & MAGNITUDE) == 0
        else:
            found = (bits & MAGNITUDE) != 0
    else:
        field: tl.constexpr = MAGNITUDE & (2**width - 1)
        least = bits & field
        union = least
        for place in tl.static_range(1, FIELDS):
            element = (bits >> (place * width)) & field
            least = tl.minimum(least, element)
            union = union | element
        if EVERY:
            found = least == 0
        else:
            found = union != 0
    return found.to(tl.int32)


@triton.jit
def answer(decided, flags, EVERY: tl.constexpr):
    if EVERY:
        decided = 1 - decided
    return decided.to(flags.dtype.element_ty)


@triton.jit
def truth_long(
    flags, source, length, chunks, parts, first_part, start, step, shape, strides, SOURCE: tl.constexpr,
    FIELDS: tl.constexpr, MAGNITUDE: tl.constexpr, EVERY: tl.constexpr, WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    if has_chunk(chunks):
        row, column = row_and_columns(chunks, BLOCK, WIDE)
        word = load_row(source + (start + offset(row, shape, strides)), column, length, step, SOURCE)
        found = tl.where(column < length, decisive(word, FIELDS, MAGNITUDE, EVERY), 0)
        part = first_part + tl.program_id(0) % chunks[1]
        tl.store(flags + (row * parts + part), answer(tl.max(found, axis=0), flags, EVERY))


@triton.jit
def truth_short(
    flags, source, tiles, first_row, rows, length, step, shape, strides, WHOLE: tl.constexpr,
    FIELDS: tl.constexpr, MAGNITUDE: tl.constexpr, EVERY: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With `WHOLE`, every row of the tile exists and is a run."""
    if tl.program_id(0) < tiles:
        row = first_row + lanes(tl.program_id(0), ROWS, WIDE)
        column = tl.arange(0, COLUMNS).to(row.dtype)[None, :]
        if WHOLE:
            word = load_row(source + (row * strides[0])[:, None], column, length, step, "run")
        else:
            first = source + offset(tl.minimum(row, rows - 1), shape, strides)[:, None]
            word = load_row(first, column, length, step, "stepped")
        found = tl.where(column < length, decisive(word, FIELDS, MAGNITUDE, EVERY), 0)
        tl.store(flags + row, answer(tl.max(found, axis=1), flags, EVERY), mask=row < rows)


@triton.jit
def truth_across(
    flags, source, length, chunks, rows, depth, parts, shape, strides, reduced, reduced_strides,
    MAGNITUDE: tl.constexpr, EVERY: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Part ``p`` folds every `parts`-th of the `depth` runs behind a run of results."""
    if has_chunk(chunks):
        task, column = row_and_columns(chunks, BLOCK, WIDE)
        first = source + offset(task % rows, shape, strides)
        layer = task // rows
        found = tl.zeros((BLOCK,), tl.int32)
        for _ in range(task // rows, depth, parts):
            run = first + offset(layer, reduced, reduced_strides)
            found = found | decisive(tl.load(run + column, mask=column < length), 1, MAGNITUDE, EVERY)
            layer += parts
        tl.store(flags + task * length + column, answer(found, flags, EVERY), mask=column < length)
