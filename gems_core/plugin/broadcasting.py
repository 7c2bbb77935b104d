"""The shape and the size that operands broadcast to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from gems_core.plugin.operands import Operand, require
from gems_core.problems.layout import Shape


def broadcast_shape(operands: Iterable[Operand]) -> Shape:
    """It declines the call if there is none."""
    shape: list[int] = []
    for operand in operands:
        shape = [1] * (operand.rank - len(shape)) + shape
        for axis, size in enumerate(operand.shape, len(shape) - operand.rank):
            if shape[axis] == 1:
                shape[axis] = size
            require(size == shape[axis] or size == 1, "shapes do not broadcast")
    return tuple(shape)


def broadcast_size(arguments: Mapping[str, Any]) -> int:
    """The elements that the tensors broadcast to, found with no branch on a size."""
    shapes = [x.shape for x in arguments.values() if isinstance(x, Operand) and x.rank]
    if len(shapes) < 2:
        return math.prod(shapes[0]) if shapes else 1
    # On each axis the sizes are equal or 1, so with 1 taken off they are equal or 0.
    last = [0] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(reversed(shape)):
            last[axis] |= size - 1
    return math.prod(position + 1 for position in last)
