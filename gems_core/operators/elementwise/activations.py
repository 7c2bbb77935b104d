"""The activations that are made of exponentials, and their gradients."""

from __future__ import annotations

import math

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.operators.elementwise.conventions import without_nan
from gems_core.operators.registry import INEXACT, pointwise
from gems_core.plugin import PointwiseBuilder, Promotion, require

aten = torch.ops.aten

_EPS = {"eps": (None, 0.125, 1e-3)}


@pointwise(aten.sigmoid, promotion=Promotion.INT_TO_FLOAT, tolerance=INEXACT)
def sigmoid(x: Expr, *, loop: PointwiseBuilder) -> Expr:
    return loop.divide(1, 1 + loop.exp(-x))


@pointwise(aten.sigmoid_backward, tolerance=INEXACT)
def sigmoid_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y) * y


@pointwise(aten.tanh_backward, tolerance=INEXACT)
def tanh_backward(grad: Expr, y: Expr) -> Expr:
    return grad * ex.fma(-y, y, 1)


@pointwise(aten.silu, promotion=Promotion.SAME_DTYPE, tolerance=INEXACT)
def silu(x: Expr, *, loop: PointwiseBuilder) -> Expr:
    return loop.divide(x, 1 + loop.exp(-x))


@pointwise(aten.silu_backward.default, decomposes=True, tolerance=INEXACT)
def silu_backward(grad: Expr, x: Expr, *, loop: PointwiseBuilder) -> Expr:
    gate = sigmoid.formula(x, loop=loop)
    return grad * gate * ex.fma(x, 1 - gate, 1)


@pointwise(aten.mish, promotion=Promotion.SAME_DTYPE, tolerance=INEXACT)
def mish(x: Expr) -> Expr:
    return x * ex.tanh(ex.log1p(ex.exp(x)))


@pointwise(aten.mish_backward.default, decomposes=True, promotion=Promotion.SAME_DTYPE, tolerance=INEXACT)
def mish_backward(grad: Expr, x: Expr, *, loop: PointwiseBuilder) -> Expr:
    gate = ex.tanh(ex.log1p(ex.exp(x)))
    return grad * ex.fma(x * sigmoid.formula(x, loop=loop), ex.fma(-gate, gate, 1), gate)


@pointwise(aten.softplus, promotion=Promotion.SAME_DTYPE, tolerance=INEXACT)
def softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return ex.where(x * beta > threshold, x, ex.log1p(ex.exp(x * beta)) / beta)


@pointwise(aten.softplus_backward, tolerance=INEXACT)
def softplus_backward(grad: Expr, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    grown = ex.exp(x * beta)
    return ex.where(x * beta > threshold, grad, grad * grown / (grown + 1))


@pointwise(aten.elu, promotion=Promotion.SAME_DTYPE, tolerance=INEXACT)
def elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return ex.where(x > 0, x * scale, ex.expm1(x * input_scale) * (alpha * scale))


@pointwise(aten.elu_backward, tolerance=INEXACT, examples={"self_or_result": without_nan})
def elu_backward(
    grad: Expr,
    alpha: Expr,
    scale: Expr,
    input_scale: Expr,
    is_result: bool,
    x: Expr,
    *,
    loop: PointwiseBuilder,
) -> Expr:
    require(not is_result or loop.number(alpha) >= 0, "a negative alpha needs the input, not the result")
    inner, depth = grad * input_scale, alpha * scale
    below = inner * (x + depth) if is_result else inner * depth * ex.exp(x * input_scale)
    return ex.where(x <= 0, below, grad * scale)


def _logit_bounds(eps: Expr | None, loop: PointwiseBuilder) -> tuple[Expr, Expr] | None:
    if eps is None or loop.number(eps) < 0:
        return None
    require(loop.number(eps) <= 0.5, "eps is over a half")
    if loop.device_type == "cpu":
        return loop.rounded(eps), loop.rounded(1 - loop.rounded(eps))
    return eps, 1 - eps


@pointwise(aten.logit, promotion=Promotion.INT_TO_FLOAT, tolerance=INEXACT, examples=_EPS)
def logit(x: Expr, eps: Expr | None, *, loop: PointwiseBuilder) -> Expr:
    if bounds := _logit_bounds(eps, loop):
        x = ex.minimum(ex.maximum(x, bounds[0]), bounds[1])
    return ex.log(x / (1 - x))


@pointwise(aten.logit_backward, tolerance=INEXACT, examples={**_EPS, "self": without_nan})
def logit_backward(grad: Expr, x: Expr, eps: Expr | None, *, loop: PointwiseBuilder) -> Expr:
    bounds = _logit_bounds(eps, loop)
    low, high = bounds or (0, 1)
    return ex.where((x < low) | (x > high), 0 if bounds else math.nan, grad / (x * (1 - x)))
