"""How far a right result may lie from stock PyTorch's. A problem answers this through its `leeway`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Edit = Callable[[Tensor], Tensor]
Probe = Callable[[Edit, Edit], Tensor]
"""Stock's result in float64, after one edit to the call's first operand and another to its other floats.

Edits and the result see a complex number as its two parts, on a last axis."""


SUM_NUDGE = 1 / 41
"""The `ErrorBound.nudge` of a sum. It is no power of two, so that the shrunk terms get other low bits."""


@dataclass(frozen=True)
class ErrorBound:
    """For each element of a result, the error that no right method need exceed, however small stock's is."""

    scale: Tensor
    """The size that the element's roundings are relative to, such as the sum of its terms' sizes."""
    roundings: float
    slack: Tensor
    """An absolute error on top of those. Where it is infinite, any value is right."""
    terms: int
    """The most values that one element combines."""
    nudge: float
    """Operands shrunk by up to 16 times this fraction round differently, but are just as hard."""


class Leeway:
    """The answers for a problem that gives none: its result is held to the operator's tolerance alone."""

    accumulator: torch.dtype | None = None
    """The dtype that floats are combined in, if the order of combining them is free."""
    number_dtype: torch.dtype | None = None
    """The dtype that a Python number among the operands is rounded to before any arithmetic."""
    rounds = False
    """Chips may round it differently, so it has a tolerance even if its operator states none."""
    takes_a_root = False
    """A result is the root of a total, which underflows long before the result would."""
    decays = False
    """It follows an exponential tail, which stock may cancel to zero far sooner, even in float64."""
    cancels = False
    """Its terms may cancel, so it may also be off by what one rounding of each operand would change."""
    worst_orders: tuple[Edit, ...] = ()
    """Edits of the first operand that make a result infinite if some order of its terms leaves the
    accumulator's range. Any value is right there."""
    either_zero = False
    """The sign of a zero is free."""

    def error_bound(self, probe: Probe) -> ErrorBound:
        """Asked only if there is an `accumulator`."""
        raise NotImplementedError

    def is_possible_winner(self, operands: Mapping[str, Tensor], result: Tensor) -> Tensor | bool:
        """Where `result` holds one of several values that may each win. `operands` are by role."""
        return False

    def make_checkable(self, operands: Mapping[str, Tensor], values: Sequence[Tensor]) -> None:
        """Change random inputs so that only one result is right, and a wrong one is unlikely to equal it.

        `operands` are the call's own tensors by role. `values` are all of them but the first and the indices.
        """


class ProductLeeway(Leeway):
    """Of sums of products, which each chip adds up in an order of its own."""

    rounds = either_zero = cancels = True


def finite_sizes(values: Tensor) -> Tensor:
    """Their absolute values, with 0 for an infinity or a NaN."""
    return values.nan_to_num(0, 0, 0).abs()


def whole_storage(tensor: Tensor) -> Tensor:
    """The memory under `tensor` as a vector, which can be written even if `tensor` is broadcast."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def leeway_of(problem: object) -> Leeway:
    return getattr(problem, "leeway", None) or Leeway()
