"""A program's calls as a file of layouts. No tensor's values are read or kept."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gems_core.backends.discovery import plugins
from gems_core.errors import ConfigError, GemsWarning
from gems_core.files import locked, read_versioned, require_writable, update_versioned
from gems_core.operators.registry import Overload
from gems_core.planning.calls import Args, Call, Kwargs
from gems_core.planning.lowering import Lowered, described
from gems_core.plugin import HostScalar, Operand
from gems_core.problems.size_classes import size_class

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

    @classmethod
    def of(cls, call: Call) -> RecordedCall:
        """`call` must have been read."""
        values = described(call).arguments
        kwargs = {name: values.get(name, value) for name, value in call.kwargs.items()}
        return cls(
            call.overload, list(values.values())[: len(call.args)], kwargs, call.signature.deterministic
        )


class Recorder:
    """A watcher of planning that adds each new kind of call to a file at once, so a crash loses none."""

    def __init__(self, path: Path) -> None:
        require_writable(path)
        with locked(path):
            # A program that makes no call worth tuning still leaves a file that loads.
            if not _stored(path):
                update_versioned(path, FORMAT, VERSION, {"calls": []})
        self._path = path
        self._seen: set[str] = set()
        self._kinds: Counter[tuple[str | None, ...]] = Counter()
        self._failed = False

    def __call__(self, call: Call, lowered: Lowered) -> None:
        lowering = lowered.lowering
        classes = [size_class(bound.problem) for bound in lowering.problems]
        kind = (call.overload.qualified_name, *classes)
        # An empty out= is lowered again once it has a shape. A problem with no class has no entry.
        tunable = any(classes) and not lowering.resized
        if self._failed or not tunable or self._kinds[kind] >= LAYOUTS_PER_KIND:
            return
        recorded = RecordedCall.of(call)
        entry = {
            "overload": call.overload.qualified_name,
            "args": _encode(recorded.args),
            "kwargs": {name: _encode(value) for name, value in recorded.kwargs.items()},
            "deterministic": recorded.deterministic,
        }
        if (text := json.dumps(entry)) not in self._seen:
            self._seen.add(text)
            self._kinds[kind] += 1
            self._add(entry)

    def _add(self, entry: dict[str, Any]) -> None:
        try:
            with locked(self._path):
                if entry not in (calls := _stored(self._path)):
                    update_versioned(self._path, FORMAT, VERSION, {"calls": [*calls, entry]})
        except ConfigError as error:
            self._failed = True
            warnings.warn(f"{error}; no more calls are recorded", GemsWarning, stacklevel=1)


def _stored(path: Path) -> list[Any]:
    # An empty file, as mktemp makes, has nothing to lose.
    if not path.exists() or not path.stat().st_size:
        return []
    return read_versioned(path, FORMAT, VERSION, lambda data: list(data["calls"]))


def load(path: Path) -> list[RecordedCall]:
    """The calls in `path`, less those of operators that are not installed, which one warning names."""

    def parse(data: dict[str, Any]) -> list[RecordedCall]:
        if missing := {entry["overload"] for entry in data["calls"]}.difference(plugins().overloads):
            names = ", ".join(sorted(map(repr, missing)))
            message = f"{path} has calls of operators that are not installed: {names}; gems uses the rest"
            warnings.warn(message, GemsWarning, stacklevel=1)
        return [_call(**entry) for entry in data["calls"] if entry["overload"] not in missing]

    return read_versioned(path, FORMAT, VERSION, parse)


def _call(overload: str, args: list[Any], kwargs: dict[str, Any], deterministic: bool) -> RecordedCall:
    named = {name: _decode(value) for name, value in dict(kwargs).items()}
    return RecordedCall(plugins().overloads[overload], _decode(list(args)), named, bool(deterministic))


def _encode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, Operand):
        layout = {"shape": list(value.shape), "strides": list(value.strides), "alignment": value.alignment}
        return {"dtype": str(value.dtype), **layout}
    if isinstance(value, HostScalar):
        return {"dtype": str(value.dtype)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device):
        return {"torch": "device" if isinstance(value, torch.device) else str(value).removeprefix("torch.")}
    # A number that is not whole may be data, and all that speed can depend on is whether it scales.
    return (1.0 if value == 1 else 2.0) if isinstance(value, float | complex) else value


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "torch" in value:
        return _constant(value["torch"])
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
    return Operand(shape, strides, dtype, alignment)


def _constant(name: str) -> Any:
    """A device stands for whichever one the call is made on."""
    constant = torch.device("meta") if name == "device" else vars(torch).get(name)
    if not isinstance(constant, torch.dtype | torch.layout | torch.memory_format | torch.device):
        raise ValueError(f"torch has no dtype, layout or memory format {name!r}")
    return constant
