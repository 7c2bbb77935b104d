"""``tril`` and ``triu``."""

from __future__ import annotations

import torch

from gems_core import expression as ex
from gems_core.operators.moves import COMMON_DTYPES, RARE_DTYPE, as_words
from gems_core.operators.registry import operator
from gems_core.plugin import Draw, Map, MapBuilder, Operand, output, prefer_stock, require, with_forms
from gems_core.plugin.operators import Arguments
from gems_core.problems.layout import MAX_ALIGNMENT

aten = torch.ops.aten


def _draw(d: Draw) -> Arguments:
    shape = (1, 1, *d.shape)[-max(len(d.shape), 2) :]
    return (d.lay_out(d.values(shape), written=True), d.plan.choice((0, 0, 1, -1, 5, -17, 2**40))), {}


@operator(with_forms(aten.tril.default), Map, draw=_draw, family="layout")
def tril(source: Operand, diagonal: int) -> Operand:
    return _triangle(source, diagonal, is_lower=True)


@operator(with_forms(aten.triu.default), Map, draw=_draw, family="layout")
def triu(source: Operand, diagonal: int) -> Operand:
    return _triangle(source, diagonal, is_lower=False)


def _triangle(source: Operand, diagonal: int, is_lower: bool) -> Operand:
    require(source.rank >= 2, "the input is not a matrix")
    require(source.dtype in COMMON_DTYPES, RARE_DTYPE)
    require(abs(diagonal) < 2**62, "the diagonal overflows")
    out = output(source.shape, source.dtype)
    in_place = out.slot == source.slot
    if in_place:
        prefer_stock("stock PyTorch writes only the zeros")
    *batch, rows, columns = source.shape
    # In the first row, the columns before this one are the lower triangle's.
    edge = min(max(diagonal + is_lower, -rows), columns)
    # A vector is read if any of it is kept, so that its load stays one access.
    skips = source.strides[-1] == 1 and not in_place
    vector = MAX_ALIGNMENT // source.dtype.itemsize
    vector = vector if skips and columns % vector == 0 else 1
    loop = MapBuilder((*batch, rows, columns // vector, vector))

    def in_vectors(x: Operand) -> Operand:
        return as_words(x).viewed(loop.shape, (*x.strides[:-1], x.strides[-1] * vector, x.strides[-1]))

    def is_kept(lane_step: int, first_lane: int) -> ex.Expr:
        distance = loop.coordinate((*[0] * len(batch), -1, vector, lane_step), first_lane - edge)
        return distance < 0 if is_lower else distance >= 0

    words = in_vectors(source)
    if skips:
        element = loop.load(words, loop.coordinate(words.strides), is_kept(0, 0 if is_lower else vector - 1))
    else:
        element = loop.read(words)
    loop.write(in_vectors(out), element if skips and vector == 1 else ex.where(is_kept(1, 0), element, 0))
    loop.solve()
    return out
