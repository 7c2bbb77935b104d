"""Whether a result is right. Expected values are computed with gems disabled."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gems_core.bench.calls import BenchCall
from gems_core.checking.comparison import (
    accumulation_error,
    beyond,
    comparable,
    difference,
    magnitudes,
    unequal,
    widened,
)
from gems_core.errors import GemsError

# Roundings mostly cancel, so accumulating in float32, in any order, stays well within this many.
_ROUNDINGS = 64
_STOCK_ERROR_MARGIN = 4
POISON = 0xA5


class WrongResult(GemsError):
    """A result differs from the expected one by more than rounding explains."""


class Oracle:
    """What a call should return: stock's result, or the float64 one where it accumulates."""

    def __init__(self, call: BenchCall) -> None:
        self._call = call
        self._bound: Tensor | None = None
        call.reset()
        if call.accumulates:
            self._exact = self._on_copies(widened)
            scale = comparable(self._on_copies(magnitudes))
            one_more_rounding = torch.finfo(call.args[0].dtype).eps / 2 * comparable(self._exact).abs()
            self._bound = accumulation_error(scale, _ROUNDINGS, torch.float32) + one_more_rounding
        result = call.run()
        self._stock = result if call.initial is None else result.clone()

    def _on_copies(self, copy: Callable[[Tensor], Tensor]) -> Tensor:
        """The call's result, with `copy` of each operand that is floating-point or complex."""
        return self._call.fn(
            *(copy(x) if x.is_floating_point() or x.is_complex() else x for x in self._call.args)
        )

    def prepare(self) -> None:
        """Restore the inputs, and spoil the memory that the next output is likely to get.

        The allocator would otherwise hand a kernel that writes nothing an earlier right answer.
        """
        self._call.reset()
        torch.full((self._stock.nbytes,), POISON, dtype=torch.uint8, device=self._stock.device)

    def check(self, result: Tensor, *, strict: bool = True) -> None:
        """Raise `WrongResult` unless the result is right.

        Without `strict`, other strides pass, as does an error of the order of stock's own, which
        is large for 16-bit sums.
        """
        _require_same_type("result", result, self._stock)
        if strict and _layout(result) != _layout(self._stock):
            raise WrongResult(f"strides are {result.stride()}, not {self._stock.stride()}")
        if self._bound is None:
            _require_equal("result", result, self._stock)
            return
        wrong = difference(beyond(self._exact, result, self._bound), self._exact, result)
        if wrong and (strict or not self._error(result) <= _STOCK_ERROR_MARGIN * self._error(self._stock)):
            raise WrongResult(f"{wrong}, against float64")

    def _error(self, result: Tensor) -> Tensor:
        return (result - self._exact).norm()


def check_step(outcome: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """Compare two `Step.outcome()`s; return the largest relative difference of any one tensor.

    Some gradients are zero but for rounding (an attention key's bias), so none is held to a
    smaller scale than the median gradient's.
    """
    if outcome.keys() != expected.keys():
        raise WrongResult(f"only one run has the {min(outcome.keys() ^ expected.keys())}")
    norms = {name: float(x.double().norm()) for name, x in expected.items()}
    typical = statistics.median([norm for name, norm in norms.items() if name != "output"] or [0.0])
    worst = 0.0
    for name, reference in expected.items():
        _require_same_type(name, outcome[name], reference)
        if not reference.is_floating_point():
            _require_equal(name, outcome[name], reference)
            continue
        scale = max(norms[name], 0.0 if name == "output" else typical, math.ulp(0.0))
        deviation = float((outcome[name].double() - reference).norm()) / scale
        if not deviation <= (0.1 if reference.element_size() == 2 else 1e-3):
            raise WrongResult(f"the {name} differs from stock's by {deviation:.3g} of its size")
        worst = max(worst, deviation)
    return worst


def _layout(x: Tensor) -> list[int]:
    return [stride for extent, stride in zip(x.shape, x.stride(), strict=True) if extent > 1]


def _require_same_type(name: str, actual: Tensor, expected: Tensor) -> None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise WrongResult(
            f"the {name} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        )


def _require_equal(name: str, actual: Tensor, expected: Tensor) -> None:
    if torch.equal(comparable(actual), comparable(expected)):  # Needs no memory, unlike the mask.
        return
    if wrong := difference(unequal(expected, actual), expected, actual):
        raise WrongResult(f"{wrong}, in the {name}")
