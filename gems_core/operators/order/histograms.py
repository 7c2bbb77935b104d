"""``histc`` and ``bincount``: a Map finds each element's bin, and a Scatter adds to it."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.moves import assign, fill
from gems_core.operators.registry import INEXACT, operator
from gems_core.operators.updates import Update, apply_update, occurrences
from gems_core.plugin import (
    Draw,
    Map,
    MapBuilder,
    Operand,
    ReduceBuilder,
    bits_of,
    call_device,
    empty,
    output,
    prefer_stock,
    read_back,
    require,
    with_forms,
)
from gems_core.plugin.lowering import INDEX_DTYPES, current
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import INTEGERS

aten = torch.ops.aten

_MOST_BINS = 2**31 - 2
# Within these, a distance times a number of bins cannot overflow.
_LARGEST_FLOAT_BOUND, _LARGEST_INTEGER_BOUND = 2.0**90, 2**30
_ONE_PASS = "stock PyTorch counts in one pass"
_BAD_RANGE = "the range is empty, too large or not finite"

_declare = partial(operator, problem=Map, family="order")


def _require_repeatable() -> None:
    refused = current.get().deterministic and call_device().type == "cuda"
    require(not refused, "stock PyTorch refuses it under the deterministic flag")


def _count(out: Operand, bins: Operand) -> Operand:
    """How often each position of `out` occurs in the vector `bins`. The position past its end is ignored."""
    return assign(out, occurrences(bins, out.elements + 1).narrow(0, 0, out.elements))


def _draw_histc(d: Draw) -> Arguments:
    values = (d.integers(0, 400, d.shape) / 4).to(d.dtype)
    # Past 2**24 values in one bin, stock's float counts are inexact.
    bins = d.plan.choice((128, 7) if d.typical else (128, 7, 1))
    return (d.lay_out(values), bins, *d.plan.choice(((0, 127), (3, 70), (0, 0)))), {}


@_declare(with_forms(aten.histc.default), draw=_draw_histc)
def histc(source: Operand, bins: int = 100, low: Any = 0, high: Any = 0) -> Operand:
    is_float = source.dtype in (torch.float32, torch.float64)
    require(
        is_float or (source.dtype in INTEGERS and call_device().type != "cpu"), "stock counts no such dtype"
    )
    require(0 < bins <= _MOST_BINS, "the number of bins is out of range")
    require(
        all(isinstance(x, int | float if is_float else int) for x in (low, high)),
        "a bound is of another kind",
    )
    limit = _LARGEST_FLOAT_BOUND if is_float else _LARGEST_INTEGER_BOUND
    require(-limit <= low <= high <= limit, _BAD_RANGE)
    is_given, differ = low < high, bits_of(low, source.dtype) != bits_of(high, source.dtype)
    require(differ or not is_given, _BAD_RANGE)
    _require_repeatable()
    prefer_stock(_ONE_PASS)
    if not source.elements:
        return fill(output((bins,), source.dtype), 0)
    wide, loop = source.dtype if is_float else torch.int64, MapBuilder(source.shape)
    start, end = (
        (loop.scalar(x, wide) for x in (low, high)) if is_given else map(loop.read, _range_of(source, wide))
    )
    x, count = ex.cast(loop.read(source), wide), loop.scalar(bins, torch.int32)
    is_inside, scaled = (x >= start) & (x <= end), (x - start) * ex.cast(count, wide)
    place = ex.cast(scaled / (end - start) if is_float else ex.trunc_divide(scaled, end - start), torch.int32)
    place = ex.maximum(ex.minimum(place, count - 1), 0)
    places = loop.write(empty(source.shape, torch.int32), ex.where(is_inside, place, count))
    loop.solve()
    return _count(output((bins,), source.dtype), places.viewed((source.elements,), (1,)))


def _extremes(source: Operand) -> tuple[ReduceBuilder, Expr, Expr]:
    rows = ReduceBuilder(source.shape, range(source.rank))
    x = ex.widen(rows.read(source))
    return rows, rows.extreme(x, largest=False), rows.extreme(x, largest=True)


def _range_of(source: Operand, wide: torch.dtype) -> tuple[Operand, Operand]:
    """From its least value to its largest, or else one to each side of its only value."""
    rows, low, high = _extremes(source)
    low, high = ex.cast(low, wide), ex.cast(high, wide)
    low, high = ex.where(ex.eq(low, high), low - 1, low), ex.where(ex.eq(low, high), high + 1, high)
    least, most = _bounds(source.dtype)
    start, end, holds = empty((), wide), empty((), wide), empty((1,), torch.int32)
    rows.write_row(start, low)
    rows.write_row(end, high)
    rows.write_row(holds.viewed((), ()), (low >= least) & (low < high) & (high <= most))
    rows.solve()
    require(read_back(holds, [1])[0], _BAD_RANGE)
    return start, end


def _bounds(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -_LARGEST_FLOAT_BOUND, _LARGEST_FLOAT_BOUND
    limits = torch.iinfo(dtype)
    return max(limits.min, -_LARGEST_INTEGER_BOUND), min(limits.max, _LARGEST_INTEGER_BOUND)


def _draw_bincount(d: Draw) -> Arguments:
    shape, is_weighted = (math.prod(d.shape),), d.dtype.is_floating_point
    bins = d.lay_out(d.integers(0, 100, shape).to(torch.int64 if is_weighted else d.dtype))
    weights = d.lay_out(d.integers(-9, 10, shape).to(d.dtype)) if is_weighted else None
    return (bins, weights, d.plan.choice((0, 128))), {}


@_declare(aten.bincount.default, draw=_draw_bincount, tolerance=INEXACT)
def bincount(source: Operand, weights: Operand | None = None, minlength: int = 0) -> Operand:
    require(source.rank == 1 and source.dtype in INTEGERS, "it takes a vector of integers")
    require(minlength >= 0, "minlength is negative")
    if weights is not None:
        require(weights.shape == source.shape, "the weights have another shape")
        _require_repeatable()
    prefer_stock(_ONE_PASS)
    if not source.elements:
        return fill(output((minlength,), torch.int64), 0)
    (rows, *extremes), found = _extremes(source), empty((2,), torch.int64)
    for position, value in enumerate(extremes):
        rows.write_row(found.narrow(0, position, 1), value)
    rows.solve()
    least, largest = read_back(found, [0, 0])
    require(least >= 0, "a value is negative")
    bins = source if source.dtype in INDEX_DTYPES else assign(empty(source.shape, torch.int32), source)
    shape = (max(largest + 1, minlength),)
    if weights is None:
        return _count(output(shape, torch.int64), bins)
    if weights.dtype not in (torch.float32, torch.float64):
        weights = assign(empty(source.shape, torch.float64), weights)
    out = fill(output(shape, weights.dtype), 0)
    apply_update(out, 0, bins, weights, Update("sum"))
    return out
