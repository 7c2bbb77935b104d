"""A program's calls as a file of layouts. No tensor's values are read or kept."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gems_core.errors import ConfigError, GemsWarning
from gems_core.files import locked, read_versioned, require_writable, write_atomically
from gems_core.operators.lowering import HostScalar, Operand
from gems_core.operators.registry import Overload, overloads
from gems_core.planning.arguments import Args, Kwargs
from gems_core.planning.kernels import Lowered
from gems_core.planning.size_classes import size_class

FORMAT = "gems-calls"
VERSION = 1
LAYOUTS_PER_KIND = 3


@dataclass(frozen=True)
class RecordedCall:
    """A call with an `Operand` for each tensor."""

    overload: Overload
    args: Args
    kwargs: Kwargs
    deterministic: bool = False


class Recorder:
    """A watcher of planning that adds each new kind of call to a file at once, so a crash loses none."""

    def __init__(self, path: Path) -> None:
        require_writable(path)
        _stored(path)
        self._path = path
        self._seen: set[str] = set()
        self._kinds: Counter[tuple[str | None, ...]] = Counter()
        self._failed = False

    def __call__(self, lowered: Lowered, args: Args, kwargs: Kwargs) -> None:
        lowering = lowered.lowering
        classes = [size_class(task.problem) for task in lowering.tasks]
        kind = (lowered.overload.name, *classes)
        # An empty out= is lowered again once it has its shape. Only a plugin knows its operators' inputs.
        tunable = classes and not lowering.resized and lowered.overload.operator.namespace == "aten"
        if self._failed or not tunable or self._kinds[kind] >= LAYOUTS_PER_KIND:
            return
        if "alpha" in kwargs:  # Only whether it scales matters.
            kwargs = {**kwargs, "alpha": 1 if kwargs["alpha"] == 1 else 2}
        entry = {
            "overload": lowered.overload.qualified_name,
            "args": _encode(args),
            "kwargs": {name: _encode(value) for name, value in kwargs.items()},
            "deterministic": lowering.deterministic,
        }
        if (text := json.dumps(entry)) not in self._seen:
            self._seen.add(text)
            self._kinds[kind] += 1
            self._add(entry)

    def _add(self, entry: dict[str, Any]) -> None:
        try:
            with locked(self._path):
                if entry not in (calls := _stored(self._path)):
                    data = {"format": FORMAT, "version": VERSION, "calls": [*calls, entry]}
                    write_atomically(self._path, json.dumps(data).encode() + b"\n")
        except ConfigError as error:
            self._failed = True
            warnings.warn(f"{error}; no more calls are recorded", GemsWarning, stacklevel=1)


def _stored(path: Path) -> list[Any]:
    # An empty file, as mktemp makes, has nothing to lose.
    if not path.exists() or not path.stat().st_size:
        return []
    return read_versioned(path, FORMAT, VERSION, lambda data: list(data["calls"]))


def load(path: Path) -> list[RecordedCall]:
    return read_versioned(path, FORMAT, VERSION, lambda data: [_call(**entry) for entry in data["calls"]])


def _call(overload: str, args: list[Any], kwargs: dict[str, Any], deterministic: bool) -> RecordedCall:
    known = next((candidate for candidate in overloads() if candidate.qualified_name == overload), None)
    if known is None:
        raise ValueError(f"this gems has no operator {overload!r}")
    named = {name: _decode(value) for name, value in dict(kwargs).items()}
    return RecordedCall(known, _decode(list(args)), named, bool(deterministic))


def _encode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, Operand):
        layout = {"shape": list(value.shape), "strides": list(value.strides), "alignment": value.alignment}
        return {"dtype": str(value.dtype), **layout}
    if isinstance(value, HostScalar):
        return {"dtype": str(value.dtype)}
    # Numbers that are not whole are values to fill with, which no plan's speed depends on.
    return 2.0 if isinstance(value, float | complex) else value


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    dtype = vars(torch).get(str(value["dtype"]).removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype {value['dtype']!r}")
    if "shape" not in value:
        return HostScalar(1, dtype)
    shape, strides, alignment = tuple(value["shape"]), tuple(value["strides"]), value["alignment"]
    if len(shape) != len(strides) or not all(
        type(n) is int and n >= 0 for n in (*shape, *strides, alignment)
    ):
        raise ValueError(f"{value} is not a tensor's layout")
    return Operand(0, shape, strides, dtype, alignment)
