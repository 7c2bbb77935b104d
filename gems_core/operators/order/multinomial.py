"""``multinomial``. As in ATen, it draws the categories with the largest ``p / q``, for exponential q."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators import sampling
from gems_core.operators.distributions import log_of_uniform
from gems_core.operators.order.scans import scan
from gems_core.operators.order.searching import lower_bound
from gems_core.operators.order.sorts import select_rows
from gems_core.operators.registry import operator
from gems_core.plugin import (
    Draw,
    MapBuilder,
    Operand,
    Reduce,
    ReduceBuilder,
    call_device,
    contiguous_strides,
    empty,
    output,
    require,
    with_forms,
)
from gems_core.plugin.lowering import check_values, current
from gems_core.plugin.operators import Arguments
from gems_core.plugin.strides import preserved

aten = torch.ops.aten

_MOST_CATEGORIES = 2**24
# The weight of a row's likeliest category, such that the row's sum fits in 63 bits.
_HEAVIEST = 2.0**38
_INVALID = "a probability is negative, infinite or NaN, or all those of a row are zero"


def _draw(d: Draw) -> Arguments:
    shape = (math.prod(d.shape[:-1]), max(d.shape[-1], 1)) if len(d.shape) > 1 else (max([1, *d.shape]),)
    p = torch.rand(shape, generator=d.data) + 0.01
    return (d.lay_out(p.to(d.dtype)), min(d.plan.choice((1, 1, 3)), shape[-1]), d.chance(0.3)), {}


@operator(with_forms(aten.multinomial.default), Reduce, draw=_draw, family="order")
def multinomial(p: Operand, samples: int, replacement: bool = False, *, generator: None = None) -> Operand:
    require(p.dtype in (torch.float32, torch.bfloat16, torch.float16), "it takes floats of up to 32 bits")
    require(p.rank in (1, 2) and 0 < p.shape[-1] <= _MOST_CATEGORIES, "there are no rows of categories")
    require(samples > 0 and (replacement or samples <= p.shape[-1]), "the number of samples is out of range")
    out = output((*p.shape[:-1], samples), torch.int64)
    if not out.elements:
        return out
    if call_device().type == "cpu" or "debug" not in current.get().hardware.assert_options():
        check_values(p, _are_distributions, _INVALID)
    if sampling.follows_stock():
        require(p.elements * p.dtype.itemsize < 2**31, "stock PyTorch draws for parts of so large a tensor")
        require(samples == 1 or not replacement, "stock PyTorch's numbers for this have not been matched")
    if samples == 1:
        _sample_one(out, p)
    elif replacement:
        _sample_with_replacement(out, p)
    else:
        _sample_without_replacement(out, p)
    return out


def _are_distributions(p: torch.Tensor) -> torch.Tensor:
    return (p >= 0) & (p < math.inf) & (p > 0).any(-1, keepdim=True)


def _checked(rows: ReduceBuilder, p: Operand, value: Callable[[Expr], Expr]) -> Expr:
    """The `value` of a row's largest probability, after a device assert that the row is a distribution."""
    chance = ex.widen(rows.read(p))
    top = rows.extreme(ex.where(chance >= 0, chance, math.inf), largest=True)
    return rows.checked(value(top), (top > 0) & (top < math.inf), _INVALID)


def _largest_of_valid_rows(p: Operand) -> Operand:
    rows, out = ReduceBuilder(p.shape, [p.rank - 1]), empty((*p.shape[:-1], 1), torch.float32)
    rows.write_row(out, _checked(rows, p, lambda top: top))
    rows.solve()
    return out


def _noise(p: Operand) -> Operand:
    """Exponential noise, in a pass of its own: one block of it serves four elements that lie far apart."""
    q = empty(p.shape, p.dtype, preserved(p))
    sampling.sample([q], q.strides, lambda loop, unit, part: loop.write(part, -log_of_uniform(unit)))
    return q


def _score(loop: MapBuilder, p: Operand, q: Operand) -> Expr:
    return ex.widen(ex.cast(ex.widen(loop.read(p)) / ex.widen(loop.read(q)), p.dtype))


def _sample_one(out: Operand, p: Operand) -> None:
    q, rows = _noise(p), ReduceBuilder(p.shape, [p.rank - 1])
    # Valid scores order as their bits do, once -0.0 has lost its sign.
    _, index = rows.first_extreme(ex.as_bits(_score(rows, p, q)) & (2**31 - 1), largest=True)
    rows.write_row(out, _checked(rows, p, lambda _: index))
    rows.solve()


def _sample_without_replacement(out: Operand, p: Operand) -> None:
    _largest_of_valid_rows(p)
    q, loop = _noise(p), MapBuilder(p.shape)
    loop.write(q, _score(loop, p, q))
    loop.solve()
    select_rows(empty(out.shape, p.dtype), out, q, p.rank - 1)


def _sample_with_replacement(out: Operand, p: Operand) -> None:
    """The weights are integers, whose running totals cannot rise at a category that has no chance."""
    length, top, loop = p.shape[-1], _largest_of_valid_rows(p), MapBuilder(p.shape)
    weights = loop.write(empty(p.shape, torch.int64), ex.widen(loop.read(p)) / loop.read(top) * _HEAVIEST)
    loop.solve()
    totals, units = scan(weights, weights, [p.rank - 1]), empty(out.shape, torch.float32)
    sampling.sample([units], contiguous_strides(out.shape), lambda each, unit, part: each.write(part, unit))
    loop = MapBuilder(out.shape)
    start = ex.cast(loop.coordinate((length, 0)[-p.rank :]), torch.int64)
    total = loop.read(totals.narrow(p.rank - 1, length - 1, 1))
    wanted = ex.cast(loop.read(units) * ex.cast(total, torch.float32), torch.int64)
    wanted = ex.minimum(ex.maximum(wanted, 1), total)
    loop.write(
        out,
        lower_bound(loop, wanted, length, lambda at: loop.load(totals, start + ex.cast(at, torch.int64))),
    )
    loop.solve()
