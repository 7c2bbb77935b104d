"""Gather: straight from memory, or from a piece of the source staged in shared memory."""

import triton
import triton.language as tl

from gems_core.plugin.language import checked_index, lanes
from gems_cuda.kernels.addressing import (
    aligned,
    bridge,
    divide,
    locate,
    report_bad_index,
    spread,
    straddle,
    write,
    write_dense,
)


@triton.jit
def gather(
    out, source, index, total, extent, stride, source_step, index_step, shape, magics, shifts, out_strides,
    source_strides, index_strides, SOURCE: tl.constexpr, INDEX: tl.constexpr, DENSE: tl.constexpr,
    POLICY: tl.constexpr, WRAP: tl.constexpr, WIDE: tl.constexpr,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    position = lanes(tl.program_id(0), BLOCK, WIDE)[:, None]
    read = tl.minimum(position, total - 1)
    where = spread(locate(read, shape, magics, shifts, index_strides, WIDE), index_step, INDEX, VECTOR)
    picked = tl.load(index + where)
    row, valid = checked_index(picked, extent, True, WRAP, False, WIDE)
    first = locate(read, shape, magics, shifts, source_strides, WIDE) + row * stride
    value = tl.broadcast_to(tl.load(source + spread(first, source_step, SOURCE, VECTOR)), (BLOCK, VECTOR))
    write(out, value, position, total, shape, magics, shifts, out_strides, DENSE, POLICY, WIDE)
    report_bad_index(valid)


@triton.jit
def gather_ragged(
    out, source, index, elements, extent, stride, shape, magics, shifts, source_strides, index_strides,
    POLICY: tl.constexpr, WRAP: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Contiguous rows that are no multiple of a vector, into a dense output: one spans two at most."""
    position = lanes(tl.program_id(0), BLOCK, WIDE)[:, None]
    first, last, column = straddle(position, elements, shape, magics, shifts, VECTOR, WIDE)
    first_pick = tl.load(index + locate(first, shape, magics, shifts, index_strides, WIDE))
    last_pick = tl.load(index + locate(last, shape, magics, shifts, index_strides, WIDE))
    first_row, first_valid = checked_index(first_pick, extent, True, WRAP, False, WIDE)
    last_row, last_valid = checked_index(last_pick, extent, True, WRAP, False, WIDE)
    value = bridge(
        source,
        locate(first, shape, magics, shifts, source_strides, WIDE) + first_row * stride,
        locate(last, shape, magics, shifts, source_strides, WIDE) + last_row * stride,
        shape[len(shape) - 1] - column,
        None,
        VECTOR,
    )
    write_dense(out, value, position, elements, POLICY)
    report_bad_index(first_valid & last_valid)


@triton.jit
def lines(length, magic, shift, SIZE: tl.constexpr, VECTOR: tl.constexpr, WIDE: tl.constexpr):
    """A flat tile cut into lines of `length` elements: each vector's line, and its place in it."""
    first = tl.arange(0, SIZE // VECTOR)[:, None] * VECTOR
    line = divide(first, length, magic, shift, False)
    place = first - line * length
    if WIDE:
        line = line.to(tl.int64)
    return line, place


@triton.jit
def gather_staged(
    out, source, index, extent, count, width, repeats, tile, lengths, line_magics, line_shifts, source_steps,
    out_steps, index_steps, shape, magics, shifts, out_strides, source_strides, index_strides,
    ACROSS: tl.constexpr, WRAP: tl.constexpr, WIDE: tl.constexpr, STAGED: tl.constexpr, TAKEN: tl.constexpr,
    VECTOR: tl.constexpr,
):  # fmt: skip
    """Stage whole stretches of the indexed axis for several lanes, then pick from shared memory.

    A line runs along the indexed axis, or `ACROSS` it through the lanes. `tile` holds a program's
    share of `count`, of the `width` lanes, and of the `repeats` that use the same indices; these
    are also the last three axes of `shape`. Each ``steps`` is the stride of a line and of a repeat.
    """
    task = tl.program_id(0)
    if WIDE:
        task = task.to(tl.int64)
    rest = task // shape[len(shape) - 1]
    picks = tl.minimum(tile[0], count - task % shape[len(shape) - 1] * tile[0])
    breadth = tl.minimum(tile[1], width - rest % shape[len(shape) - 2] * tile[1])
    rounds = tl.minimum(tile[2], repeats - rest // shape[len(shape) - 2] % shape[len(shape) - 3] * tile[2])

    source_line, source_place = lines(lengths[0], line_magics[0], line_shifts[0], STAGED, VECTOR, WIDE)
    line, place = lines(lengths[1], line_magics[1], line_shifts[1], TAKEN, VECTOR, WIDE)
    if ACROSS:
        staged = (source_line < extent) & (source_place < breadth)
        live = (line < picks) & (place < breadth)
    else:
        staged = source_line < breadth
        live = (line < breadth) & (place < picks)
    index += aligned(locate(task, shape, magics, shifts, index_strides, WIDE), VECTOR)
    picked = tl.load(index + spread(line * index_steps[0] + place, 1, "run", VECTOR), mask=live, other=0)
    row, valid = checked_index(picked, extent, True, WRAP, False, False)
    if ACROSS:
        chosen = row * lengths[0] + place + tl.arange(0, VECTOR)[None, :]
    else:
        chosen = line.to(tl.int32) * lengths[0] + row
    # Triton gathers through shared memory only in one dimension; in two it emits a shuffle per pair.
    chosen = tl.reshape(tl.where(live, chosen, 0), (TAKEN,))

    source += aligned(locate(task, shape, magics, shifts, source_strides, WIDE), VECTOR)
    out += aligned(locate(task, shape, magics, shifts, out_strides, WIDE), VECTOR)
    reads = spread(source_line * source_steps[0] + source_place, 1, "run", VECTOR)
    writes = spread(line * out_steps[0] + place, 1, "run", VECTOR)
    for _ in range(rounds):
        values = tl.reshape(tl.load(source + reads, mask=staged), (STAGED,))
        tl.store(out + writes, tl.reshape(tl.gather(values, chosen, 0), (TAKEN // VECTOR, VECTOR)), mask=live)
        source += aligned(source_steps[1], VECTOR)
        out += aligned(out_steps[1], VECTOR)
    report_bad_index(valid)
