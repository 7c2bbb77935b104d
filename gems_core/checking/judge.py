"""The one judge of results, for verification, the conformance kit, the benchmarks and the tuner.

A result is right if it has stock PyTorch's bits. Where the operator states a tolerance, or the problem
leaves the order of its arithmetic free, it need only be about as close to the float64 result as stock is.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gems_core.checking.comparison import beyond, comparable, difference, is_inexact, same_bits, unequal
from gems_core.problems.leeway import Edit, ErrorBound, leeway_of

DEFAULT_TOLERANCE = 4.0
"""For an operator that does not promise stock's bits, and states no factor of its own."""

# Stock's error on a few elements can be small by luck, so it is also measured on so many nudged operands.
_NUDGES = 16
# Where a decaying result is 0 even in float64, a true tail this small has been lost to cancellation.
_CANCELLED_IN_FLOAT64 = 2.0**-40
# Stock counts as making at least so many roundings. In float64 nothing is wider to measure its error by.
_LEAST_ROUNDINGS = {torch.float32: 2, torch.float64: 512}


@dataclass(frozen=True)
class Change:
    """What to do to a call's operands before stock PyTorch runs it."""

    dtype: torch.dtype
    """For floats, and for the parts of complex numbers."""
    first: Edit | None = None
    others: Edit | None = None
    number_dtype: torch.dtype | None = None
    """If given, a positional Python number is an operand too, and is rounded to this dtype first."""
    promotes_integers: bool = False
    """Integer operands become floats too, by way of the default dtype as in ``cosh``."""

    def tensor(self, values: Tensor, is_first: bool) -> Tensor:
        if not is_inexact(values):
            if not self.promotes_integers:
                return values
            values = values.to(torch.get_default_dtype())
        changed = values.detach().to(
            self.dtype.to_complex() if values.is_complex() else self.dtype, copy=True
        )
        if edit := self.first if is_first else self.others:
            comparable(changed).copy_(edit(comparable(changed)))
        return changed

    def numbers(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With `number` applied to each positional argument, and to ``dtype=``."""
        dtype = {"dtype": self.number(kwargs["dtype"])} if "dtype" in kwargs else {}
        return tuple(map(self.number, args)), {**kwargs, **dtype}

    def number(self, value: Any) -> Any:
        """A float dtype follows the operands'. An integer that rounding keeps, such as a dim, stays one."""
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return self.dtype
        if self.number_dtype is None or type(value) not in (int, float, complex):
            return value
        parts = torch.tensor([value.real, value.imag], dtype=torch.float64, device="cpu").to(
            self.number_dtype
        )
        if type(value) is int and parts[0].item() == value:
            return value
        real, imaginary = self.tensor(parts, is_first=False).tolist()
        return complex(real, imaginary) if type(value) is complex else real


Results = Mapping[str, Tensor]
"""By label: everything that a call returns or writes."""
Run = Callable[[Change | None], Results]
"""Runs the call on stock PyTorch, on new copies of its operands."""


class Judge:
    """Judges any number of results of one call. It runs stock PyTorch only as often as it must.

    `reference` gives the right values. `on_device` is stock on the device under test, if that is another.
    A `tolerance` of 0 asks for stock's bits, and any other is the factor by which the error against float64
    may exceed stock's own. Unless `strict`, 16-bit floats may be combined in 16 bits, as stock may do.
    """

    def __init__(
        self,
        reference: Run,
        on_device: Run | None = None,
        *,
        problem: object = None,
        tolerance: float = 0,
        strict: bool = True,
    ) -> None:
        self._reference, self._on_device = reference, on_device
        self._leeway, self._strict = leeway_of(problem), strict
        self._tolerance = tolerance or DEFAULT_TOLERANCE * self._leeway.rounds

    def fault(self, results: Results, operands: Mapping[str, Tensor] | None = None) -> str | None:
        """How `results` are wrong, or None. With the problem's `operands`, any winner of a race is right."""
        if self._on_device and not self._reference_fits(results):
            self._reference, self._on_device = self._on_device, None
            vars(self).pop("_expected", None)
        if results.keys() != self._expected.keys():
            return f"expected {list(self._expected)}, got {list(results)}"
        for label, result in results.items():
            if fault := self._fault(label, result, operands or {}):
                return f"{label}: {fault}" if len(results) > 1 else fault
        return None

    def _reference_fits(self, results: Results) -> bool:
        """False if the CPU lacks the call, or gives other dtypes or shapes, as for a norm's statistics."""
        try:
            expected = self._expected
        except RuntimeError:
            return False
        return dtypes_and_shapes(expected) == dtypes_and_shapes(results)

    @functools.cached_property
    def _expected(self) -> Results:
        return self._reference(None)

    @functools.cached_property
    def _exact(self) -> Results:
        """Stock's own results stand in if the call's other arguments forbid wider operands."""
        change = self._change(torch.float64)
        try:
            exact = dict(self._reference(change))
        except RuntimeError:
            return self._expected
        # A float that comes from integers alone still has the default dtype.
        if narrow := [
            label for label, x in exact.items() if x.is_floating_point() and x.dtype != change.dtype
        ]:
            with contextlib.suppress(RuntimeError, IndexError):  # The integers are an index or a mask.
                promoted = self._reference(replace(change, promotes_integers=True))
                exact |= {label: promoted[label] for label in narrow}
        return exact

    def _change(self, dtype: torch.dtype, first: Edit | None = None, others: Edit | None = None) -> Change:
        return Change(dtype, first, others, self._leeway.number_dtype)

    def _stock(self, label: str, change: Change | None) -> Tensor:
        """Stock's result on the device under test, or the reference's where that device has none."""
        try:
            result = (self._on_device or self._reference)(change)[label]
        except RuntimeError:
            result = self._reference(change)[label]
        return result.to(self._expected[label].device)

    def _fault(self, label: str, result: Tensor, operands: Mapping[str, Tensor]) -> str | None:
        expected = self._expected[label]
        if (expected.dtype, expected.shape) != (result.dtype, result.shape):
            return f"expected {expected.dtype}{list(expected.shape)}, got {result.dtype}{list(result.shape)}"
        actual = result.as_subclass(Tensor).detach().to(expected.device)
        if is_inexact(actual) and self._leeway.accumulator:
            return self._against_float64(label, actual, self._beyond_the_problems_bound)
        if same_bits(expected, actual):
            return None
        if is_inexact(actual) and self._tolerance and actual.element_size() > 1:
            return self._against_float64(label, actual, self._beyond_stocks_error)

        wrong = unequal(expected, actual)
        if self._leeway.either_zero:
            wrong &= comparable(expected) != comparable(actual)
        if wrong.any():
            wrong &= ~torch.as_tensor(self._leeway.is_possible_winner(operands, result), device=wrong.device)
        if wrong.any() and self._on_device and not unequal(self._stock(label, None), actual).any():
            return None
        return difference(wrong, expected, actual)

    def _against_float64(
        self, label: str, actual: Tensor, too_far: Callable[[str, Tensor, Tensor], Tensor]
    ) -> str | None:
        exact = self._exact[label]
        wrong = beyond(exact, actual, 0.0)
        if actual.is_complex():
            # Multiplying an infinite complex number, even by 1, can make its other part NaN.
            wrong &= ~(comparable(exact).isnan() & ~comparable(actual).isfinite().flip(-1))
        if wrong.any():
            wrong &= too_far(label, comparable(exact).double(), comparable(actual))
        fault = difference(wrong, exact, actual)
        return fault and f"{fault}, against float64"

    def _beyond_stocks_error(self, label: str, exact: Tensor, actual: Tensor) -> Tensor:
        """The generic rule. An error counts against the element's own size plus that of a typical one."""
        stock = comparable(self._stock(label, None))
        sizes = exact.nan_to_num(0, 0, 0).abs()
        scale = sizes + sizes[sizes > 0].median().nan_to_num(0)
        accumulator = torch.promote_types(actual.dtype, torch.float32)
        least = _LEAST_ROUNDINGS[accumulator] * torch.finfo(accumulator).eps
        limits = torch.finfo(actual.dtype)
        if self._exact[label].dtype == self._expected[label].dtype:
            # Wider operands did not widen the result, so the reference itself has been rounded.
            least = max(least, limits.eps / 4)
        # The spacing of subnormals is no fraction of their size.
        spacing = limits.tiny * limits.eps
        if self._leeway.takes_a_root:
            spacing = max(spacing, (torch.finfo(accumulator).tiny * torch.finfo(accumulator).eps) ** 0.5)
        error = self._tolerance * (max(_worst_error(stock, exact, scale, spacing), least) * scale + spacing)
        flushed = (actual == 0) & (stock != 0) & (sizes < limits.tiny) & (sizes > self._tolerance * spacing)
        if self._leeway.cancels:
            # Beside other subnormals, a zero comes from cancellation.
            flushed &= ~((actual != 0) & (actual.abs() < limits.tiny)).any()
        counts = ~_shares_stocks_overflow(stock, exact, actual)
        if self._leeway.decays:
            counts &= ~((exact == 0) & (actual.abs() < _CANCELLED_IN_FLOAT64))
        wrong = beyond(exact, actual, error)
        for edit in self._leeway.worst_orders if ((wrong | flushed) & counts).any() else ():
            counts &= ~comparable(self._reference(self._change(accumulator, edit))[label]).isinf()
        wrong &= counts
        for step in range(_NUDGES if self._leeway.cancels and self._exact is not self._expected else 0):
            if not wrong.any():
                break
            jitter = functools.partial(_jittered, torch.Generator().manual_seed(step), accumulator, step == 0)
            moved = comparable(self._reference(self._change(torch.float64, jitter, jitter))[label]) - exact
            wrong &= beyond(exact, actual, error + self._tolerance * moved.nan_to_num(0, 0, 0).abs())
        return wrong | (flushed & counts)

    def _beyond_the_problems_bound(self, label: str, exact: Tensor, actual: Tensor) -> Tensor:
        """Each later step runs stock again, and only if some element is still too far."""
        accumulator = self._leeway.accumulator
        assert accumulator is not None
        bound = self._leeway.error_bound(
            lambda *edits: comparable(self._reference(self._change(torch.float64, *edits))[label]).double()
        )
        error = bound.roundings * torch.finfo(accumulator).eps * bound.scale + bound.slack
        wrong = beyond(exact, actual, error) & bound.slack.isfinite()
        if not wrong.any():
            return wrong

        # Stock may round a 16-bit float after each update, so its error is measured on wider operands.
        dtype = accumulator if self._strict else actual.dtype
        error += self._flushing_error(label, bound, actual.dtype)
        forgiven, worst = bound.slack + self._flushing_error(label, bound, dtype), 0.0
        for step in range(_NUDGES + 1):
            nudge = functools.partial(torch.mul, other=1 - step * bound.nudge)
            change = self._change(dtype, nudge, nudge)
            stock = comparable(self._stock(label, change))
            if step == 0:
                wrong &= ~_shares_stocks_overflow(stock, exact, actual)
                truth = exact
            else:
                rounded = functools.partial(_nudged_in, dtype, nudge)
                truth = comparable(self._reference(self._change(torch.float64, rounded, rounded))[label])
            worst = max(worst, _worst_error(stock, truth, bound.scale, forgiven))
            wrong &= beyond(
                exact, actual, error + (self._tolerance or DEFAULT_TOLERANCE) * worst * bound.scale
            )
            # Where stock makes no error at all, the operands are such that nothing needs rounding.
            if worst == 0 or not wrong.any():
                break
        return wrong

    def _flushing_error(self, label: str, bound: ErrorBound, dtype: torch.dtype) -> float:
        """What flushing subnormals could cost, if stock flushes them in `dtype`, and otherwise 0."""
        limits = torch.finfo(dtype)
        subnormal = functools.partial(torch.full_like, fill_value=limits.tiny / 4)
        stock = comparable(self._stock(label, self._change(dtype, torch.zeros_like, subnormal)))
        exact = comparable(self._reference(self._change(torch.float64, torch.zeros_like, subnormal))[label])
        flushed = (stock == 0) & (exact.abs() >= 16 * limits.tiny * limits.eps)
        return bound.terms * limits.tiny if flushed.any() else 0.0


def dtypes_and_shapes(results: Results) -> dict[str, tuple[torch.dtype, torch.Size]]:
    return {label: (result.dtype, result.shape) for label, result in results.items()}


def _jittered(generator: torch.Generator, dtype: torch.dtype, alike: bool, values: Tensor) -> Tensor:
    """`values`, each moved up or down by one step of `dtype`. All `alike` is as if their sum were."""
    signs = (
        torch.randint(2, () if alike else values.shape, generator=generator, device="cpu").to(values) * 2 - 1
    )
    return values * (1 + signs * torch.finfo(dtype).eps)


def _nudged_in(dtype: torch.dtype, nudge: Edit, values: Tensor) -> Tensor:
    return nudge(values.to(dtype))


def _worst_error(stock: Tensor, exact: Tensor, scale: Tensor, forgiven: Tensor | float) -> float:
    """The largest error past `forgiven`, as a fraction of `scale`, among the elements that have one."""
    errors = ((stock.double() - exact).abs() - forgiven).clamp(min=0) / scale
    return float(errors.nan_to_num(0, 0, 0).max())


def _shares_stocks_overflow(stock: Tensor, exact: Tensor, actual: Tensor) -> Tensor:
    """Where stock itself leaves the range, or a result that is not finite is the one that stock gives."""
    return torch.where(exact.isfinite(), ~stock.isfinite(), ~unequal(stock.to(actual.dtype), actual))
