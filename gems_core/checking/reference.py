"""Putting one operator call before the judge: its problem, its tolerance, and how stock runs it again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gems_core.checking.judge import Change, Judge, Results
from gems_core.checking.snapshot import Snapshot
from gems_core.operators.registry import Overload
from gems_core.planning.calls import Args, Call, Kwargs, map_tensors, tensors_of
from gems_core.planning.lowering import describe_call, lower_for
from gems_core.planning.stock import call_stock, stock_only
from gems_core.plugin import Hardware
from gems_core.plugin.lowering import BoundProblem, Lowering
from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.operands import Unsupported

_ANY_CHIP = Hardware(name="any chip", compute_units=1, dtypes=REAL_DTYPES, stock_scatter_races=lambda _: True)


@dataclass(frozen=True)
class HeldCall:
    """A call as it was before it ran, with a `Snapshot` for each tensor."""

    overload: Overload
    args: Args
    kwargs: Kwargs
    deterministic: bool

    @stock_only()
    def on_stock(self, device: torch.device | None, written: Sequence[int], change: Change | None) -> Results:
        """Stock's results on `device`, or else the CPU, with the tensors at `written` among them."""
        restore = partial(Snapshot.restored, device=device) if device else _contiguous
        args, kwargs = map_tensors(restore, self.args, self.kwargs, kind=Snapshot)
        args, kwargs = map_tensors(lambda _: device or torch.device("cpu"), args, kwargs, kind=torch.device)
        if change:
            first = tensors_of(args, kwargs)[:1]
            args, kwargs = map_tensors(lambda x: change.tensor(x, x is first[0]), args, kwargs)
        returned = call_stock(self.overload, *(change.numbers(args, kwargs) if change else (args, kwargs)))
        return results_of(returned, tensors_of(args, kwargs), written)


def fault(
    call: HeldCall, results: Results, written: Sequence[int], last: BoundProblem | None, slots: list[Tensor]
) -> str | None:
    """How the `results` of a served call are wrong, or None. `last` is its final problem, over `slots`.

    `written` has the positions, among the call's tensors, of those that it writes without returning them.
    """

    def on_cpu(change: Change | None) -> Results:
        run = partial(call.on_stock, None, written)
        try:
            return run(change)
        except NotImplementedError:
            # The CPU lacks some operators for the narrowest floats, each of which widens exactly.
            return {label: x.to(results[label].dtype) for label, x in run(Change(torch.float64)).items()}

    device = next((result.device for result in results.values() if not result.is_cpu), None)
    on_device = partial(call.on_stock, device, written) if device else None
    judge = Judge(
        on_cpu, on_device, problem=last and last.problem, tolerance=call.overload.operator.tolerance
    )
    whole = last and not any(operand.offset for operand in last.operands.values())
    operands = (
        {role: slots[operand.slot] for role, operand in last.operands.items()} if last and whole else None
    )
    return judge.fault(results, operands)


def _contiguous(snapshot: Snapshot) -> Tensor:
    # The CPU gets some broadcast indices wrong.
    return snapshot.values().clone(memory_format=torch.contiguous_format)


def results_of(returned: Any, tensors: Sequence[Tensor] = (), written: Sequence[int] = ()) -> Results:
    """The tensors in what a call returned, and those at `written` among its own `tensors`."""
    return dict(_labelled(returned, "result")) | {f"tensor {at}": tensors[at] for at in written}


def _labelled(value: Any, label: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from _labelled(item, f"{label}[{position}]")
    elif value is not None:
        yield label, value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")


def lowering_of(call: Call) -> Lowering | None:
    """The call lowered for no chip in particular, so with any order allowed that some chip's stock allows."""
    lowering = lowering_or_reason(call)
    return None if isinstance(lowering, str) else lowering


def lowering_or_reason(call: Call) -> Lowering | str:
    # A 0-d tensor on the host may come before those on the device.
    call.read(next((x.device.type for x in tensors_of(call.args, call.kwargs) if not x.is_cpu), "cpu"))
    try:
        return lower_for(_ANY_CHIP, call.signature, describe_call(call)).lowering
    except Unsupported as reason:
        return str(reason)


def last_problem(lowering: Lowering | None) -> object:
    """The one that gives the call's result, if there is any."""
    return lowering.problems[-1].problem if lowering and lowering.problems else None
