"""Calls of seeded random shapes, layouts and dtypes, to find what the other sets miss."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from torch import Tensor

from gems_core.bench import calls
from gems_core.bench.calls import BenchCall

COUNT = 208
_ELEMENTS = (2**23, 2**26)
_SIZES = (2, 3, 5, 8, 12, 17, 24, 33, 48, 64, 96, 100, 128, 197, 256, 384, 768, 1000, 1024, 1531, 4096, 32000)
_FLOATS = (torch.float32, torch.float32, torch.bfloat16, torch.float16)
_DTYPES = (*_FLOATS, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
# Stock's 16-bit updates retry under contention, and would take seconds past this many for one target.
_MOST_UPDATES_PER_TARGET = 64


@dataclass(frozen=True)
class _Draw:
    """`shape` is that of the elements moved, and `axis` the one that an index runs along."""

    random: Random
    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int

    @property
    def count(self) -> int:
        return self.shape[self.axis]

    def axes(self) -> list[int]:
        return sorted({self.axis, self.random.choice([self.axis, *range(len(self.shape))])})

    def with_size(self, size: int, axes: list[int]) -> list[int]:
        return [size if axis in axes else own for axis, own in enumerate(self.shape)]

    def values(self, shape: list[int] | None = None) -> Tensor:
        return calls.uniform(2 if self.dtype == torch.bool else 100, *(shape or self.shape)).to(self.dtype)

    def table(self) -> Tensor:
        """What an index points into."""
        ratio = self.random.choice([2, 1, 1, 1 / 2, 1 / 8, 1 / _MOST_UPDATES_PER_TARGET])
        return self.values(self.with_size(max(int(self.count * ratio), 2), [self.axis]))

    def laid_out(self, x: Tensor) -> Tensor:
        """Mostly as it is; else with its axes in another order, with padded rows, or unaligned."""
        kind, last = self.random.randrange(10), x.size(-1)
        if kind == 0 and x.dim() > 1:
            return x.movedim(-2, -1).contiguous().movedim(-1, -2)
        if kind == 1:
            return x.new_empty(*x.shape[:-1], last + self.random.choice([1, 8]))[..., :last].copy_(x)
        return calls.unaligned(x) if kind == 2 else x

    def index(self, table: Tensor) -> Tensor:
        index = calls.uniform(table.size(self.axis), self.count)
        return index.sort().values if self.random.random() < 0.25 else index

    def index_for_each(self, table: Tensor) -> Tensor:
        if self.random.random() < 0.5:
            return calls.uniform(table.size(self.axis), *self.shape)
        others = [axis for axis in range(len(self.shape)) if axis != self.axis]
        return self.index(table).view(self.with_size(1, others)).expand(self.shape)


def _truth(draw: _Draw, every: bool) -> BenchCall:
    axes = draw.axes()
    hits = calls.rare(*draw.shape, rate=0.5 / math.prod(draw.shape[axis] for axis in axes))
    x = draw.laid_out((~hits if every else hits).to(draw.dtype))
    return calls.unary(partial(torch.all if every else torch.any, dim=axes), x)


def _roll(draw: _Draw) -> BenchCall:
    axes = draw.axes()
    shifts = [draw.random.choice([1, -1, 3, 16, draw.shape[axis] // 2]) for axis in axes]
    return calls.unary(lambda x: x.roll(shifts, axes), draw.laid_out(draw.values()))


def _flip(draw: _Draw) -> BenchCall:
    return calls.unary(partial(torch.flip, dims=draw.axes()), draw.laid_out(draw.values()))


def _expand_copy(draw: _Draw) -> BenchCall:
    return calls.expand_copy(draw.laid_out(draw.values(draw.with_size(1, draw.axes()))), *draw.shape)


def _repeat(draw: _Draw) -> BenchCall:
    times = min(draw.random.choice([2, 3, 8, 64]), draw.count)
    x = draw.laid_out(draw.values(draw.with_size(draw.count // times, [draw.axis])))
    return calls.unary(lambda x: x.repeat([times if axis == draw.axis else 1 for axis in range(x.dim())]), x)


def _masked_fill(draw: _Draw) -> BenchCall:
    mask = calls.rare(*draw.with_size(1, draw.random.choice([[], draw.axes()])), rate=0.4)
    return calls.masked_fill(draw.laid_out(draw.values()), mask, 1)


def _gather(draw: _Draw) -> BenchCall:
    x = draw.laid_out(draw.table())
    return calls.gather(x, draw.axis, draw.index_for_each(x))


def _index_select(draw: _Draw) -> BenchCall:
    x = draw.laid_out(draw.table())
    return calls.index_select(x, draw.axis, draw.index(x))


def _index_reduce(draw: _Draw) -> BenchCall:
    x, how, own = draw.table(), draw.random.choice(["amax", "amin", "mean"]), draw.random.random() < 0.5
    return calls.index_reduce(x, draw.axis, draw.index(x), draw.laid_out(draw.values()), how, own)


def _index_add(draw: _Draw) -> BenchCall:
    x = draw.table()
    return calls.index_add(x, draw.index(x), draw.laid_out(draw.values()), draw.axis)


def _scatter_add(draw: _Draw) -> BenchCall:
    x = draw.table()
    return calls.scatter_add(x, draw.axis, draw.index_for_each(x), draw.laid_out(draw.values()))


def _scatter_reduce(draw: _Draw) -> BenchCall:
    x, how = draw.table(), draw.random.choice(["amax", "amin", "mean"])
    return calls.scatter_reduce(x, draw.index_for_each(x), draw.laid_out(draw.values()), how, draw.axis)


_MOVES: dict[str, Callable[[_Draw], BenchCall]] = {
    "any": partial(_truth, every=False),
    "all": partial(_truth, every=True),
    "roll": _roll,
    "flip": _flip,
    "expand_copy": _expand_copy,
    "repeat": _repeat,
    "masked_fill": _masked_fill,
    "gather": _gather,
    "index_select": _index_select,
}
_UPDATES: dict[str, Callable[[_Draw], BenchCall]] = {
    "index_reduce": _index_reduce,
    "index_add": _index_add,
    "scatter_add": _scatter_add,
    "scatter_reduce": _scatter_reduce,
}


def _shape(random: Random) -> tuple[int, ...]:
    """Sizes from `_SIZES`, and one more that makes up the elements."""
    elements = int(2 ** random.uniform(*map(math.log2, _ELEMENTS)))
    sizes = random.choices(_SIZES, k=random.choice([0, 1, 1, 1, 2, 2, 3]))
    while math.prod(sizes) * 16 > elements:
        sizes.pop()
    rest = elements // math.prod(sizes)
    sizes.insert(random.choice([0, 0, random.randint(0, len(sizes))]), rest - rest % random.choice([1, 16]))
    return tuple(sizes)


def _workload(number: int) -> tuple[str, Callable[[], BenchCall]]:
    operator, make = [*_MOVES.items(), *_UPDATES.items()][number % (len(_MOVES) + len(_UPDATES))]
    random = Random(number)
    shape, dtype = _shape(random), random.choice(_DTYPES if operator in _MOVES else _FLOATS)
    axis, rest = random.randrange(len(shape)), random.random()
    label = f"{'x'.join(map(str, shape))}_dim{axis}_{str(dtype).removeprefix('torch.')}"
    return f"{operator}/random{number}_{label}", lambda: make(_Draw(Random(rest), shape, dtype, axis))


RANDOM = dict(map(_workload, range(COUNT)))
