"""`index` and `index_put` by masks and by several index tensors, which become one index of offsets."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from gems_core import expression as ex
from gems_core.operators.copies import copy, fill_where
from gems_core.operators.halves import MAX_WIDTH
from gems_core.operators.indexing import gather_along
from gems_core.operators.selection.compacting import select
from gems_core.operators.selection.subscripts import Indices, Subscript, placed, resolve
from gems_core.operators.updates import Update, apply_update, as_operand, flattened, spread
from gems_core.plugin import (
    HostScalar,
    MapBuilder,
    Operand,
    call_device,
    empty,
    gcd,
    output,
    prefer_stock,
    require,
    word_dtype,
)
from gems_core.plugin.strides import dense_like, preserved
from gems_core.problems.layout import (
    MAX_ALIGNMENT,
    Axis,
    Shape,
    contiguous_strides,
    in_memory_order,
    is_contiguous,
    merged,
    offset_dtype,
    sizes,
    strides_of,
)
from gems_core.problems.scatter import Reduction

# On these, stock makes the indices contiguous unless their strides are all alike.
_EVEN_INDICES = ("cuda", "xpu", "mps")
_LONG_ROW_BYTES = 1024


def advanced_index(source: Operand, indices: Indices) -> Operand:
    (axes, mask), *others = placed(source, indices)
    width = source.dtype.itemsize
    if not others and len(axes) == source.rank and width <= MAX_WIDTH:
        selected = select(mask)
        return selected.compact(output((selected.count(),), source.dtype), source)
    if not others and axes == range(1) and _has_long_rows(source):
        prefer_stock("stock moves such rows as fast, and starts sooner after the count")
    subscript = resolve(source, indices)
    shape, zeros = subscript.spanning(source.shape, subscript.shape), (0,) * len(subscript.shape)
    strides = subscript.spanning(source.strides, zeros)
    out = output(
        shape, source.dtype, dense_like(shape, strides, *_iterated_strides(subscript, shape, source.rank))
    )
    if not out.elements:
        return out
    if shape == subscript.shape and width <= MAX_WIDTH:
        _pick_elements(out, source, subscript)
        return out
    unit = gcd(*(pick.stride for pick in subscript.picks), 0) or 1
    extent = sum((pick.extent - 1) * pick.stride for pick in subscript.picks) // unit + 1
    index = _combined(subscript, unit, extent)
    spread_strides = subscript.spanning((0,) * source.rank, index.strides)
    gather_along(out, source, Axis(extent, (unit,)), strides, index, spread_strides)
    return out


def _has_long_rows(source: Operand) -> bool:
    """Whether the slices along its first axis are long, contiguous and aligned."""
    width, length = source.dtype.itemsize, math.prod(source.shape[1:])
    alignment = gcd(source.alignment, length * width, source.strides[0] * width)
    is_long = length * width >= _LONG_ROW_BYTES
    return is_long and alignment == MAX_ALIGNMENT and is_contiguous(source.shape[1:], source.strides[1:])


def _iterated_strides(subscript: Subscript, shape: Shape, rank: int) -> list[Shape]:
    """Each index's strides as stock's TensorIterator has them, which help to order the result's axes."""
    viewed = (*[1] * len(subscript.before), *subscript.shape, *[1] * len(subscript.after))
    found = []
    for pick in subscript.picks:
        index = _expanded(
            pick.indices.viewed(pick.indices.shape, (1,)) if pick.is_from_mask else pick.indices,
            subscript.shape,
        )
        own = index.strides if pick.is_from_mask or index.dtype == torch.int64 else preserved(index)
        # In a view, an axis of size one has the stride that would follow those inside it.
        strides, following = [], own[-1] if own else 1
        for size, stride in reversed([*zip(viewed, subscript.spanning((0,) * rank, own), strict=True)]):
            strides.append(following if size == 1 else stride)
            following = strides[-1] * size
        found.append(tuple(reversed(strides)))
    if call_device().type in _EVEN_INDICES and any(strides != found[0] for strides in found):
        operands = (Operand(viewed, strides, torch.int64) for strides in found)
        found = [
            x.strides if is_contiguous(viewed, x.strides) else contiguous_strides(viewed) for x in operands
        ]
    return [Operand(viewed, strides, torch.int64).broadcast_to(shape).strides for strides in found]


def _expanded(index: Operand, shape: Shape) -> Operand:
    """As ``expand``, which gives an added axis of size one a stride too."""
    strides = list(index.broadcast_to(shape).strides)
    for axis in reversed(range(len(shape) - index.rank if index.rank else 0)):
        strides[axis] = strides[axis + 1] * shape[axis + 1] if shape[axis] == 1 else 0
    return index.viewed(shape, strides)


def _pick_elements(out: Operand, source: Operand, subscript: Subscript) -> None:
    """Each offset serves one element, so one Map computes it and loads, and no index is stored."""
    loop, word = MapBuilder(out.shape), word_dtype(out.dtype.itemsize)
    offset, valid = subscript.offset(loop, 1, offset_dtype(source.span))
    value = loop.load(replace(source, dtype=word), loop.checked(ex.where(valid, offset, 0), valid))
    loop.write(replace(out, dtype=word), value)
    loop.solve()


def _combined(subscript: Subscript, unit: int, extent: int, within: list[Axis] | None = None) -> Operand:
    """The offsets in steps of `unit`, with an axis for each of `within` too. A bad index gives -1."""
    (first, *others), within = subscript.picks, within or []
    if not others and not within and first.stride == unit:
        return first.indices
    shape, dtype = (*(axis.size for axis in within), *subscript.shape), offset_dtype(extent)
    loop = MapBuilder(shape)
    offset, valid = subscript.offset(loop, unit, dtype)
    if within:
        steps = (*(axis.strides[0] // unit for axis in within), *[0] * len(subscript.shape))
        offset = offset + ex.cast(loop.coordinate(steps), dtype)
    index = loop.write(empty(shape, dtype), loop.checked(ex.where(valid, offset, -1), valid))
    loop.solve()
    return index


def advanced_index_put(
    base: Operand, indices: Indices, values: Operand | HostScalar, accumulate: bool
) -> Operand:
    (axes, mask), *others = placed(base, indices)
    shape = values.shape if isinstance(values, Operand) else ()
    if not (others or accumulate or shape) and base.dtype.itemsize <= MAX_WIDTH:
        trailing = base.rank - axes.stop
        mask = mask.viewed((*mask.shape, *[1] * trailing), (*mask.strides, *[0] * trailing))
        return fill_where(base, mask.broadcast_to(base.shape), values, preserved(base))
    # The picks are found on the strides of the tensor that is updated.
    out = output(base.shape, base.dtype, preserved(base))
    subscript = resolve(out, indices, shape)
    source = as_operand(values, base.dtype).broadcast_to(subscript.spanning(base.shape, subscript.shape))
    if out is not base:
        copy(out, base)
    if source.elements:
        reduce: Reduction = "sum" if accumulate else "assign"
        update = Update(reduce, unique=not others, stock_is_deterministic=accumulate)
        _update(out, subscript, source, update)
    return out


def _update(out: Operand, subscript: Subscript, source: Operand, update: Update) -> None:
    """A Scatter has one indexed axis, so any axis that lies between those picked joins them."""
    start, stop = len(subscript.before), len(subscript.before) + len(subscript.shape)
    sliced = [
        Axis(out.shape[axis], (out.strides[axis], stride))
        for axis, stride in zip(
            subscript.before + subscript.after, source.strides[:start] + source.strides[stop:], strict=True
        )
    ]
    picked = [Axis(pick.extent, (pick.stride,)) for pick in subscript.picks if pick.extent > 1]
    steps = [axis.strides[0] for axis in picked]
    within: list[Axis] = []
    columns: list[Axis] = []
    for axis in sliced:
        is_within = steps and axis.size > 1 and min(steps) < axis.strides[0] < max(steps)
        (within if is_within else columns).append(axis)
    joined = merged(in_memory_order([*picked, *(Axis(axis.size, axis.strides[:1]) for axis in within)]), 1)
    require(len(joined) == 1, "the indexed axes have gaps between them")
    extent, unit = joined[0].size, joined[0].strides[0] or 1
    index = _combined(subscript, unit, extent, within)
    strides = (*strides_of(within, 1), *source.strides[start:stop], *strides_of(columns, 1))
    source = flattened(source.viewed((*index.shape, *sizes(columns)), strides), 0, index.rank)
    target = out.viewed((extent, *sizes(columns)), (unit, *strides_of(columns, 0)))
    apply_update(target, 0, spread(flattened(index, 0, index.rank), source.shape, 0), source, update)
