"""Comparing a result with the expected one, element by element."""

from __future__ import annotations

import torch
from torch import Tensor

# For values that were combined in another order: one rounding of a 16-bit result, a few of a wider one.
_TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 2e-5, torch.float64: 1e-12}


def comparable(values: Tensor) -> Tensor:
    """`values` in a dtype that every comparison takes. Complex numbers gain a last axis of two."""
    if values.is_complex():
        return torch.view_as_real(values)
    # A true byte must be 1, and 8-bit floats have no arithmetic.
    return values.view(torch.uint8) if values.element_size() == 1 and values.dtype != torch.int8 else values


def unequal(expected: Tensor, actual: Tensor) -> Tensor:
    """Where two tensors of one dtype differ. The sign of zero counts, and any NaN equals any other."""
    expected, actual = comparable(expected), comparable(actual)
    if not actual.is_floating_point():
        return expected != actual
    same = (expected == actual) & (expected.signbit() == actual.signbit())
    return ~(same | (expected.isnan() & actual.isnan()))


def far_apart(expected: Tensor, actual: Tensor) -> Tensor:
    """Where two tensors of one dtype differ by more than rounding explains."""
    expected, actual = comparable(expected), comparable(actual)
    if not actual.is_floating_point():
        return expected != actual
    tolerance = _TOLERANCE[actual.dtype]
    return ~torch.isclose(actual.double(), expected.double(), tolerance, tolerance, equal_nan=True)


def widened(values: Tensor) -> Tensor:
    """A copy of floating-point or complex `values`, in the widest dtype of their kind."""
    return values.to(torch.complex128 if values.is_complex() else torch.float64, copy=True)


def magnitudes(values: Tensor) -> Tensor:
    """The size of each finite part of `values`, widened. Infinities and NaNs count as zero."""
    sizes = widened(values)
    comparable(sizes).nan_to_num_(0, 0, 0).abs_()
    return sizes


def accumulation_error(scale: Tensor, roundings: Tensor | int, accumulator: torch.dtype) -> Tensor:
    """The most that so many roundings move a total which never exceeds `scale`, in any order."""
    limits = torch.finfo(accumulator)
    # Devices flush subnormal terms to zero.
    return roundings * (limits.eps * scale + limits.tiny)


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
