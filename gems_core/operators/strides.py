"""The strides that stock PyTorch gives a result, where they are not simply contiguous."""

from __future__ import annotations

from collections.abc import Sequence

from gems_core.plugin import Operand
from gems_core.problems.layout import Shape, contiguous_strides


def dense_like(shape: Shape, *inputs: Shape) -> Shape:
    """Dense strides in the axis order of `inputs`, where earlier inputs decide first.

    This is TensorIterator's rule. A stride of zero has no say, so the order is only partial and
    the result depends on the sort being an insertion sort from the last axis.
    """

    def belongs_outside(first: int, second: int) -> bool | None:
        for strides in inputs:
            if not strides[first] or not strides[second]:
                continue
            if strides[first] != strides[second]:
                return strides[first] > strides[second]
            if shape[first] > shape[second]:
                return True
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = belongs_outside(order[other], order[moving])
            if verdict:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict is not None:
                break
    return _dense_in_order(shape, order)


def preserved(source: Operand) -> Shape:
    """The strides of ``empty_like(source)``."""
    if source.span == source.elements * source.dtype.itemsize and not source.overlaps_itself():
        return source.strides
    return dense_like(source.shape, source.strides)


def concatenated(source: Operand, axis: int, cut: int) -> Shape:
    """The strides that ``cat`` gives the two parts of `source` cut at `cut` along `axis`."""
    lengths = (cut, source.shape[axis] - cut)
    parts = [(*source.shape[:axis], length, *source.shape[axis + 1 :]) for length in lengths]
    if source.rank in (4, 5) and all(_looks_channels_last(part, source.strides) for part in parts):
        return _dense_in_order(source.shape, _channels_last_order(source.rank))
    return contiguous_strides(source.shape)


def _channels_last_order(rank: int) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0]


def _looks_channels_last(shape: Shape, strides: Shape) -> bool:
    if not strides[1] or not all(shape):
        return False
    least = 0
    for axis in _channels_last_order(len(shape)):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _dense_in_order(shape: Shape, innermost_first: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in innermost_first:
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)
