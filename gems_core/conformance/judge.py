"""Run a check on stock PyTorch and on a backend, and give the verdict."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from gems_core.backends.discovery import plugins
from gems_core.checking.judge import DEFAULT_TOLERANCE, Change, Judge, Results
from gems_core.checking.randomness import random_fault
from gems_core.checking.reference import lowering_or_reason
from gems_core.conformance.checks import Check, CheckCall, Result, describe
from gems_core.conformance.compare import bit_difference, error_difference, error_text, fact_difference
from gems_core.conformance.drawing import is_indexing, on_stock
from gems_core.conformance.observe import Observation, copy_operands, is_usable, observe, reached
from gems_core.conformance.subject import Subject
from gems_core.conformance.suites.templates import judge_templates
from gems_core.direct.explain import explain
from gems_core.errors import IndexRangeError, NoKernelError
from gems_core.planning.lowering import Lowered, watchers
from gems_core.planning.recording import CallRecord, split_kernels
from gems_core.plugin.operators import INDEXING
from gems_core.plugin.schemas import schema_of
from gems_core.problems import Attention, AttentionBackward, Map, Matmul, Reduce, Scan
from gems_core.problems.leeway import Leeway, leeway_of

# In the reason for a call that went to stock PyTorch because the compiler refused a kernel.
COMPILE_FAILURE = "failed to compile"
_ARITHMETIC = (Map, Reduce, Matmul, Attention, AttentionBackward)
# Stock counts as repeatable if so many runs give the same bits, which a race seldom does.
_STOCK_RUNS = 12
# How the CPU words an index value out of range, as opposed to a bad dimension or shape.
OUT_OF_RANGE = re.compile(r"(index|Target) -?\d+ is out of bounds|index out of range|out of DATA bounds")
# The CPU's errors for values, other than indices, on which a device's kernel asserts.
_ASSERTED_ON_A_DEVICE = re.compile(
    "probability tensor contains|invalid multinomial distribution|allocated size does not match required size"
)


def judge(check: Check, subject: Subject) -> Result:
    """Run `check`. Overrides must be off, because stock PyTorch supplies the right answer."""
    if check.relatives:
        wrong, pins = judge_templates(check, subject)
        if wrong:
            return failure(check, subject, wrong)
        return dataclasses.replace(Result.of(check, "passed"), pins=pins)
    call = check.build()
    would_crash_stock = check.out_of_range and _stock_trusts_indices(check)
    if would_crash_stock and (why := _why_declined(check, call, subject)):
        return Result.of(check, "skipped", f"stock PyTorch would follow the index, since {why}")
    on_cpu = Observation() if would_crash_stock else observe(on_stock(call), "cpu")
    if "INTERNAL ASSERT FAILED" in error_text(on_cpu.error):
        return Result.of(check, "skipped", "stock PyTorch fails an internal assert, so there is no answer")
    out_of_range = on_cpu.error is not None and bool(OUT_OF_RANGE.search(str(on_cpu.error)))
    # A bad index that the CPU passes over is an error on a device all the same.
    out_of_range |= check.out_of_range and on_cpu.error is None
    if out_of_range and subject.on_device and not check.out_of_range:
        return Result.of(check, "skipped", "an index out of range would end the device's context")
    if subject.on_device and _ASSERTED_ON_A_DEVICE.search(error_text(on_cpu.error)):
        return Result.of(check, "skipped", "invalid values would end the device's context")

    # A second run takes the cached plan, and costs little on a device.
    runs = max(check.runs, 2 if subject.on_device or call.seeded else 1)
    with (
        subject.serving(_served_operators(check, call), False if check.unchecked else None) as log,
        _noting_lowered() as lowered,
    ):
        seen = [observe(call, subject.device)]
        while len(seen) < runs and seen[-1].error is None:
            seen.append(observe(call, subject.device))
    served = [entry for entry in log.calls if entry.outcome == "served"]
    kernels = tuple(split_kernels(str(entry.kernel) for entry in served))
    refused = [str(entry.reason) for entry in log.calls if COMPILE_FAILURE in str(entry.reason)]

    if call.reference and not refused and _has_no_kernel(check, seen[0].error, bool(served)):
        return Result.of(check, "skipped", "no kernel takes the call, and stock PyTorch has none here")
    fault: str | None
    if refused:
        fault = refused[0]
    elif out_of_range:
        fault = _bounds_fault(
            check, on_cpu, seen[0], subject, declined=any(e.outcome == "cannot" for e in log.calls)
        )
    elif not is_usable(subject.device):
        # The CPU lets some invalid calls pass, such as an index into an empty axis, that a device asserts on.
        if not served and (on_cpu.error is not None or log.calls):
            return Result.of(check, "skipped", "stock PyTorch ends the device's context on this invalid call")
        fault = f"the device's context has ended: {error_text(seen[-1].error)}"
    else:
        fault = _fault(check, call, on_cpu, seen, subject, lowered if served else [])
    if fault is None and seen[0].error is None and not out_of_range:
        fault = _routing_fault(check, log.calls)
    if fault is not None:
        return failure(check, subject, f"{fault}\nin {describe(call)}", kernels)

    declined = [entry for entry in log.calls if entry.outcome != "served"]
    if declined and check.served_by == "kernel" and seen[0].error is None and not out_of_range:
        return _declined(check, call, declined, kernels)
    return Result.of(check, "passed", kernels=kernels)


def _has_no_kernel(check: Check, error: Exception | None, any_served: bool) -> bool:
    """Whether a declined call met no stock kernel. One of the core's may have had a first step served."""
    if any_served:
        return isinstance(error, NoKernelError) and check.op in plugins().built_in
    return isinstance(error, NotImplementedError)


def _declined(check: Check, call: CheckCall, records: list[CallRecord], kernels: tuple[str, ...]) -> Result:
    reasons = dict.fromkeys(str(record.reason) for record in records)
    result = Result.of(check, "declined", "; ".join(reasons), kernels)
    # A case is written to be served, but a drawn call may be of any form.
    may_decline = plugins().needs_threshold(check.op) and "/case/" not in check.id
    on_any_chip = map(lowering_or_reason, reached(call) if may_decline else ())
    by_the_core = {why for why in on_any_chip if isinstance(why, str)}.issuperset(reasons)
    return dataclasses.replace(result, declined_by_the_core=by_the_core)


def failure(check: Check, subject: Subject, reason: str, kernels: tuple[str, ...] = ()) -> Result:
    excuse = subject.excuse(check.id)
    if excuse is None:
        return Result.of(check, "failed", reason, kernels)
    return Result.of(check, "expected failure", excuse, kernels)


def _bounds_fault(
    check: Check, on_cpu: Observation, actual: Observation, subject: Subject, declined: bool
) -> str | None:
    # Operands are not compared: stock, too, has written some of them when it meets the index.
    got = error_text(actual.error)
    if not subject.on_device and not check.unchecked:
        return _no_range_error(actual) if _stock_trusts_indices(check) else error_difference(on_cpu, actual)
    # Stock PyTorch has met the index, and answers for it.
    if declined or (not subject.on_device and OUT_OF_RANGE.search(got)):
        return None
    if subject.device_assert:
        return None if "assert" in got.lower() else f"expected a device-side assert, got {got}"
    if check.unchecked:
        return None if actual.error is None else f"an index out of range made the kernel fault: {got}"
    return _no_range_error(actual)


def _no_range_error(actual: Observation) -> str | None:
    is_raised = isinstance(actual.error, IndexRangeError)
    return None if is_raised else f"expected an IndexRangeError, got {error_text(actual.error)}"


def _stock_trusts_indices(check: Check) -> bool:
    return not all(each.stock_checks_indices for each in plugins().operators.get(check.op, ()))


def _why_declined(check: Check, call: CheckCall, subject: Subject) -> str | None:
    args, kwargs = copy_operands(call, subject.device)
    with subject.serving([check.op]):
        return explain(call.function, *args, **kwargs).reason


def _served_operators(check: Check, call: CheckCall) -> set[str]:
    """Only those under test, since the arithmetic around them would take most of the time."""
    family = plugins().families[INDEXING] if is_indexing(check.op) else ()
    return {check.op, *check.proves, *call.also, *family}.intersection(plugins().operators)


@contextlib.contextmanager
def _noting_lowered() -> Iterator[list[Lowered]]:
    noted: list[Lowered] = []
    watchers.append(watcher := lambda _, lowered: noted.append(lowered))
    try:
        yield noted
    finally:
        watchers.remove(watcher)


class _Formulas(NamedTuple):
    """Stands, before the judge, for all of a call's problems that do arithmetic."""

    leeway: Leeway
    deterministic: bool


def _problem(check: Check, call: CheckCall, lowered: list[Lowered]) -> object:
    """What says how far the results of a served call may lie from stock's."""
    problems = [bound.problem for each in lowered for bound in each.lowering.problems]
    formulas = [problem.leeway for problem in problems if isinstance(problem, _ARITHMETIC)]
    if formulas and (call.also or isinstance(problems[-1], _ARITHMETIC)):
        leeway = Leeway()
        leeway.rounds = any(each.rounds for each in formulas)
        leeway.either_zero = any(each.either_zero for each in formulas)
        leeway.takes_a_root = any(each.takes_a_root for each in formulas)
        leeway.decays = any(each.decays for each in formulas)
        leeway.worst_orders = () if call.also else formulas[-1].worst_orders
        leeway.cancels = bool(call.also) or any(each.cancels for each in formulas)
        return _Formulas(leeway, deterministic=check.runs > 1)
    if problems and call.rounds and all(isinstance(problem, Scan) for problem in problems):
        return problems[-1]
    return problems[-1] if problems and not call.tolerance and (call.rounds or check.runs > 1) else None


def _fault(
    check: Check,
    call: CheckCall,
    on_cpu: Observation,
    seen: list[Observation],
    subject: Subject,
    lowered: list[Lowered],
) -> str | None:
    served = bool(lowered)
    stock_call = on_stock(call)
    # Errors and strides are those of stock on the same device, unless it lacks what a kernel supplied.
    local = observe(stock_call, subject.device) if subject.on_device else on_cpu
    if local.error is not None and on_cpu.error is None and seen[0].error is None and served:
        local = on_cpu
    for actual in seen:
        ignore = ("strides",) if call.reference else ()
        if fault := error_difference(local, actual) or fact_difference(local, actual, ignore):
            return fault

    valid = local.error is None
    problem = _problem(check, call, lowered) if valid else None
    must_repeat = call.deterministic or call.seeded or getattr(problem, "deterministic", False)
    changes = [(actual, change) for actual in seen[1:] if (change := bit_difference(seen[0], actual))]
    if changes and must_repeat:
        return f"two runs differ where the result must repeat: {changes[0][1]}"
    if changes and check.runs > 1 and served and _repeats(stock_call, local, subject):
        return f"two runs differ, and stock PyTorch's do not: {changes[0][1]}"

    drawn = [each.lowering for each in lowered if each.lowering.random_offset]
    if call.seeded and valid:
        return random_fault(local.values, seen[0].values, all(each.has_stock_stream for each in drawn))

    # Any of several assigned values may win a race, and a call that stock took has stock's own races.
    races = getattr(problem, "order_shows", False) and not must_repeat
    if (races and not leeway_of(problem).accumulator) or (call.rounds and subject.on_device and not served):
        return None
    stated = max([call.tolerance, *(each.overload.operator.tolerance for each in lowered)])
    values = Judge(
        partial(_values, stock_call, "cpu", on_cpu) if valid else lambda _: local.values,
        partial(_values, stock_call, subject.device, local) if valid and subject.on_device else None,
        problem=problem,
        tolerance=(stated or DEFAULT_TOLERANCE * (call.rounds and not problem)) if valid and served else 0,
    )
    distinct = (seen[0], *(actual for actual, _ in changes))
    return next(filter(None, (values.fault(actual.values) for actual in distinct)), None)


def _values(call: CheckCall, device: str, unchanged: Observation, change: Change | None) -> Results:
    seen = unchanged if change is None else observe(call, device, change)
    if seen.error is not None:
        raise RuntimeError(error_text(seen.error))
    return seen.values


def _repeats(stock_call: CheckCall, first: Observation, subject: Subject) -> bool:
    return not any(bit_difference(first, observe(stock_call, subject.device)) for _ in range(_STOCK_RUNS))


def _routing_fault(check: Check, calls: Sequence[CallRecord]) -> str | None:
    if any(entry.outcome != "served" and not entry.reason for entry in calls):
        return "a call was declined without a reason"
    own = _calls_of(check.op, calls)
    missing = [op for op in (check.op, *check.proves) if not _calls_of(op, calls)]
    if check.served_by == "kernel" and missing:
        return f"no call of {', '.join(missing)} reached the backend"
    if check.served_by == "stock" and any(entry.outcome == "served" for entry in own):
        return "a kernel served a form that must reach stock PyTorch"
    return None


def _calls_of(op: str, calls: Sequence[CallRecord]) -> list[CallRecord]:
    # A plugin may have taken one of its overloads under another name.
    overloads = {schema_of(f).name for each in plugins().operators.get(op, ()) for f in each.functions}
    return [entry for entry in calls if entry.op == op or entry.overload in overloads]
