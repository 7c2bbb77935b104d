"""Whether a result is right. Expected values are computed with gems disabled."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from gems_core.backends.target import resolve
from gems_core.bench.calls import BenchCall
from gems_core.checking.comparison import difference, unequal
from gems_core.checking.judge import Change, Judge, Results
from gems_core.checking.randomness import random_fault
from gems_core.checking.reference import last_problem, lowering_of, results_of
from gems_core.direct.intercept import capture
from gems_core.errors import GemsError
from gems_core.planning.calls import Call
from gems_core.planning.stock import unobserved

Outcome = Mapping[str, Tensor]

POISON = 0xA5
# A whole step may differ from stock's by this share of its size, plus this many times what a nudge changes.
_BASE_TOLERANCE = 0.05
_NUDGE_FACTOR = 2


class WrongResult(GemsError):
    """A result differs from the expected one by more than rounding explains."""


def failure_text(error: Exception) -> str:
    """The one line that a report keeps of an error."""
    kind = "wrong result" if isinstance(error, WrongResult) else type(error).__name__
    return f"{kind}: {' '.join(str(error).split()):.400}"


class Oracle:
    """Checks a call's results: their values with the `Judge`, and their strides against stock's."""

    def __init__(self, call: BenchCall, reached: Call | None = None) -> None:
        """`reached` is the operator's call that `call` makes; by default its first."""
        self._call = call
        self._reset()
        problem, tolerance = None, call.tolerance
        if tolerance is None:
            reached = reached or capture(call.fn, call.args, {})
            problem, tolerance = last_problem(lowering_of(reached)), reached.overload.operator.tolerance
        self._stock = results_of(call.snapshot(call.run()))
        judge = partial(Judge, partial(_on_stock, call, self._stock), problem=problem, tolerance=tolerance)
        self._judges = {strict: judge(strict=strict) for strict in (True, False)}

    def _reset(self) -> None:
        self._call.reset()
        if self._call.is_random:
            torch.manual_seed(0)

    def prepare(self) -> None:
        """Restore the inputs, and poison the memory that the next output is likely to get.

        The allocator would otherwise hand a kernel that writes nothing an earlier right answer.
        """
        with unobserved():
            self._reset()
            _poisoned = [x.new_full((x.nbytes,), POISON, dtype=torch.uint8) for x in self._stock.values()]

    def check(self, returned: object, *, strict: bool = True) -> None:
        """Raise `WrongResult` unless the result is right.

        Without `strict`, other strides pass, as does an error of the order of stock's own, which
        is large for 16-bit sums, and so do other random numbers of the same distribution.
        """
        results = results_of(returned)
        with unobserved():
            if self._call.is_random:
                fault = random_fault(self._stock, results, strict and _has_stock_stream(self._stock))
            else:
                fault = self._judges[strict].fault(results)
        if fault:
            raise WrongResult(fault)
        # A result in place is the caller's own tensor, and a copy of it may have other strides.
        if not strict or self._call.initial is not None:
            return
        for label, stock in self._stock.items():
            if _layout(results[label]) != _layout(stock):
                raise WrongResult(f"strides are {results[label].stride()}, not {stock.stride()}")


def _has_stock_stream(results: Results) -> bool:
    device = next(iter(results.values())).device
    target = None if device.type == "cpu" else resolve("auto", simulate=False)
    return bool(target and target.hardware(device.index or 0).stock_philox_threads)


def _on_stock(call: BenchCall, unchanged: Results, change: Change | None) -> Results:
    if change is None:
        return unchanged
    args = call.args if call.initial is None else (call.initial.clone(), *call.args[1:])
    return results_of(call.fn(*(change.tensor(x, position == 0) for position, x in enumerate(args))))


def check_step(outcome: Outcome, expected: Outcome, nudged: Outcome | None = None) -> float:
    """Compare two `Step.outcome()`s; return the largest relative difference of any one tensor.

    Some gradients are zero but for rounding (an attention key's bias), so none is held to a
    smaller scale than the median gradient's. A deep model in 16 bits can magnify a rounding many times.
    `nudged` shows how much: it is stock's outcome with its weights moved by one rounding.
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
        deviation = _distance(outcome[name], reference) / scale
        if nudged:
            allowed = _BASE_TOLERANCE + _NUDGE_FACTOR * _distance(nudged[name], reference) / scale
        else:
            allowed = 0.1 if reference.element_size() == 2 else 1e-3
        if not deviation <= allowed:
            raise WrongResult(f"the {name} differs from stock's by {deviation:.3g} of its size")
        worst = max(worst, deviation)
    return worst


def _distance(x: Tensor, y: Tensor) -> float:
    return float((x.double() - y).norm())


def _layout(x: Tensor) -> list[int]:
    return [stride for extent, stride in zip(x.shape, x.stride(), strict=True) if extent > 1]


def _require_same_type(name: str, actual: Tensor, expected: Tensor) -> None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise WrongResult(
            f"the {name} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        )


def _require_equal(name: str, actual: Tensor, expected: Tensor) -> None:
    if wrong := difference(unequal(expected, actual), expected, actual):
        raise WrongResult(f"{wrong}, in the {name}")
