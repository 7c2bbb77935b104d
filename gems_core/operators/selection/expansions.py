"""Operators that spread a short tensor out by running counts."""

from __future__ import annotations

import math
from functools import partial

import torch

from gems_core import expression as ex
from gems_core.operators.order.scans import scan
from gems_core.operators.registry import operator
from gems_core.operators.updates import flattened
from gems_core.plugin import (
    Draw,
    Map,
    MapBuilder,
    Operand,
    ReduceBuilder,
    empty,
    output,
    prefer_stock,
    read_back,
    require,
)
from gems_core.plugin.lowering import INDEX_DTYPES
from gems_core.plugin.operators import Arguments
from gems_core.problems.layout import offset_dtype
from gems_core.samples import drawn

aten = torch.ops.aten

_declare = partial(operator, problem=Map, family="selection")
# Few depths of search, so that any number of counts compiles few kernels.
_DEPTHS = (4, 12, 20, 31)


def _draw_masked_scatter(d: Draw) -> Arguments:
    mask = d.lay_out(drawn.selection(d, d.shape[1:] if d.chance(0.3) else d.shape))
    return (d.lay_out(d.values(d.shape), written=True), mask, drawn.tensor(d)), {}


@_declare(aten.masked_scatter_.default, draw=_draw_masked_scatter)
def masked_scatter_(target: Operand, mask: Operand, source: Operand) -> Operand:
    require(mask.dtype == torch.bool, "the mask is not bool")
    require(source.dtype == target.dtype, "the source has another dtype")
    prefer_stock("stock does not wait for the mask's count")
    out, mask = output(target.shape, target.dtype), mask.broadcast_to(target.shape)
    if not out.elements:
        return out
    ends = empty(out.shape, offset_dtype(out.elements))
    scan(ends.at_least_1d(), mask.at_least_1d(), range(max(out.rank, 1)))
    counting, total = MapBuilder((1,)), empty((1,), ends.dtype)
    counting.write(total, counting.load(ends, counting.position(0, out.elements - 1)))
    counting.solve()
    (count,) = read_back(total, [source.elements])
    require(count <= source.elements, "the source has fewer elements than the mask selects")
    loop, source = MapBuilder(out.shape), flattened(source, 0, source.rank)
    rank = ex.cast(ex.maximum(loop.read(ends) - 1, 0), offset_dtype(source.span))
    value = loop.load(source, rank * loop.scalar(source.strides[0], rank.dtype))
    loop.write(out, ex.where(loop.read(mask), value, loop.read(target)))
    loop.solve()
    return out


def _draw_repeat_interleave(d: Draw) -> Arguments:
    counts = d.lay_out(d.integers(0, 4, (math.prod(d.shape),)).to(d.index_dtype()))
    return (counts,), {"output_size": int(counts.sum())} if d.chance(0.3) else {}


@_declare(aten.repeat_interleave.Tensor, draw=_draw_repeat_interleave)
def repeat_interleave(counts: Operand, *, output_size: int | None = None) -> Operand:
    require(
        counts.rank == 1 and counts.dtype in INDEX_DTYPES, "the counts are not a vector of int32 or int64"
    )
    prefer_stock("stock writes each run without a search")
    length = counts.elements
    if not length:
        return output((0,), counts.dtype)
    depth = next((depth for depth in _DEPTHS if length <= 2**depth), 0)
    require(depth, "there are too many counts")
    ends, summary = scan(empty((length,), torch.int64), counts, [0]), empty((2,), torch.int64)
    summing = ReduceBuilder((1, length), [1])
    each = ex.cast(summing.read(counts), torch.int64)
    summing.write_row(summary.narrow(0, 0, 1), summing.sum(each))
    summing.write_row(summary.narrow(0, 1, 1), summing.extreme(each, largest=False))
    summing.solve()
    total, least = read_back(summary, [length if output_size is None else output_size, 0])
    require(least >= 0 and total >= 0, "a count is negative")
    require(output_size is None or output_size == total, "output_size is not the sum of the counts")
    # An element's run is the number of runs that end at or before it, found bit by bit.
    loop = MapBuilder((total,))
    run = loop.coordinate([0])
    position, last = ex.cast(loop.position(0), torch.int64), loop.scalar(length - 1, torch.int32)
    for bit in reversed(range(depth)):
        end = loop.load(ends, ex.minimum(run + (2**bit - 1), last))
        run = ex.where(end <= position, run + 2**bit, run)
    out = loop.write(output((total,), counts.dtype), run)
    loop.solve()
    return out
