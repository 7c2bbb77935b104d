"""How far a right result of a Reduce may lie from stock's, given that the order of its terms is free."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from gems_core.expression.combiners import Combiner, Product, Sum
from gems_core.expression.nodes import Expr, walk
from gems_core.problems.leeway import Edit, Leeway, finite_sizes


def _large_factors(factors: Tensor) -> Tensor:
    return finite_sizes(factors).clamp(min=1)


def _inverted_small_factors(factors: Tensor) -> Tensor:
    sizes = finite_sizes(factors)
    return sizes.where(sizes > 0, 1).reciprocal().clamp(min=1)


_WORST_ORDERS: dict[Combiner, tuple[Edit, ...]] = {
    Sum(): (finite_sizes,),
    Product(): (_large_factors, _inverted_small_factors),
}


def reduce_leeway(combiners: Iterable[Combiner], stored: Iterable[Expr], is_plain: bool) -> Leeway:
    """`stored` are the rows' outputs. A Reduce `is_plain` if it has one input and no other output."""
    leeway = Leeway()
    leeway.either_zero = leeway.cancels = True
    leeway.takes_a_root = any(value.op == "sqrt" for value in walk(stored, lambda value: value.op != "cast"))
    leeway.worst_orders = tuple(
        edit for each in combiners if is_plain for edit in _WORST_ORDERS.get(each, ())
    )
    return leeway
