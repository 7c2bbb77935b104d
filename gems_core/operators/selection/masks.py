"""Operators whose result has an entry for each element that a mask selects."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from gems_core.operators.registry import operator
from gems_core.operators.selection.compacting import READ_BACK_FACTOR, select
from gems_core.plugin import Compaction, Draw, Operand, output, require, with_forms
from gems_core.plugin.broadcasting import broadcast_shape, broadcast_size
from gems_core.plugin.operators import Arguments
from gems_core.samples import drawn

aten = torch.ops.aten

_declare = partial(operator, problem=Compaction, family="selection", probe_dtypes=True)


def _draw_nonzero(d: Draw) -> Arguments:
    values = d.values(d.shape)
    return (d.lay_out(torch.where(drawn.selection(d, d.shape), values, values.new_zeros(()))),), {}


def _nonzero_size(call: Mapping[str, Any]) -> int:
    # Stock has no second step here, as it has after finding a mask's positions.
    return call["self"].elements // (2 * READ_BACK_FACTOR)


@_declare(with_forms(aten.nonzero.default), draw=_draw_nonzero, size=_nonzero_size)
def nonzero(source: Operand) -> Operand:
    rank = source.rank
    if not source.elements:
        return output((0, rank), torch.int64, (1, 0))
    selected = select(source)
    count = selected.count()
    out = output((count, rank), torch.int64, (1, count))
    return selected.compact(out, *(tuple(int(a == b) for b in range(rank)) for a in range(rank)))


def _draw_masked_select(d: Draw) -> Arguments:
    shape = d.shape[1:] if d.chance(0.3) else d.shape
    return (drawn.tensor(d), d.lay_out(drawn.selection(d, shape))), {}


def _selected_size(call: Mapping[str, Any]) -> int:
    return broadcast_size(call) // READ_BACK_FACTOR


@_declare(with_forms(aten.masked_select.default), draw=_draw_masked_select, size=_selected_size)
def masked_select(source: Operand, mask: Operand) -> Operand:
    require(mask.dtype == torch.bool, "the mask is not bool")
    shape = broadcast_shape((source, mask))
    source, mask = source.broadcast_to(shape), mask.broadcast_to(shape)
    if not mask.elements:
        return output((0,), source.dtype)
    selected = select(mask)
    return selected.compact(output((selected.count(),), source.dtype), source)
