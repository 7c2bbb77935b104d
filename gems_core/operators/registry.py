"""The core's own operators, and each overload of any operator as gems routes it."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from gems_core._compat.torch_private import has_kernel
from gems_core.plugin import Operator, pointwise_operators
from gems_core.plugin.operators import INDEXING
from gems_core.plugin.pointwise_operators import Formula, Pointwise
from gems_core.plugin.schemas import schema_of

Function = TypeVar("Function", bound=Callable[..., Any])

INEXACT = 4
"""The tolerance of an operator that stock's kernels do not all round alike."""

_declared: list[Operator] = []


def operator(
    function: Any, problem: type, family: str = INDEXING, **fields: Any
) -> Callable[[Function], Function]:
    """Declare the lowering below as an `Operator`. Unless `fields` say otherwise, it gives stock's bits."""

    def declare(lower: Function) -> Function:
        # The indexing operators take elements of any dtype as bits, so they take more than stock does.
        defaults: dict[str, Any] = {"family": family, "tolerance": 0, "probe_dtypes": family == INDEXING}
        _declared.append(Operator(function=function, problem=problem, lower=lower, **defaults | fields))
        return lower

    return declare


def pointwise(function: Any, **fields: Any) -> Callable[[Formula], Pointwise]:
    """As the plugin API's, but it gives stock's bits by default. It returns the lowering, for reuse."""

    def declare(formula: Formula) -> Pointwise:
        defaults: dict[str, Any] = {"tolerance": 0}
        declared = pointwise_operators.pointwise(function, **defaults | fields)(formula)
        _declared.append(declared)
        return cast(Pointwise, declared.lower)

    return declare


@functools.cache
def built_in() -> tuple[Operator, ...]:
    """Every operator that a module of this package declares."""
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
    return tuple(sorted(_declared, key=lambda declared: declared.lower.__module__))


@functools.cache
def is_built_in(declared: Operator) -> bool:
    return declared in built_in()


class Overload:
    def __init__(self, operator: Operator, function: Any) -> None:
        self.operator, self.function, self.schema = operator, function, schema_of(function)
        self.name = self.schema.name
        self.qualified_name = f"{self.schema.namespace}::{self.name}"
        self.is_random = torch.Tag.nondeterministic_seeded in function.tags
        self.replaces: Overload | None = None
        """The core's own, if this is a plugin's declaration of the same overload."""

    def is_decomposed_at(self, key: str) -> bool:
        """Whether PyTorch builds it from other operators, above autograd, for this dispatch key."""
        return self.operator.decomposes and not has_kernel(self.function, key)

    def __repr__(self) -> str:
        return self.qualified_name
