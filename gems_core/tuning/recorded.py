"""A program's calls as a file of layouts. No tensor's values are read or kept."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from gems_core.backends.discovery import plugins
from gems_core.backends.tables import SETTING_TYPES
from gems_core.backends.target import Target
from gems_core.checking.constants import TorchConstant, constant_name, constant_named
from gems_core.errors import GemsWarning
from gems_core.files import read_versioned
from gems_core.operators.registry import Overload
from gems_core.planning.calls import Args, Call, Kwargs, read_layouts
from gems_core.planning.kernels import Choices
from gems_core.planning.lowering import describe_call
from gems_core.planning.planner import Chosen, plans_of
from gems_core.planning.stock import deterministic_mode
from gems_core.plugin import Config, HostScalar, Operand
from gems_core.tuning.calls_file import FORMAT, VERSION
from gems_core.variables import ROUTINGS

if TYPE_CHECKING:
    from gems_core.runtime.launches import ResolvedLaunch


@dataclass(frozen=True)
class RecordedCall:
    """A call with an `Operand` for each tensor, and whatever else decides its kernels."""

    overload: Overload
    args: Args
    kwargs: Kwargs
    deterministic: bool = False
    default_dtype: torch.dtype = torch.float32
    allows_tf32: bool = False
    values_read: Sequence[int] = ()
    """The counts that the host had read back, if this is the rest of a call."""
    routing: str | None = None
    """None in a file that was recorded for tuning alone, and so may lack some of the program's kernels."""
    config: Config = field(default_factory=dict)
    has_stock_sort: bool = True
    tunable: bool = True

    @classmethod
    def of(cls, call: Call) -> RecordedCall:
        """`call` must have been read."""
        description, signature = describe_call(call), call.signature
        values = description.arguments
        return cls(
            call.overload,
            list(values.values())[: len(call.args)],
            {name: values.get(name, value) for name, value in call.kwargs.items()},
            signature.deterministic,
            signature.default_dtype,
            signature.allows_tf32,
            tuple(description.values_read),
        )

    @contextlib.contextmanager
    def torch_settings(self) -> Iterator[None]:
        """Those that the call was made under. They are the whole process's."""
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.allows_tf32 else "highest")
        try:
            mode = "warn" if self.deterministic else "default"
            with _default_dtype(self.default_dtype), deterministic_mode(mode):
                yield
        finally:
            torch.set_float32_matmul_precision(precision)

    def launches(self, target: Target) -> list[ResolvedLaunch]:
        """What the call compiles on `target`, one launch for each variant. It needs no tensor."""
        call = read_layouts(self.overload, self.args, self.kwargs, target.first_device)
        call = call.resumed(list(self.values_read), [])
        signature = call.signature._replace(
            deterministic=self.deterministic, default_dtype=self.default_dtype, allows_tf32=self.allows_tf32
        )
        choices = Choices(target, self.routing or "always", self.config, has_stock_sort=self.has_stock_sort)
        with _default_dtype(self.default_dtype):
            return distinct_launches(plans_of(choices, signature, call.inputs), target)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set only if it differs, so that recording a call never changes it under a program's other threads."""
    if (usual := torch.get_default_dtype()) == dtype:
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


def distinct_launches(plans: Sequence[Chosen], target: Target) -> list[ResolvedLaunch]:
    if not plans:
        return []
    from gems_core.runtime.offline import distinct  # Imports Triton.

    return list(distinct(((each.plan, each.bound.operands) for each in plans), target.driver))


def entry_of(call: RecordedCall) -> dict[str, Any]:
    """The call as JSON. Beyond the four fields that every entry has, defaults are left out."""
    usual = vars(RecordedCall(call.overload, (), {}))
    unusual = {name: value for name, value in vars(call).items() if value != usual[name]}
    return {
        **{name: _encode(value) for name, value in unusual.items()},
        "overload": call.overload.qualified_name,
        "args": _encode(call.args),
        "kwargs": {name: _encode(value) for name, value in call.kwargs.items()},
        "deterministic": call.deterministic,
    }


def load(path: Path) -> list[RecordedCall]:
    """The calls in `path`, less those of operators that are not installed, which one warning names."""

    def parse(data: dict[str, Any]) -> list[RecordedCall]:
        if missing := {entry["overload"] for entry in data["calls"]}.difference(plugins().overloads):
            names = ", ".join(sorted(map(repr, missing)))
            message = f"{path} has calls of operators that are not installed: {names}; gems uses the rest"
            warnings.warn(message, GemsWarning, stacklevel=1)
        return [call_of(entry) for entry in data["calls"] if entry["overload"] not in missing]

    return read_versioned(path, FORMAT, VERSION, parse)


def call_of(entry: dict[str, Any]) -> RecordedCall:
    if unknown := entry.keys() - {each.name for each in fields(RecordedCall)}:
        raise ValueError(f"a call has the unknown field {min(unknown)!r}")
    decoded = {
        "overload": plugins().overloads[entry["overload"]],
        "args": _decode(list(entry["args"])),
        "kwargs": {name: _decode(value) for name, value in dict(entry["kwargs"]).items()},
        "default_dtype": _decode(entry.get("default_dtype", torch.float32)),
    }
    call = RecordedCall(**entry | decoded)
    switches = ("deterministic", "allows_tf32", "has_stock_sort", "tunable")
    parameters = [parameter.name for parameter in call.overload.schema.parameters]
    valid = {
        "args": len(call.args) <= len(parameters),
        "kwargs": call.kwargs.keys() <= {*parameters[len(call.args) :], *call.overload.operator.flags},
        "default_dtype": call.default_dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64),
        "values_read": all(type(count) is int for count in call.values_read),
        "routing": call.routing in (None, *ROUTINGS),
        "config": all(isinstance(value, SETTING_TYPES) for value in call.config.values()),
        **{name: getattr(call, name) in (False, True) for name in switches},
    }
    if name := next((name for name, holds in valid.items() if not holds), None):
        raise ValueError(f"a call of {call.overload} cannot have the {name} {entry[name]!r:.80}")
    return call


def _encode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, Operand):
        layout = {"shape": list(value.shape), "strides": list(value.strides), "alignment": value.alignment}
        return {"dtype": str(value.dtype), **layout}
    if isinstance(value, HostScalar):
        return {"dtype": str(value.dtype), "value": _encode(value.value)}
    if isinstance(value, TorchConstant):
        return {"torch": constant_name(value)}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    # JSON has no infinity, and many of its tools would write 2.0 back as the integer.
    return {"float": repr(value)} if isinstance(value, float) else value


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "torch" in value:
        return constant_named(value["torch"])
    if "float" in value or "complex" in value:
        return float(value["float"]) if "float" in value else complex(value["complex"])
    dtype = vars(torch).get(str(value["dtype"]).removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype {value['dtype']!r}")
    if "shape" not in value:
        return HostScalar(_decode(value.get("value", 1.0 if dtype.is_floating_point else 1)), dtype)
    shape, strides, alignment = tuple(value["shape"]), tuple(value["strides"]), value["alignment"]
    if len(shape) != len(strides) or not all(
        type(n) is int and n >= 0 for n in (*shape, *strides, alignment)
    ):
        raise ValueError(f"{value} is not a tensor's layout")
    return Operand(shape, strides, dtype, alignment)
