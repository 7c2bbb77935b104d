"""A compiled kernel in front of each override, so that planned calls never enter Python.

It knows no operator: Python gives it each route and template. Where it cannot be built, Python does all.
"""

from __future__ import annotations

import array
import ctypes
import functools
import sys
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from gems_core._compat.torch_private import generator_address
from gems_core.backends.target import Target
from gems_core.caller import warn_at_caller
from gems_core.dispatch.gate import library
from gems_core.dispatch.gate.encoding import Encoder
from gems_core.dispatch.settings import gate_allowed
from gems_core.files import cache_folder
from gems_core.operators.registry import Overload, built_in
from gems_core.planning import stock
from gems_core.planning.cache import Found
from gems_core.planning.calls import Call
from gems_core.planning.recording import listener_count
from gems_core.plugin.schemas import schema_of

_POINTER, _TEXT, _INT = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "gems_open": (_POINTER, [_TEXT, _TEXT, _TEXT, _TEXT, _POINTER]),
    "gems_register": (None, [_POINTER, _INT]),
    "gems_unregister": (None, [_POINTER]),
    "gems_close": (None, [_POINTER]),
    "gems_reset": (None, [_POINTER, ctypes.c_bool, ctypes.c_size_t]),
    "gems_is_pending": (ctypes.c_bool, [_POINTER, ctypes.c_bool, _INT, ctypes.c_bool, _POINTER, _INT]),
    "gems_store_route": (None, [_POINTER, _POINTER, ctypes.c_bool]),
    "gems_entries": (_INT, [_POINTER]),
    "gems_set_in_gems": (None, [ctypes.c_bool]),
    "gems_take_random": (ctypes.c_bool, [_POINTER, ctypes.c_uint64, _POINTER, _POINTER]),
    "gems_dtype": (_INT, [_TEXT]),
    "gems_evaluate": (ctypes.c_bool, [_POINTER, _POINTER, _POINTER]),
}


class Libraries(NamedTuple):
    gate: Any
    launch: int = 0
    take_state: int = 0
    """The addresses of the driver's ``gems_launch`` and ``gems_take_state``, or 0."""

    def take_random(self, generator: Any, count: int) -> tuple[int, int] | None:
        """As `generators.TakeRandom`."""
        state = (ctypes.c_uint64 * 2)()
        has_one = self.gate.gems_take_random(generator_address(generator), count, self.take_state, state)
        return (state[0], state[1]) if has_one else None


def libraries_for(target: Target) -> Libraries | None:
    """Waits for the build if there has to be one. None, with one warning, if it fails."""
    found = _libraries_or_reason(target)
    if isinstance(found, str):
        _warn_of_no_gate(found)
        return None
    return found


def unavailable_reason(target: Target) -> str | None:
    """Why there will be no gate, after waiting for its build; None if it is ready."""
    if not gate_allowed():
        return "GEMS_GATE turns it off"
    found = _libraries_or_reason(target)
    return found if isinstance(found, str) else None


def _libraries_or_reason(target: Target) -> Libraries | str:
    return _libraries(library.compiler(), cache_folder(), target.driver and target.driver.source)


@functools.cache
def _libraries(compiler: str, cache: Path, driver_source: Path | None) -> Libraries | str:
    try:
        gate = _gate(compiler, cache)
        driver = driver_source and library.load(driver_source, compiler, cache, with_torch=False)
    except library.BuildFailure as failure:
        return str(failure)
    functions = (driver.gems_launch, getattr(driver, "gems_take_state", 0)) if driver else ()
    return Libraries(gate, *(ctypes.cast(each, _POINTER).value or 0 for each in functions))


@functools.cache
def _gate(compiler: str, cache: Path) -> Any:
    # For unboxed.h. ATen names an overload's struct as its schema does, with an underscore for the dot.
    names = (schema_of(f).name.replace(".", "_") for declared in built_in() for f in declared.functions)
    overloads = ",".join(f"struct {name}" for name in sorted(names))
    options = ("-fno-access-control", "-fvisibility-inlines-hidden", f"-DGEMS_OVERLOADS={overloads}")
    gate = library.load(
        Path(__file__).with_name("gate.cpp"), compiler, cache, with_torch=True, options=options
    )
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(gate, name)
        function.restype, function.argtypes = result, arguments
    stock.in_gems_listeners.append(gate.gems_set_in_gems)
    return gate


@functools.cache
def _warn_of_no_gate(reason: str) -> None:
    message = f"gems runs without its gate, so every call passes through Python and costs more: {reason}"
    warn_at_caller(message)


def marks_of(overload: Overload) -> str:
    """A digit for each parameter: 1 if it may be on the host, plus 2 if its dtype brings in the TF32 flag."""
    declared = overload.operator
    return "".join(
        str((p.name in declared.host_scalars) + 2 * (declared.reads_tf32_flag and not position))
        for position, p in enumerate(overload.schema.parameters)
    )


class Gate:
    """Made before the override's own kernel is registered, and `register`ed after it."""

    def __init__(self, libraries: Libraries, overload: Overload, key: str, line: int) -> None:
        self.libraries, self._gate, self._line = libraries, libraries.gate, line
        name, _, form = overload.qualified_name.partition(".")
        self.marks = marks_of(overload)
        texts = map(str.encode, (name, form, key, self.marks))
        self._handle = self._gate.gems_open(*texts, ctypes.addressof(listener_count))
        weakref.finalize(self, self._gate.gems_close, self._handle).atexit = False

    def register(self) -> None:
        self._gate.gems_register(self._handle, self._line)

    def unregister(self) -> None:
        self._gate.gems_unregister(self._handle)

    def reset(self, is_enabled: bool, longest_list: int | None = None) -> None:
        """Forget every route. Unless it `is_enabled`, every call then goes straight to stock PyTorch."""
        self._gate.gems_reset(self._handle, is_enabled, sys.maxsize if longest_list is None else longest_list)

    def __len__(self) -> int:
        """The entries in its cache."""
        return self._gate.gems_entries(self._handle)

    def __bool__(self) -> bool:
        return True

    def store_route(self, call: Call, found: Found, needs_python: bool) -> None:
        """Keep the route of the call that this thread has passed to Python for want of one."""
        encoder = Encoder(self._gate.gems_dtype, self.libraries.launch, self.libraries.take_state)
        inputs, signature = array.array("q", call.inputs), call.signature
        state = signature.deterministic, encoder.dtype(signature.default_dtype), signature.allows_tf32
        # Another thread may have changed a flag between the gate's reading of the call and Python's.
        if self._gate.gems_is_pending(self._handle, *state, *inputs.buffer_info()):
            for template in (None, found.template) if found.template else (None,):
                words = encoder.route(call, found.route, template, needs_python)
                self._gate.gems_store_route(self._handle, words.buffer_info()[0], template is not None)
