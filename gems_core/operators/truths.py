"""Operators that lower to Truth."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from gems_core.operators.copies import copy
from gems_core.operators.halves import MAX_WIDTH, TOO_WIDE, split_elements
from gems_core.operators.registry import operator
from gems_core.plugin import (
    Draw,
    Operand,
    output,
    output_dtype,
    require,
    scalar_tensor,
    solve,
    with_forms,
)
from gems_core.plugin.operators import Arguments
from gems_core.problems import Layout, Truth
from gems_core.problems.layout import Axis, in_memory_order, merged, sizes, strides_of

aten = torch.ops.aten


def _draw(d: Draw, usual: bool) -> Arguments:
    style = d.plan.choice(("whole", "dim", "dim", "dims")) if d.axis is None else "dim"
    dims = {"whole": list(range(len(d.shape))), "dim": [d.dim()], "dims": d.dims()}[style]
    x = d.lay_out(d.truths(d.shape, dims, usual))
    return ((x,) if style == "whole" else (x, dims[0] if style == "dim" else dims, d.chance())), {}


@operator(with_forms(aten.any.default, aten.any.dim, aten.any.dims), Truth, draw=partial(_draw, usual=False))
def any_(source: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Operand:
    return _truth(source, dim, keepdim, every=False)


@operator(with_forms(aten.all.default, aten.all.dim, aten.all.dims), Truth, draw=partial(_draw, usual=True))
def all_(source: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Operand:
    return _truth(source, dim, keepdim, every=True)


def _truth(source: Operand, dim: int | Sequence[int] | None, keepdim: bool, every: bool) -> Operand:
    axes = set(range(source.rank)) if dim is None else source.axes([dim] if isinstance(dim, int) else dim)
    kept = [axis for axis in range(source.rank) if axis not in axes]
    shown = range(source.rank) if keepdim else kept
    dtype = output_dtype(torch.uint8 if source.dtype == torch.uint8 else torch.bool)
    require(dtype in (torch.bool, torch.uint8), "out= is not bool or uint8")
    out = output([source.shape[axis] if axis in kept else 1 for axis in shown], dtype)
    if not source.elements:
        return copy(out, scalar_tensor(every, dtype).broadcast_to(out.shape))

    out_strides = dict(zip(shown, out.strides, strict=True))
    rows = [Axis(source.shape[axis], (source.strides[axis], out_strides[axis])) for axis in kept]
    # Reading a broadcast axis again cannot change the answer.
    reduced = [
        Axis(size, (stride, 0))
        for axis, (size, stride) in enumerate(zip(source.shape, source.strides, strict=True))
        if axis in axes and stride
    ]
    width = source.dtype.itemsize
    if width > MAX_WIDTH:
        require(not every, TOO_WIDE)
        rows, reduced, width = split_elements(rows, (1, 0))[:-1], split_elements(reduced, (1, 0)), width // 2
    rows, reduced = merged(in_memory_order(rows), 2), merged(in_memory_order(reduced), 2)
    problem = Truth(
        kept=sizes(rows),
        reduced=sizes(reduced),
        width=width,
        magnitude=magnitude(source.dtype, width),
        every=every,
        out=Layout(strides_of(rows, 1), out.alignment),
        source=Layout(strides_of(rows + reduced, 0), source.alignment),
    )
    solve(problem, out=out, source=source)
    return out


def magnitude(dtype: torch.dtype, width: int) -> int:
    """The bits of a `width`-byte word that are not a float's sign."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return -1
    require(dtype.itemsize > 1, "8-bit floats differ in how they encode zero")
    part = dtype.to_real().itemsize * 8
    return sum((2 ** (part - 1) - 1) << shift for shift in range(0, width * 8, part))
