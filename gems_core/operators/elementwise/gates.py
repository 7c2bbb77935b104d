"""The activations whose tensors do not all have one shape: GLU, and log-sigmoid with its buffer."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.operators.elementwise.activations import sigmoid
from gems_core.operators.registry import INEXACT, operator
from gems_core.plugin import Draw, Map, Operand, PointwiseBuilder, call_device, output, require, with_forms
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import FLOATS
from gems_core.plugin.strides import elementwise_strides, preserved
from gems_core.samples import drawn
from gems_core.samples.draw import resized

aten = torch.ops.aten

_FIELDS: dict[str, Any] = {"family": "pointwise", "tolerance": INEXACT}


def _builder(first: Operand, *others: Operand) -> PointwiseBuilder:
    require(first.dtype in FLOATS, "the operator does not take this dtype")
    require(all(x.dtype == first.dtype and x.shape == first.shape for x in others), "the operands differ")
    return PointwiseBuilder(first.shape, first.dtype)


def _halves(x: Operand, dim: int) -> tuple[Operand, Operand]:
    axis = x.axis(dim)
    require(x.rank and x.shape[axis] % 2 == 0, "the axis has no two halves")
    half = x.shape[axis] // 2
    return x.narrow(axis, 0, half), x.narrow(axis, half, half)


def _draw_glu(d: Draw) -> Arguments:
    d = dataclasses.replace(d, shape=d.shape or (1,))
    dim = d.dim()
    return (d.lay_out(d.values(resized(d.shape, dim, 2 * d.shape[dim]))), dim), {}


def _draw_glu_backward(d: Draw) -> Arguments:
    return (d.lay_out(d.values(d.shape or (1,))), *_draw_glu(d)[0]), {}


@operator(with_forms(aten.glu.default), Map, draw=_draw_glu, **_FIELDS)
def glu(x: Operand, dim: int) -> Operand:
    values, gates = _halves(x, dim)
    loop = _builder(values)
    out = output(loop.shape, x.dtype, elementwise_strides(loop.shape, (values, gates)))
    loop.write(out, loop.operand(values) * sigmoid.formula(loop.operand(gates), loop=loop))
    loop.solve()
    return out


@operator(with_forms(aten.glu_backward.default), Map, draw=_draw_glu_backward, **_FIELDS)
def glu_backward(grad: Operand, x: Operand, dim: int) -> Operand:
    values, gates = _halves(x, dim)
    loop, out = _builder(values, grad), output(x.shape, x.dtype)
    upstream, gate = loop.operand(grad), sigmoid.formula(loop.operand(gates), loop=loop)
    of_values, of_gates = _halves(out, dim)
    loop.write(of_values, gate * upstream)
    # Stock's order of the factors decides what underflows.
    first, second = (loop.operand(values), upstream)[:: 1 if loop.device_type == "cpu" else -1]
    loop.write(of_gates, (1 - gate) * gate * first * second)
    loop.solve()
    return out


def _draw_log_sigmoid(d: Draw) -> Arguments:
    return (drawn.tensor(d),), {}


def _draw_log_sigmoid_backward(d: Draw) -> Arguments:
    x = drawn.tensor(d)
    return (drawn.tensor(d), x, (-x.real.double().abs()).exp().to(x.dtype)), {}


@operator(aten.log_sigmoid_forward.default, Map, draw=_draw_log_sigmoid, **_FIELDS)
def log_sigmoid_forward(source: Operand) -> tuple[Operand, Operand]:
    loop = _builder(source)
    # The CPU keeps the exponential for the gradient, and CUDA nothing.
    require(loop.device_type in ("cpu", "cuda"), "what this device keeps in the buffer is not known")
    keeps = loop.device_type == "cpu"
    out = output(source.shape, source.dtype, None if keeps else preserved(source))
    buffer, x = output(source.shape if keeps else (0,), source.dtype), loop.operand(source)
    small = ex.exp(-ex.abs(x))
    loop.write(out, ex.minimum(x, 0) - ex.log1p(small))
    if keeps:
        loop.write(buffer, small)
    loop.solve()
    return out, buffer


@operator(aten.log_sigmoid_backward.default, Map, draw=_draw_log_sigmoid_backward, **_FIELDS)
def log_sigmoid_backward(grad: Operand, source: Operand, buffer: Operand) -> Operand:
    is_kept = call_device().type == "cpu"
    loop = _builder(grad, source, *[buffer] * is_kept)
    x, out = loop.operand(source), output(grad.shape, grad.dtype, preserved(grad))
    small = loop.operand(buffer) if is_kept else ex.exp(-ex.abs(x))
    share = small / (1 + small)
    loop.write(out, loop.operand(grad) * ex.where(x < 0, 1 - share, share))
    loop.solve()
    return out
