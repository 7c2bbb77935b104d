"""Counting every ATen call that computes on a device, whether or not gems has its operator."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gems_core._compat.torch_private import (
    LocalDispatchMode,
    call_at_key,
    composite_key,
    hide_from_dynamo,
    overload_name,
)
from gems_core.backends.discovery import plugins
from gems_core.planning.calls import Args, Kwargs, tensors_of
from gems_core.planning.recording import CallRecord, listening
from gems_core.profiling.reasons import NO_OPERATOR, is_allocation_or_view, why_not_recorded


class Left(NamedTuple):
    """Calls of one overload that did not run on the backend's kernels, for one reason."""

    overload: str
    reason: str


class Census:
    def __init__(self) -> None:
        self.served: Counter[str] = Counter()
        """By kernels, as in `CallRecord.kernel`."""
        self.left: Counter[Left] = Counter()

    @property
    def calls(self) -> int:
        return self.served.total() + self.left.total()

    @contextlib.contextmanager
    def counting(self, device_type: str) -> Iterator[None]:
        """Count the calls of this thread and of its backward passes."""
        mode = _Counting(self, device_type)
        with listening(mode.hear), mode:
            yield


class _Thread(threading.local):
    record: CallRecord | None = None
    """The last that gems announced."""
    accounted = 0
    """The calls that were counted, or were found to move data between devices."""


class _Counting(LocalDispatchMode):
    def __init__(self, census: Census, device_type: str) -> None:
        super().__init__()
        self._census, self._device_type, self._thread = census, device_type, _Thread()

    def hear(self, record: CallRecord) -> None:
        self._thread.record = record

    @hide_from_dynamo
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, devices = overload_name(function), _device_types(args, kwargs)
        if self._device_type not in devices or is_allocation_or_view(function):
            return function(*args, **kwargs)
        if name in plugins().overloads:
            return self._offered(function, args, kwargs, is_transfer=len(devices) > 1)
        # A convolution's composite kernel computes by itself, beside the calls that it makes.
        key = None if "convolution" in name else composite_key(function, self._device_type)
        if key is None or types:
            self._leave(name, NO_OPERATOR)
            return function(*args, **kwargs)
        before = self._thread.accounted
        with self:
            result = call_at_key(function, key, args, kwargs)
        if self._thread.accounted == before and key != "CompositeImplicitAutograd":
            if name != "aten::scalar_tensor" and any(x.numel() for x in tensors_of([result], {})):
                self._leave(name, NO_OPERATOR)
        return result

    def _offered(self, function: Any, args: Args, kwargs: Kwargs, is_transfer: bool) -> Any:
        self._thread.record = None
        try:
            return function(*args, **kwargs)
        finally:
            name, record = overload_name(function), self._thread.record
            self._thread.accounted += 1
            if record and record.outcome == "served":
                self._census.served[str(record.kernel)] += 1
            elif record:
                self._leave(name, str(record.reason))
            elif not is_transfer:
                self._leave(name, why_not_recorded(plugins().overloads[name]))

    def _leave(self, name: str, reason: str) -> None:
        self._thread.accounted += 1
        self._census.left[Left(name.removeprefix("aten::"), reason)] += 1


def _device_types(args: Args, kwargs: Kwargs) -> set[str]:
    named = [torch.device(kwargs["device"])] if kwargs.get("device") else []
    return {device.type for device in (*named, *(x.device for x in tensors_of(args, kwargs)))}
