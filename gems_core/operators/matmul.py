"""Products of matrices and of vectors, with an addend or without."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.operators.registry import INEXACT, operator
from gems_core.plugin import (
    Draw,
    MapBuilder,
    Matmul,
    MatmulBuilder,
    Operand,
    Reduce,
    ReduceBuilder,
    bits_of,
    output,
    require,
    with_forms,
)
from gems_core.plugin.operands import Number
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import FLOATS

aten = torch.ops.aten

MATMUL: dict[str, Any] = {"family": "matmul", "tolerance": INEXACT, "reads_tf32_flag": True}


def multiplications(left: str, right: str) -> Callable[[Mapping[str, Any]], int]:
    """As `Operator.size`, for the factors of these names."""

    def size(arguments: Mapping[str, Any]) -> int:
        first, second = arguments[left], arguments[right]
        return first.elements * second.shape[-1] if second.rank > 1 else first.elements

    return size


def drawn_sizes(d: Draw) -> tuple[int, int, int, int]:
    """The batch, rows, depth and columns. The shape is that of the left factor."""
    *outer, rows, depth = (1, 1, *d.shape)
    if d.axis == 0 and len(d.shape) == 1:
        rows, depth = depth, 3
    return (
        math.prod(outer),
        rows,
        depth,
        depth if d.typical and depth < 1024 else d.plan.choice((24, 1, 7, 67)),
    )


def _drawn_factor(d: Draw, *shape: int, written: bool = False) -> torch.Tensor:
    return d.lay_out(d.terms(shape, "sum"), written=written)


def _drawing(left: str, right: str, addend: str | None = None) -> Callable[[Draw], Arguments]:
    """Each operand is spelled by its axes: the batch, rows, depth and columns."""

    def draw(d: Draw) -> Arguments:
        batch, rows, depth, columns = drawn_sizes(d)
        sizes = {"b": batch, "r": rows if "b" in left else batch * rows, "d": depth, "c": columns}
        factors = [_drawn_factor(d, *(sizes[axis] for axis in axes)) for axes in (left, right)]
        if addend is None:
            return tuple(factors), {}
        scalars = {"beta": d.plan.choice((1, 0, -2, 0.5)), "alpha": d.plan.choice((1, 3, -0.25))}
        return (_drawn_factor(d, *(sizes[axis] for axis in addend), written=True), *factors), scalars

    return draw


def _as_batch(matrix: Operand) -> Operand:
    return matrix if matrix.rank == 3 else matrix.viewed((1, *matrix.shape), (0, *matrix.strides))


def _scaled(loop: MapBuilder, value: ex.Expr, factor: Number) -> ex.Expr:
    require(not isinstance(factor, complex), "a factor is complex")
    bits_of(factor, value.dtype)
    return value * loop.scalar(factor, value.dtype)


def _with_addend(loop: MapBuilder, total: ex.Expr, addend: Operand, beta: Number, alpha: Number) -> ex.Expr:
    # Whether stock then reads the factors, and so meets their NaNs, depends on its BLAS.
    require(alpha != 0, "alpha is zero")
    require(not isinstance(beta, complex), "a factor is complex")
    value, added = _scaled(loop, total, alpha), ex.widen(loop.read(addend))
    return value if beta == 0 else value + _scaled(loop, added, beta)


def _product(
    rank: int,
    left: Operand,
    right: Operand,
    addend: Operand | None = None,
    beta: Number = 1,
    alpha: Number = 1,
) -> Operand:
    require(left.rank == right.rank == rank, "a factor has the wrong rank")
    loop = MatmulBuilder(_as_batch(left), _as_batch(right))
    value = loop.total
    if addend:
        require(addend.dtype == left.dtype and addend.rank <= rank, "the addend does not fit the product")
        if not left.shape[-1] and beta != 0:
            value = -value  # Stock adds nothing, and only -0.0 leaves every addend as it is.
        value = _with_addend(loop, value, addend, beta, alpha if left.shape[-1] else 1)
    out = output(loop.shape[-rank:], left.dtype)
    loop.write(_as_batch(out), value)
    loop.solve()
    return out


@operator(
    with_forms(aten.mm.default),
    Matmul,
    draw=_drawing("rd", "dc"),
    size=multiplications("self", "mat2"),
    **MATMUL,
)
def mm(left: Operand, right: Operand) -> Operand:
    return _product(2, left, right)


@operator(
    with_forms(aten.bmm.default),
    Matmul,
    draw=_drawing("brd", "bdc"),
    size=multiplications("self", "mat2"),
    **MATMUL,
)
def bmm(left: Operand, right: Operand) -> Operand:
    return _product(3, left, right)


@operator(
    with_forms(aten.addmm.default),
    Matmul,
    draw=_drawing("rd", "dc", "rc"),
    size=multiplications("mat1", "mat2"),
    **MATMUL,
)
def addmm(addend: Operand, left: Operand, right: Operand, *, beta: Number, alpha: Number) -> Operand:
    return _product(2, left, right, addend, beta, alpha)


@operator(
    with_forms(aten.baddbmm.default),
    Matmul,
    draw=_drawing("brd", "bdc", "brc"),
    size=multiplications("batch1", "batch2"),
    **MATMUL,
)
def baddbmm(addend: Operand, left: Operand, right: Operand, *, beta: Number, alpha: Number) -> Operand:
    return _product(3, left, right, addend, beta, alpha)


def _sums_of_products(left: Operand, vector: Operand) -> tuple[ReduceBuilder, ex.Expr]:
    require(vector.rank == 1 and vector.shape[0] == left.shape[-1], "the sizes do not match")
    require(left.dtype == vector.dtype, "the factors have different dtypes")
    require(left.dtype in FLOATS, "products take only floats of 16 bits or more")
    loop = ReduceBuilder(left.shape, [left.rank - 1])
    return loop, loop.sum(ex.widen(loop.read(left)) * ex.widen(loop.read(vector)))


@operator(
    with_forms(aten.addmv.default),
    Reduce,
    draw=_drawing("rd", "d", "r"),
    size=multiplications("mat", "vec"),
    **MATMUL,
)
def addmv(addend: Operand, matrix: Operand, vector: Operand, *, beta: Number, alpha: Number) -> Operand:
    """``mv`` calls it too."""
    require(matrix.rank == 2, "a factor has the wrong rank")
    require(addend.dtype == matrix.dtype and addend.rank <= 1, "the addend does not fit the product")
    # Stock gives an empty sum the addend's own shape, and rounds beta first.
    require(matrix.elements, "the matrix is empty")
    loop, total = _sums_of_products(matrix, vector)
    column = addend.broadcast_to(matrix.shape[:1])
    value = _with_addend(loop, total, column.viewed((*column.shape, 1), (*column.strides, 0)), beta, alpha)
    out = loop.write_row(output(column.shape, matrix.dtype), value)
    loop.solve()
    return out


@operator(aten.dot.default, Reduce, draw=_drawing("d", "d"), **MATMUL)
def dot(left: Operand, right: Operand) -> Operand:
    require(left.rank == 1, "a factor has the wrong rank")
    loop, total = _sums_of_products(left, right)
    out = loop.write_row(output((), left.dtype), total)
    loop.solve()
    return out
