"""Marking each call that reaches gems in the profiler's trace, with its outcome and its layout."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gems_core._compat.torch_profiler import marked, stored_bytes
from gems_core.dispatch.router import Router, serve_wrappers
from gems_core.planning.calls import Call, map_tensors, tensors_of
from gems_core.planning.recording import CallRecord, listening
from gems_core.planning.stock import thread, unobserved
from gems_core.profiling.reasons import why_not_recorded
from gems_core.profiling.windows import Kind
from gems_core.tuning.recorded import RecordedCall, entry_of


class Layout(NamedTuple):
    """All that it takes to make a served call again, on other data."""

    entry: dict[str, Any]
    """As in a file of recorded calls."""
    settings: dict[str, Any]
    """For `gems.use`."""


class Mark(NamedTuple):
    kind: Kind
    bytes: int = 0


class _Thread(threading.local):
    record: CallRecord | None = None
    is_in_a_mark = False


class Marker:
    """With `is_timed` it keeps the layout of each served call, and otherwise the bytes of each call."""

    def __init__(self, is_timed: bool) -> None:
        self.marks: dict[str, Mark] = {}
        """By their names in the trace."""
        self.layouts: dict[str, Layout] = {}
        self._is_timed, self._thread, self._numbers = is_timed, _Thread(), itertools.count()
        self._layout_keys: dict[tuple[Any, ...], str] = {}

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """The listener learns each call's outcome, and keeps the gate from taking any call."""
        serve_wrappers.append(self._serve)
        try:
            with listening(lambda record: setattr(self._thread, "record", record)):
                yield
        finally:
            serve_wrappers.remove(self._serve)

    def _serve(self, router: Router, call: Call) -> Any:
        own = self._thread
        if (was_in_a_mark := own.is_in_a_mark) and thread.in_gems:
            return router.serve(call, is_wrapped=True)
        name, size = f"gems #{next(self._numbers)}", 0 if self._is_timed else _bytes_given(call)
        own.record, own.is_in_a_mark = None, True
        try:
            with marked(name):
                return router.serve(call, is_wrapped=True)
        finally:
            record, own.record, own.is_in_a_mark = own.record, None, was_in_a_mark
            self.marks[name] = Mark(self._kind(router, call, record), size)

    def _kind(self, router: Router, call: Call, record: CallRecord | None) -> Kind:
        if record is None:
            return Kind(call.overload.operator.name, "off", why_not_recorded(call.overload))
        if record.outcome != "served":
            return Kind(record.op, record.outcome, str(record.reason))
        layout = self._layout_key(router, call) if self._is_timed else None
        return Kind(record.op, record.outcome, str(record.kernel), record.backend, layout)

    def _layout_key(self, router: Router, call: Call) -> str:
        exact = (router, call.signature, *call.inputs)
        if exact not in self._layout_keys:
            recorded, settings = RecordedCall.of(call), _settings_of(router)
            args, kwargs = map_tensors(_if_special, recorded.args, recorded.kwargs, kind=float)
            shared = entry_of(replace(recorded, args=args, kwargs=kwargs))
            key = hashlib.sha256(repr((shared, settings)).encode()).hexdigest()
            self.layouts.setdefault(key, Layout(entry_of(recorded), settings))
            self._layout_keys[exact] = key
        return self._layout_keys[exact]


def _bytes_given(call: Call) -> int:
    with unobserved():
        dense = (x for x in tensors_of(call.args, call.kwargs) if x.layout == torch.strided)
        return sum(stored_bytes(x.shape, x.stride(), x.dtype) for x in dense)


def _settings_of(router: Router) -> dict[str, Any]:
    target = router.target
    return {
        "backend": target.backend.name,
        "simulate": target.simulated,
        "profile": target.profile,
        "routing": router.choices.routing,
    }


def _if_special(number: Any) -> float | None:
    """An exponent such as 2 or -0.5 chooses a kernel. A step size changes at every step, and chooses none."""
    return number if abs(number) <= 4 and (2 * number).is_integer() else None
