"""From a trace's tree of calls to what each operator used, with every kernel counted once.

A call that reached gems is one call of its operator, whatever ran beneath it. Any other counts where PyTorch
has a kernel for it: ``linear`` is its ``addmm``.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from gems_core._compat.torch_private import composite_key, overload_name
from gems_core._compat.torch_profiler import Kernel, Op, Trace
from gems_core.backends.discovery import plugins
from gems_core.dispatch.coverage import why_left_alone
from gems_core.dispatch.session import active
from gems_core.operators.registry import Overload
from gems_core.profiling.marks import Mark
from gems_core.profiling.reasons import NO_OPERATOR, NOT_REACHED, is_allocation_or_view
from gems_core.profiling.windows import Kind, Usage

NO_BACKEND = "gems has it, but no backend has a device here"
OUTSIDE = "no operator launched it"
_IMPLICIT = "CompositeImplicitAutograd"


class _Role(NamedTuple):
    kind: Kind
    computes: bool
    """By a kernel of its own, so that the calls beneath it are part of it."""
    may_compute: bool
    """It is built from other operators, and is the work itself if none of those is."""


class Attribution:
    """With `is_timed`, a call counts if it reached gems or launched a kernel, and else by its tensors."""

    def __init__(
        self, trace: Trace, marks: Mapping[str, Mark], device_type: str | None, is_timed: bool
    ) -> None:
        self.usage: dict[Kind, Usage] = defaultdict(Usage)
        self.marks_found = 0
        """The others were made in threads that the trace does not follow."""
        self._marks, self._device_type, self._is_timed = marks, device_type, is_timed
        self._roles: dict[tuple[Any, str], _Role] = {}
        self._calls = 0
        self._kernels: dict[int, list[Kernel]] = defaultdict(list)
        for kernel in trace.kernels:
            self._kernels[kernel.op_id].append(kernel)
        self._visit_all(trace.ops)
        for kernels in self._kernels.values():
            for kernel in kernels:
                self._count(Kind(_short(kernel.name), "outside", OUTSIDE), [kernel], 0)

    def _visit_all(self, ops: list[Op]) -> None:
        for op in ops:
            if op.name in self._marks:
                self._count_mark(op)
            elif function := op.function:
                self._visit_call(op, function)
            else:  # An autograd function or compiled code. What it launches itself is named by the kernel.
                self._visit_all(op.children)

    def _visit_call(self, op: Op, function: Any) -> None:
        children = op.children
        # Autocast and tensor subclasses make the call again, and a compiler's fake tensors make none.
        passes_on = op.was_intercepted or any(x.name in self._marks or x.name == op.name for x in children)
        tensors = [] if self._is_timed else op.tensors()
        device_type = None if passes_on else self._device_of(tensors)
        role, size = self._role(function, device_type or "cpu"), sum(size for _, size in tensors)
        if role.computes and device_type:
            if (kernels := self._kernels_within(op)) or not self._is_timed:
                self._count(role.kind, kernels, size)
            return
        before = self._calls
        self._visit_all(children)
        is_the_work = role.may_compute and device_type and size and self._calls == before
        if (kernels := self._kernels.pop(op.id, [])) or is_the_work:
            self._count(role.kind, kernels, size)

    def _kernels_within(self, op: Op) -> list[Kernel]:
        """Less those of the calls that reached gems, as the sum in a convolution's gradient does."""
        kernels = self._kernels.pop(op.id, [])
        for child in op.children:
            if child.name in self._marks:
                self._count_mark(child)
            else:
                kernels += self._kernels_within(child)
        return kernels

    def _count_mark(self, op: Op) -> None:
        self.marks_found += 1
        (kind, size), kernels = self._marks[op.name], self._kernels_within(op)
        # One that launched nothing, as while a graph is captured, saved nothing.
        self._count(kind if kernels else kind._replace(layout=None), kernels, size)

    def _count(self, kind: Kind, kernels: list[Kernel], size: int) -> None:
        usage = self.usage[kind]
        self._calls += 1
        usage.calls += 1
        usage.bytes += size
        for kernel in kernels:
            usage.us[kernel.name] += kernel.end - kernel.start  # type: ignore[assignment]

    def _device_of(self, tensors: list[tuple[str, int]]) -> str | None:
        """The type of device that a call computes on; None if that is not one which is watched."""
        if self._is_timed:
            return self._device_type
        # A compiler's tensors of symbolic size are not recorded at all.
        types = {device_type for device_type, _ in tensors} or {"meta"}
        found = next(iter(types - {"cpu"}), "cpu")
        return found if found != "meta" and self._device_type in (None, found) else None

    def _role(self, function: Any, device_type: str) -> _Role:
        if (function, device_type) not in self._roles:
            name, key = overload_name(function), composite_key(function, device_type)
            if overload := plugins().overloads.get(name):
                kind = Kind(overload.operator.name, "off", _why_off(overload))
            else:
                kind = Kind(name.partition(".")[0].removeprefix("aten::"), "lacking", NO_OPERATOR)
            is_work = key != _IMPLICIT and not is_allocation_or_view(function)
            self._roles[function, device_type] = _Role(kind, is_work and bool(overload or not key), is_work)
        return self._roles[function, device_type]


def _why_off(overload: Overload) -> str:
    session, name = active(), overload.operator.name
    if session is None:
        return "gems was not enabled"
    if session.router is None:
        return NO_BACKEND
    if name not in session.policy.operators:
        return "the settings ops and exclude leave it out"
    return why_left_alone(session.router, name) or NOT_REACHED


def _short(kernel: str) -> str:
    """A C++ kernel's name without its namespaces, template arguments and parameters."""
    words = re.split(r"[<(]", kernel.replace("(anonymous namespace)::", ""), maxsplit=1)[0]
    return words.removeprefix("void ").rpartition("::")[2].strip() or kernel
