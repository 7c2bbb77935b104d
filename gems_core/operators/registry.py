"""The table of operators: their ATen overloads, their lowerings and how large a call is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gems_core.operators import copies, gathers, scatters, truths
from gems_core.operators.lowering import Lowering, Operand
from gems_core.problems import Copy, Gather, Scatter, Truth

Arguments = Sequence[Any]


@dataclass(frozen=True)
class Operator:
    name: str
    problem: type
    lower: Callable[..., Operand]
    """Takes a `Lowering` and the call's arguments, with an `Operand` for each tensor."""
    overloads: tuple[str, ...]
    size: Callable[[Arguments], int]
    """Roughly the elements that a call moves. It runs on every call, valid or not, and never raises.

    Each has a twin in dispatch/gate/sizes.h."""
    value_position: int | None = None
    """The argument that may be a 0-d CPU tensor whatever the device."""
    every_dtype: bool = False
    """Stock PyTorch implements the operator for every dtype."""
    namespace: str = "aten"


@dataclass(frozen=True)
class Overload:
    operator: Operator
    name: str

    @property
    def qualified_name(self) -> str:
        return f"{self.operator.namespace}::{self.name}"

    @property
    def in_place(self) -> bool:
        return self.name.partition(".")[0].endswith("_")

    def lower(self, call: Lowering, args: Arguments, kwargs: Mapping[str, Any]) -> Operand:
        destination = {"out": args[0]} if self.in_place else {}
        return self.operator.lower(call, *args, **kwargs, **destination)


# Stock rolls one axis at a time and sorts to accumulate, so a kernel repays such calls far sooner.
_SEVERAL_PASSES = 1024


def _of_input(args: Arguments) -> int:
    return args[0].numel()


def _of_index(args: Arguments) -> int:
    return args[2].numel()


def _of_source(args: Arguments) -> int:
    return args[3].numel()


def _of_expansion(args: Arguments) -> int:
    sizes = args[1]
    return abs(math.prod(sizes)) * (args[0].numel() if -1 in sizes else 1)


def _of_repeats(args: Arguments) -> int:
    return args[0].numel() * math.prod(args[1])


def _of_roll(args: Arguments) -> int:
    return args[0].numel() * (_SEVERAL_PASSES if len(args[1]) > 1 else 1)


def _of_put(args: Arguments) -> int:
    accumulates = len(args) > 3 and args[3]
    return _of_indexed(args) * (_SEVERAL_PASSES if accumulates else 1)


def _of_slices(args: Arguments) -> int:
    shape, dim = args[0].shape, args[1]
    extent = shape[dim] if -len(shape) <= dim < len(shape) else 1
    return args[0].numel() // (extent or 1) * args[2].numel()


def _of_indexed(args: Arguments) -> int:
    for dim, index in enumerate(args[1]):
        if index is not None:
            return _of_slices((args[0], dim, index))
    return 0


def _named(name: str, *forms: str) -> tuple[str, ...]:
    return tuple(name + form for form in forms)


def _truth(name: str, every: bool) -> Operator:
    overloads = _named(name, "", ".dim", ".dims", ".all_out", ".out", ".dims_out")
    return Operator(name, Truth, partial(truths.truth, every=every), overloads, _of_input)


def _structured(name: str, lower: Callable[..., Operand], size: Callable[[Arguments], int]) -> Operator:
    return Operator(name, Scatter, lower, _named(name, "", "_", ".out"), size)


def _typed(name: str, kinds: Iterable[str], *forms: str) -> tuple[str, ...]:
    return tuple(name + form.format(kind) for form in (".{}", "_.{}", *forms) for kind in kinds)


# The out= forms missing here are composites in ATen, which call the functional form.
_BUILT_IN = (
    Operator(
        "expand_copy",
        Copy,
        copies.expand_copy,
        _named("expand_copy", "", ".out"),
        _of_expansion,
        every_dtype=True,
    ),
    Operator("roll", Copy, copies.roll, ("roll",), _of_roll),
    Operator("flip", Copy, copies.flip, ("flip",), _of_input),
    Operator("repeat", Copy, copies.repeat, ("repeat",), _of_repeats, every_dtype=True),
    Operator(
        "masked_fill", Copy, copies.masked_fill, _typed("masked_fill", ("Scalar", "Tensor")), _of_input, 2
    ),
    Operator("gather", Gather, gathers.gather, ("gather", "gather.out"), _of_index),
    Operator("index_select", Gather, gathers.index_select, ("index_select", "index_select.out"), _of_slices),
    Operator("index", Gather, gathers.index, ("index.Tensor", "index.Tensor_out"), _of_indexed),
    _truth("any", every=False),
    _truth("all", every=True),
    _structured("index_reduce", scatters.index_reduce, _of_source),
    _structured("index_add", scatters.index_add, _of_source),
    _structured("index_copy", scatters.index_copy, _of_source),
    Operator(
        "index_fill",
        Scatter,
        scatters.index_fill,
        _typed("index_fill", ("int_Scalar", "int_Tensor")),
        _of_slices,
        3,
    ),
    Operator(
        "scatter",
        Scatter,
        scatters.scatter,
        _typed("scatter", ("src", "value", "reduce", "value_reduce"), ".{}_out"),
        _of_index,
    ),
    _structured("scatter_add", scatters.scatter_add, _of_index),
    Operator(
        "scatter_reduce",
        Scatter,
        scatters.scatter_reduce,
        _typed("scatter_reduce", ("two",), ".{}_out"),
        _of_index,
    ),
    Operator(
        "index_put",
        Scatter,
        scatters.index_put,
        ("index_put", "index_put_", "_index_put_impl_"),
        _of_put,
        2,
    ),
)

_operators = {operator.name: operator for operator in _BUILT_IN}


def operators() -> Mapping[str, Operator]:
    """The core's own. `dispatch.discovery` adds those of the plugins."""
    return _operators


def overloads() -> list[Overload]:
    return [Overload(operator, name) for operator in _operators.values() for name in operator.overloads]
