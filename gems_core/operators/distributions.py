"""Filling a tensor with random numbers. ``rand``, ``randn`` and their like are built from these."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gems_core import expression as ex
from gems_core.expression import Expr, philox
from gems_core.expression.philox import Block
from gems_core.operators import sampling
from gems_core.operators.registry import operator
from gems_core.plugin import Draw, Map, MapBuilder, Operand, is_contiguous, output, prefer_stock, require
from gems_core.plugin.lowering import check_values, current
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import require_float
from gems_core.plugin.strides import preserved

aten = torch.ops.aten
_FROM_53_BITS = "float64 takes two words for each number"
_BELOW_ONE = torch.finfo(torch.float32).eps / 2
# ATen asks for 10 words here, which its generator rounds up to whole blocks.
_BLOCKS_FOR_A_TENSOR_OF_PROBABILITIES = 3
_BAD_PROBABILITY = "a probability is not between 0 and 1"


def _fill(
    target: Operand,
    formula: Callable[[MapBuilder, Expr], Expr],
    values: Callable[[Block], Block] = sampling.uniforms,
) -> Operand:
    require(target.dtype != torch.float64, _FROM_53_BITS)
    out = output(target.shape, target.dtype)
    if sampling.follows_stock():
        require(out.span < 2**31, "stock PyTorch splits so large a tensor, and draws for each part")

    def write(loop: MapBuilder, value: Expr, part: Operand) -> None:
        loop.write(part, formula(loop, value))

    sampling.sample([out], preserved(out), write, values)
    return out


def _drawing(*parameters: tuple[float, ...]) -> Callable[[Draw], Arguments]:
    return lambda d: ((d.lay_out(d.values(d.shape), written=True), *d.plan.choice(parameters)), {})


@operator(aten.uniform_.default, Map, draw=_drawing((0.0, 1.0), (-0.3, 0.3), (2.0, 7.5)), family="random")
def uniform_(target: Operand, low: float, high: float, *, generator: None) -> Operand:
    require_float(target.dtype)
    largest = torch.finfo(target.dtype).max
    require(-largest <= low <= high <= largest and high - low <= largest, "the range does not fit the dtype")

    def formula(loop: MapBuilder, unit: Expr) -> Expr:
        def rounded(value: Expr) -> Expr:
            return ex.widen(ex.cast(value, target.dtype))

        start, end = (rounded(loop.scalar(bound, torch.float32)) for bound in (low, high))
        value = rounded(ex.fma(unit, rounded(end - start), start))
        # The range holds its start and not its end.
        return ex.where(ex.eq(value, end), start, value)

    return _fill(target, formula)


def _normals(block: Block) -> Block:
    return (*philox.normal_pair(*block[:2]), *philox.normal_pair(*block[2:]))


@operator(aten.normal_.default, Map, draw=_drawing((0.0, 1.0), (0.0, 0.02), (-3.0, 2.5)), family="random")
def normal_(target: Operand, mean: float, std: float, *, generator: None) -> Operand:
    require_float(target.dtype)
    require(std >= 0, "the deviation is negative")

    def formula(loop: MapBuilder, normal: Expr) -> Expr:
        return ex.fma(normal, loop.scalar(std, torch.float32), loop.scalar(mean, torch.float32))

    return _fill(target, formula, _normals)


def log_of_uniform(unit: Expr) -> Expr:
    """The logarithm, kept from zero as in ATen, since ``multinomial`` divides by it."""
    return ex.where(unit >= 1 - _BELOW_ONE, -_BELOW_ONE, ex.fast_log(unit))


@operator(aten.exponential_.default, Map, draw=_drawing((1.0,), (0.3,), (7.0,)), family="random")
def exponential_(target: Operand, rate: float, *, generator: None) -> Operand:
    require_float(target.dtype)
    require(rate > 0, "the rate is not positive")

    def formula(loop: MapBuilder, unit: Expr) -> Expr:
        return -1.0 / loop.scalar(rate, torch.float32) * log_of_uniform(unit)

    return _fill(target, formula)


def _draw_bernoulli(d: Draw) -> Arguments:
    (target, p), _ = _drawing((0.5,), (0.1,), (0.9,))(d)
    if d.chance(0.3):
        p = d.lay_out(torch.rand(d.shape[d.chance(0.3) :], generator=d.data))
    return (target, p), {}


@operator((aten.bernoulli_.float, aten.bernoulli_.Tensor), Map, draw=_draw_bernoulli, family="random")
def bernoulli_(target: Operand, p: Operand | float, *, generator: None) -> Operand:
    if isinstance(p, Operand):
        return _bernoulli_of_each(output(target.shape, target.dtype), p)
    require(0 <= p <= 1, _BAD_PROBABILITY)
    return _fill(target, lambda loop, unit: unit < loop.scalar(p, torch.float32))


def _are_probabilities(p: torch.Tensor) -> torch.Tensor:
    return (p >= 0) & (p <= 1)


def _bernoulli_of_each(out: Operand, p: Operand) -> Operand:
    """Here a thread draws one block, for four neighbours."""
    require_float(p.dtype)
    require(out.dtype != torch.float64, _FROM_53_BITS)
    require(out.elements < 2**32, "there are more elements than subsequences")
    if sampling.follows_stock():
        require(is_contiguous(out.shape, out.strides), "stock PyTorch orders the axes by both operands")
    loop = MapBuilder(out.shape)
    chance, index = ex.cast(loop.read(p), torch.float32), loop.coordinate(preserved(out))
    if not out.elements:
        return out
    sampling.reserve(_BLOCKS_FOR_A_TENSOR_OF_PROBABILITIES)
    prefer_stock(sampling.BLOCK_FOR_EACH)
    if sampling.follows_stock() and "debug" in current.get().hardware.assert_options():
        chance = loop.checked(chance, (chance >= 0) & (chance <= 1), _BAD_PROBABILITY)
    else:
        check_values(p, _are_probabilities, _BAD_PROBABILITY)
    block = philox.block_of(sampling.random_state(loop), index >> 2, ex.constant(0, torch.int32))
    loop.write(out, philox.uniform(philox.chosen(block, index)) <= chance)
    loop.solve()
    return out
