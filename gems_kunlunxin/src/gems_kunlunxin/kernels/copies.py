"""Copy, on integer words."""

import triton
import triton.language as tl

from gems_core.plugin.language import offset
from gems_kunlunxin.kernels.rows import (
    flat_positions,
    has_chunk,
    has_tile,
    load_row,
    row_and_columns,
    store_flat,
    store_row,
)


@triton.jit
def wrapped(coordinate, shift, size):
    """``(coordinate + shift) % size``, without a division."""
    return coordinate + tl.where(coordinate < size - shift, shift, shift - size)


@triton.jit
def wrapped_offset(position, shape, shifts, strides):
    result = position * 0
    for axis in tl.static_range(len(shape) - 1, 0, -1):
        outer = position // shape[axis]
        result += wrapped(position - outer * shape[axis], shifts[axis], shape[axis]) * strides[axis]
        position = outer
    return result + wrapped(position, shifts[0], shape[0]) * strides[0]


@triton.jit
def filled(value, chosen, fill, fill_bits):
    """Selects, since a store under such a mask writes every lane. Bytes compare wrongly until widened."""
    if fill is None:
        replacement = fill_bits.to(value.dtype)
    else:
        replacement = tl.load(fill)
    return tl.where(chosen.to(tl.int32) != 0, replacement, value)


@triton.jit
def copy_rows(
    out, source, mask, fill, fill_bits, length, chunks, out_start, source_start, out_step, source_step,
    mask_step, shape, shifts, out_strides, source_strides, mask_strides,
    OUT: tl.constexpr, SOURCE: tl.constexpr, MASK: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if has_chunk(chunks):
        row, column = row_and_columns(chunks, BLOCK, WIDE)
        first = source + (source_start + wrapped_offset(row, shape, shifts, source_strides))
        value = load_row(first, column, length, source_step, SOURCE)
        if mask is not None:
            chosen = load_row(mask + offset(row, shape, mask_strides), column, length, mask_step, MASK)
            value = filled(value, chosen, fill, fill_bits)
        store_row(out + (out_start + offset(row, shape, out_strides)), column, length, out_step, value, OUT)


@triton.jit
def copy_elements(
    out, source, mask, fill, fill_bits, total, start, rotation, shape, shifts, out_strides, source_strides,
    mask_strides, DENSE: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if has_tile(total, BLOCK):
        position, clamped = flat_positions(total, BLOCK, WIDE)
        rotated = wrapped(clamped, rotation, total)
        value = tl.load(source + (start + wrapped_offset(rotated, shape, shifts, source_strides)))
        if mask is not None:
            value = filled(value, tl.load(mask + offset(clamped, shape, mask_strides)), fill, fill_bits)
        store_flat(out, position, total, value, shape, out_strides, DENSE)
