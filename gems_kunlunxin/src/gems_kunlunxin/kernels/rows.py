"""Reaching memory: rows from a scalar base, and flat positions.

A grid can have up to twice the programs that are needed. The spare ones get lanes past the end, which
every store masks, and safe addresses to load from. A kernel can skip them with `has_chunk` or `has_tile`.
"""

import triton
import triton.language as tl

from gems_core.plugin.language import lanes, offset


@triton.jit
def has_chunk(chunks):
    """`chunks` is the number of rows, and the number of chunks in each."""
    return tl.program_id(0) < chunks[0] * chunks[1]


@triton.jit
def row_and_columns(chunks, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    """This program's row, a scalar, and its lanes along that row."""
    needed = has_chunk(chunks)
    row = tl.where(needed, tl.program_id(0) // chunks[1], chunks[0] - 1)
    column = lanes(tl.where(needed, tl.program_id(0) - row * chunks[1], chunks[1]), BLOCK, WIDE)
    return row.to(column.dtype), column


@triton.jit
def load_row(first, column, length, step, FORM: tl.constexpr):
    """A ``run`` is a block transfer, ``same`` gives one scalar, and ``stepped`` has an address a lane."""
    if FORM == "run":
        value = tl.load(first + column, mask=column < length)
    elif FORM == "same":
        value = tl.load(first)
    else:
        value = tl.load(first + tl.minimum(column, length - 1) * step)
    return value


@triton.jit
def store_row(first, column, length, step, value, FORM: tl.constexpr):
    if FORM == "run":
        tl.store(first + column, value, mask=column < length)
    else:
        tl.store(first + column * step, value, mask=column < length)


@triton.jit
def has_tile(total, BLOCK: tl.constexpr):
    return tl.program_id(0) <= (total - 1) // BLOCK


@triton.jit
def flat_positions(total, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    """This program's positions, to store at, and the same clamped, to load from."""
    # Spare programs each repeat another tile: the last element alone could be a scatter's busiest target.
    loaded = lanes(tl.program_id(0) % ((total - 1) // BLOCK + 1), BLOCK, WIDE)
    return lanes(tl.program_id(0), BLOCK, WIDE), tl.minimum(loaded, total - 1)


@triton.jit
def store_flat(out, position, total, value, shape, strides, DENSE: tl.constexpr):
    """A division in a store's address is very slow, so only a strided window gets one."""
    if DENSE:
        tl.store(out + position, value, mask=position < total)
    else:
        tl.store(out + offset(position, shape, strides), value, mask=position < total)
