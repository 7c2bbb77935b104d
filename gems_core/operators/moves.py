"""What the operators that only move, cast or repeat values are made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from gems_core.expression import Expr
from gems_core.operators.copies import copy
from gems_core.operators.halves import MAX_WIDTH, TOO_WIDE
from gems_core.operators.memory_formats import has_strides
from gems_core.plugin import MapBuilder, Operand, bits_of, call_device, require, word_dtype
from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.operands import Number
from gems_core.plugin.strides import is_dense

COMMON_DTYPES = REAL_DTYPES | {torch.complex64, torch.complex128}
MOVABLE_DTYPES = COMMON_DTYPES | {
    *(torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}
RARE_DTYPE = "stock PyTorch may not take this dtype"


def retyped(operand: Operand, dtype: torch.dtype) -> Operand:
    """The same memory as another dtype of the same width."""
    return replace(operand, dtype=dtype, base=operand.base or operand)


def as_words(operand: Operand) -> Operand:
    """`operand` as integers, which keep a NaN's payload and need no float64. A bool stays one."""
    require(operand.dtype in MOVABLE_DTYPES, RARE_DTYPE)
    require(operand.dtype.itemsize <= MAX_WIDTH, TOO_WIDE)
    return operand if operand.dtype == torch.bool else retyped(operand, word_dtype(operand.dtype.itemsize))


def word_of(loop: MapBuilder, value: Number, out: Operand) -> Expr:
    """`value` as an element of ``as_words(out)``."""
    return loop.scalar(bits_of(value, out.dtype), as_words(out).dtype)


def fill(out: Operand, value: Number) -> Operand:
    loop = MapBuilder(out.shape)
    loop.write(as_words(out), word_of(loop, value, out))
    loop.solve()
    return out


def assign(out: Operand, source: Operand) -> Operand:
    """``out.copy_(source)``."""
    source = source.broadcast_to(out.shape)
    if source.dtype == out.dtype and (out.dtype != torch.bool or _is_memcpy(out, source)):
        require(out.dtype in MOVABLE_DTYPES, RARE_DTYPE)
        return copy(out, source)
    loop = MapBuilder(out.shape)
    loop.write(out, loop.read(source))
    loop.solve()
    return out


def _is_memcpy(out: Operand, source: Operand) -> bool:
    """Whether stock copies bools as bytes. Its other copies turn each true byte into 1."""
    return call_device().type != "cpu" and has_strides(source, out.strides) and is_dense(out)


def inner_steps(out: Operand, axis: int) -> list[int]:
    """Dense strides for `axis` and the axes that lie inside it in the memory of `out`, and 0 for the rest."""
    steps, step = [0] * out.rank, 1
    for other in sorted(range(out.rank), key=lambda other: out.strides[other]):
        steps[other] = step
        if other == axis:
            break
        step *= out.shape[other]
    return steps


def distance_from(loop: MapBuilder, out: Operand, axis: int) -> Callable[[int], Expr]:
    """For a position on `axis`, a coordinate that is negative exactly before it.

    It counts the inner axes too, so that they can still merge with `axis`.
    """
    steps = inner_steps(out, axis)
    return lambda position: loop.coordinate(steps, -position * steps[axis])


def load_placed(
    loop: MapBuilder, out: Operand, part: Operand, corner: dict[int, int], inside: Expr | None
) -> Expr:
    """The element of `part`, which lies in `out` from the `corner`'s position on each of these axes."""
    strides = list(part.strides)
    for axis in corner:
        if part.shape[axis] == 1:
            # Any stride would do. This one merges with the inner axes, or else marks the offset as uniform.
            step = inner_steps(out, axis)[axis]
            strides[axis] = step if step > 1 else 0
    start = -sum(position * strides[axis] for axis, position in corner.items())
    return loop.load(part, loop.coordinate(strides, start), inside)
