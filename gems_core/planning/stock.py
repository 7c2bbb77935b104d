"""Calling stock PyTorch: as the fallback, to learn whether it rejects a call, and for gems' own needs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gems_core._compat.torch_private import without_torch_function
from gems_core.interrupts import raise_if_interrupt
from gems_core.operators.registry import Overload
from gems_core.planning.calls import Args, Described, Kwargs, Signature, Stock, map_tensors, tensors_of
from gems_core.plugin import HostScalar, Operand
from gems_core.symbolic import map_traced, specialize
from gems_core.symbolic.tape import value_of

_ALWAYS_IMPLEMENTED = frozenset(
    {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
_implemented: dict[tuple[Any, ...], bool] = {}


class _Thread(threading.local):
    in_gems = False
    """gems or a stock kernel is at work, so the operators that this thread calls are not the program's."""
    needs_stock = False
    """The result is a reference for gems' own, so gems must not serve it even where stock cannot."""


thread = _Thread()
in_gems_listeners: list[Callable[[bool], None]] = []
"""Each is told when a thread's `in_gems` changes. The gate keeps its own copy."""


class unobserved:
    """Leave this thread's calls to stock PyTorch, out of reports, and unseen by ``__torch_function__``."""

    __slots__ = ("_hidden",)

    def __enter__(self) -> None:
        self._hidden = None if thread.in_gems else without_torch_function()
        if self._hidden:
            self._hidden.__enter__()
            _set_in_gems(True)

    def __exit__(self, *error: object) -> None:
        if self._hidden:
            _set_in_gems(False)
            self._hidden.__exit__(None, None, None)


def _set_in_gems(value: bool) -> None:
    thread.in_gems = value
    for listener in in_gems_listeners:
        listener(value)


@contextlib.contextmanager
def as_the_program() -> Iterator[None]:
    """Undo `unobserved`, for a fallback whose calls are the program's own. `stock_only` still holds."""
    was_in_gems = thread.in_gems
    _set_in_gems(was_in_gems and thread.needs_stock)
    try:
        yield
    finally:
        _set_in_gems(was_in_gems)


@contextlib.contextmanager
def stock_only() -> Iterator[None]:
    """As `unobserved`, but a call for which the device has no kernel of its own raises `NoKernelError`."""
    before, thread.needs_stock = thread.needs_stock, True
    try:
        with unobserved():
            yield
    finally:
        thread.needs_stock = before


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


def call_stock(overload: Overload, args: Args, kwargs: Kwargs, stock: Stock | None = None) -> Any:
    """The overload's result without gems, through the dispatcher unless its kernel is given."""
    with unobserved():
        args, kwargs = without_flags(overload.operator.flags, args, kwargs)
        return (stock or overload.function)(*args, **kwargs)


def without_flags(flags: Kwargs, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments that give the same result from torch's own function, which lacks `Operator.flags`."""
    if not (flags and kwargs):
        return args, kwargs
    plain = {name: value for name, value in kwargs.items() if name not in flags}
    for name, rewrite in flags.items():
        if rewrite and kwargs.get(name):
            args, plain = rewrite(*args, **plain)
    return args, plain


def implements_dtype(stock: Stock, signature: Signature, call: Described) -> bool:
    """Whether stock takes this valid call's dtype. For the rarer ones that varies, so it is tried once."""
    overload = signature.overload
    if not (overload.operator.probe_dtypes and call.tensors) or call.tensors[0].dtype in _ALWAYS_IMPLEMENTED:
        return True
    first = call.tensors[0]
    words = tuple(value for value in call.arguments.values() if isinstance(value, str | bool))
    key = (overload, first.dtype, signature.device, min(first.rank, 2), first.elements > 0, words)
    if key not in _implemented:
        try:
            call_stock(overload, *_tiny_arguments(signature, map_traced(value_of, call.arguments)), stock)
            _implemented[key] = True
        except NotImplementedError:
            _implemented[key] = False
        except RuntimeError as error:
            raise_if_interrupt(error)
            map_traced(specialize, call.arguments)  # The answer holds for this call alone.
            return False
    return _implemented[key]


def _tiny_arguments(signature: Signature, arguments: Kwargs) -> tuple[Args, Kwargs]:
    is_any_empty = not all(operand.elements for operand in tensors_of([], arguments, Operand))

    def tensor(operand: Operand | HostScalar) -> torch.Tensor:
        if isinstance(operand, HostScalar):
            return torch.zeros((), dtype=operand.dtype, device="cpu")
        # Two elements an axis keep equal sizes equal, and take no kernel's shortcut for a single one.
        shape = [min(size, 2) for size in operand.shape]
        small = torch.zeros(shape, dtype=operand.dtype, device=signature.device)
        if operand.dtype == torch.bool and not is_any_empty:
            small.view(-1)[:2].fill_(True)  # A mask then selects as many elements as the values have.
        return small

    parameters = signature.overload.schema.parameters
    args = [arguments[p.name] for p in parameters if not p.keyword_only]
    kwargs = {p.name: arguments[p.name] for p in parameters if p.keyword_only}
    return map_tensors(tensor, args, kwargs, kind=Operand | HostScalar)
