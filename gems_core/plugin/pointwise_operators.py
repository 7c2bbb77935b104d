"""Declaring a pointwise operator by its formula. All else comes from its schemas."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gems_core import expression as ex
from gems_core._compat.torch_private import is_overload
from gems_core.plugin.broadcasting import broadcast_shape, broadcast_size
from gems_core.plugin.lowering import call_device, current, output, output_dtype
from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.operands import Operand, require
from gems_core.plugin.operators import Operator
from gems_core.plugin.pointwise_builder import PointwiseBuilder
from gems_core.plugin.pointwise_draws import draw_call
from gems_core.plugin.promotion import FLOATS, Promotion
from gems_core.plugin.schemas import has_own_kernel, schema_of, with_forms
from gems_core.plugin.strides import elementwise_strides, preserved
from gems_core.problems import Map
from gems_core.problems.layout import Shape

Formula = Callable[..., Any]
Strides = Callable[[Shape, Sequence[Operand]], Shape]

_TENSORS = ("Tensor", "Optional[Tensor]")


def pointwise(
    function: Any,
    *,
    promotion: Promotion = Promotion.DEFAULT,
    dtypes: Collection[torch.dtype] = FLOATS,
    masks: tuple[str, ...] = (),
    broadcasts: bool = True,
    strides: Strides = elementwise_strides,
    examples: Mapping[str, Any] | None = None,
    **fields: Any,
) -> Callable[[Formula], Operator]:
    """Make an `Operator` of the formula below, for each overload of `function` and each of their forms.

    `function` may also be one functional overload, or a tuple of them. The formula takes the schema's
    arguments in order, with an `Expr` for each tensor and each ``Scalar`` or ``float``, and returns one for
    each result. It gets the `PointwiseBuilder` too if it has a keyword parameter ``loop``.

    A call is declined unless its common dtype is among `dtypes`, and unless its tensors have one shape or
    the operator `broadcasts`. `masks` names the bool tensors, which are not promoted. `strides` gives a new
    result's from its shape and the operands. `examples` has the values that the checks try for a parameter,
    or for a tensor a function that mends the drawn ones. `fields` are those of `Operator`. Its
    `host_scalars` are by default the tensors for which another overload takes a number.
    """
    functions = _functional_overloads(function)
    parameters = [p for each in functions for p in schema_of(each).inputs]
    tensors = {p.name for p in parameters if p.kind in _TENSORS}
    numbers = [p.name for p in parameters if p.name in tensors and p.kind not in _TENSORS]
    on_host = fields.pop("host_scalars", tuple(dict.fromkeys(numbers)))
    longest = max((schema_of(each).inputs for each in functions), key=len)
    roles = tuple(_role(p.name, p.kind, tensors, masks, on_host) for p in longest)
    draw = functools.partial(
        draw_call, functions, masks=masks, broadcasts=broadcasts, examples=examples or {}
    )
    defaults = {"family": "pointwise", "draw": draw, "size": broadcast_size, "host_scalars": on_host}

    def declare(formula: Formula) -> Operator:
        lower = Pointwise(formula, promotion, dtypes, roles, broadcasts, strides)
        lower.__module__ = formula.__module__
        return Operator(function=with_forms(*functions), problem=Map, lower=lower, **defaults | fields)

    return declare


def _functional_overloads(function: Any) -> tuple[Any, ...]:
    if isinstance(function, tuple) or is_overload(function):
        return function if isinstance(function, tuple) else (function,)
    overloads = (getattr(function, name) for name in function.overloads())
    return tuple(each for each in overloads if not schema_of(each).written and has_own_kernel(each))


def _role(name: str, kind: str, tensors: set[str], masks: Sequence[str], on_host: Sequence[str]) -> str:
    if name in tensors:
        return "mask" if name in masks else "operand or number" if name in on_host else "operand"
    return "number" if "number" in kind or "float" in kind else "other"


@dataclass(eq=False)
class Pointwise:
    """The lowering of a `pointwise` operator."""

    formula: Formula
    promotion: Promotion
    dtypes: Collection[torch.dtype]
    roles: tuple[str, ...]
    broadcasts: bool
    strides: Strides

    def __call__(self, *positional: Any, **named: Any) -> Operand | tuple[Operand, ...]:
        arguments = list(zip(self.roles, (*positional, *named.values()), strict=False))
        given = [(role, x) for role, x in arguments if x is not None and role != "other"]
        tensors = [x for _, x in given if isinstance(x, Operand)]
        lowering = current.get()
        require(tensors and (lowering.destinations or not lowering.in_place), "the tensor is on the host")
        for role, x in given:
            require(isinstance(x, Operand) or "number" in role, "a number stands for a tensor")
            require(role != "mask" or x.dtype == torch.bool, "the mask is not bool")
        skipped = ("mask",) if self.promotion is Promotion.WITH_SCALARS else ("mask", "number")
        dtype = self.promotion.common_dtype([x for role, x in given if role not in skipped])
        require(dtype in self.dtypes, "the operator does not take this dtype")

        loop = PointwiseBuilder(broadcast_shape(tensors), dtype)
        require(
            self.broadcasts or all(x.shape == loop.shape for x in tensors), "the operands differ in shape"
        )
        values = [self._value(loop, role, x) for role, x in arguments]
        computed = self.formula(*values, **({"loop": loop} if self._takes_loop else {}))
        laid_out = [self._as_iterated(role, x, dtype) for role, x in given if role != "number"]
        results = tuple(
            self._write(loop, value, laid_out)
            for value in (computed if isinstance(computed, tuple) else (computed,))
        )
        loop.solve()
        return results if isinstance(computed, tuple) else results[0]

    @functools.cached_property
    def _takes_loop(self) -> bool:
        return "loop" in inspect.signature(self.formula).parameters

    def _value(self, loop: PointwiseBuilder, role: str, argument: Any) -> Any:
        if argument is None or role == "other":
            return argument
        if role == "number":
            return loop.parameter(argument)
        if role == "mask":
            return loop.read(argument)
        return loop.operand(argument, widen=self.promotion is not Promotion.NO_OPMATH)

    def _as_iterated(self, role: str, argument: Any, dtype: torch.dtype) -> Operand:
        """An operand as stock's TensorIterator sees it, which may be a copy in the common dtype."""
        if not isinstance(argument, Operand):
            return Operand((), (), dtype)
        copies = call_device().type == "cpu" or self.promotion in (
            Promotion.WITH_SCALARS,
            Promotion.NO_OPMATH,
        )
        is_copied = copies and role != "mask" and argument.dtype != dtype
        return argument.viewed(argument.shape, preserved(argument)) if is_copied else argument

    def _write(self, loop: PointwiseBuilder, value: ex.Expr, operands: Sequence[Operand]) -> Operand:
        dtype = self.promotion.result_dtype(loop.dtype)
        stored, destination = output_dtype(dtype), next(iter(current.get().destinations), None)
        can_store = stored in REAL_DTYPES and self.promotion.can_store(dtype, stored)
        require(can_store, "the destination cannot take the result's dtype")
        if destination is not None and destination.shape == loop.shape:
            out = output(loop.shape, stored)
        else:
            require(stored == dtype, "out= has another dtype and another shape")
            out = output(loop.shape, stored, self.strides(loop.shape, operands))
        return loop.write(out, ex.cast(value, dtype))
