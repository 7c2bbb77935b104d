"""A valid call of each built-in operator, in each of its forms, from a Draw."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gems_core.conformance.checks import Call
from gems_core.conformance.observe import observe
from gems_core.samples.draw import Draw, Shape, resized

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
NUMERIC = ("prod", "mean", "amax", "amin")


@dataclass(frozen=True)
class Recipe:
    arguments: Callable[[Draw], Arguments]
    # How it can combine values with those of its first operand, which it then can also update in place.
    reductions: tuple[str, ...] = ()

    @property
    def forms(self) -> tuple[str, ...]:
        return ("functional", "in_place", "out") if self.reductions else ("functional", "out")


def draw_call(op: str, draw: Draw, form: str = "functional") -> Call:
    recipe = RECIPES[op]
    if recipe.reductions and draw.reduction is None:
        draw = dataclasses.replace(draw, reduction=draw.plan.choice(recipe.reductions))
    args, kwargs = recipe.arguments(draw)
    rounds = draw.reduction not in (None, "assign")
    call = Call(function_of(op, form), args, kwargs, rounds)
    if form == "out" and (result := observe(call, "cpu").values.get("result")) is not None:
        out = draw.lay_out(torch.full(result.shape, 55).to(result.dtype), written=True)
        resize = draw.layout in (None, "contiguous") and draw.chance(0.3)
        return dataclasses.replace(call, kwargs={**kwargs, "out": result.new_empty(0) if resize else out})
    return call


def function_of(op: str, form: str = "functional") -> Callable[..., Any]:
    # torch.ops has every form of every operator, but prints scatter's warning past any filter.
    if op == "scatter":
        return torch.Tensor.scatter_ if form == "in_place" else torch.scatter
    return getattr(torch.ops.aten, f"{op}_" if form == "in_place" else op)


def _input(d: Draw) -> torch.Tensor:
    return d.lay_out(d.values(d.shape))


def _extent(d: Draw, dim: int) -> int:
    return d.shape[dim] if d.shape else 1


def _count(d: Draw, dim: int) -> int:
    """How many indices to use along `dim`. Plain writes go to distinct places, as their order is free."""
    extent = _extent(d, dim)
    if not d.shape or not extent:
        return extent
    if d.reduction == "assign":
        return d.plan.choice((extent, (extent + 1) // 2))
    return d.plan.choice((extent, extent + 3, (extent + 1) // 2))


def _vector_index(d: Draw, dim: int, *, dtype: torch.dtype | None = None, wrap: bool = False) -> torch.Tensor:
    extent = _extent(d, dim)
    index = d.positions((_count(d, dim),), extent, 0 if d.reduction == "assign" else None)
    if wrap:
        index = index - extent * d.mask(index.shape, 0.3)
    return d.lay_out(index.to(dtype or d.index_dtype()), keep=0)


def _full_index(d: Draw, dim: int) -> torch.Tensor:
    narrow = d.chance(0.3)
    shape = resized([size - (narrow and size > 1) for size in d.shape], dim, _count(d, dim))
    index = d.positions(shape, _extent(d, dim), dim if d.reduction == "assign" else None)
    index = d.lay_out(index.to(d.index_dtype()), keep=dim)
    if 0 in index.stride()[1:] and dim % index.dim() == 0 and d.dtype.is_floating_point:
        # Stock's CPU path for broadcast rows raises on an int32 index, and misplaces rows that are narrow.
        if narrow:
            return index.contiguous()
        return index[tuple(slice(None if stride else 1) for stride in index.stride())].long().expand(shape)
    return index


def _terms(d: Draw, shape: Shape, *, written: bool = False) -> torch.Tensor:
    assert d.reduction is not None
    terms = d.terms(shape, d.reduction)
    # Broadcasting would repeat a factor until the product overflows.
    return d.lay_out(terms, written=written or d.reduction == "prod")


def _target(d: Draw) -> torch.Tensor:
    return _terms(d, d.shape, written=True)


def _scalar(d: Draw) -> Any:
    if d.dtype == torch.bool:
        return True
    if d.reduction == "prod":
        return -1 if d.dtype.is_signed else 1
    if d.dtype.is_floating_point:
        return d.plan.choice((-2.5, 3, 0.1, -math.inf) if d.reduction == "assign" else (-2.5, 3))
    return 1 - 2j if d.dtype.is_complex else 2**60 + 1 if d.dtype == torch.int64 else 3


def _fill_value(d: Draw) -> Any:
    return d.values(()) if d.chance(0.3) else _scalar(d)


def _expand_copy(d: Draw) -> Arguments:
    grown = [axis % len(d.shape) for axis in d.dims()] if d.shape else []
    source = [1 if axis in grown else size for axis, size in enumerate(d.shape)]
    sizes = [size if axis in grown or d.chance() else -1 for axis, size in enumerate(d.shape)]
    return (d.lay_out(d.values(source)), [2] * d.chance(0.3) + sizes), {}


def _roll(d: Draw) -> Arguments:
    dims = [] if not d.shape or (d.axis is None and d.chance(0.2)) else d.dims()
    dims += dims[:1] * d.chance(0.15)
    shifts = [d.plan.choice((1, -1, 0, 3, -16, 37, 2**33 + 5)) for _ in dims or [0]]
    return (_input(d), shifts, dims), {}


def _flip(d: Draw) -> Arguments:
    return (_input(d), d.dims()), {}


def _repeat(d: Draw) -> Arguments:
    counts = [1] * len(d.shape)
    for dim in d.dims()[:2] if d.shape else []:
        counts[dim] = d.plan.choice((2, 2, 3))
    return (_input(d), [2] * d.chance(0.3) + counts), {}


def _masked_fill(d: Draw) -> Arguments:
    shape = [1 if d.chance(0.25) else size for size in d.shape][d.chance(0.25) :]
    return (_target(d), d.lay_out(d.mask(shape, 0.4)), _fill_value(d)), {}


def _gather(d: Draw) -> Arguments:
    dim = d.dim()
    return (_input(d), dim, _full_index(d, dim)), {}


def _index_select(d: Draw) -> Arguments:
    dim = d.dim()
    return (_input(d), dim, _vector_index(d, dim)), {}


def _subscript(d: Draw) -> tuple[list[torch.Tensor | None], Shape]:
    """The indices of `x[:, i]`, and the shape that they select."""
    axis = d.dim() % max(len(d.shape), 1)
    index = _vector_index(d, axis, wrap=True)
    if len(index) % 2 == 0 and d.chance(0.4):
        index = index.unflatten(0, (2, len(index) // 2))
    return [*[None] * axis, index], (*d.shape[:axis], *index.shape, *d.shape[axis + 1 :])


def _index(d: Draw) -> Arguments:
    return (_input(d), _subscript(d)[0]), {}


def _truth(d: Draw, usual: bool) -> Arguments:
    style = d.plan.choice(("whole", "dim", "dim", "dims")) if d.axis is None else "dim"
    dims = {"whole": list(range(len(d.shape))), "dim": [d.dim()], "dims": d.dims()}[style]
    x = d.lay_out(d.truths(d.shape, dims, usual))
    return ((x,) if style == "whole" else (x, dims[0] if style == "dim" else dims, d.chance())), {}


def _rows(d: Draw, index_dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    dim = d.dim()
    index = _vector_index(d, dim, dtype=index_dtype)
    return _target(d), dim, index, _terms(d, resized(d.shape, dim, len(index)))


def _index_reduce(d: Draw) -> Arguments:
    return (*_rows(d), d.reduction), {"include_self": d.chance()}


def _index_add(d: Draw) -> Arguments:
    return _rows(d), {"alpha": 2} if d.dtype != torch.bool and d.chance(0.4) else {}


def _index_copy(d: Draw) -> Arguments:
    return _rows(d, torch.int64), {}


def _index_fill(d: Draw) -> Arguments:
    dim = d.dim()
    return (_target(d), dim, _vector_index(d, dim, dtype=torch.int64, wrap=True), _fill_value(d)), {}


def _elements(d: Draw) -> tuple[Any, ...]:
    dim = d.dim()
    index, spare = _full_index(d, dim), d.chance(0.3)
    return _target(d), dim, index, _terms(d, tuple(size + spare for size in index.shape))


def _scatter(d: Draw) -> Arguments:
    *args, source = _elements(d)
    kwargs = {"sum": {"reduce": "add"}, "prod": {"reduce": "multiply"}}.get(str(d.reduction), {})
    return (*args, _scalar(d) if d.chance(0.3) else source), kwargs


def _scatter_add(d: Draw) -> Arguments:
    return _elements(d), {}


def _scatter_reduce(d: Draw) -> Arguments:
    return (*_elements(d), d.reduction), {"include_self": d.chance()}


def _index_put(d: Draw) -> Arguments:
    indices, shape = _subscript(d)
    values = _terms(d, d.plan.choice((shape, shape, shape[-1:], ())))
    return (_target(d), indices, values, d.reduction == "sum"), {}


RECIPES = {
    "expand_copy": Recipe(_expand_copy),
    "roll": Recipe(_roll),
    "flip": Recipe(_flip),
    "repeat": Recipe(_repeat),
    "masked_fill": Recipe(_masked_fill, ("assign",)),
    "gather": Recipe(_gather),
    "index_select": Recipe(_index_select),
    "index": Recipe(_index),
    "any": Recipe(partial(_truth, usual=False)),
    "all": Recipe(partial(_truth, usual=True)),
    "index_reduce": Recipe(_index_reduce, NUMERIC),
    "index_add": Recipe(_index_add, ("sum",)),
    "index_copy": Recipe(_index_copy, ("assign",)),
    "index_fill": Recipe(_index_fill, ("assign",)),
    "scatter": Recipe(_scatter, ("assign", "sum", "prod")),
    "scatter_add": Recipe(_scatter_add, ("sum",)),
    "scatter_reduce": Recipe(_scatter_reduce, ("sum", *NUMERIC)),
    "index_put": Recipe(_index_put, ("assign", "sum")),
}
