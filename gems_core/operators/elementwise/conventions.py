"""Rules that several of stock's pointwise kernels share, for strides, scalars and sample values."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gems_core.expression import Expr
from gems_core.plugin import Operand, PointwiseBuilder, require
from gems_core.plugin.lowering import current
from gems_core.plugin.promotion import Input
from gems_core.plugin.strides import elementwise_strides, preserved
from gems_core.problems.layout import Shape, contiguous_strides

SELF_AND_OTHER = ("self", "other")


def without_nan(values: torch.Tensor) -> torch.Tensor:
    """For `examples`, where the CPU's vector and scalar loops put a NaN on different sides of a bound."""
    return values.masked_fill(values.isnan(), 0)


def moderate(values: torch.Tensor) -> torch.Tensor:
    """For `examples`, where a huge value makes the CPU's own result wrong."""
    return values.clamp(-1e4, 1e4) if values.is_floating_point() else values


def operands_reversed(shape: Shape, operands: Sequence[Operand]) -> Shape:
    """The result's strides where stock gives TensorIterator the operands in reverse."""
    return elementwise_strides(shape, operands[::-1])


def like_first(shape: Shape, operands: Sequence[Operand]) -> Shape:
    """The result's strides where stock allocates it with ``empty_like``."""
    require(not current.get().destinations, "out= has another shape")
    require(operands[0].shape == shape, "the first operand is broadcast")
    return preserved(operands[0])


def contiguous(shape: Shape, operands: Sequence[Operand]) -> Shape:
    return contiguous_strides(shape)


def gradient_last(shape: Shape, operands: Sequence[Operand]) -> Shape:
    """The result's strides where stock gives TensorIterator the gradient after the other operands."""
    return elementwise_strides(shape, [*operands[1:], operands[0]])


def is_scalar(given: Input) -> bool:
    """Whether it has one value, however far that is broadcast."""
    axes = zip(given.shape, given.strides, strict=True) if isinstance(given, Operand) else ()
    return all(size == 1 or stride == 0 for size, stride in axes)


def second_factor(y: Expr, loop: PointwiseBuilder) -> Expr:
    """A factor or a divisor. Stock does not round a host's number to 16 bits, nor the CPU any one value."""
    if loop.device_type != "cpu" or loop.own_dtype(y) == loop.dtype:
        return y if loop.number(y) is None else loop.unrounded(y)
    return loop.unrounded(y) if is_scalar(loop.argument(y)) else y
