"""Operators that lower to Sorting. ``argsort`` and ``msort`` reach them through PyTorch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from packaging.version import Version

from gems_core.operators.registry import operator
from gems_core.plugin import (
    Draw,
    Operand,
    Sorting,
    call_device,
    output,
    prefer_stock,
    require,
    solve,
    with_forms,
    word_dtype,
)
from gems_core.plugin.lowering import current
from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.operators import Arguments
from gems_core.plugin.strides import preserved
from gems_core.problems import Layout, View
from gems_core.problems.layout import axes_of, in_memory_order, merged, sizes, strides_of
from gems_core.samples.draw import resized

aten = torch.ops.aten

# CUDA sorts rows up to this length with a network, unless it must be stable.
_LONGEST_NETWORK = 32
# It sorts other rows by comparison up to this length, and by radix beyond it.
_LONGEST_COMPARED = 128 if Version(torch.__version__).release >= (2, 13) else 0
_LONGEST_ROW = 2**31 - 1
_MOST_DRAWN_PICKS = 50


def sort_rows(
    values: Operand, indices: Operand, source: Operand, axis: int, **fields: Any
) -> tuple[Operand, Operand]:
    """Fill `values` and the int64 `indices`, which it returns, with the start of each sorted row of `source`.

    The sort is stable and ascending, unless `fields` of `Sorting` say otherwise.
    """
    require(source.dtype in REAL_DTYPES, "only real numbers are sorted")
    if values.elements:
        operands = [operand.at_least_1d() for operand in (source, values, indices)]
        length, count = (operand.shape[axis] for operand in operands[:2])
        require(length <= _LONGEST_ROW, "a row is too long to sort")
        every = axes_of(operands[0].shape, *(operand.strides for operand in operands))
        along = every.pop(axis)
        kept = merged(in_memory_order(every), 3)
        read, written, positions = (
            View(name, word_dtype(x.dtype.itemsize), Layout(strides_of([*kept, along], n), x.alignment))
            for n, (name, x) in enumerate(zip(("source", "values", "indices"), operands, strict=True))
        )
        compared = (
            _LONGEST_COMPARED if fields.get("stable", True) else max(_LONGEST_COMPARED, _LONGEST_NETWORK)
        )
        by_bits = source.dtype.is_floating_point and _is_cuda() and count > compared
        problem = Sorting(
            sizes(kept),
            length,
            count,
            source.dtype,
            read,
            written,
            positions,
            **{"nan_by_bits": by_bits} | fields,
        )
        solve(problem, source=source, values=values, indices=indices)
    return values, indices


def _is_cuda() -> bool:
    return call_device().type == "cuda"


def _draw_sort(d: Draw) -> Arguments:
    values = d.values(d.shape)
    if not d.typical and values.numel():
        # Many ties. CUDA and the CPU disagree on where a negative NaN goes.
        values = torch.where(d.mask(d.shape, 0.3), values.flatten()[0], values)
        values = values.masked_fill(values.isnan(), torch.nan) if values.is_floating_point() else values
    return (d.lay_out(values),), {"stable": True, "dim": d.dim(), "descending": d.chance()}


def _draw_topk(d: Draw) -> Arguments:
    dim, largest = d.dim(), not d.chance()
    length = d.shape[dim] if d.shape else 1
    k = min(d.plan.choice((8, 1, 2, _MOST_DRAWN_PICKS)), length)
    values = d.values(d.shape)
    if not d.typical and d.shape and values.numel():
        # Ties only among the elements that are left out, since stock's order for them is its own.
        ranks = d.positions(d.shape, length, dim).clamp(max=k)
        values = ((k - ranks if largest else ranks) - (k // 2 if d.dtype.is_signed else 0)).to(d.dtype)
    return (d.lay_out(values, keep=dim), k, dim, largest), {}


_declare = partial(operator, problem=Sorting, family="order")


@_declare(with_forms(aten.sort.stable, aten.sort.default), draw=_draw_sort)
def sort(
    source: Operand, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> tuple[Operand, Operand]:
    require(stable is not None, "stable is None")
    axis, strides = source.axis(dim), preserved(source)
    values, indices = (output(source.shape, dtype, strides) for dtype in (source.dtype, torch.int64))
    stable = stable or (_is_cuda() and source.at_least_1d().shape[axis] > _LONGEST_NETWORK)
    return sort_rows(values, indices, source, axis, descending=descending, stable=stable)


def select_rows(
    values: Operand, indices: Operand, source: Operand, axis: int, largest: bool = True, ordered: bool = True
) -> tuple[Operand, Operand]:
    """As `sort_rows`, but with the ties of ``topk``."""
    if current.get().deterministic:
        prefer_stock("under the deterministic flag, stock's order of ties depends on its release")
    fields = {"descending": largest, "ordered": ordered, "stable": False, "selects": True}
    return sort_rows(values, indices, source, axis, **fields)


@_declare(with_forms(aten.topk.default), draw=_draw_topk)
def topk(
    source: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Operand, Operand]:
    axis = source.axis(dim)
    require(source.dtype != torch.bool, "topk takes no bools")
    require(0 <= k <= source.shape[axis] if source.rank else k == 1, "k is out of range")
    values, indices = (output(resized(source.shape, axis, k), dtype) for dtype in (source.dtype, torch.int64))
    return select_rows(values, indices, source, axis, largest, sorted)
