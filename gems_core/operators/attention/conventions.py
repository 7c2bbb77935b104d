"""How the fused attentions are declared, and how they lay out their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gems_core.operators.attention import samples
from gems_core.operators.attention.reference import reference
from gems_core.operators.registry import operator
from gems_core.plugin import Attention, AttentionBackward, Operand, contiguous_strides, output
from gems_core.plugin.lowering import Allocation, current
from gems_core.plugin.schemas import schema_of
from gems_core.plugin.strides import preserved


def attention(
    function: Any, *, is_stock_on_cpu: bool = False, **fields: Any
) -> Callable[[Callable[..., Any]], Any]:
    problem = AttentionBackward if schema_of(function).name.endswith("backward") else Attention
    return operator(
        function,
        problem,
        family="attention",
        draw=samples.drawing(function),
        reference=None if is_stock_on_cpu else reference(function),
        tolerance=4,
        probe_dtypes=False,
        **fields,
    )


def by_token(shape: Sequence[int], dtype: torch.dtype) -> Operand:
    """A result in which the heads of one token are adjacent."""
    batch, token, head, *rest = contiguous_strides((shape[0], shape[2], shape[1], *shape[3:]))
    return output(shape, dtype, (batch, head, token, *rest))


def like(x: Operand, shape: Sequence[int] | None = None) -> Operand:
    """A result whose axes lie in memory in the order of those of `x`."""
    if shape is None or tuple(shape) == x.shape:
        return output(x.shape, x.dtype, preserved(x))
    order = sorted(range(x.rank), key=lambda axis: -x.strides[axis])
    strides = dict(zip(order, contiguous_strides([shape[axis] for axis in order]), strict=True))
    return output(shape, x.dtype, [strides[axis] for axis in range(x.rank)])


def zero_seed(dtype: torch.dtype = torch.int64, shape: tuple[int, ...] = ()) -> Operand:
    """Zeros in the place of a seed or an offset, which only dropout reads."""
    return current.get().allocate(Allocation(shape, contiguous_strides(shape), dtype, 0))
