"""Sums, extremes, variances and norms."""

from typing import Any

import torch

from gems_core.conformance.cases.tools import INF, case, filled, lit, ramp, small_integers


# An empty list of axes means all of them.
@case("sum/views_and_lists_of_axes", "mean")
def _(d: str) -> Any:
    x, spread = (
        small_integers(d, 5, 35, 22)[1:, ::2, 4:].permute(2, 0, 1),
        small_integers(d, 1, 31).expand(32, 31),
    )
    return x.sum(), x.sum([]), x.sum([], True), x.sum((2, 0)), x.sum(-2), spread.sum(), spread.mean(0)


# A 16-bit total would overflow in the first, and stop growing in the second.
@case("mean/totals_beyond_16_bits", "sum")
def _(d: str) -> Any:
    large, ones = filled(d, (2, 4101), 800, torch.float16), filled(d, (2048, 3), 1, torch.bfloat16)
    return large.mean(), large.mean(1), large.sum(1, dtype=torch.float32), ones.sum(0), ones.mean(0)


@case("sum/empty_axis", "mean", "linalg_vector_norm", "amax", "_softmax")
def _(d: str) -> Any:
    x = filled(d, (2, 0, 3), 1)
    return x.sum(), x.sum(1), x.int().sum(), x.mean(), x.mean(1), x.norm(dim=1), x.amax(2), x.softmax(1)


# Stock warns of these, so it may keep them.
@case("var/too_few_terms", served_by="either")
def _(d: str) -> Any:
    return filled(d, (2, 0, 3), 1).var(1), ramp(d, 4, 1).var(1)


@case("amax/empty_axis")
def _(d: str) -> Any:
    return filled(d, (2, 0), 1).amax(1)


# The equal values are in different tiles, and none is above zero.
@case("argmax/first_of_equals", "argmin", "max")
def _(d: str) -> Any:
    rows = [[-7.0] * 5003, [-7.0] * 5003, [-INF] * 5003]
    rows[0][2050] = rows[0][2051] = rows[0][-1] = -2.0
    rows[1][2] = rows[1][4200] = -3.0
    x = lit(d, rows)
    return (
        x.argmax(),
        x.argmax(0),
        x.argmax(1),
        x.argmin(1),
        x.t().argmax(),
        *x.max(1),
        x[:2].long().argmax(1),
    )


# Subtracting the squared mean from the mean square leaves nothing. bfloat16 forgives any sound method.
@case("var/large_mean", "std")
def _(d: str) -> Any:
    x = small_integers(d, 4, 1033) + 8192
    spreads = x.var(), x.var(1), x.t().var(0, correction=25), x.std(1, correction=0)
    return *(spread.bfloat16() for spread in spreads), x[:, :1].var(1, correction=0)


# Their sum overflows, and so does the square of one rounding of their mean.
@case("var_mean/huge_equal_values")
def _(d: str) -> Any:
    values = lit(d, [[1.2345e26], [-7.7e30], [3e38], [torch.finfo(torch.float32).min]])
    short, long = values.repeat(1, 197), values.repeat(1, 5003)
    return *torch.var_mean(short, 1), *torch.var_mean(long, 1), *torch.var_mean(short.t().contiguous(), 0)


# A lane past the end of a row, taken for a zero, would decide each negative order.
@case("linalg_vector_norm/every_kind_of_order")
def _(d: str) -> Any:
    x = lit(d, [[4.0, -1.0, 2.0, -8.0, 2.0], [-2.0, 0.0, 0.25, 1.0, 2.0]])
    orders = (INF, 3, 2, 1, 0, -1, -2, -INF)
    return [torch.linalg.vector_norm(rows, order, -1) for rows in (x, x[0]) for order in orders]
