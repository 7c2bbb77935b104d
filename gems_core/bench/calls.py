"""Builders of single PyTorch calls on random inputs, made on the default device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class BenchCall:
    """One public PyTorch call.

    `floor_bytes` is the least traffic it needs: every input element that matters read once and
    every output element written once. `initial` is the first argument's starting value when the
    call overwrites it. With a `tolerance`, as `Operator` has one, the call is judged by that alone, and
    may reach several operators of gems or none.
    """

    fn: Callable[..., Any]
    args: tuple[Tensor, ...]
    floor_bytes: int
    initial: Tensor | None = None
    tolerance: float | None = None
    is_random: bool = False

    @property
    def run(self) -> Callable[[], Any]:
        return partial(self.fn, *self.args)

    def reset(self) -> None:
        """Undo the effect of earlier runs on the arguments."""
        if self.initial is not None:
            self.args[0].copy_(self.initial)

    def snapshot(self, result: Any) -> Any:
        """`result`, copied if a later run or `reset` would overwrite it."""
        return result if self.initial is None else result.clone()


def size(*tensors: Tensor) -> int:
    return sum(t.numel() * t.element_size() for t in tensors)


def distinct_bytes(x: Tensor) -> int:
    """The bytes of `x`, with each broadcast axis counted once."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())].nbytes


def values(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape).to(dtype)


def uniform(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape)


def skewed(high: int, count: int) -> Tensor:
    """Power-law targets, as the edges of a citation graph have."""
    ranks = (torch.rand(count) ** 4 * high).long().clamp_(max=high - 1)
    return torch.randperm(high)[ranks]


def rare(*shape: int, dtype: torch.dtype = torch.bool, rate: float = 0.0) -> Tensor:
    return (torch.rand(shape) < rate).to(dtype)


def unaligned(x: Tensor, offset: int = 1) -> Tensor:
    """A contiguous copy that starts `offset` elements into its storage."""
    return x.new_empty(offset + x.numel())[offset:].view(x.shape).copy_(x)


def relative_positions() -> Tensor:
    steps = torch.arange(512)
    return (steps[:, None] - steps + 256).clamp(0, 511).expand(192, 512, 512)


def unary(fn: Callable[[Tensor], Tensor], x: Tensor) -> BenchCall:
    return BenchCall(fn, (x,), size(x, fn(x)))


def expand_copy(x: Tensor, *shape: int) -> BenchCall:
    return unary(lambda x: torch.expand_copy(x, shape), x)


def masked_fill(x: Tensor, mask: Tensor, value: float = -1e4) -> BenchCall:
    return BenchCall(lambda x, m: x.masked_fill(m, value), (x, mask), size(x, x, mask))


def gather(x: Tensor, dim: int, index: Tensor) -> BenchCall:
    out = index.numel() * x.element_size()
    floor = index.untyped_storage().nbytes() + min(out, size(x)) + out
    return BenchCall(lambda x, i: torch.gather(x, dim, i), (x, index), floor)


def index_select(x: Tensor, dim: int, index: Tensor) -> BenchCall:
    out = size(x) // x.size(dim) * index.numel()
    return BenchCall(lambda x, i: x.index_select(dim, i), (x, index), size(index) + min(out, size(x)) + out)


def rows(x: Tensor, index: Tensor) -> BenchCall:
    return BenchCall(lambda x, i: x[i], (x, index), index_select(x, 0, index).floor_bytes)


def unsort(x: Tensor) -> BenchCall:
    index = torch.rand(x.shape).argsort(1)
    return BenchCall(lambda x, i: x.scatter(1, i, x), (x, index), size(x, x, index))


def _update(fn: Callable[..., Tensor], x: Tensor, index: Tensor, src: Tensor, own: bool) -> BenchCall:
    floor = index.untyped_storage().nbytes() + size(src, x) + own * size(x)
    return BenchCall(fn, (x, index, src), floor, x.clone())


def index_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, how: str, own: bool) -> BenchCall:
    return _update(lambda x, i, s: x.index_reduce_(dim, i, s, how, include_self=own), x, index, src, own)


def index_add(x: Tensor, index: Tensor, src: Tensor, dim: int = 0) -> BenchCall:
    return _update(lambda x, i, s: x.index_add_(dim, i, s), x, index, src, True)


def index_put(x: Tensor, index: Tensor, src: Tensor) -> BenchCall:
    return _update(lambda x, i, s: x.index_put_((i,), s, accumulate=True), x, index, src, True)


def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> BenchCall:
    return _update(lambda x, i, s: x.scatter_add_(dim, i, s), x, index, src, True)


def scatter_reduce(x: Tensor, index: Tensor, src: Tensor, how: str, dim: int = 0) -> BenchCall:
    return _update(
        lambda x, i, s: x.scatter_reduce_(dim, i, s, how, include_self=False), x, index, src, False
    )


def position_gradient(x: Tensor) -> BenchCall:
    return scatter_add(x, 2, relative_positions(), torch.randn_like(x))


def graph(
    how: str,
    dtype: torch.dtype,
    width: int,
    order: str = "skewed",
    nodes: int = 169_343,
    edges: int = 1_166_243,
) -> BenchCall:
    """Neighbour aggregation, by default at the size of ogbn-arxiv."""
    index = uniform(nodes, edges) if order == "uniform" else skewed(nodes, edges)
    if order == "sorted":
        index = index.sort().values
    src = values(edges, width)
    src = (1 + src / 512 if how == "prod" else src).to(dtype)
    x = values(nodes, width, dtype=dtype)
    if how == "add":
        return index_add(x, index, src)
    if not how.startswith("scatter_"):
        return index_reduce(x, 0, index, src, how, own=False)
    broadcast = index[:, None].expand(edges, width)
    if how == "scatter_add":
        return scatter_add(x, 0, broadcast, src)
    return scatter_reduce(x, broadcast, src, how.removeprefix("scatter_"))
