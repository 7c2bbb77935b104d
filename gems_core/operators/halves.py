"""Elements of 16 bytes as two words, since kernels move at most 8 at a time."""

from __future__ import annotations

from collections.abc import Iterable

from gems_core.problems.layout import Axis

MAX_WIDTH = 8
TOO_WIDE = "the elements are wider than 8 bytes"
"""For the few forms that cannot take an element half by half."""


def split_elements(axes: Iterable[Axis], steps: tuple[int, ...]) -> list[Axis]:
    """Count each element as two halves on a new last axis.

    `steps` holds 1 for each operand that is split and 0 for an index, which is not.
    """
    doubled = [
        Axis(axis.size, tuple(s << step for s, step in zip(axis.strides, steps, strict=True)), axis.shift)
        for axis in axes
    ]
    return [*doubled, Axis(2, steps)]
