"""Finding tiles, and moving them between memory and the unified buffer.

Tuples of sizes, counts and strides list the outer axes, then a tile's rows, then its columns.
"""

import triton
import triton.language as tl

from gems_ascend import walks

STRIDED = tl.constexpr(walks.STRIDED)
SAME_ROWS = tl.constexpr(walks.SAME_ROWS)
SAME_COLUMNS = tl.constexpr(walks.SAME_COLUMNS)
TRANSPOSED = tl.constexpr(walks.TRANSPOSED)
ROWS_BACK = tl.constexpr(walks.ROWS_BACK)
COLUMNS_BACK = tl.constexpr(walks.COLUMNS_BACK)


@triton.jit
def wide(number):
    """A scalar in 64 bits. A loop's counter has no ``to`` in Triton's interpreter."""
    return tl.full((), 0, tl.int64) + number


@triton.jit
def divided(number, size):
    """The quotient and the remainder. The chip's ``%`` is documented only up to 2**24."""
    quotient = number // size
    return quotient, number - quotient * size


@triton.jit
def locate(tile, counts, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tile number `tile`: its flat position over the outer axes, its first row and its first column."""
    rest, column = divided(tile, counts[len(counts) - 1])
    outer, row = divided(rest, counts[len(counts) - 2])
    return outer, row * ROWS, column * COLUMNS


@triton.jit
def edges(row, column, shape, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The height and the width of the part of a tile that lies within `shape`."""
    height = tl.minimum(shape[len(shape) - 2] - row, ROWS)
    width = tl.minimum(shape[len(shape) - 1] - column, COLUMNS)
    return height.to(tl.int32), width.to(tl.int32)


@triton.jit
def corner(outer, row, column, counts, strides):
    """The offset of a tile's first element."""
    result = row * strides[len(strides) - 2] + column * strides[len(strides) - 1]
    for axis in tl.static_range(len(counts) - 3, 0, -1):
        outer, position = divided(outer, counts[axis])
        result += position * strides[axis]
    return result + outer * strides[0]


@triton.jit
def _lanes(stride, length, SIZE: tl.constexpr, UNIT: tl.constexpr, BACK: tl.constexpr):
    """One axis of a transfer: where it starts, each lane's offset from there, and which lanes are live.

    A transfer only runs forwards, so a reversed axis starts from its far end.
    """
    lane = tl.arange(0, SIZE)
    if BACK:
        # A stride of -2**31 arrives in 32 bits, where it is its own negative.
        start, step, live = wide(stride) * (SIZE - 1), -wide(stride), lane >= SIZE - length
    else:
        start, step, live = wide(0), stride, lane < length
    if UNIT:
        offsets = lane
    else:
        offsets = lane.to(tl.int64) * step
    return start, offsets, live


@triton.jit
def block(first, down, across, height, width, WALK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The pointers and the mask of the tile at `first`, in the order that its elements have in memory."""
    TALL: tl.constexpr = 1 if SAME_ROWS & WALK else ROWS
    BROAD: tl.constexpr = 1 if SAME_COLUMNS & WALK else COLUMNS
    top, rows, live_rows = _lanes(down, height, TALL, (TRANSPOSED & WALK) or TALL == 1, ROWS_BACK & WALK)
    ADJACENT: tl.constexpr = ((STRIDED | TRANSPOSED) & WALK) == 0
    left, columns, live_columns = _lanes(across, width, BROAD, ADJACENT, COLUMNS_BACK & WALK)
    first += top + left
    if TRANSPOSED & WALK:
        pointers, live = first + columns[:, None] + rows[None, :], live_columns[:, None] & live_rows[None, :]
    elif TALL == 1:
        pointers, live = first + columns[None, :], live_columns[None, :]
    else:
        pointers, live = first + rows[:, None] + columns[None, :], live_rows[:, None] & live_columns[None, :]
    return pointers, live


@triton.jit
def read(
    first, strides, height, width, WALK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, other=None
):
    """The tile at `first`. Past its edges it holds `other`, or else anything."""
    down, across = strides[len(strides) - 2], strides[len(strides) - 1]
    pointers, live = block(first, down, across, height, width, WALK, ROWS, COLUMNS)
    tile = tl.load(pointers, mask=live, other=other)
    if TRANSPOSED & WALK:
        tile = tl.trans(tile)
    if ROWS_BACK & WALK:
        tile = tl.flip(tile, 0)
    if COLUMNS_BACK & WALK:
        tile = tl.flip(tile, 1)
    return tl.broadcast_to(tile, (ROWS, COLUMNS))


@triton.jit
def write(first, tile, down, across, height, width, WALK: tl.constexpr, ADD: tl.constexpr = False):
    """Store `tile` at `first`, or add it there atomically."""
    pointers, live = block(first, down, across, height, width, WALK, tile.shape[0], tile.shape[1])
    if TRANSPOSED & WALK:
        tile = tl.trans(tile)
    if ADD:
        tl.atomic_add(pointers, tile, mask=live)
    else:
        tl.store(pointers, tile, mask=live)


@triton.jit
def spread(strides, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each element's offset from its tile's corner. Lanes past an edge repeat the last one within it."""
    rows = tl.minimum(tl.arange(0, ROWS), height - 1).to(tl.int64) * strides[len(strides) - 2]
    columns = tl.minimum(tl.arange(0, COLUMNS), width - 1).to(tl.int64) * strides[len(strides) - 1]
    return rows[:, None] + columns[None, :]


@triton.jit
def clamped(entry, extent, WRAP: tl.constexpr):
    """An index entry brought into ``[0, extent)``, and whether it was there already."""
    entry = entry.to(tl.int64)
    if WRAP:
        entry += (entry >> 63) & extent
    safe = tl.minimum(tl.maximum(entry, 0), extent - 1)
    return safe, safe == entry
