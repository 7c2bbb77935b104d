"""Finding values in a sorted table, and ``isin``."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.moves import assign
from gems_core.operators.order.sorts import sort_rows
from gems_core.operators.registry import operator
from gems_core.plugin import Draw, Map, MapBuilder, Operand, ReduceBuilder, empty, output, require, with_forms
from gems_core.plugin.operators import Arguments

aten = torch.ops.aten

# A search is written out step by step, so there are few lengths of it.
_STEPS = (8, 16, 24, 30)
_MOST_COMPARED = 16


def lower_bound(loop: MapBuilder, wanted: Expr, length: int, entry: Callable[[Expr], Expr]) -> Expr:
    """The first position whose `entry` is not below `wanted`, or else the last of `length`."""
    require(length <= 2 ** _STEPS[-1], "the table is too long to search")
    last, position = loop.scalar(length - 1, torch.int32), ex.constant(0, torch.int32)
    for step in reversed(range(next(steps for steps in _STEPS if length <= 2**steps))):
        probe = ex.minimum(position + (2**step - 1), last)
        position = ex.where(entry(probe) < wanted, ex.minimum(probe + 1, last), position)
    return position


def _draw(d: Draw) -> Arguments:
    elements, count = d.values(d.shape), d.plan.choice((3, 1, 0, 40))
    tests = torch.cat([d.values((count // 2,)), elements.flatten()[::3][: count - count // 2]])
    return (d.lay_out(elements), d.lay_out(tests)), {"invert": d.chance()}


@operator(with_forms(aten.isin.Tensor_Tensor), Map, draw=_draw, family="order")
def isin(elements: Operand, tests: Operand, *, assume_unique: bool = False, invert: bool = False) -> Operand:
    require(isinstance(elements, Operand), "the element is a number")
    require(torch.bool not in (elements.dtype, tests.dtype), "isin takes no bools")
    alike = elements.dtype == tests.dtype
    require(alike or (elements.rank and tests.rank), "devices differ in how a 0-d tensor is promoted here")
    dtype, out = torch.promote_types(elements.dtype, tests.dtype), output(elements.shape, torch.bool)
    if tests.elements <= _MOST_COMPARED:
        pairs = ReduceBuilder(elements.shape + tests.shape, range(out.rank, out.rank + tests.rank))
        spread = elements.viewed(pairs.shape, elements.strides + (0,) * tests.rank)
        equal = ex.eq(*(ex.widen(ex.cast(pairs.read(x), dtype)) for x in (spread, tests)))
        matches = pairs.sum(ex.cast(equal, torch.int32))
        pairs.write_row(out, ex.eq(matches, 0) if invert else matches > 0)
        pairs.solve()
        return out
    flat = assign(empty(tests.shape, dtype), tests).viewed((tests.elements,), (1,))
    table, _ = sort_rows(empty(flat.shape, dtype), empty(flat.shape, torch.int64), flat, 0, nan_by_bits=False)
    loop = MapBuilder(out.shape)
    wanted = ex.widen(ex.cast(loop.read(elements), dtype))

    def entry(position: Expr) -> Expr:
        return ex.widen(loop.load(table, position))

    is_found = ex.eq(entry(lower_bound(loop, wanted, tests.elements, entry)), wanted)
    loop.write(out, ~is_found if invert else is_found)
    loop.solve()
    return out
