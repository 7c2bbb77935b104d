"""Scatter without atomics, over edges whose equal targets are neighbours.

The edges are cut into strips of equal length, so a popular target costs no more than any other.
A run of one target that lies within a strip is finished there. One that crosses a border leaves a
tail in the strip where it began and a head in each later strip, and `join_runs` adds those up.

A run starts from the output's own value, as in stock's kernels, so a tail overflows only where stock
could. A head can overflow by itself. A float sum is then taken again, and a float product uses no heads.
"""

# Triton unrolls the loops in which tuples grow, which mypy cannot follow.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from gems_core.plugin.language import (
    combine,
    finish,
    finite_bits,
    from_ordered,
    identity,
    lanes,
    offset,
    scaled,
    to_ordered,
    widen,
)
from gems_cuda.kernels.addressing import aligned

# No sum of 2**31 finite terms overflows at this scale.
SHRINK = tl.constexpr(2.0**-32)


@triton.jit
def row_offset(row, shape, strides, WIDE: tl.constexpr, VECTOR: tl.constexpr):
    if WIDE:
        row = row.to(tl.int64)
    return aligned(offset(row, shape, strides), VECTOR)


@triton.jit
def column_offset(column, shape, strides):
    """With no `strides`, the columns are contiguous."""
    if len(strides) == 0:
        result = column
    else:
        result = offset(column, shape, strides)
    return result


@triton.jit
def finished(total, count, dtype: tl.constexpr, REDUCE: tl.constexpr):
    """`finish`, with one division for a whole row: a division per element would outlast the loads."""
    if total.dtype == tl.float64 and dtype != tl.float64:
        total = total.to(tl.float32)
    if REDUCE == "mean" and total.dtype == tl.float32:
        divisor = tl.maximum(count, 1).to(tl.float32)
        inverse = 1.0 / divisor
        result = total * inverse
        if dtype == tl.float32:
            remainder = tl.fma(-result, tl.broadcast_to(divisor, total.shape), total)
            corrected = tl.fma(remainder, tl.broadcast_to(inverse, total.shape), result)
            result = tl.where(tl.abs(remainder) > 0, corrected, result)
        result = result.to(dtype)
    else:
        result = finish(total, count, dtype, REDUCE)
    return result


@triton.jit
def edge_at(edges, rank, end, targets):
    """Past `end`, an edge to the target that stands for none."""
    return tl.load(edges + rank, mask=(rank >= 0) & (rank < end), other=targets.to(tl.int64) << 32)


@triton.jit
def key_of(edge):
    return (edge >> 32).to(tl.int32)


@triton.jit
def by_strip(values):
    """One value for each strip, shaped to broadcast over its columns."""
    return values[:, None] if len(values.shape) == 1 else values


@triton.jit
def own_row(out, key, wanted, shape, strides, WIDE: tl.constexpr, VECTOR: tl.constexpr):
    return tl.load(out + by_strip(row_offset(key, shape, strides, WIDE, VECTOR)), mask=wanted)


@triton.jit
def reduce_strips(
    out, source, alpha, edges, pieces, piece_keys, piece_counts, updates, targets, strips, span, row_length,
    pitch, update_shape, target_shape, columns, update_strides, target_strides, source_columns, out_columns,
    REDUCE: tl.constexpr, SELF: tl.constexpr, WIDE: tl.constexpr,
    STRIPS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, BATCH: tl.constexpr,
):  # fmt: skip
    """Piece ``s`` is the head of strip ``s``, and piece ``strips + s`` its tail. `BATCH` divides `span`.

    A lone strip's edges are scalars, so it can branch past the work that only a run's end needs.
    `SELF` says when the output's own row is read: ``early``, with the batch, or ``late``, as its run begins.
    """
    column_tiles = tl.cdiv(row_length, COLUMNS)
    column_tile = tl.program_id(0) % column_tiles
    strip = tl.program_id(0) // column_tiles
    if STRIPS > 1:
        strip = lanes(strip, STRIPS, False)
    column = lanes(column_tile, COLUMNS, WIDE)[None, :]
    within = column < aligned(row_length, VECTOR)
    source += column_offset(column, columns, source_columns)
    out += column_offset(column, columns, out_columns)

    first = tl.minimum(strip, strips) * span
    batch = (edge_at(edges, first, updates, targets),)
    for ahead in tl.static_range(1, BATCH):
        batch += (edge_at(edges, first + ahead, updates, targets),)
    key = key_of(batch[0])
    continues = key == key_of(edge_at(edges, first - 1, updates, targets))
    inherited = continues & (key < targets) & (REDUCE != "assign")
    head_key = tl.where(inherited, key, -1)
    fresh = ~inherited
    nothing = identity(tl.zeros((STRIPS, COLUMNS), pieces.dtype.element_ty), REDUCE)
    total, head = nothing, nothing
    if SELF == "late":
        begins = by_strip(fresh & (key < targets)) & within
        start = own_row(out, key, begins, target_shape, target_strides, WIDE, VECTOR)
        total = tl.where(begins, widen(start), total)
    count, head_count = strip * 0, strip * 0
    for step in range(0, span, BATCH):
        # Every load of a batch goes out before any is used; the compiler will not move one past a store.
        following, values, starts = (), (), ()
        opens = fresh
        for ahead in tl.static_range(BATCH):
            following += (edge_at(edges, first + step + BATCH + ahead, updates, targets),)
            key = key_of(batch[ahead])
            wanted = by_strip(key < targets) & within
            row = row_offset(batch[ahead].to(tl.int32), update_shape, update_strides, WIDE, VECTOR)
            values += (tl.load(source + by_strip(row), mask=wanted, eviction_policy="evict_first"),)
            if SELF == "early":
                if ahead > 0:
                    opens = key != key_of(batch[ahead - 1])
                wanted &= by_strip(opens)
                starts += (own_row(out, key, wanted, target_shape, target_strides, WIDE, VECTOR),)
        batch += following
        for ahead in tl.static_range(BATCH):
            key = key_of(batch[ahead])
            if SELF == "early":
                total = tl.where(by_strip(fresh), widen(starts[ahead]), total)
            total = combine(total, scaled(values[ahead], alpha), REDUCE)
            count = tl.where(fresh, 1 + (SELF is not None), count + 1)
            fresh = key_of(batch[ahead + 1]) != key
            if STRIPS > 1 or fresh:
                head = tl.where(by_strip(inherited), total, head)
                head_count = tl.where(inherited, count, head_count)
                target = out + by_strip(row_offset(key, target_shape, target_strides, WIDE, VECTOR))
                ends = by_strip((key < targets) & fresh & ~inherited) & within
                tl.store(target, finished(total, by_strip(count), out.dtype.element_ty, REDUCE), mask=ends)
                inherited &= ~fresh
                if SELF == "late":
                    coming = key_of(batch[ahead + 1])
                    begins = by_strip(coming < targets) & within
                    start = own_row(out, coming, begins, target_shape, target_strides, WIDE, VECTOR)
                    total = widen(start).to(total.dtype)
                elif SELF is None:
                    total = tl.where(by_strip(fresh), nothing, total)
        batch = following

    # Keys are read again, or Triton would repeat the loop's loads for the layout of each store below.
    last_key = key_of(edge_at(edges, first + span - 1, updates, targets))
    goes_on = (last_key == key_of(edge_at(edges, first + span, updates, targets))) & (last_key < targets)
    unbroken = goes_on & (last_key == head_key)
    head = tl.where(by_strip(unbroken), total, head)
    head_count = tl.where(unbroken, count, head_count)
    tail_key = tl.where(goes_on & ~unbroken, last_key, -1)
    pitch = aligned(pitch, VECTOR)
    piece = pieces + by_strip(strip) * pitch + column
    tl.store(piece, head, mask=by_strip(head_key >= 0) & (column < pitch))
    tl.store(piece + strips * pitch, total, mask=by_strip(tail_key >= 0) & (column < pitch))
    keeper = (strip < strips) & (column_tile == 0)
    tl.store(piece_keys + strip, head_key, mask=keeper)
    tl.store(piece_keys + strips + strip, tail_key, mask=keeper)
    if REDUCE == "mean":
        tl.store(piece_counts + strip, head_count, mask=keeper)
        tl.store(piece_counts + strips + strip, count, mask=keeper)


@triton.jit
def multiply(left, right):
    return left * right


@triton.jit
def fold(values, REDUCE: tl.constexpr):
    """Combine the rows of `values` into one."""
    if REDUCE == "prod":
        result = tl.reduce(values, 0, multiply, keep_dims=True)
    elif REDUCE == "amax":
        result = from_ordered(tl.max(to_ordered(values, REDUCE), axis=0, keep_dims=True), values.dtype)
    elif REDUCE == "amin":
        result = from_ordered(tl.min(to_ordered(values, REDUCE), axis=0, keep_dims=True), values.dtype)
    else:
        result = tl.sum(values, axis=0, keep_dims=True)
    return result


@triton.jit
def terms_at(source, edges, rank, key, within, updates, targets, shape, strides, WIDE: tl.constexpr):
    """The rows of the edges at `rank`, and which of their elements belong to the run of `key`."""
    edge = edge_at(edges, rank, updates, targets)
    belongs = (key_of(edge) == key) & within
    return tl.load(source + row_offset(edge.to(tl.int32), shape, strides, WIDE, 1), mask=belongs), belongs


@triton.jit
def join_runs(
    out, source, alpha, edges, pieces, piece_keys, piece_counts, updates, targets, strips, span, row_length,
    pitch, update_shape, target_shape, columns, update_strides, target_strides, source_columns, out_columns,
    REDUCE: tl.constexpr, WIDE: tl.constexpr, STRIPS: tl.constexpr, COLUMNS: tl.constexpr,
    SHORT: tl.constexpr, OVERFLOWS: tl.constexpr,
):  # fmt: skip
    """Add to each tail its heads: the first `SHORT` for all tails at once, the rest a tail at a time.

    With `OVERFLOWS`, a run whose heads are not finite gets its terms added again, shrunk so that they fit.
    """
    column_tiles = tl.cdiv(row_length, COLUMNS)
    first_strip = tl.program_id(0) // column_tiles * STRIPS
    slot = tl.arange(0, STRIPS)[:, None]
    strip = first_strip + slot
    column = lanes(tl.program_id(0) % column_tiles, COLUMNS, WIDE)[None, :]
    pitch = aligned(pitch, 4)
    in_piece = column < pitch
    pieces += column
    key = tl.load(piece_keys + strips + strip, mask=strip < strips, other=-1)
    owner = key >= 0
    later = strip + 1 + tl.arange(0, SHORT)[None, :]
    matches = tl.load(piece_keys + later, mask=owner & (later < strips), other=-2) == key
    heads = tl.sum(matches.to(tl.int32), axis=1, keep_dims=True)
    count = tl.zeros((STRIPS, 1), tl.int32)
    if REDUCE == "mean":
        count = tl.load(piece_counts + strips + strip, mask=owner, other=0)
        count += tl.sum(tl.load(piece_counts + later, mask=matches, other=0), axis=1, keep_dims=True)
    nothing = identity(tl.zeros((STRIPS, COLUMNS), pieces.dtype.element_ty), REDUCE)
    tail = tl.load(pieces + (strips + strip) * pitch, mask=owner & in_piece, other=nothing)
    total = tail
    for step in range(0, tl.max(heads), 4):
        for ahead in tl.static_range(4):
            wanted = (step + ahead < heads) & in_piece
            total = combine(
                total,
                tl.load(pieces + (strip + 1 + step + ahead) * pitch, mask=wanted, other=nothing),
                REDUCE,
            )

    long_slot = tl.min(tl.where(heads == SHORT, slot, STRIPS))
    while long_slot < STRIPS:
        long_key = tl.load(piece_keys + strips + first_strip + long_slot)
        base = first_strip + long_slot + 1 + SHORT
        rest = nothing
        rest_count = tl.zeros((STRIPS, 1), tl.int32)
        while tl.load(piece_keys + base, mask=base < strips, other=-1) == long_key:
            for ahead in tl.static_range(4):
                piece = base + ahead * STRIPS + slot
                same = tl.load(piece_keys + piece, mask=piece < strips, other=-1) == long_key
                rest = combine(
                    rest, tl.load(pieces + piece * pitch, mask=same & in_piece, other=nothing), REDUCE
                )
                if REDUCE == "mean":
                    rest_count += tl.load(piece_counts + piece, mask=same, other=0)
            base += 4 * STRIPS
        total = tl.where(slot == long_slot, combine(total, fold(rest, REDUCE), REDUCE), total)
        count += tl.where(slot == long_slot, tl.sum(rest_count), 0)
        long_slot = tl.min(tl.where((heads == SHORT) & (slot > long_slot), slot, STRIPS))

    within = column < row_length
    if OVERFLOWS:
        spoilt = ((finite_bits(tail) & ~finite_bits(total)) != 0) & within
        again = tl.min(tl.where(spoilt, slot, STRIPS))
        while again < STRIPS:
            values = source + column_offset(column, columns, source_columns)
            run = tl.load(piece_keys + strips + first_strip + again)
            rank = (first_strip + again + 1) * span
            shrunk = nothing
            while key_of(edge_at(edges, rank, updates, targets)) == run:
                terms, belongs = terms_at(
                    values, edges, rank + slot, run, within, updates, targets, update_shape, update_strides,
                    WIDE,
                )  # fmt: skip
                shrunk += tl.where(belongs, scaled(terms, alpha) * SHRINK, 0.0)
                rank += STRIPS
            redone = (tail * SHRINK + fold(shrunk, REDUCE)) * (1 / SHRINK)
            total = tl.where(spoilt & (slot == again), redone, total)
            again = tl.min(tl.where(spoilt & (slot > again), slot, STRIPS))

    target = (
        out
        + row_offset(key, target_shape, target_strides, WIDE, 1)
        + column_offset(column, columns, out_columns)
    )
    tl.store(target, finished(total, count, out.dtype.element_ty, REDUCE), mask=owner & within)


@triton.jit
def multiply_runs(
    out, source, edges, pieces, piece_keys, updates, targets, strips, span, row_length, pitch, update_shape,
    target_shape, columns, update_strides, target_strides, source_columns, out_columns,
    WIDE: tl.constexpr, STRIPS: tl.constexpr, COLUMNS: tl.constexpr, BATCH: tl.constexpr,
):  # fmt: skip
    """Multiply each tail by the rest of its run, one factor at a time.

    A group of factors can leave the range where the running product does not, and infinity times 0 is NaN.
    """
    column_tiles = tl.cdiv(row_length, COLUMNS)
    strip = lanes(tl.program_id(0) // column_tiles, STRIPS, False)[:, None]
    column = lanes(tl.program_id(0) % column_tiles, COLUMNS, WIDE)[None, :]
    within = column < row_length
    source += column_offset(column, columns, source_columns)
    key = tl.load(piece_keys + strips + strip, mask=strip < strips, other=-1)
    owner = (key >= 0) & within
    total = tl.load(pieces + (strips + strip) * pitch + column, mask=owner, other=1.0)
    first = (tl.minimum(strip, strips) + 1) * span
    done = 0
    while tl.max((key_of(edge_at(edges, first + done, updates, targets)) == key).to(tl.int32)) != 0:
        for ahead in tl.static_range(BATCH):
            factors, belongs = terms_at(
                source, edges, first + (done + ahead), key, within, updates, targets, update_shape,
                update_strides, WIDE,
            )  # fmt: skip
            total *= tl.where(belongs, widen(factors), 1.0)
        done += BATCH
    out += row_offset(key, target_shape, target_strides, WIDE, 1) + column_offset(
        column, columns, out_columns
    )
    tl.store(out, total.to(out.dtype.element_ty), mask=owner)
