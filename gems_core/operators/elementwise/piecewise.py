"""The activations that are made of straight pieces, and their gradients."""

from __future__ import annotations

from typing import Any

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.elementwise.conventions import (
    gradient_last,
    like_first,
    operands_reversed,
    without_nan,
)
from gems_core.operators.registry import INEXACT, pointwise
from gems_core.plugin import PointwiseBuilder, Promotion, require
from gems_core.plugin.promotion import NUMBERS

aten = torch.ops.aten

_SIXTH_IN_FLOAT32 = 0.1666666716337204
"""Stock's gradient of hardsigmoid, even in float64."""
_NO_NAN: dict[str, Any] = {"self": without_nan}


def _bound(number: Expr, loop: PointwiseBuilder) -> Expr:
    """A threshold, which CUDA rounds to the dtype before it compares."""
    return loop.rounded(number) if loop.device_type == "cuda" else number


@pointwise(aten.relu, promotion=Promotion.SAME_DTYPE, dtypes=NUMBERS)
def relu(x: Expr) -> Expr:
    return ex.maximum(x, 0)


@pointwise(aten.threshold, dtypes=NUMBERS)
def threshold(x: Expr, bound: Expr, value: Expr, *, loop: PointwiseBuilder) -> Expr:
    return ex.where(x <= _bound(bound, loop), value, x)


@pointwise(aten.threshold_backward, dtypes=NUMBERS, strides=operands_reversed)
def threshold_backward(grad: Expr, x: Expr, bound: Expr, *, loop: PointwiseBuilder) -> Expr:
    return ex.where(x <= _bound(bound, loop), 0, grad)


@pointwise(aten.leaky_relu, promotion=Promotion.SAME_DTYPE)
def leaky_relu(x: Expr, slope: Expr) -> Expr:
    return ex.where(x > 0, x, x * slope)


@pointwise(aten.leaky_relu_backward, strides=operands_reversed)
def leaky_relu_backward(grad: Expr, x: Expr, slope: Expr, is_result: bool, *, loop: PointwiseBuilder) -> Expr:
    require(not is_result or loop.number(slope) >= 0, "a negative slope needs the input, not the result")
    return ex.where(x > 0, grad, grad * slope)


pointwise(aten._prelu_kernel, promotion=Promotion.SAME_DTYPE, strides=like_first)(leaky_relu.formula)


@pointwise(aten._prelu_kernel_backward, promotion=Promotion.SAME_DTYPE, strides=gradient_last)
def prelu_backward(grad: Expr, x: Expr, slope: Expr) -> tuple[Expr, Expr]:
    return ex.where(x > 0, grad, slope * grad), ex.where(x > 0, 0, x * grad)


@pointwise(aten.hardtanh_backward, examples=_NO_NAN | {"min_val": (-1, 0, -0.3), "max_val": (1, 6)})
def hardtanh_backward(grad: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    return ex.where((x <= low) | (x >= high), 0, grad)


def _sixth(loop: PointwiseBuilder) -> float:
    return _SIXTH_IN_FLOAT32 if loop.device_type == "cuda" else 1 / 6


def _relu6_of_three_more(x: Expr) -> Expr:
    return ex.minimum(ex.maximum(x + 3, 0), 6)


@pointwise(aten.hardsigmoid, promotion=Promotion.SAME_DTYPE, tolerance=INEXACT)
def hardsigmoid(x: Expr, *, loop: PointwiseBuilder) -> Expr:
    return _relu6_of_three_more(x) * _sixth(loop)


@pointwise(aten.hardsigmoid_backward, tolerance=INEXACT)
def hardsigmoid_backward(grad: Expr, x: Expr) -> Expr:
    return ex.where((x > -3) & (x < 3), grad * _SIXTH_IN_FLOAT32, 0)


@pointwise(aten.hardswish, promotion=Promotion.SAME_DTYPE, tolerance=INEXACT)
def hardswish(x: Expr, *, loop: PointwiseBuilder) -> Expr:
    return x * _relu6_of_three_more(x) * _sixth(loop)


@pointwise(aten.hardswish_backward, tolerance=INEXACT, examples=_NO_NAN)
def hardswish_backward(grad: Expr, x: Expr) -> Expr:
    return ex.where(x <= -3, 0, ex.where(x < 3, grad * (x / 3 + 0.5), grad))


def _is_shrunk_away(x: Expr, lambd: Expr, loop: PointwiseBuilder) -> Expr:
    return ex.abs(x) <= loop.rounded(lambd)


@pointwise(aten.hardshrink, promotion=Promotion.SAME_DTYPE)
def hardshrink(x: Expr, lambd: Expr, *, loop: PointwiseBuilder) -> Expr:
    return ex.where(_is_shrunk_away(x, lambd, loop), 0, x)


@pointwise(aten.softshrink, promotion=Promotion.SAME_DTYPE, tolerance=INEXACT)
def softshrink(x: Expr, lambd: Expr, *, loop: PointwiseBuilder) -> Expr:
    require(0 <= loop.number(lambd) <= torch.finfo(loop.dtype).max, "lambd is out of range")
    lambd = _bound(lambd, loop)
    return ex.where(ex.abs(x) <= lambd, 0, x - ex.copysign(lambd, x))


def _shrink_backward(grad: Expr, x: Expr, lambd: Expr, *, loop: PointwiseBuilder) -> Expr:
    return ex.where(_is_shrunk_away(x, lambd, loop), 0, grad)


pointwise(aten.hardshrink_backward, examples=_NO_NAN)(_shrink_backward)
pointwise(aten.softshrink_backward, examples=_NO_NAN)(_shrink_backward)
