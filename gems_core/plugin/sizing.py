"""Arithmetic that most planners need."""

import torch

from gems_core.symbolic.instructions import WORDS


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-dividend // divisor)


def at_most(value: int, limit: int) -> int:
    """``min`` with no comparison, so that one template serves the sizes on both sides of `limit`."""
    return (value + limit - abs(value - limit)) // 2


def next_power_of_2(value: int) -> int:
    """The least power of two that is not below `value`."""
    return 1 << max(value - 1, 0).bit_length()


def word_dtype(width: int) -> torch.dtype:
    """The signed integer dtype of `width` bytes, in which elements move as bits."""
    return WORDS[width]
