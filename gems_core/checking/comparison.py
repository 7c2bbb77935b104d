"""Comparing a result with the expected one, element by element."""

from __future__ import annotations

import torch
from torch import Tensor

from gems_core.symbolic.instructions import WORDS


def is_inexact(values: Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def comparable(values: Tensor) -> Tensor:
    """`values` in a dtype that every comparison takes. Complex numbers gain a last axis of two."""
    if values.is_complex():
        return torch.view_as_real(values)
    # A true byte must be 1, and 8-bit floats have no arithmetic.
    return values.view(torch.uint8) if values.element_size() == 1 and values.dtype != torch.int8 else values


def same_bits(expected: Tensor, actual: Tensor) -> bool:
    """For two tensors of one dtype and shape. Unlike `unequal`, it needs no memory for a mask."""
    expected, actual = comparable(expected), comparable(actual)
    word = WORDS[actual.element_size()]
    return torch.equal(expected.view(word), actual.view(word))


def unequal(expected: Tensor, actual: Tensor) -> Tensor:
    """Where two tensors of one dtype differ. The sign of zero counts, and any NaN equals any other."""
    expected, actual = comparable(expected), comparable(actual)
    if not actual.is_floating_point():
        return expected != actual
    same = (expected == actual) & (expected.signbit() == actual.signbit())
    return ~(same | (expected.isnan() & actual.isnan()))


def beyond(exact: Tensor, actual: Tensor, error: Tensor | float) -> Tensor:
    """Where `actual` is not the rounding, to its own dtype, of any value within `error` of `exact`."""
    exact, actual = comparable(exact), comparable(actual)
    low, high = (exact - error).to(actual.dtype), (exact + error).to(actual.dtype)
    same = (exact == actual) | (exact.isnan() & actual.isnan())
    return ~(same | ((low <= actual) & (actual <= high)))


def difference(wrong: Tensor, expected: Tensor, actual: Tensor) -> str | None:
    """Words for a mask that one of the functions above gave; None if it is false everywhere."""
    count = int(wrong.count_nonzero())
    if not count:
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{count} of {wrong.numel()} values differ, first at {list(at)}: "
        f"expected {comparable(expected)[at].item()}, got {comparable(actual)[at].item()}"
    )
