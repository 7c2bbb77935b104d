"""The ways in which a reduction joins its terms. Each is a formula, so a chip's primitives apply to it.

A term is a tuple of values, and so is a total. Totals are terms again, which lets a row be split into parts.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gems_core.expression import primitives as ex
from gems_core.expression.nodes import Expr, constant, is_constant, mantissa_bits, walk

Values = tuple[Expr, ...]
Masked = Callable[[Expr, Expr], Expr]
"""Gives its first argument in a tile's live lanes, and its second in the others."""


class Combiner:
    def identity(self, like: Sequence[Expr]) -> Values:
        """The term that changes no total."""
        raise NotImplementedError

    def merge(self, first: Values, second: Values) -> Values:
        """Two terms as one, lane by lane."""
        raise NotImplementedError

    def fold(self, term: Values, masked: Masked, axis: int) -> Values:
        """The total along one axis of a tile, which keeps that axis with a size of one."""
        raise NotImplementedError

    def start(self, like: Sequence[Expr]) -> Values:
        """What each lane of a loop holds at first."""
        return self.identity(like)

    def accumulate(self, state: Values, term: Values, masked: Masked) -> Values:
        return self.merge(state, tuple(map(masked, term, self.identity(term))))

    def settle(self, state: Values) -> Values:
        """What a lane holds after the loop, as a term."""
        return state


def _fold(how: str, x: Expr, axis: int) -> Expr:
    return Expr(f"fold_{how}", x.dtype, [x], axis)


def count_of_lanes(dtype: torch.dtype, masked: Masked, axis: int) -> Expr:
    """The live lanes along `axis`, as `Moments.fold` counts single terms."""
    return _fold("sum", masked(constant(1, dtype), constant(0, dtype)), axis)


_JOINS: dict[str, Callable[..., Expr]] = {
    "fold_sum": operator.add,
    "fold_prod": operator.mul,
    "fold_max": ex.maximum,
    "fold_min": ex.minimum,
}


def over_tiles(totals: Values, tile: Values, copies: Sequence[Values]) -> Values:
    """`totals`, which fold one `tile`, over all its `copies`. These join lane by lane before each fold."""
    new: dict[Expr, list[Expr]] = {value: [copy[n] for copy in copies] for n, value in enumerate(tile)}
    for value in walk(totals):
        if value.op in _JOINS:
            joined = functools.reduce(_JOINS[value.op], new[value.args[0]])
            new[value] = [Expr(value.op, value.dtype, [joined], value.detail)] * len(copies)
        elif value not in new:
            args = [[new[arg][n] for arg in value.args] for n in range(len(copies))]
            new[value] = [Expr(value.op, value.dtype, each, value.detail) for each in args]
    return tuple(new[total][0] for total in totals)


def _extreme(dtype: torch.dtype, largest: bool) -> Expr:
    if dtype.is_floating_point:
        return constant(math.inf if largest else -math.inf, dtype)
    return constant(torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min, dtype)


@dataclass(frozen=True)
class Sum(Combiner):
    """Compensated: a lane keeps what its roundings lost, so the error does not grow with a row's length."""

    def identity(self, like: Sequence[Expr]) -> Values:
        return (constant(0, like[0].dtype),)

    def merge(self, first: Values, second: Values) -> Values:
        return (first[0] + second[0],)

    def fold(self, term: Values, masked: Masked, axis: int) -> Values:
        return (_fold("sum", masked(term[0], *self.identity(term)), axis),)

    def start(self, like: Sequence[Expr]) -> Values:
        return self.identity(like) * (2 if like[0].dtype.is_floating_point else 1)

    def accumulate(self, state: Values, term: Values, masked: Masked) -> Values:
        value = masked(term[0], *self.identity(term))
        total = state[0] + value
        return (total, *(lost + ((state[0] - total) + value) for lost in state[1:]))

    def settle(self, state: Values) -> Values:
        total, *lost = state
        return (ex.where(ex.isnan(lost[0]) | ex.isinf(lost[0]), total, total + lost[0]),) if lost else state


@dataclass(frozen=True)
class Product(Combiner):
    def identity(self, like: Sequence[Expr]) -> Values:
        return (constant(1, like[0].dtype),)

    def merge(self, first: Values, second: Values) -> Values:
        return (first[0] * second[0],)

    def fold(self, term: Values, masked: Masked, axis: int) -> Values:
        return (_fold("prod", masked(term[0], *self.identity(term)), axis),)


@dataclass(frozen=True)
class Extreme(Combiner):
    """NaN wins."""

    largest: bool

    def identity(self, like: Sequence[Expr]) -> Values:
        return (_extreme(like[0].dtype, not self.largest),)

    def merge(self, first: Values, second: Values) -> Values:
        return ((ex.maximum if self.largest else ex.minimum)(first[0], second[0]),)

    def fold(self, term: Values, masked: Masked, axis: int) -> Values:
        return (_fold("max" if self.largest else "min", masked(term[0], *self.identity(term)), axis),)


@dataclass(frozen=True)
class FirstExtreme(Combiner):
    """A value and its position, as for ``argmax``. NaN wins, and among equals the least position."""

    largest: bool

    def identity(self, like: Sequence[Expr]) -> Values:
        return _extreme(like[0].dtype, not self.largest), _extreme(like[1].dtype, largest=True)

    def merge(self, first: Values, second: Values) -> Values:
        (best, place), (value, position) = first, second
        wins, ties = value > best if self.largest else value < best, ex.eq(value, best)
        if value.dtype.is_floating_point:
            wins, ties = wins | (ex.isnan(value) & ~ex.isnan(best)), ties | (ex.isnan(value) & ex.isnan(best))
        wins |= ties & (position < place)
        return ex.where(wins, value, best), ex.where(wins, position, place)

    def fold(self, term: Values, masked: Masked, axis: int) -> Values:
        (value, position), nowhere = term, self.identity(term)[1]
        (best,) = Extreme(self.largest).fold((value,), masked, axis)
        is_best = (
            ex.eq(value, best) | ex.isnan(value) if value.dtype.is_floating_point else ex.eq(value, best)
        )
        place = _fold("min", masked(ex.where(is_best, position, nowhere), nowhere), axis)
        if value.dtype.is_floating_point:
            # Zeros of either sign are equal, and the first one's is wanted.
            chosen = ex.where(ex.eq(position, place), value, self.identity(term)[0])
            (best,) = Extreme(self.largest).fold((chosen,), masked, axis)
        return best, place


def _power_of_two_below(x: Expr) -> Expr:
    return ex.bitcast(ex.as_bits(x) & -(2 ** mantissa_bits(x.dtype)), x.dtype)


def _scale_for_squaring(mean: Expr) -> tuple[Expr, Expr]:
    """A factor and its inverse: 1, unless the square of one rounding of `mean` could overflow."""
    _, exponent = math.frexp(torch.finfo(mean.dtype).max)
    is_huge, inverse = ex.abs(mean) > 2.0 ** (exponent // 2 - 4), 2.0 ** (exponent * 5 // 8)
    one = constant(1, mean.dtype)
    return ex.where(is_huge, 1 / inverse, one), ex.where(is_huge, inverse, one)


@dataclass(frozen=True)
class Moments(Combiner):
    """Welford's mean, sum of squared distances from it, and count. Nothing large is ever subtracted."""

    def identity(self, like: Sequence[Expr]) -> Values:
        return (constant(0, like[0].dtype),) * 3

    def merge(self, first: Values, second: Values) -> Values:
        (mean, squares, count), (other_mean, other_squares, other_count) = first, second
        distance, total = other_mean - mean, count + other_count
        # A count times its reciprocal need not be 1, and would move a mean that joins an empty term.
        step = distance * ex.where(count > 0, other_count * ex.fast_reciprocal(ex.maximum(total, 1)), 1)
        squares = squares if is_constant(other_squares, 0) else squares + other_squares
        return mean + step, ex.fma(step * count, distance, squares), total

    def fold(self, term: Values, masked: Masked, axis: int) -> Values:
        (mean, squares, count), zero = term, self.identity(term)[0]
        total = _fold("sum", masked(count, zero), axis)
        divisor = ex.maximum(total, 1)
        # Both factors are powers of two, which keep huge values in range and change no rounding.
        weight = _power_of_two_below(ex.fast_reciprocal(divisor * 2))
        weighted = _fold("sum", masked(mean * (count * weight), zero), axis)
        scale, inverse = _scale_for_squaring(weighted)
        guess = ex.fast_divide(weighted * scale, divisor * weight)
        distance = ex.fma(mean, scale, -guess)
        spread = distance * count * distance
        spread = spread if is_constant(squares, 0) else spread + squares * scale * scale
        # Without the guess's own error, a row of equal values has exactly their mean, and no variance.
        excess = _fold("sum", masked(distance * count, zero), axis)
        error = excess / divisor
        squares = ex.maximum(_fold("sum", masked(spread, zero), axis) - excess * error, 0)
        # Distances that are larger than the guess have lost its last bits, and would only spoil it.
        mean = ex.where(squares <= guess * guess * total, guess + error, guess)
        return mean * inverse, squares * inverse * inverse, total

    def start(self, like: Sequence[Expr]) -> Values:
        # Counted as an integer, it is seen to be the same for a whole vector, which needs one reciprocal.
        *moments, count = self.identity(like)
        return *moments, constant(0, torch.int32) if is_constant(like[2], 1) else count

    def accumulate(self, state: Values, term: Values, masked: Masked) -> Values:
        if not is_constant(term[2], 1):
            return super().accumulate(state, term, masked)
        mean, squares, count = state
        count += masked(constant(1, count.dtype), constant(0, count.dtype))
        distance = masked(term[0] - mean, self.identity(term)[0])
        step = distance * ex.fast_reciprocal(ex.cast(ex.maximum(count, 1), mean.dtype))
        return mean + step, ex.fma(distance, distance - step, squares), count

    def settle(self, state: Values) -> Values:
        mean, squares, count = state
        # A NaN's count changes nothing. But Triton 3.6 lays out a value that depends on no load in its own
        # way, and would then move a whole tile of `fold`'s weight through shared memory, from every thread.
        return mean, squares, ex.where(ex.isnan(mean), 1, ex.cast(count, mean.dtype))


@dataclass(frozen=True)
class SumOfExponentials(Combiner):
    """Online softmax's maximum and sum, which stand for ``sum * exp(maximum)``. A row of -inf sums to 0."""

    exp: Callable[..., Expr] = ex.exp

    def identity(self, like: Sequence[Expr]) -> Values:
        return _extreme(like[0].dtype, largest=False), constant(0, like[0].dtype)

    def merge(self, first: Values, second: Values) -> Values:
        (top, total), (other_top, other_total) = first, second
        # Equal infinities have no difference.
        scale = self.exp(ex.where(ex.eq(top, other_top), 0, -ex.abs(top - other_top)))
        leads = top >= other_top
        larger, smaller = ex.where(leads, total, other_total), ex.where(leads, other_total, total)
        return ex.maximum(top, other_top), ex.fma(smaller, scale, larger)

    def fold(self, term: Values, masked: Masked, axis: int) -> Values:
        (value, weight), (lowest, zero) = term, self.identity(term)
        top = _fold("max", masked(value, lowest), axis)
        total = _fold("sum", masked(self.exp(value - top) * weight, zero), axis)
        return top, ex.where(ex.eq(top, lowest), zero, total)
