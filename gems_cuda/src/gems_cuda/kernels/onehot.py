"""A 16-bit scatter sum as a product with a one-hot matrix, which tensor cores accumulate in float32."""

import triton
import triton.language as tl

from gems_core.plugin.language import checked_index, finite_bits, lanes, offset
from gems_cuda.kernels.addressing import aligned, report_bad_index

# At this scale 2**10 bfloat16 terms cannot overflow a float32, and the least of them loses no bit.
SHRINK = tl.constexpr(2.0**-12)


@triton.jit
def targets_at(index, update, step, count, extent, WRAP: tl.constexpr):
    """Each update's target, or -1, and whether its index was in range."""
    picked = tl.load(index + update * step, mask=update < count, other=0)
    row, valid = checked_index(picked, extent, True, WRAP, False, False)
    return tl.where(valid & (update < count), row, -1), valid


@triton.jit
def sum_by_product(
    out, source, index, count, extent, width, index_step, out_pitch, source_pitch, groups, out_strides,
    source_strides, index_strides, WRAP: tl.constexpr, WIDE: tl.constexpr, MOST: tl.constexpr,
    COLUMNS: tl.constexpr, TARGETS: tl.constexpr, DEPTH: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """The updates, at most `MOST`, and the targets are contiguous; `width` columns share the index."""
    target_tiles = tl.cdiv(extent, TARGETS)
    column_tiles = tl.cdiv(width, COLUMNS)
    first_target = tl.program_id(0) % target_tiles * TARGETS
    target = first_target + tl.arange(0, TARGETS)[:, None]
    column = lanes(tl.program_id(0) // target_tiles % column_tiles, COLUMNS, WIDE)[None, :]
    group = tl.program_id(0) // (target_tiles * column_tiles)
    if WIDE:
        group = group.to(tl.int64)
        index_step = index_step.to(tl.int64)
    index += offset(group, groups, index_strides)
    source += aligned(
        offset(group, groups, source_strides) + tl.minimum(column, width - 1) * source_pitch, VECTOR
    )

    # An index that is close to monotonic, as relative positions are, leaves most updates out of a tile.
    every = tl.arange(0, MOST)
    rows, valid = targets_at(index, every, index_step, count, extent, WRAP)
    here = (rows >= first_target) & (rows < first_target + TARGETS)
    begin = tl.min(tl.where(here, every, MOST), axis=0) // DEPTH
    end = tl.max(tl.where(here, every + 1, 0), axis=0)
    total = tl.zeros((TARGETS, COLUMNS), tl.float32)
    for chunk in range(begin, tl.cdiv(end, DEPTH)):
        update = chunk * DEPTH + tl.arange(0, DEPTH)
        values = tl.load(source + update[:, None], mask=update[:, None] < aligned(count, VECTOR), other=0.0)
        chosen, _ = targets_at(index, update, index_step, count, extent, WRAP)
        total = tl.dot((chosen[None, :] == target).to(tl.float32).to(values.dtype), values, total)

    # Zero times an infinity or a NaN would spoil every target of that column. A sum may also have
    # overflowed for want of the output's own value. Such a tile is summed again, term by term and shrunk.
    scale = 1.0
    if tl.max(finite_bits(total)) == 0:
        scale = SHRINK
        total = tl.zeros((TARGETS, COLUMNS), tl.float32)
        for single in range(begin * DEPTH, end):
            row, _valid = targets_at(index, lanes(single, 1, False), index_step, count, extent, WRAP)
            total += tl.where(row[:, None] == target, tl.load(source + single).to(tl.float32) * SHRINK, 0.0)
    out += aligned(offset(group, groups, out_strides) + column * out_pitch, VECTOR) + target
    live = (column < width) & (target < aligned(extent, VECTOR))
    own = tl.load(out, mask=live)
    result = (own.to(tl.float32) * scale + total) * tl.where(scale == 1.0, 1.0, 1 / SHRINK)
    tl.store(out, tl.where(total == 0, own, result.to(own.dtype)), mask=live)
    report_bad_index(valid)
