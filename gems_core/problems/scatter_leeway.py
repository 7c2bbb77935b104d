"""What the order of a Scatter's updates may do to its result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gems_core.problems.layout import Layout, Shape
from gems_core.problems.leeway import SUM_NUDGE, ErrorBound, Leeway, Probe, finite_sizes, whole_storage

if TYPE_CHECKING:
    from gems_core.problems.scatter import Scatter

# Runs up to this long may cost their worst order's error. Longer ones are held to stock's own.
_SHORT_RUN = 64


class ScatterLeeway(Leeway):
    def __init__(self, problem: Scatter) -> None:
        self._problem = problem
        self.either_zero = problem.reduce != "assign"
        if problem.dtype.is_floating_point and problem.reduce in ("sum", "mean", "prod"):
            self.accumulator, self.number_dtype = problem.accumulator, problem.dtype

    def error_bound(self, probe: Probe) -> ErrorBound:
        problem, limits = self._problem, torch.finfo(self._problem.accumulator)
        terms = problem.count + 1
        # In float64 the reference is just one more order, with errors and overflows of its own.
        has_no_wider_reference = problem.accumulator == torch.float64
        roundings = terms + 2 if has_no_wider_reference else min(terms, _SHORT_RUN) / 2 + 2
        underflow = terms * limits.tiny * limits.eps
        any_order = has_no_wider_reference or problem.zeroed or not problem.deterministic
        if problem.reduce == "prod":
            scale = finite_sizes(probe(_same, _same))
            # What a partial product loses below the normal range, the later factors magnify.
            dips = probe(finite_sizes, _below_one) < limits.tiny
            dips &= probe(lambda own: (own != 0).double(), torch.ones_like) != 0
            growth = probe(torch.ones_like, lambda x: x.abs().nan_to_num(1, math.inf).clamp(min=1))
            slack = torch.where(dips, underflow * growth.abs(), 0)
            if any_order:
                slack[probe(finite_sizes, lambda x: finite_sizes(x).clamp(min=1)).abs() > limits.max] = (
                    math.inf
                )
            return ErrorBound(scale, roundings, slack, terms, nudge=limits.eps)

        # In two parts, since a negative alpha would make them cancel.
        scale = probe(finite_sizes, torch.zeros_like).abs() + probe(torch.zeros_like, finite_sizes).abs()
        scale = scale.nan_to_num(torch.finfo(torch.float64).max)
        slack = torch.full_like(scale, underflow)
        if any_order and (scale >= limits.max / terms).any():
            slack[~(self._furthest_total(probe) < limits.max)] = math.inf
        return ErrorBound(scale, roundings, slack, terms, nudge=SUM_NUDGE)

    def _furthest_total(self, probe: Probe) -> Tensor:
        """The largest size of a running sum in any order, all of which start from the output's own value."""
        highest = probe(_finite, lambda x: _finite(x).clamp(min=0))
        lowest = probe(_finite, lambda x: _finite(x).clamp(max=0))
        furthest = torch.maximum(highest.abs(), lowest.abs())
        if self._problem.reduce != "mean":
            return furthest
        if self._problem.include_self:
            return furthest / probe(torch.ones_like, torch.zeros_like)
        return furthest * self._problem.count

    def is_possible_winner(self, operands: Mapping[str, Tensor], result: Tensor) -> Tensor | bool:
        problem = self._problem
        if problem.reduce != "assign" or problem.deterministic or result is not operands.get("out"):
            return False
        span = (Layout(result.stride()).reach(result.shape) + 1) * result.element_size() // problem.width
        index = _read(operands["index"], problem.index_dtype, problem.shape, problem.index.strides).long()
        targets = _offsets(problem.shape, problem.out.strides) + index % problem.extent * problem.stride
        source = _read(operands["source"], problem.dtype, problem.shape, problem.source.strides)
        won = torch.zeros(span, dtype=torch.bool, device="cpu")
        won[targets[_read(result, problem.dtype, (span,), (1,))[targets] == source]] = True
        # A complex number is assigned as one word if it fits in one, and otherwise in two parts.
        parts = torch.view_as_real(result) if result.is_complex() else result
        return won[_offsets(tuple(parts.shape), parts.stride()) * parts.element_size() // problem.width]

    def make_checkable(self, operands: Mapping[str, Tensor], values: Sequence[Tensor]) -> None:
        problem = self._problem
        if problem.reduce == "prod" and "source" in operands and problem.dtype.is_floating_point:
            whole_storage(operands["source"]).div_(512).add_(1)
        if problem.unique or problem.reduce == "assign":
            distinct = "index" in operands and self._make_distinct(operands["index"])
            if not distinct and problem.reduce == "assign":
                for tensor in values:  # All equal, so that it does not matter which update wins.
                    whole_storage(tensor).fill_(1)

    def _make_distinct(self, index: Tensor) -> bool:
        problem = self._problem
        shape = (*problem.groups, problem.count)
        entries = index.as_strided(shape, problem.index.strides[: len(shape)])
        is_broadcast = any(size > 1 and not step for size, step in zip(shape, entries.stride(), strict=True))
        if problem.count > problem.extent or is_broadcast:
            return False
        positions = torch.arange(problem.count) + torch.randint(problem.extent, (*problem.groups, 1))
        distinct = torch.randperm(problem.extent)[positions % problem.extent].to(index.dtype)
        # Entries that overlap in memory do not keep what was written.
        return torch.equal(entries.copy_(distinct), distinct)


def _same(values: Tensor) -> Tensor:
    return values


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)


def _below_one(factors: Tensor) -> Tensor:
    """The sizes of the factors that shrink a product without making it zero, and 1 for the others."""
    sizes = finite_sizes(factors)
    return sizes.clamp(max=1).masked_fill(sizes == 0, 1)


def _read(tensor: Tensor, dtype: torch.dtype, shape: Shape, strides: Shape) -> Tensor:
    """The memory that starts at `tensor`, on the host, as a kernel sees it."""
    start = tensor.storage_offset() * tensor.element_size() // dtype.itemsize
    words = torch.empty(0, dtype=dtype, device=tensor.device)
    return words.set_(tensor.untyped_storage(), start, shape, strides).cpu()


def _offsets(shape: Shape, strides: Shape) -> Tensor:
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets.unsqueeze(-1) + torch.arange(size, device="cpu") * stride
    return offsets
