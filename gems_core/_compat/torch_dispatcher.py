"""The private torch names with which kernels enter and leave the dispatcher."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_pending = threading.local()
_loaded_libraries = torch.ops.loaded_libraries


def new_registrar(namespace: str, line: int) -> Any:
    """What a ``torch.library.Library`` wraps, with ``impl`` and ``reset``.

    Unlike a ``Library``, it can be used again after a reset. That matters, since each new one leaks a little.
    """
    return torch._C._dispatch_library("IMPL", namespace, "", __file__, line)


def registrations(name: str, key: str) -> list[str]:
    """A line for each kernel that an overload has at exactly this dispatch key, the one in force first."""
    return re.findall(rf"\n({key}[: ].*)", torch._C._dispatch_dump(name))


def loaded_code() -> tuple[int, int]:
    """It changes when a module or a library is loaded, which is when C++ code registers its kernels."""
    return len(sys.modules), len(_loaded_libraries)


def library_entry(name: str, key: str) -> str:
    """An overload at a key, as `is_in_a_library` takes it."""
    return f"{name.replace('::', '/')}/{key}"


def is_in_a_library(entry: str) -> bool:
    """Whether a ``torch.library.Library`` has a kernel there. Those of `new_registrar` do not count."""
    return entry in torch.library._impls


def has_computed_kernel(name: str, key: str) -> bool:
    """Whether a call with this key reaches any kernel: its own, a composite or a fallback."""
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, key))


def parsed_key(dispatch_key: str) -> Any:
    """A registrar takes the name too, but converting it doubles the time."""
    return torch._C._dispatch_key_parse(dispatch_key)


def key_set(dispatch_key: str) -> Any:
    """The set of one dispatch key, as a kernel registered for a device receives it."""
    return torch._C.DispatchKeySet(parsed_key(dispatch_key))


def forget_resolved_keys(function: Any) -> None:
    """Tracing remembers at which key an overload's kernel is, and crashes if that kernel has gone since."""
    function._dispatch_cache.clear()


def is_invalidated(error: BaseException) -> bool:
    """Whether a kernel from ``torch.library.get_kernel`` was called after its registration had ended."""
    return str(error).startswith("SafeKernelFunction has been invalidated")


@contextlib.contextmanager
def native_override_lifted(name: str, key: str) -> Iterator[None]:
    """Take out torch's own Python override of an overload, if it has one, and then put it back on top."""
    registry: Any = sys.modules.get("torch._native.registry")
    entry = name.removeprefix("aten::"), key
    if entry not in getattr(registry, "_aten_override_libs", ()):
        yield
        return
    registry._destroy_aten_override(*entry)
    try:
        yield
    finally:
        graph, state = registry._graphs[entry], registry._filter_state
        registry._register_overrides_from_graph(*entry, graph, filter_state=state)


def with_numbers_as_tensors(function: Callable[[], Any]) -> Any:
    """Call `function` while a boxed call accepts a Python number for a tensor, as ``x * 0.5`` needs.

    PyTorch allows that, and wraps the number as its own parser does, inside any operator of ``prims``.
    """
    results: list[Any] = []
    _pending.function, _pending.results = function, results
    _trampoline()[0]()
    return results.pop()


@functools.cache
def _trampoline() -> tuple[Any, torch.library.Library]:
    def call_pending() -> None:
        vars(_pending).pop("results").append(vars(_pending).pop("function")())

    library = torch.library.Library("prims", "FRAGMENT")
    library.define("gems_call_stock() -> ()")
    library.impl("gems_call_stock", call_pending, "CompositeExplicitAutograd")
    return torch.ops.prims.gems_call_stock.default, library
