"""What the operators that lower to Reduce share: their axes, their results and their sample calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from gems_core.operators.registry import INEXACT, operator
from gems_core.plugin import Draw, Operand, Reduce, ReduceBuilder, output, require
from gems_core.plugin.operators import Arguments

_MOST_AXES = 64

Dims = int | Sequence[int] | None

reduction = partial(operator, problem=Reduce, family="reduction", tolerance=INEXACT)
normalization = partial(reduction, family="normalization")


def rows_of(source: Operand, dim: Dims) -> ReduceBuilder:
    """A loop whose rows run along `dim`. None and an empty list mean every axis."""
    require(source.rank <= _MOST_AXES, "the input has too many axes")
    axes = source.axes([dim] if isinstance(dim, int) else dim or range(source.rank))
    return ReduceBuilder(source.shape, axes if source.rank else ())


def row_output(loop: ReduceBuilder, keepdim: bool, dtype: torch.dtype) -> Operand:
    """The call's next result, which has one element for each row."""
    shown = range(len(loop.shape)) if keepdim else loop.kept
    return output([loop.shape[axis] if axis in loop.kept else 1 for axis in shown], dtype)


def finite_values(d: Draw, shape: Sequence[int]) -> torch.Tensor:
    """Values whose squares can be summed, since the order decides what an infinity does to a variance."""
    if d.hazard and d.dtype.is_floating_point and not d.typical:
        terms = d.terms(shape, "sum")
        return terms / torch.finfo(d.dtype).max ** 0.75 if d.hazard == "huge" else terms
    return replace(d, typical=True).values(shape)


def over_dims(d: Draw, x: torch.Tensor, *, whole: bool = True, several: bool = True) -> Arguments:
    """A call on `x` along one dim, along `several`, or with no dim if the operator has a `whole` form."""
    if whole and d.axis is None and d.chance(0.25):
        return (x,), {}
    return (x, d.dims() if several else d.dim(), d.chance()), {}
