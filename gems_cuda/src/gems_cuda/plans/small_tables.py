"""The plan for the gradient of an embedding with few rows, such as one of token types or of distances."""

from __future__ import annotations

import torch

from gems_core.plugin import Config, Decline, Hardware, Launch, Plan, Pointer, Scatter, Scratch, ceil_div, gcd
from gems_cuda.kernels import small_tables
from gems_cuda.plans import tiling
from gems_cuda.plans.tiling import WARP

NAME = "cuda.scatter_table"
# Each row costs a thread one register and one instruction for each of its elements.
_TARGETS = (4, 32)
# The widths of a tile. The widest has a vector for each lane of the one warp.
_COLUMNS = (8, 32, 128)
_MOST_CELLS = 2**20
_FEW_CELLS = 2048
# The neighbours that a thread takes from a row, and the loads that it has in flight.
_VECTOR, _BATCH = 4, 4
_PROGRAMS_PER_UNIT = 10


def plan(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if not (problem.zeroed and problem.reduce == "sum" and problem.accumulator == torch.float32):
        return Decline("it only sums floats of up to 32 bits into zeros")
    length, cells = problem.row_length, problem.extent * problem.row_length
    if problem.extent > _TARGETS[-1] or cells > _MOST_CELLS:
        return Decline("the output does not fit in registers")
    _, source_step, source_columns = problem.split(problem.source)
    has_rows = length == 1 or source_columns == problem.split(problem.out)[2] == (1,)
    is_dense = has_rows and (problem.extent == 1 or problem.stride == length)
    if not is_dense or problem.groups != (1,) or problem.scaled or problem.wrap_negative:
        return Decline("it needs contiguous rows, and one plain index")
    if not (tiling.asked_for(NAME, config) or tiling.fills_the_chip(problem.elements, hardware)):
        return Decline("so few updates are sorted as soon")

    columns = next((columns for columns in _COLUMNS if length <= columns), _COLUMNS[-1])
    updates, column_tiles = WARP * _VECTOR // columns, ceil_div(length, columns)
    # A part that had fewer updates would spend more on its totals than on them.
    wanted = hardware.compute_units * _PROGRAMS_PER_UNIT // column_tiles
    most = max(min(wanted, problem.count // (4 * problem.extent)), 1)
    span = ceil_div(problem.count, most * _BATCH * updates)
    parts = ceil_div(problem.count, span * _BATCH * updates)
    partials = Scratch("partials", torch.float32, parts * cells)
    is_aligned = gcd(_VECTOR, length, source_step, problem.source.alignment // problem.width) == _VECTOR
    summing = {
        "partials": partials,
        "source": Pointer("source", problem.dtype),
        "index": Pointer("index", problem.index_dtype),
        "count": problem.count,
        "extent": problem.extent,
        "row_length": length,
        "span": span,
        "source_step": source_step,
        "index_step": problem.split(problem.index)[1],
        "WIDE": problem.wide,
        "TARGETS": next(targets for targets in _TARGETS if problem.extent <= targets),
        "UPDATES": updates,
        "COLUMNS": columns,
        "VECTOR": _VECTOR if is_aligned else 1,
        "BATCH": _BATCH,
    }
    tall, wide = (512, 8) if cells <= _FEW_CELLS else (64, 64)
    joining = {
        "out": Pointer("out", problem.dtype),
        "partials": partials,
        "parts": parts,
        "cells": cells,
        "PARTS": tall,
        "CELLS": wide,
    }
    steps = [
        Launch(small_tables.sum_parts, (parts * column_tiles,), summing, tiling.checked_options(hardware, 1)),
        Launch(small_tables.join_parts, (ceil_div(cells, wide),), joining, tiling.options(16)),
    ]
    return Plan(tiling.with_pdl(steps, hardware))
