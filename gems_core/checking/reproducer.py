"""A call saved as one line of JSON followed by its tensors' bytes. Reading one executes nothing."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from gems_core.backends.discovery import plugins
from gems_core.checking.constants import TorchConstant, constant_name, constant_named
from gems_core.checking.reference import HeldCall
from gems_core.checking.snapshot import Snapshot, stored_shape
from gems_core.errors import ConfigError
from gems_core.planning.calls import map_tensors

FORMAT = "gems reproducer"
FORMAT_VERSION = 1
MAX_BYTES = 256 * 2**20
"""The limit on the tensors' bytes."""
_MAX_HEADER_BYTES = 2**20


@dataclass(frozen=True)
class Reproducer:
    call: HeldCall
    backend: str
    profile: str | None
    """The chip that was simulated; None on a real device."""
    config: dict[str, Any]
    notes: str
    """The mismatch as it was reported, and the versions in use."""


def encode(reproducer: Reproducer) -> bytes:
    """Raises `ConfigError` past the size limit."""
    call, snapshots = reproducer.call, list[Snapshot]()
    map_tensors(snapshots.append, call.args, call.kwargs, kind=Snapshot)
    _require_within_limit(sum(snapshot.stored.nbytes for snapshot in snapshots))
    header = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **vars(reproducer),
        "call": {**vars(call), "overload": call.overload.qualified_name},
    }
    values = (snapshot.stored.reshape(-1).view(torch.uint8).numpy().data for snapshot in snapshots)
    return b"".join([json.dumps(header, default=_to_json).encode(), b"\n", *values])


def _to_json(value: object) -> object:
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, TorchConstant):
        return {"torch": constant_name(value)}
    if not isinstance(value, Snapshot):
        return str(value)
    layout = {name: field for name, field in vars(value).items() if name != "stored"}
    return {"tensor": constant_name(value.stored.dtype), **layout}


def _require_within_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise ConfigError(f"its tensors hold {size} bytes, and the limit is {MAX_BYTES // 2**20} MiB")


def load(path: Path) -> Reproducer:
    """Raises `ConfigError`, naming the cause, for anything but a whole reproducer of this version."""
    try:
        with path.open("rb") as file:
            return _read(file, path.stat().st_size)
    except OSError as error:
        cause = error.strerror
    except ConfigError as error:
        cause = str(error)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        cause = f"it is damaged ({type(error).__name__}: {error})"
    raise ConfigError(f"cannot replay {path}: {cause}")


def _read(file: IO[bytes], size: int) -> Reproducer:
    line = file.readline(_MAX_HEADER_BYTES)
    if not line.startswith(json.dumps({"format": FORMAT}).encode()[:-1]):
        raise ConfigError("it is not a reproducer that gems saved")
    if (version := json.loads(line)["format_version"]) != FORMAT_VERSION:
        raise ConfigError(f"it has format version {version!r}, and this gems-core reads {FORMAT_VERSION}")
    _require_within_limit(size - len(line))
    header = json.loads(line, object_hook=lambda fields: _from_json(fields, file, size))
    call = header["call"]
    overload = plugins().overloads.get(call["overload"])
    if overload is None:
        raise ConfigError(f"gems has no operator {call['overload']!r}")
    held = HeldCall(overload, list(call["args"]), dict(call["kwargs"]), bool(call["deterministic"]))
    return Reproducer(
        held, str(header["backend"]), header["profile"], dict(header["config"]), header["notes"]
    )


def _from_json(fields: dict[str, Any], file: IO[bytes], file_size: int) -> Any:
    if "complex" in fields:
        return complex(*fields["complex"])
    if "torch" in fields:
        return constant_named(fields["torch"])
    if "tensor" not in fields:
        return fields
    dtype = vars(torch).get(fields["tensor"])
    shape, strides = tuple(fields["shape"]), tuple(fields["strides"])
    numbers = (*shape, *strides, fields["offset"])
    if not isinstance(dtype, torch.dtype) or not all(type(n) is int and n >= 0 for n in numbers):
        raise ValueError(f"not a tensor: {fields}")
    distinct = stored_shape(shape, strides)
    if math.prod(distinct) * dtype.itemsize > file_size - file.tell():
        raise ConfigError("it is cut short")
    stored = torch.empty(distinct, dtype=dtype, device="cpu")
    stored.view(-1).view(torch.uint8).numpy().data[:] = file.read(stored.nbytes)
    return Snapshot(stored, shape, strides, fields["offset"], bool(fields["on_host"]))
