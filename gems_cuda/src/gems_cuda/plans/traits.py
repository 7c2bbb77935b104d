"""The traits of a Scatter by which the planners choose among their methods."""

from __future__ import annotations

import torch

from gems_core.plugin import Scatter, is_contiguous

_WIDE_ROW_BYTES = 64
_NEARBY_BYTES = 512
_CROWDED_UPDATES_PER_TARGET = 8


def needs_fixed_order(problem: Scatter) -> bool:
    exact = problem.reduce in ("amax", "amin") or not problem.dtype.is_floating_point
    return problem.deterministic and (problem.reduce == "assign" or not exact)


def is_float_sum(problem: Scatter) -> bool:
    return problem.reduce in ("sum", "mean") and problem.dtype.is_floating_point


def sums_may_overflow(problem: Scatter) -> bool:
    """Whether a group of terms can pass the accumulator's range, which float16 terms are too small for."""
    return is_float_sum(problem) and problem.dtype != torch.float16


def lands_directly(problem: Scatter) -> bool:
    """Whether an atomic on the output itself gives the result."""
    return problem.dtype == problem.accumulator and problem.include_self and problem.reduce != "mean"


def stock_sorts(problem: Scatter) -> bool:
    """Whether stock's kernel sorts the index. `index_put`'s sum does, and no other sum wraps its index."""
    return problem.reduce == "sum" and problem.wrap_negative


def stock_adds_in_place(problem: Scatter) -> bool:
    """A sum of narrow elements, which stock does not widen."""
    narrow = problem.dtype != problem.accumulator
    return problem.reduce == "sum" and narrow and problem.include_self and not stock_sorts(problem)


def is_nearby(problem: Scatter) -> bool:
    """Whether all of a line's targets lie within a few cache lines."""
    return problem.extent * problem.stride * problem.width <= _NEARBY_BYTES


def is_crowded(problem: Scatter) -> bool:
    """Whether a target gets so many updates, on average, that atomics on it contend."""
    return problem.count >= problem.extent * _CROWDED_UPDATES_PER_TARGET


def has_wide_rows(problem: Scatter) -> bool:
    """Whether an index entry stands for a long run of the source, and of the output unless that is small."""
    strides = problem.split(problem.source)[2]
    run = problem.columns[-1] if strides[-1] in (0, 1) else 1
    if is_contiguous(problem.columns, strides):
        run = problem.row_length
    writes_well = problem.out.strides[-1] == 1 or is_crowded(problem)
    return writes_well and run * problem.width >= _WIDE_ROW_BYTES
