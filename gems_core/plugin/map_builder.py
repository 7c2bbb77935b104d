"""What a lowering writes a Map with: it reads operands as values, and writes formulas of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.expression.body import LIVE, Body, MissingPrimitive
from gems_core.expression.nodes import parameter, walk
from gems_core.expression.spellings import EXACT
from gems_core.plugin.lowering import current, solve
from gems_core.plugin.operands import HostScalar, Number, Operand, Unsupported, require, unwrap_host_scalar
from gems_core.problems import Layout, Map
from gems_core.problems.layout import (
    MAX_ALIGNMENT,
    Axis,
    Shape,
    in_memory_order,
    merged,
    offset_dtype,
    sizes,
    strides_of,
)
from gems_core.problems.view import Table, View
from gems_core.symbolic.tape import apply

REAL_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
_NOT_REAL = "formulas take no complex numbers, 8-bit floats or wide unsigned integers"


class Source(NamedTuple):
    """An operand or a coordinate, before the axes are merged."""

    operand: Operand | None
    dtype: torch.dtype
    strides: Shape
    start: int = 0


class MapBuilder:
    """Collects one Map over `shape`. Read the inputs, `write` formulas of them, and then `solve`.

    Whatever no output depends on is left out. The call is declined if the chip lacks a dtype or a primitive.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self._hardware = current.get().hardware
        self._inputs: dict[Expr, Source] = {}
        self._read: dict[Expr, Operand] = {}
        self._scalars: dict[Expr, Any] = {}
        self._outputs: list[tuple[Source, Expr]] = []

    def read(self, operand: Operand) -> Expr:
        """The element of `operand`, which is broadcast to the shape, in its own dtype."""
        value = next((value for value, held in self._read.items() if held is operand), None)
        if value is None:
            value = self._input(_source(operand.broadcast_to(self.shape)))
            self._read[value] = operand
        return ex.cast(value, operand.dtype)

    def coordinate(self, strides: Sequence[int], start: int = 0) -> Expr:
        """``start`` plus each axis' position times its stride: an int32, or an int64 if it may not fit."""
        largest = abs(start) + Layout(tuple(strides)).reach(self.shape)
        dtype = offset_dtype(largest)
        # A loop computes it in the width of its offsets.
        return Expr("cast", dtype, [self._input(Source(None, dtype, tuple(strides), start))])

    def position(self, axis: int, start: int = 0) -> Expr:
        """The `coordinate` that counts along one axis, from `start`."""
        return self.coordinate([int(other == axis) for other in range(len(self.shape))], start)

    def scalar(self, value: Number | HostScalar, dtype: torch.dtype) -> Expr:
        """A number of the call, converted as C would. It arrives at launch, so any value is one kernel."""
        number = unwrap_host_scalar(value)
        require(dtype in REAL_DTYPES and not isinstance(number, complex), _NOT_REAL)
        if isinstance(number, float):
            exact = ex.opmath(dtype) if dtype.is_floating_point else torch.float64
        else:
            number = int(number) if isinstance(number, bool) else number
            require(-(2**63) <= number <= 2**63 - 1, "a number does not fit in 64 bits")
            exact = torch.int64
            if dtype.is_floating_point and abs(number) <= 2**53:
                number, exact = apply("to_float", number), ex.opmath(dtype)
            elif dtype == torch.int32:
                exact = dtype
        if exact == torch.float32:
            return ex.cast(self._scalar(number, exact), dtype)
        # Triton passes an integer in the width that its value needs, and a float64 only as its bits.
        word = torch.int64 if exact == torch.float64 else exact
        passed = self._scalar(apply("float_bits", number) if exact == torch.float64 else number, word)
        return ex.cast(ex.bitcast(Expr("cast", word, [passed]), exact), dtype)

    def load(self, operand: Operand, offset: Expr, inside: Expr | None = None) -> Expr:
        """The element `offset` elements past the first of `operand`; zero, and not read, unless `inside`."""
        dtype = _source(operand).dtype
        if not operand.elements:
            return ex.constant(0, operand.dtype)
        known = (value for value, held in self._scalars.items() if held is operand)
        table = next(known, None)
        table = self._scalar(operand, dtype) if table is None else table
        mask = LIVE if inside is None else inside & LIVE
        return ex.cast(Expr("load", dtype, [table, offset, mask, ex.constant(0, dtype)]), operand.dtype)

    def checked(self, value: Expr, holds: Expr, fault: str = "index out of range") -> Expr:
        """`value`, after a device assert that an index `holds`, on a chip that has them."""
        if "debug" not in self._hardware.assert_options():
            return value
        return Expr("checked", value.dtype, [value, holds | ~LIVE], f"gems: {fault}")

    def write(self, out: Operand, value: Expr) -> Operand:
        """Store `value`, cast to its dtype, in each element of `out`, which it returns."""
        require(out.shape == self.shape, "an output has another shape")
        self._outputs.append(stored(out, value))
        return out

    def solve(self) -> None:
        """Have a kernel compute what has been written, if there are any elements."""
        if self._outputs and all(self.shape):
            self._solve_map(self.shape, self._inputs, self._outputs)

    def _input(self, source: Source) -> Expr:
        value = parameter(("input", len(self._inputs)), source.dtype)
        self._inputs[value] = source
        return value

    def _scalar(self, held: Any, dtype: torch.dtype) -> Expr:
        value = parameter(("scalar", len(self._scalars)), dtype)
        self._scalars[value] = held
        return value

    def _solve_map(
        self, shape: Shape, inputs: dict[Expr, Source], outputs: Sequence[tuple[Source, Expr]]
    ) -> None:
        results = [value for _, value in outputs]
        used = supported_values(results)
        inputs, scalars = among(inputs, used), among(self._scalars, used)
        sources = [*(source for source, _ in outputs), *inputs.values()]
        axes = merged(in_memory_order(axes_over(shape, range(len(shape)), sources)), len(sources))
        operands: dict[str, Operand] = {}
        views = views_of(sources, axes, operands)
        body = self._body([*inputs, *scalars], results)
        passed, exact = passed_scalars(scalars.values(), operands), all(value.op in EXACT for value in used)
        either_zero = any(value.op in ("maximum", "minimum") for value in used)
        read, written = views[len(outputs) :], views[: len(outputs)]
        solve(Map(sizes(axes), read, written, passed, body, exact, either_zero), **operands)

    def _body(self, parameters: Sequence[Expr], results: Sequence[Expr]) -> Body:
        with declining_missing_primitives():
            return Body([*parameters, LIVE], results, tuple(self._hardware.primitives.items()))


def supported_values(results: Iterable[Expr]) -> set[Expr]:
    """All that `results` depend on. It declines the call if the chip lacks one of their dtypes."""
    used, dtypes = walk(results), current.get().hardware.dtypes
    for dtype in dict.fromkeys(value.dtype for value in used):
        require(dtype == torch.bool or dtype in dtypes, f"the hardware has no {dtype}")
    return set(used)


@contextlib.contextmanager
def declining_missing_primitives() -> Iterator[None]:
    try:
        yield
    except MissingPrimitive as reason:
        raise Unsupported(str(reason)) from None


def _source(operand: Operand) -> Source:
    require(operand.dtype in REAL_DTYPES, _NOT_REAL)
    return Source(operand, torch.int8 if operand.dtype == torch.bool else operand.dtype, operand.strides)


def stored(out: Operand, value: Expr) -> tuple[Source, Expr]:
    source = _source(out)
    return source, ex.cast(ex.cast(value, out.dtype), source.dtype)


def among(known: dict[Expr, Any], used: set[Expr]) -> dict[Expr, Any]:
    return {value: held for value, held in known.items() if value in used}


def axes_over(shape: Shape, axes: Iterable[int], sources: Sequence[Source]) -> list[Axis]:
    return [Axis(shape[axis], tuple(source.strides[axis] for source in sources)) for axis in axes]


def _named(operand: Operand, operands: dict[str, Operand]) -> str:
    name = f"operand{len(operands)}"
    operands[name] = operand
    return name


def views_of(
    sources: Sequence[Source], axes: Sequence[Axis], operands: dict[str, Operand], first: int = 0
) -> tuple[View, ...]:
    return tuple(
        View(
            operand and _named(operand, operands),
            dtype,
            Layout(strides_of(axes, column), operand.alignment if operand else MAX_ALIGNMENT),
            start,
        )
        for column, (operand, dtype, _, start) in enumerate(sources, first)
    )


def passed_scalars(scalars: Iterable[Any], operands: dict[str, Operand]) -> tuple[Any, ...]:
    return tuple(
        Table(_named(held, operands), _source(held).dtype) if type(held) is Operand else held
        for held in scalars
    )
