"""Max pooling in two dimensions. Each element reads its windows, so the gradient needs no atomics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gems_core.operators.memory_formats import suggested_strides
from gems_core.operators.reducing import finite_values, normalization
from gems_core.plugin import (
    Draw,
    Map,
    MapBuilder,
    Operand,
    call_device,
    ceil_div,
    gcd,
    output,
    require,
    specialize,
    with_forms,
)
from gems_core.plugin import expression as ex
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import require_float
from gems_core.problems.layout import MAX_ALIGNMENT, Shape, needs_64_bits

aten = torch.ops.aten

# Each load is written out in the kernel.
_LARGEST_CELL = 9
_MOST_LOADS = 49


class Window(NamedTuple):
    """Along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: int, ceil_mode: bool) -> int:
        room = length + 2 * self.padding - self.extent
        if not ceil_mode:
            return room // self.stride + 1
        # The last window must start inside the input.
        return min(ceil_div(room, self.stride) + 1, ceil_div(length + self.padding, self.stride))


def _windows(
    source: Operand, settings: Sequence[Sequence[int]], ceil_mode: bool
) -> tuple[list[Window], Shape]:
    """For the height and the width, and the pooled shape."""
    require_float(source.dtype)
    require(source.rank in (3, 4) and all(source.shape[-3:]), "the input is not a batch of images")
    require(
        not needs_64_bits(source.span // source.dtype.itemsize, source.elements), "the input is too large"
    )
    size, stride, padding, dilation = settings
    settings = size, stride or size, padding, dilation
    require(all(len(pair) in (1, 2) for pair in settings), "a setting does not have one or two values")
    windows = [Window(*(specialize(pair[axis]) for pair in settings)) for axis in (0, -1)]
    for w, length in zip(windows, source.shape[-2:], strict=True):
        is_valid = min(w.size, w.stride, w.dilation) > 0 and 0 <= w.padding <= w.size // 2
        require(is_valid and max(w.extent, w.stride) < 2**20, "the window is not valid")
        require(w.dilation <= length or not w.padding, "a window may hold only padding")
    pooled = [w.positions(length, ceil_mode) for w, length in zip(windows, source.shape[-2:], strict=True)]
    require(all(count > 0 for count in pooled), "the input is smaller than the window")
    return windows, (*source.shape[:-2], *pooled)


class _Image:
    """Reads an operand in the loop's own sample and channel, at any row and column."""

    def __init__(self, loop: MapBuilder, operand: Operand) -> None:
        require(not needs_64_bits(operand.span // operand.dtype.itemsize), "an operand is too large")
        self._loop, self._operand = loop, operand
        self._plane = loop.coordinate((*operand.strides[:-2], 0, 0))
        self._steps = [loop.scalar(stride, torch.int32) for stride in operand.strides[-2:]]
        self._factor = specialize(gcd(MAX_ALIGNMENT, *operand.strides[-2:]))

    def load(self, row: ex.Expr, column: ex.Expr, inside: ex.Expr) -> ex.Expr:
        offset = ex.multiple_of(row * self._steps[0] + column * self._steps[1], self._factor)
        return self._loop.load(self._operand, self._plane + offset, inside)


def _draw(d: Draw) -> Arguments:
    shape = (
        (*[1] * (3 - len(d.shape)), *d.shape)
        if len(d.shape) < 5
        else (math.prod(d.shape[:-3]), *d.shape[-3:])
    )
    x = d.lay_out(d.values(shape) if d.chance(0.3) else d.terms(shape, "sum"))
    if len(shape) == 4 and d.axis is not None and d.axis % 4 == 3:
        x = x.movedim(3, 1)
    choices = [
        (3, 2, 1, 1),
        (2, 2, 1, 1),
        *[(3, 1, 1, 1), (2, 3, 1, min(2, *x.shape[-2:]) or 1)] * (not d.typical),
    ]
    settings = zip(*(d.plan.choice(choices) for _ in range(1 if d.typical else 2)), strict=True)
    return (x, *map(list, settings), not d.typical and d.chance(0.3)), {}


def _draw_backward(d: Draw) -> Arguments:
    (x, *settings), _ = _draw(d)
    if not x.numel():
        return (x, x, *settings, x.long()), {}
    pooled, indices = aten.max_pool2d_with_indices(x.real.float(), *settings)
    return (
        torch.empty_like(pooled, dtype=d.dtype).copy_(finite_values(d, pooled.shape)),
        x,
        *settings,
        indices,
    ), {}


@normalization(with_forms(aten.max_pool2d_with_indices.default), problem=Map, draw=_draw, tolerance=0)
def max_pool2d_with_indices(
    source: Operand,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[Operand, Operand]:
    windows, shape = _windows(source, (size, stride, padding, dilation), ceil_mode)
    require(windows[0].size * windows[1].size <= _MOST_LOADS, "the window is too large")
    loop, taps, firsts = MapBuilder(shape), [], []
    lengths = [loop.scalar(length, torch.int32) for length in source.shape[-2:]]
    for axis, (w, length) in enumerate(zip(windows, lengths, strict=True), source.rank - 2):
        start = loop.position(axis) * w.stride - w.padding
        places = (start + tap * w.dilation for tap in range(w.size))
        taps.append([(place, (place >= 0) & (place < length)) for place in places])
        firsts.append(ex.where(start < 0, ex.trunc_remainder(start + w.size * w.dilation, w.dilation), start))

    image = _Image(loop, source)
    best, index = ex.constant(-math.inf, ex.opmath(source.dtype)), firsts[0] * lengths[1] + firsts[1]
    for (row, has_row), (column, has_column) in itertools.product(*taps):
        value = ex.widen(image.load(row, column, has_row & has_column))
        wins = ((value > best) | ex.isnan(value)) & (has_row & has_column)
        best, index = ex.where(wins, value, best), ex.where(wins, row * lengths[1] + column, index)
    strides = suggested_strides(source, shape)
    values = loop.write(output(shape, source.dtype, strides), best)
    indices = loop.write(output(shape, torch.int64, strides), index)
    loop.solve()
    return values, indices


@normalization(
    with_forms(aten.max_pool2d_with_indices_backward.default),
    problem=Map,
    draw=_draw_backward,
    tolerance=0,
    size=lambda arguments: arguments["self"].elements,
)
def max_pool2d_with_indices_backward(
    grad: Operand,
    source: Operand,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Operand,
) -> Operand:
    """An index is only ever compared, so one outside its window adds to nothing, as on CUDA."""
    windows, shape = _windows(source, (size, stride, padding, dilation), ceil_mode)
    require(grad.shape == indices.shape == shape, "the gradient or the indices do not have the pooled shape")
    require((grad.dtype, indices.dtype) == (source.dtype, torch.int64), "an operand has another dtype")
    counts = [ceil_div(w.extent, w.stride) for w in windows]
    require(counts[0] * counts[1] <= _MOST_LOADS, "too many windows overlap")
    out, first_axis = output(source.shape, source.dtype, suggested_strides(source)), source.rank - 2
    # A cell of one stride each way lies in few windows, so a lane that takes it all reads each once.
    is_tiled = all(source.shape[axis] % w.stride == 0 for axis, w in enumerate(windows, first_axis))
    cell = [
        w.stride if is_tiled and windows[0].stride * windows[1].stride <= _LARGEST_CELL else 1
        for w in windows
    ]
    loop = MapBuilder((*source.shape[:-2], source.shape[-2] // cell[0], source.shape[-1] // cell[1]))
    grads, winners = _Image(loop, grad), _Image(loop, indices)
    corner = loop.coordinate((*[0] * first_axis, source.shape[-1] * cell[0], cell[1]))
    width = loop.scalar(source.shape[-1], corner.dtype)
    rows, columns = (
        _covering(loop, axis, w, size, shape[axis])
        for axis, (w, size) in enumerate(zip(windows, cell, strict=True), first_axis)
    )
    for down, across in itertools.product(*map(range, cell)):
        own, total = (
            ex.cast(corner + width * down + across, torch.int64),
            ex.constant(0, ex.opmath(grad.dtype)),
        )
        for (row, has_row), (column, has_column) in itertools.product(rows[down], columns[across]):
            value, winner = (image.load(row, column, has_row & has_column) for image in (grads, winners))
            total += ex.where(ex.eq(winner, own), ex.widen(value), 0)
            if call_device().type == "cpu":
                total = ex.widen(ex.cast(total, grad.dtype))  # The CPU adds into the result.
        part = out.narrow(first_axis, down, source.shape[-2] - down).narrow(
            first_axis + 1, across, source.shape[-1] - across
        )
        steps = (*out.strides[:-2], out.strides[-2] * cell[0], out.strides[-1] * cell[1])
        loop.write(part.viewed(loop.shape, steps), total)
    loop.solve()
    return out


def _covering(
    loop: MapBuilder, axis: int, w: Window, cell: int, pooled: int
) -> list[list[tuple[ex.Expr, ex.Expr]]]:
    """For each place in a cell along `axis`: the windows that may cover it, and whether each does."""
    position, count = loop.position(axis), loop.scalar(pooled, torch.int32)
    if cell == 1:
        place = position + w.padding
        numbers = [
            ex.trunc_divide(place, w.stride) - back for back in reversed(range(ceil_div(w.extent, w.stride)))
        ]
        return [[(n, (n >= 0) & (n < count) & (place < n * w.stride + w.extent)) for n in numbers]]
    ahead = (
        range(ceil_div(place + 1 - w.extent, cell), place // cell + 1)
        for place in range(w.padding, w.padding + cell)
    )
    return [[(n, (n >= 0) & (n < count)) for n in (position + step for step in steps)] for steps in ahead]
