"""The ``_foreach_`` operators: another operator's lowering, once for each tensor of a list."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.expression.nodes import HALVES
from gems_core.operators.elementwise import arithmetic, comparisons, division, powers, rounding
from gems_core.operators.elementwise.activations import sigmoid
from gems_core.operators.elementwise.conventions import like_first
from gems_core.operators.elementwise.transcendental import BY_NAME
from gems_core.operators.extremes import max_
from gems_core.operators.memory_formats import has_strides
from gems_core.operators.moves import assign, fill
from gems_core.operators.reducing import finite_values
from gems_core.operators.registry import INEXACT, operator
from gems_core.operators.spreads import linalg_vector_norm
from gems_core.plugin import (
    Draw,
    HostScalar,
    Map,
    Operand,
    PointwiseBuilder,
    Reduce,
    call_device,
    output,
    require,
    with_forms,
)
from gems_core.plugin.lowering import current, decline_under_autocast
from gems_core.plugin.operators import Arguments
from gems_core.plugin.pointwise_draws import varied_values
from gems_core.plugin.pointwise_operators import Formula, Pointwise
from gems_core.plugin.schemas import schema_of
from gems_core.plugin.strides import is_dense
from gems_core.problems.layout import Shape

aten = torch.ops.aten

Tensors = tuple[Operand, ...]
_FUSED_ORDERS = (2, 1, float("inf"))


def _mean_size(arguments: Mapping[str, Any]) -> int:
    """gems launches once for each tensor, and stock once for many, so it is each one that must be large."""
    lists = (x for x in arguments.values() if isinstance(x, tuple) and x and isinstance(x[0], Operand))
    tensors = [x for x in next(lists, ()) if isinstance(x, Operand)]
    return sum(x.elements for x in tensors) // max(len(tensors), 1)


foreach = functools.partial(operator, family="foreach", size=_mean_size)


def _draw(functions: Sequence[Any], d: Draw, values: Any = varied_values) -> Arguments:
    shapes: list[Shape] = [
        d.shape,
        *(d.shape[d.plan.randint(0, 1) :] for _ in range(d.plan.choice((1, 0, 2)))),
    ]
    number = True if d.dtype == torch.bool else d.plan.choice((0.3, 2)) if d.dtype.is_floating_point else 3
    makers: dict[str, Callable[[], Any]] = {
        "List[Tensor]": lambda: [d.lay_out(values(d, shape), written=True) for shape in shapes],
        "List[number]": lambda: [number, *[2] * (len(shapes) - 1)],
        "Tensor": lambda: values(d, ()),
        "number": lambda: number,
    }
    inputs = [p for p in schema_of(d.plan.choice(functions)).inputs if p.kind in makers]
    args = tuple(makers[p.kind]() for p in inputs if not p.keyword_only)
    return args, {p.name: makers[p.kind]() for p in inputs if p.keyword_only}


def _rows(arguments: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The arguments for each tensor."""
    lengths = {len(x) for x in arguments if isinstance(x, tuple)}
    require(len(lengths) == 1 and 0 not in lengths, "the lists are empty, or differ in length")
    return [tuple(x[n] if isinstance(x, tuple) else x for x in arguments) for n in range(lengths.pop())]


def _is_fused(lists: Sequence[Tensors]) -> bool:
    """Whether stock takes one kernel for all the tensors, and not the plain operator for each."""

    def is_like(x: Operand, first: Operand) -> bool:
        return x.shape == first.shape and has_strides(x, first.strides) and x.dtype == lists[0][0].dtype

    return call_device().type == "cuda" and all(
        is_dense(row[0]) and all(is_like(x, row[0]) for x in row) for row in zip(*lists, strict=True)
    )


def _follow_plain_operators(lists: Sequence[Tensors]) -> None:
    """Stock calls the plain operator for each tensor, and autocast applies to that unless it is in place."""
    if not current.get().in_place and any(x.dtype in HALVES for tensors in lists for x in tensors):
        decline_under_autocast()


def _declare(
    name: str, overloads: Sequence[str], single: Pointwise, fused: Formula | None = None, **fields: Any
) -> None:
    """`fused` is the formula of stock's one kernel for floats, where that is not the formula of `single`."""
    packet = getattr(aten, f"_foreach_{name}", None)
    functions = [getattr(packet, each) for each in overloads if hasattr(packet, each)]
    if not functions:
        return
    at_once = dataclasses.replace(single, formula=fused or single.formula, strides=_like_the_list)

    @foreach(with_forms(*functions), Map, draw=functools.partial(_draw, functions), **fields)
    def lower(*positional: Any, **named: Any) -> list[Any]:
        arguments = [*positional, *named.values()]
        arguments += [1] * (len(single.roles) - len(arguments))  # Some overloads have no alpha.
        rows = _rows(arguments)
        lists = [x for x in arguments if isinstance(x, tuple) and isinstance(x[0], Operand)]
        are_floats = all(x.dtype.is_floating_point for x in lists[0])
        for x in arguments:
            require(not isinstance(x, Operand) or not x.rank, "the scalar tensor has axes")
            require(not isinstance(x, HostScalar) or are_floats, "a host's tensor would promote integers")
        lowering = single
        if _is_fused(lists):
            require(are_floats, "stock's own kernel for a list of integers has other rules")
            is_alike = all(x.dtype == lists[0][0].dtype for x in arguments if isinstance(x, Operand))
            lowering = at_once if is_alike else single
        else:
            _follow_plain_operators(lists)
        return [lowering(*row) for row in rows]


def _like_the_list(shape: Shape, operands: Sequence[Operand]) -> Shape:
    return like_first(shape, [x for x in operands if x.shape == shape])


def _true_divide(x: Expr, y: Expr, *, loop: PointwiseBuilder) -> Expr:
    return x / loop.unrounded(y)


def _plain_power(x: Expr, exponent: Expr) -> Expr:
    return ex.pow(x, exponent)


_NUMBERS = ("Scalar", "ScalarList")
_declare("add", ("List", *_NUMBERS, "Tensor"), arithmetic.add)
_declare("sub", ("List", *_NUMBERS), arithmetic.sub)
_declare("mul", ("List", *_NUMBERS), arithmetic.mul)
_declare("mul", ("Tensor",), arithmetic.mul, host_scalars=("other",))
_declare("div", ("List", "Scalar"), division.div)
_declare("div", ("ScalarList",), division.div, _true_divide)
_declare("div", ("Tensor",), division.div, host_scalars=("other",))
_declare("addcmul", _NUMBERS, arithmetic.addcmul)
_declare("addcdiv", _NUMBERS, arithmetic.addcdiv)
_declare("lerp", _NUMBERS, arithmetic.lerp)
_declare("lerp", ("List",), arithmetic.lerp_by_tensor)
_declare("pow", _NUMBERS, powers.pow_by_number, _plain_power, tolerance=INEXACT)
_declare("pow", ("List",), powers.pow_by_tensor, tolerance=INEXACT)
_declare("pow", ("ScalarAndTensor",), powers.pow_of_number, _plain_power, tolerance=INEXACT)
for _name in ("maximum", "clamp_min"):
    _declare(_name, ("List",), comparisons.clamp_min_by_tensor)
    _declare(_name, _NUMBERS, comparisons.clamp_min)
for _name in ("minimum", "clamp_max"):
    _declare(_name, ("List",), comparisons.clamp_max_by_tensor)
    _declare(_name, _NUMBERS, comparisons.clamp_max)

_EXACT = {
    "abs": arithmetic.abs_, "neg": arithmetic.neg, "sign": arithmetic.sign, "reciprocal": division.reciprocal,
    "ceil": rounding.ceil, "floor": rounding.floor, "round": rounding.round_, "trunc": rounding.trunc,
    "frac": rounding.frac,
}  # fmt: skip
for _name, _single in (_EXACT | BY_NAME | {"sqrt": powers.sqrt, "sigmoid": sigmoid}).items():
    _declare(_name, ("default",), _single, tolerance=0 if _name in _EXACT else INEXACT)


@foreach(aten._foreach_zero_.default, Map, draw=functools.partial(_draw, [aten._foreach_zero_.default]))
def foreach_zero_(targets: Tensors) -> None:
    for (target,) in _rows([targets]):
        fill(output(target.shape, target.dtype), 0)


@foreach(
    aten._foreach_copy_.default,
    Map,
    draw=functools.partial(_draw, [aten._foreach_copy_.default]),
    transfers=True,
)
def foreach_copy_(targets: Tensors, sources: Tensors, non_blocking: bool) -> None:
    for target, source in _rows([targets, sources]):
        assign(output(target.shape, target.dtype), source)


def _draw_norm(d: Draw) -> Arguments:
    (tensors,), _ = _draw([aten._foreach_max.default], d, finite_values)
    return (tensors, d.plan.choice(_FUSED_ORDERS)), {}


@foreach(aten._foreach_norm.Scalar, Reduce, draw=_draw_norm, tolerance=INEXACT)
def foreach_norm(tensors: Tensors, order: Any, dtype: torch.dtype | None) -> list[Operand]:
    norms = [linalg_vector_norm(x, order, None, False, dtype=dtype) for (x,) in _rows([tensors])]
    if not (_is_fused([tensors]) and order in _FUSED_ORDERS):
        _follow_plain_operators([tensors])
    return norms


@foreach(aten._foreach_max.default, Reduce, draw=functools.partial(_draw, [aten._foreach_max.default]))
def foreach_max(tensors: Tensors) -> list[Any]:
    return [max_(x) for (x,) in _rows([tensors])]
