"""Scatter into a slab of the output that a program keeps in shared memory: several whole lines at once."""

import triton
import triton.language as tl

from gems_core.plugin.language import checked_index, scaled, widen
from gems_cuda.kernels.addressing import divide, locate, report_bad_index
from gems_cuda.kernels.cells import as_word, untouched, write_back
from gems_cuda.kernels.shared_memory import put, reserve, update


@triton.jit
def coordinates(position, end, breadth, sizes, magics, shifts, ACROSS: tl.constexpr):
    """Flat positions in ``(layers, *sizes)`` as layer, place and lane, and which of them exist."""
    live = position < end
    position = tl.minimum(position, end - 1)
    lane = 0
    if ACROSS:
        rest = divide(position, sizes[1], magics[1], shifts[1], False)
        lane, position = position - rest * sizes[1], rest
        live &= lane < breadth
        lane = tl.minimum(lane, breadth - 1)
    layer = divide(position, sizes[0], magics[0], shifts[0], False)
    return (layer, position - layer * sizes[0], lane), live


@triton.jit
def element(base, at, origin, outer, magics, shifts, strides, steps, WIDE: tl.constexpr):
    """The addresses at coordinates within the slab that begins at the layer and lane of `origin`."""
    layer, place, lane = origin[0] + at[0], at[1], origin[1] + at[2]
    if WIDE:
        place = place.to(tl.int64)
    return base + (locate(layer, outer, magics, shifts, strides, WIDE) + place * steps[0] + lane * steps[1])


@triton.jit
def scatter_slabs(
    out, source, index, alpha, layers, all_layers, all_lanes, cell_sizes, cell_magics, cell_shifts,
    update_sizes, update_magics, update_shifts, outer, magics, shifts,
    out_strides, source_strides, index_strides, out_steps, source_steps, index_steps,
    REDUCE: tl.constexpr, SELF: tl.constexpr, HELD: tl.constexpr, COUNTED: tl.constexpr, ATOMIC: tl.constexpr,
    BITS: tl.constexpr, ACROSS: tl.constexpr, WRAP: tl.constexpr, WIDE: tl.constexpr, BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A slab has `layers` of the `outer` axes, the whole indexed axis and, if `ACROSS`, some lanes within it.

    The ``sizes`` are the extent or the count, and the lanes; ``steps`` are their strides.
    With `COUNTED`, the block's second half counts each cell's updates.
    """
    block = reserve(BYTES)
    extent, lanes = cell_sizes[0], cell_sizes[1]
    task = tl.program_id(0)
    if WIDE:
        task = task.to(tl.int64)
    if ACROSS:
        origin = (task // tl.cdiv(all_lanes, lanes) * layers, task % tl.cdiv(all_lanes, lanes) * lanes)
    else:
        origin, lanes = (task * layers, 0), 1
    breadth = tl.minimum(lanes, all_lanes - origin[1]).to(tl.int32)
    lines = tl.minimum(layers, all_layers - origin[0]).to(tl.int32) * lanes
    cells, updates = lines * extent, lines * update_sizes[0]
    slot = tl.arange(0, BLOCK)
    like = widen(tl.zeros((BLOCK,), out.dtype.element_ty))

    for start in range(0, cells, BLOCK):
        at, live = coordinates(start + slot, cells, breadth, cell_sizes, cell_magics, cell_shifts, ACROSS)
        if HELD:
            word = widen(
                tl.load(element(out, at, origin, outer, magics, shifts, out_strides, out_steps, WIDE))
            )
        else:
            word = untouched(like, REDUCE)
        put(block + (start + slot) * (BITS // 8), word, start + slot < cells, BITS)
        if COUNTED:
            put(block + BYTES // 2 + (start + slot) * 4, slot * 0, start + slot < cells, 32)
    tl.debug_barrier()

    # Each turn loads a tile and applies the one before, as in `lines`.
    sound = tl.full((BLOCK,), True, tl.int1)
    line = tl.full((BLOCK,), -1, tl.int32)
    picked, values = tl.zeros((BLOCK,), index.dtype.element_ty), tl.zeros((BLOCK,), source.dtype.element_ty)
    for start in range(0, updates + BLOCK, BLOCK):
        target, valid = checked_index(picked, extent, True, WRAP, False, False)
        cell, value, due = line + target * lanes, scaled(values, alpha), valid & (line >= 0)
        if start < updates:
            at, live = coordinates(
                start + slot, updates, breadth, update_sizes, update_magics, update_shifts, ACROSS
            )
            picked = tl.load(
                element(index, at, origin, outer, magics, shifts, index_strides, index_steps, WIDE)
            )
            values = tl.load(
                element(source, at, origin, outer, magics, shifts, source_strides, source_steps, WIDE)
            )
            line = tl.where(live, at[0] * (extent * lanes) + at[2], -1)
        if REDUCE == "assign":
            put(block + cell * (BITS // 8), value, due, BITS)
        else:
            update(block + cell * 4, as_word(value, REDUCE), due, ATOMIC)
        if COUNTED:
            update(block + BYTES // 2 + cell * 4, slot * 0 + 1, due, "add.s32")
        sound &= valid
    tl.debug_barrier()

    for start in range(0, cells, BLOCK):
        at, live = coordinates(start + slot, cells, breadth, cell_sizes, cell_magics, cell_shifts, ACROSS)
        place = element(out, at, origin, outer, magics, shifts, out_strides, out_steps, WIDE)
        address = block + tl.minimum(start + slot, cells - 1) * (BITS // 8)
        write_back(place, address, live, REDUCE, SELF, HELD, BITS, BYTES // 2 if COUNTED else 0)
    report_bad_index(sound)
