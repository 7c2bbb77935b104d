"""Calling stock PyTorch's kernel: as the fallback, and to learn whether it rejects a call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gems_core.operators.registry import Overload
from gems_core.planning.arguments import Args, Kwargs, map_tensors, tensors_of
from gems_core.planning.watchers import watchers

Stock = Callable[..., Any]

EXTRAS = {"gather": "wrap_negative", "index_reduce": "unique_indices"}
"""By operator, the flag that its direct form adds to torch's signature."""

_EVERYWHERE = frozenset(
    {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
_implemented: dict[tuple[Any, ...], bool] = {}


class _Thread(threading.local):
    in_stock = False
    """Stock kernels call other operators; those inner calls are not the program's own."""


thread = _Thread()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Leave this thread's calls to stock PyTorch, and keep them out of reports."""
    outer, thread.in_stock = thread.in_stock, True
    try:
        with watchers:
            yield
    finally:
        thread.in_stock = outer


@contextlib.contextmanager
def deterministic_mode(mode: str) -> Iterator[None]:
    """PyTorch's deterministic flag as ``default``, ``warn`` or ``error`` for one block."""
    before = torch.get_deterministic_debug_mode()
    # This setter, unlike use_deterministic_algorithms, does not import the compiler.
    torch.set_deterministic_debug_mode(mode)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def call_stock(stock: Stock, args: Args, kwargs: Kwargs) -> Any:
    # Every declined call comes here, and `unobserved` costs a microsecond.
    outer, thread.in_stock = thread.in_stock, True
    try:
        if kwargs:
            args, kwargs = without_extras(args, kwargs)
        with watchers:
            return stock(*args, **kwargs)
    finally:
        thread.in_stock = outer


def without_extras(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments that give the same result from torch's own function, which lacks the `EXTRAS`."""
    plain = {name: value for name, value in kwargs.items() if name not in EXTRAS.values()}
    return _with_wrapped_index(*args, **plain) if kwargs.get("wrap_negative") else (args, plain)


def _with_wrapped_index(
    input: torch.Tensor, dim: int, index: torch.Tensor, **kwargs: Any
) -> tuple[Args, Kwargs]:
    extent = input.size(dim) if input.dim() else 1
    return (input, dim, torch.where(index < 0, index + extent, index)), kwargs


def torch_operator(overload: Overload, namespace: str | None = None) -> Any:
    """The overload as ``torch.ops`` has it, in its own namespace or another."""
    name, _, form = overload.name.partition(".")
    operators = getattr(torch.ops, namespace or overload.operator.namespace)
    return getattr(getattr(operators, name), form or "default")


def implements_dtype(stock: Stock, overload: Overload, args: Args, kwargs: Kwargs) -> bool:
    """Whether stock takes this valid call's dtype. For the rarer ones that varies, so it is tried once."""
    first = tensors_of(args, kwargs)[0]
    if first.dtype in _EVERYWHERE or overload.operator.every_dtype:
        return True
    words = tuple(value for value in (*args, *kwargs.values()) if isinstance(value, str | bool))
    key = (overload.name, first.dtype, first.device.type, min(first.dim(), 2), first.numel() > 0, words)
    if key not in _implemented:
        try:
            call_stock(stock, *map_tensors(_miniature, args, kwargs))
            _implemented[key] = True
        except NotImplementedError:
            _implemented[key] = False
        except RuntimeError:
            return False
    return _implemented[key]


def _miniature(tensor: torch.Tensor) -> torch.Tensor:
    # Two elements an axis keep equal sizes equal, and take no kernel's shortcut for a single one.
    return torch.zeros([min(size, 2) for size in tensor.shape], dtype=tensor.dtype, device=tensor.device)
