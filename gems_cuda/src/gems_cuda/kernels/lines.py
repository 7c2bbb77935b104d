"""Gather and Scatter along contiguous lines, each of which its programs keep in shared memory."""

import triton
import triton.language as tl

from gems_core.plugin.language import checked_index, offset, scaled, widen
from gems_cuda.kernels.addressing import report_bad_index
from gems_cuda.kernels.cells import as_word, untouched, write_back
from gems_cuda.kernels.scatter_atomic import is_huge
from gems_cuda.kernels.shared_memory import fetch, put, reserve, update


@triton.jit
def tile_at(line, start, length, STEP: tl.constexpr, BLOCK: tl.constexpr):
    """Loops read a tile ahead. The assembler would otherwise wait for each load before it issues the next."""
    lane = tl.arange(0, BLOCK)
    return tl.load(line + start * STEP + lane * STEP, mask=lane < length - start, other=0)


@triton.jit
def hold(block, line, cells, BITS: tl.constexpr, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    values = tile_at(line, 0, cells, 1, BLOCK)
    for start in range(0, cells, BLOCK):
        put(block + (start + lane) * (BITS // 8), widen(values), lane < cells - start, BITS)
        values = tile_at(line, start + BLOCK, cells, 1, BLOCK)


@triton.jit
def gather_lines(
    out, source, index, extent, count, whole, share, lines, out_strides, source_strides, index_strides,
    BITS: tl.constexpr, WRAP: tl.constexpr, WIDE: tl.constexpr, BYTES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The first `whole` lines get a program each. The rest get one for each `share` of their picks."""
    block = reserve(BYTES)
    task, shares = tl.program_id(0), tl.cdiv(count, share)
    later = tl.maximum(task - whole, 0)
    line, first = tl.minimum(task, whole) + later // shares, later % shares * share
    count = tl.where(task < whole, count, tl.minimum(share, count - first))
    if WIDE:
        line = line.to(tl.int64)
    index += offset(line, lines, index_strides) + first
    picked = tile_at(index, 0, count, 1, BLOCK)
    hold(block, source + offset(line, lines, source_strides), extent, BITS, 2 * BLOCK)
    tl.debug_barrier()

    out += offset(line, lines, out_strides) + first
    lane = tl.arange(0, BLOCK)
    sound = tl.full((BLOCK,), True, tl.int1)
    for start in range(0, count, BLOCK):
        live = lane < count - start
        cell, valid = checked_index(picked, extent, True, WRAP, False, False)
        picked = tile_at(index, start + BLOCK, count, 1, BLOCK)
        tl.store(
            out + start + lane, fetch(block + cell * (BITS // 8), BITS).to(out.dtype.element_ty), mask=live
        )
        sound &= valid
    report_bad_index(sound)


@triton.jit
def may_join(pending, value):
    """Whether two terms can be added ahead of their cell, with no result that stock's atomics could not give.

    Huge terms could overflow. Equal terms give one sum in any order, but not once some are added in pairs.
    """
    return ~is_huge(value) & ((value != pending) | (value == 0) | (value == 1))


@triton.jit
def scatter_lines(
    out, source, index, alpha, extent, span, count, lines, out_strides, source_strides, index_strides,
    REDUCE: tl.constexpr, SELF: tl.constexpr, HELD: tl.constexpr, ATOMIC: tl.constexpr, BITS: tl.constexpr,
    STEP: tl.constexpr, WRAP: tl.constexpr, WIDE: tl.constexpr, BYTES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program holds `span` cells of a line, and reads all its updates. `STEP` is 0 for a single value.

    A cell has `BITS`: it is an element to assign, or else an accumulator.
    """
    block = reserve(BYTES)
    line = tl.program_id(0) // tl.cdiv(extent, span)
    first = tl.program_id(0) % tl.cdiv(extent, span) * span
    cells = tl.minimum(span, extent - first)
    if WIDE:
        line = line.to(tl.int64)
    out += offset(line, lines, out_strides) + first
    lane = tl.arange(0, BLOCK)
    like = widen(tl.zeros((BLOCK,), out.dtype.element_ty))
    if HELD:
        hold(block, out, cells, BITS, 2 * BLOCK)
    else:
        for start in range(0, cells, BLOCK):
            put(block + (start + lane) * 4, untouched(like, REDUCE), lane < cells - start, 32)
    tl.debug_barrier()

    index += offset(line, lines, index_strides)
    source += offset(line, lines, source_strides)
    sound = tl.full((BLOCK,), True, tl.int1)
    picked, values = tile_at(index, 0, count, 1, BLOCK), tile_at(source, 0, count, STEP, BLOCK)
    pending_cell, pending = tl.full((BLOCK,), -1, tl.int32), like
    for start in range(0, count, BLOCK):
        live = lane < count - start
        value = scaled(values, alpha)
        target, valid = checked_index(picked, extent, True, WRAP, False, False)
        picked = tile_at(index, start + BLOCK, count, 1, BLOCK)
        values = tile_at(source, start + BLOCK, count, STEP, BLOCK)
        cell = target - first
        live &= valid & (cell.to(tl.uint32) < cells.to(tl.uint32))
        if REDUCE == "assign":
            put(block + cell * (BITS // 8), value, live, BITS)
        elif ATOMIC == "add.f32":
            # This atomic is a loop that retries, so a lane first adds up what it has for one cell in a row.
            cell = tl.where(live, cell, -1)
            joins = (pending_cell == cell) & may_join(pending, value)
            update(block + pending_cell * 4, pending, ~joins & (pending_cell >= 0), ATOMIC)
            pending_cell, pending = cell, tl.where(joins, pending + value, value)
        else:
            update(block + cell * 4, as_word(value, REDUCE), live, ATOMIC)
        sound &= valid
    if ATOMIC == "add.f32":
        update(block + pending_cell * 4, pending, pending_cell >= 0, ATOMIC)
    tl.debug_barrier()

    for start in range(0, cells, BLOCK):
        live = lane < cells - start
        address = block + tl.where(live, start + lane, 0) * (BITS // 8)
        write_back(out + start + lane, address, live, REDUCE, SELF, HELD, BITS, 0)
    report_bad_index(sound)
