"""The Map of a pointwise call, whose operands have been broadcast and promoted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.expression.nodes import HALVES, Value, arithmetic
from gems_core.plugin.lowering import bits_of, call_device
from gems_core.plugin.map_builder import MapBuilder
from gems_core.plugin.operands import Operand, require, unwrap_host_scalar
from gems_core.plugin.promotion import Input, result_type


class PointwiseBuilder(MapBuilder):
    """What a `pointwise` formula gets as ``loop``, if it has a keyword parameter of that name."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(shape)
        self.dtype = dtype
        """The operands' common dtype. A formula gets them in its `opmath` dtype."""
        self.device_type = call_device().type
        """Whose stock kernels the results are to match. It is ``"cpu"`` in the simulator."""
        self._arguments: dict[Expr, Input] = {}

    def operand(self, argument: Input, widen: bool = True) -> Expr:
        """A tensor's element or a number, converted to the common dtype and then widened."""
        value = self._as(argument, self.dtype)
        value = ex.widen(value) if widen else value
        self._arguments[value] = argument
        return value

    def parameter(self, number: Any) -> Expr:
        """A number such as ``alpha``, in the `opmath` dtype. It must fit the common dtype."""
        require(not isinstance(number, complex), "a number is complex")
        is_whole = self.dtype.is_floating_point or not isinstance(number, float)
        require(is_whole, "a number is a float, and the operands are integers")
        bits_of(number, self.dtype)
        value = ex.widen(self.scalar(number, torch.float32 if self.dtype in HALVES else self.dtype))
        self._arguments[value] = number
        return value

    def argument(self, value: Expr) -> Input:
        """What the call gave for one of the formula's arguments."""
        return self._arguments[value]

    def own_dtype(self, value: Expr) -> torch.dtype:
        """The dtype of one of the formula's arguments, before promotion."""
        return result_type([self._arguments[value]])

    def number(self, value: Expr) -> Any:
        """The number behind one of the formula's arguments, to branch on; None for a device's tensor."""
        argument = self._arguments[value]
        if isinstance(argument, Operand):
            return None
        return unwrap_host_scalar(argument)

    def unrounded(self, value: Expr) -> Expr:
        """One of the formula's arguments, converted straight to the `opmath` dtype."""
        return self._as(self._arguments[value], value.dtype) if self.dtype in HALVES else value

    def rounded(self, value: Expr) -> Expr:
        """`value` as it would be after a store in the common dtype."""
        return ex.widen(ex.cast(value, self.dtype))

    def exp(self, x: Expr) -> Expr:
        """The fastest exponential that is accurate enough for the common dtype."""
        return ex.fast_exp(x) if self.dtype in HALVES else ex.exp(x)

    def divide(self, x: Value, y: Value) -> Expr:
        """The fastest quotient that is accurate enough for the common dtype."""
        return arithmetic("fast_divide" if self.dtype in HALVES else "div", x, y)

    def _as(self, argument: Input, dtype: torch.dtype) -> Expr:
        if isinstance(argument, Operand):
            return ex.cast(self.read(argument), dtype)
        return self.scalar(argument, dtype)
