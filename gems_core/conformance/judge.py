"""The one judge: run a check on stock PyTorch and on a backend, and give the verdict."""

import dataclasses
import re
from collections.abc import Sequence

import torch

from gems_core.conformance.checks import Call, Check, Result, describe, leaves
from gems_core.conformance.compare import error_difference, error_text, fact_difference, value_difference
from gems_core.conformance.observe import HALF_PRECISION, Observation, is_usable, observe
from gems_core.conformance.subject import Subject
from gems_core.planning import recording

# How the CPU words an index value out of range, as opposed to a bad dimension or shape.
OUT_OF_RANGE = re.compile(r"index -?\d+ is out of bounds|index out of range|out of DATA bounds")


def judge(check: Check, subject: Subject) -> Result:
    """Run `check`. Overrides must be off, because stock PyTorch supplies the right answer."""
    call = check.build()
    stock_call = dataclasses.replace(call, function=call.reference or call.function)
    on_cpu = observe(stock_call, "cpu")
    if "INTERNAL ASSERT FAILED" in error_text(on_cpu.error):
        return Result.of(check, "skipped", "stock PyTorch fails an internal assert, so there is no answer")
    out_of_range = on_cpu.error is not None and bool(OUT_OF_RANGE.search(str(on_cpu.error)))
    if out_of_range and subject.on_device and not check.out_of_range:
        return Result.of(check, "skipped", "an index out of range would end the device's context")

    # A second run takes the cached plan, and costs little on a device.
    runs = max(check.runs, 2 if subject.on_device else 1)
    with subject.serving() as log:
        seen = [observe(call, subject.device)]
        while len(seen) < runs and seen[-1].error is None:
            seen.append(observe(call, subject.device))
    served = [entry for entry in log.calls if entry.outcome == "served"]
    kernels = tuple(sorted({name for entry in served for name in str(entry.kernel).split("+")} - {"none"}))

    if out_of_range:
        fault = _bounds_fault(on_cpu, seen[0], subject)
    elif not is_usable(subject.device):
        # The CPU lets some invalid calls pass, such as an index into an empty axis, that a device asserts on.
        if not served and (on_cpu.error is not None or log.calls):
            return Result.of(check, "skipped", "stock PyTorch ends the device's context on this invalid call")
        fault = f"the device's context has ended: {error_text(seen[-1].error)}"
    else:
        fault = _fault(stock_call, on_cpu, seen, subject, bool(served))
    if fault is None and seen[0].error is None:
        fault = _routing_fault(check, log.calls)
    if fault is not None:
        return failure(check, subject, f"{fault}\nin {describe(call)}", kernels)

    declined = [entry for entry in log.calls if entry.outcome != "served"]
    if declined and check.served_by == "kernel" and seen[0].error is None:
        reasons = dict.fromkeys(str(entry.reason) for entry in declined)
        return Result.of(check, "declined", "; ".join(reasons), kernels)
    return Result.of(check, "passed", kernels=kernels)


def failure(check: Check, subject: Subject, reason: str, kernels: tuple[str, ...] = ()) -> Result:
    excuse = subject.excuse(check.id)
    if excuse is None:
        return Result.of(check, "failed", reason, kernels)
    return Result.of(check, "expected failure", excuse, kernels)


def _bounds_fault(on_cpu: Observation, actual: Observation, subject: Subject) -> str | None:
    # Operands are not compared: stock, too, has written some of them when it meets the index.
    if not subject.on_device:
        return error_difference(on_cpu, actual)
    if subject.device_assert and "assert" not in error_text(actual.error):
        return f"expected a device-side assert, got {error_text(actual.error)}"
    if not subject.device_assert and not is_usable(subject.device):
        return f"an index out of range made the device fault: {error_text(actual.error)}"
    return None


def _fault(
    stock_call: Call, on_cpu: Observation, seen: list[Observation], subject: Subject, served: bool
) -> str | None:
    # Errors and strides are those of stock on the same device, unless it lacks what a kernel supplied.
    local = observe(stock_call, subject.device) if subject.on_device else on_cpu
    if local.error is not None and on_cpu.error is None and seen[0].error is None and served:
        local = on_cpu
    oracle: Observation | None = on_cpu if on_cpu.error is None and local.error is None else local
    if stock_call.rounds and on_cpu.error is None and local.error is None and _has_halves(stock_call):
        if served:
            oracle = observe(stock_call, "cpu", widen=True)
        elif subject.on_device:
            # Stock rounds after every 16-bit update, in an order that differs from run to run.
            oracle = None

    ignore = ("strides",) if stock_call.reference else ()
    for actual in seen:
        fault = error_difference(local, actual) or fact_difference(local, actual, ignore)
        if fault is None and oracle is not None:
            fault = value_difference(oracle, actual, rounds=stock_call.rounds)
        if fault is None and stock_call.deterministic and (change := value_difference(seen[0], actual)):
            fault = f"two runs differ under the deterministic flag: {change}"
        if fault is not None:
            return fault
    return None


def _has_halves(call: Call) -> bool:
    return any(isinstance(x, torch.Tensor) and x.dtype in HALF_PRECISION for _, x in leaves(call.args))


def _routing_fault(check: Check, calls: Sequence[recording.Call]) -> str | None:
    if any(entry.outcome != "served" and not entry.reason for entry in calls):
        return "a call was declined without a reason"
    own = [entry for entry in calls if entry.op == check.op]
    if check.served_by == "kernel" and not own:
        return f"no call of {check.op} reached the backend"
    if check.served_by == "stock" and any(entry.outcome == "served" for entry in own):
        return "a kernel served a form that must reach stock PyTorch"
    return None
