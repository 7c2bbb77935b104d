"""Looking up rows by token, and the gradient of that."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.operators.indexing import gather_along
from gems_core.operators.moves import assign, fill
from gems_core.operators.registry import INEXACT, operator
from gems_core.operators.updates import Update, apply_update, flattened, occurrences, spread
from gems_core.plugin import Draw, Gather, MapBuilder, Operand, Scatter, declare_index, empty, output, require
from gems_core.plugin.operators import Arguments
from gems_core.plugin.promotion import FLOATS
from gems_core.problems.layout import Axis

aten = torch.ops.aten

_declare = partial(operator, family="selection")


def _draw_tokens(d: Draw) -> tuple[torch.Tensor, int, int]:
    """The tokens, and the table's rows and columns."""
    *batch, columns = d.shape or (1,)
    rows = max((batch or [1])[0] // d.fan_in, 1) if d.typical else d.plan.choice((7, 1, 2, 40, 300))
    return d.lay_out(d.positions(batch, rows).to(d.index_dtype())), rows, columns


def _draw_embedding(d: Draw) -> Arguments:
    tokens, rows, columns = _draw_tokens(d)
    return (d.lay_out(d.values((rows, columns))), tokens), {}


def _looked_up(call: Mapping[str, Any]) -> int:
    return call["indices"].elements * (call["weight"].shape[-1] if call["weight"].rank else 0)


@_declare(aten.embedding.default, Gather, draw=_draw_embedding, size=_looked_up, probe_dtypes=True)
def embedding(
    weight: Operand, tokens: Operand, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Operand:
    require(weight.rank == 2, "the weight is not a matrix")
    rows, columns = weight.shape
    declare_index(tokens, rows)
    out, strides = output((*tokens.shape, columns), weight.dtype), (*[0] * tokens.rank, weight.strides[1])
    gather_along(out, weight, Axis(rows, weight.strides[:1]), strides, tokens, (*tokens.strides, 0))
    return out


def _draw_backward(d: Draw) -> Arguments:
    tokens, rows, columns = _draw_tokens(d)
    gradient = d.lay_out(d.terms((*tokens.shape, columns), "sum"))
    return (gradient, tokens, rows, d.plan.choice((-1, 0, rows - 1)), d.chance(0.3)), {}


@_declare(
    aten.embedding_dense_backward.default,
    Scatter,
    draw=_draw_backward,
    tolerance=INEXACT,
    stock_checks_indices=False,
)
def embedding_dense_backward(
    gradient: Operand, tokens: Operand, rows: int, padding_idx: int, scale_grad_by_freq: bool
) -> Operand:
    require(gradient.dtype in FLOATS, "the gradient is not a float")
    require(gradient.rank and gradient.shape[:-1] == tokens.shape, "the gradient has another shape")
    require(rows >= 0, "the number of rows is negative")
    declare_index(tokens, rows)
    out = fill(output((rows, gradient.shape[-1]), gradient.dtype), 0)
    if not gradient.elements:
        return out
    gradient, tokens = flattened(gradient, 0, tokens.rank), flattened(tokens, 0, tokens.rank)
    totals = out
    if scale_grad_by_freq:
        gradient = _over_frequency(gradient, tokens, rows)
        totals = out if out.dtype == gradient.dtype else fill(empty(out.shape, gradient.dtype), 0)
    update = Update("sum", include_self=False, stock_is_deterministic=True, zeroed=True)
    apply_update(totals, 0, spread(tokens, gradient.shape, 0), gradient, update)
    if totals is not out:
        assign(out, totals)
    if 0 <= padding_idx < rows:
        fill(out.narrow(0, padding_idx, 1), 0)
    return out


def _over_frequency(gradient: Operand, tokens: Operand, rows: int) -> Operand:
    """Each row is scaled before the sum, as in stock, since the sum of the unscaled ones could overflow."""
    counts, loop = occurrences(tokens, rows), MapBuilder(gradient.shape)
    token = ex.cast(loop.read(spread(tokens, gradient.shape, 0)), torch.int64)
    value = ex.widen(loop.read(gradient))
    count = loop.load(counts, token, (token >= 0) & (token < loop.scalar(rows, torch.int64)))
    scaled = loop.write(empty(gradient.shape, value.dtype), value / ex.cast(count, value.dtype))
    loop.solve()
    return scaled
