"""Gather, on integer words. The chip has no assert, so an index out of range reads index 0."""

import triton
import triton.language as tl

from gems_core.plugin.language import checked_index, offset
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
def gather_rows(
    out, source, index, length, chunks, extent, stride, out_step, source_step, index_step, shape,
    out_strides, source_strides, index_strides, OUT: tl.constexpr, SOURCE: tl.constexpr, INDEX: tl.constexpr,
    WRAP: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Where the row shares one index, `picked` is a scalar and the source's row a block transfer."""
    if has_chunk(chunks):
        row, column = row_and_columns(chunks, BLOCK, WIDE)
        picked = load_row(index + offset(row, shape, index_strides), column, length, index_step, INDEX)
        picked, _ = checked_index(picked, extent, True, WRAP, False, WIDE)
        first = source + offset(row, shape, source_strides) + picked * stride
        value = load_row(first, column, length, source_step, SOURCE)
        store_row(out + offset(row, shape, out_strides), column, length, out_step, value, OUT)


@triton.jit
def gather_elements(
    out, source, index, total, extent, stride, shape, out_strides, source_strides, index_strides,
    DENSE: tl.constexpr, WRAP: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if has_tile(total, BLOCK):
        position, clamped = flat_positions(total, BLOCK, WIDE)
        picked = tl.load(index + offset(clamped, shape, index_strides))
        picked, _ = checked_index(picked, extent, True, WRAP, False, WIDE)
        value = tl.load(source + (offset(clamped, shape, source_strides) + picked * stride))
        store_flat(out, position, total, value, shape, out_strides, DENSE)
