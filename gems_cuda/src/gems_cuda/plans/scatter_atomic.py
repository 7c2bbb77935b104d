"""Plans for Scatter with one lane for each update."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from gems_core.plugin import (
    Config,
    Decline,
    Hardware,
    Launch,
    Layout,
    Plan,
    Pointer,
    Scatter,
    Scratch,
    ceil_div,
    contiguous_strides,
    gcd,
    is_contiguous,
)
from gems_cuda.kernels import scatter_atomic
from gems_cuda.plans import tiling
from gems_cuda.plans.tiling import SECTOR_BYTES, WARP, Shape, Space
from gems_cuda.plans.traits import (
    has_wide_rows,
    is_crowded,
    is_float_sum,
    is_nearby,
    lands_directly,
    needs_fixed_order,
    stock_adds_in_place,
    stock_sorts,
)

ATOMIC = "cuda.scatter_atomic"
_STAGE_BLOCK = 1024
# Atomics on one address queue up, so a crowded sum is spread over so many copies of the output.
_COPIES = 4
_EXACT_IN_FLOAT32 = 2**24
_MOST_CELLS_PER_ELEMENT = 4
# Steps of this fraction of a circle spread out most evenly.
_GOLDEN_SECTION = (5, 13)


def space(problem: Scatter, hardware: Hardware) -> Space:
    return {"warps": (4, 8, 16), "unroll": (1, 2, 4, 8)}


@dataclass(frozen=True)
class _Destination:
    """Where updates land. `strides` span the problem's axes, with the indexed axis's in the count's place."""

    pointer: Pointer | Scratch
    strides: Shape
    alignment: int
    count_column: int | None = None
    """The extra column that counts a narrow mean's updates."""
    copies: int = 1
    tiny_copy: bool = False
    """One more copy follows, for terms so small that a float32 atomic could flush their sum."""


def _output(problem: Scatter) -> _Destination:
    groups, _, columns = problem.split(problem.out)
    return _Destination(
        Pointer("out", problem.dtype), (*groups, problem.stride, *columns), problem.out.alignment
    )


def _why_slower(problem: Scatter, hardware: Hardware) -> str | None:
    # Stock's narrow atomics slow down far more than a float32's where updates crowd.
    if is_crowded(problem) and stock_adds_in_place(problem):
        return None
    if _slice_length(problem, _output(problem), hardware) or (
        problem.reduce == "assign" and is_nearby(problem)
    ):
        return None
    # Only the scatter operators have groups.
    if problem.groups != (1,) and problem.row_length == 1 and problem.reduce in ("assign", "sum"):
        return "each element is one request to the L2 cache, in stock's kernel too"
    if stock_adds_in_place(problem) and problem.count <= problem.extent:
        return "stock adds so few updates in place, sooner than a wide copy of the output is made"
    if _outgrows_the_cache(problem, hardware) and problem.reduce != "assign" and not stock_sorts(problem):
        return "the output fits in the L2 cache, and its wide copy would not"
    return None


def _outgrows_the_cache(problem: Scatter, hardware: Hardware) -> bool:
    cells = problem.extent * problem.stride
    held = cells * problem.accumulator.itemsize * (2 if problem.reduce == "mean" else 1)
    lone = problem.row_length * problem.width < SECTOR_BYTES
    cache = hardware.cache_bytes or 0
    # Totals that fill over half the cache already lose to stock's sum, which is a single pass.
    return lone and cells * problem.width <= cache < held * (2 if stock_adds_in_place(problem) else 1)


def _repays_sorting(problem: Scatter, direct: bool, hardware: Hardware) -> bool:
    """Atomics straight on the output are one launch against a sort's several, and sums' are the quickest."""
    units = hardware.compute_units
    if not direct or problem.out.strides[-1] != 1:
        if problem.updates <= units * 8:
            return problem.elements >= units * 2**14
        staged = problem.targets * problem.row_length * 2
        return problem.elements >= units * 2**15 and problem.elements + staged >= units * 2**16
    least_bytes = units * (2**20 if problem.reduce == "sum" else problem.width * 2**16)
    return problem.updates > problem.targets and problem.elements * problem.width >= least_bytes


def plan_stores(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if not problem.unique and (problem.reduce != "assign" or problem.deterministic):
        return Decline("repeated indices would race")
    launch = _scatter(problem, _output(problem), None, hardware, config, atomic=False)
    return Plan([replace(launch, racy=not problem.unique)], _why_slower(problem, hardware))


def plan_atomics(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if problem.reduce in ("assign", "prod") or needs_fixed_order(problem):
        return Decline("no atomic gives this result")
    if stock_sorts(problem) and problem.dtype == torch.float32:
        return Decline("a float32 atomic flushes subnormals, which stock's sort keeps")
    direct = lands_directly(problem)
    cells = problem.targets * problem.row_length
    if not tiling.asked_for(ATOMIC, config):
        if has_wide_rows(problem) and _repays_sorting(problem, direct, hardware):
            return Decline("sorting wide rows by target is faster")
        # Stock's mean goes over the whole output too.
        most_cells = problem.elements * _MOST_CELLS_PER_ELEMENT * (2 if problem.reduce == "mean" else 1)
        if not direct and cells >= most_cells and tiling.fills_the_chip(cells, hardware):
            return Decline("a wide copy of the output would cost more than the updates")
    slower = _why_slower(problem, hardware)
    if direct and _copies(problem, hardware) == 1:
        return Plan([_scatter(problem, _output(problem), None, hardware, config, atomic=True)], slower)
    return replace(_through_totals(problem, hardware, config), slower=slower)


def _copies(problem: Scatter, hardware: Hardware) -> int:
    """How many copies of a sum to keep, if its targets are few enough for some to be very popular."""
    crowded = is_crowded(problem) and problem.count >= hardware.compute_units * 4096
    is_sum, held = problem.reduce in ("sum", "mean"), _totals_bytes(problem) * _COPIES
    return _COPIES if is_sum and crowded and held * 2 <= (hardware.cache_bytes or 0) else 1


def _totals_bytes(problem: Scatter) -> int:
    """Of the output, in the accumulator's dtype."""
    return problem.targets * problem.row_length * problem.accumulator.itemsize


def _through_totals(problem: Scatter, hardware: Hardware, config: Config) -> Plan:
    """Start a wide copy of the output, combine into it, and write back what was reached."""
    narrow = len(problem.columns) == 1 and problem.row_length * problem.accumulator.itemsize < SECTOR_BYTES
    count_column = None
    if (
        problem.reduce == "mean"
        and problem.accumulator == torch.float32
        and narrow
        and problem.count <= _EXACT_IN_FLOAT32
    ):
        count_column, problem = problem.row_length, replace(problem, columns=(problem.row_length + 1,))
    out, cells = _output(problem), problem.targets * problem.row_length
    shape = (*problem.groups, problem.extent, *problem.columns)
    order = _memory_order(shape, out.strides, count_column)
    dense = dict(zip(order, contiguous_strides(_permuted(shape, order)), strict=True))
    copies = _copies(problem, hardware)
    tiny_copy = problem.dtype == torch.bfloat16 and is_float_sum(problem)
    totals = Scratch("totals", problem.accumulator, cells * (copies + tiny_copy))
    counted = count_column is None and (problem.reduce == "mean" or not problem.include_self)
    counts = Scratch("counts", torch.int32, problem.targets) if counted else None
    staging = {
        "out": out.pointer,
        "totals": totals,
        "counts": counts,
        "total": cells,
        "targets": problem.targets,
        "count_column": count_column,
        "COPIES": copies,
        "TINY_COPY": tiny_copy,
        **tiling.shape_args(_permuted(shape, order)),
        "out_strides": _permuted(out.strides, order),
        "count_strides": _permuted(_count_strides(problem), order),
        "REDUCE": problem.reduce,
        "SELF": problem.include_self,
        "WIDE": problem.wide,
        "BLOCK": _STAGE_BLOCK,
    }
    grid = (ceil_div(cells, _STAGE_BLOCK),)
    start, finish = (
        Launch(scatter_atomic.stage, grid, {**staging, "finishing": finishing}, tiling.options(4))
        for finishing in (0, 1)
    )
    strides = tuple(dense.get(axis, 0) for axis in range(len(shape)))
    copy = _Destination(totals, strides, tiling.VECTOR_BYTES, count_column, copies, tiny_copy)
    combining = replace(_scatter(problem, copy, counts, hardware, config, atomic=True), racy=True)
    return Plan(tiling.with_pdl([start, combining, finish], hardware))


def _memory_order(shape: Shape, strides: Shape, count_column: int | None) -> list[int]:
    """The axes from the outermost in memory; a row with a `count_column` stays whole at any stride."""
    if count_column is not None:
        strides = (*strides[:-1], -1)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    return sorted(axes, key=lambda axis: -strides[axis]) or [0]


def _permuted(values: Shape, order: list[int]) -> Shape:
    return tuple(values[axis] for axis in order)


def _count_strides(problem: Scatter) -> Shape:
    return contiguous_strides((*problem.groups, problem.extent)) + (0,) * len(problem.columns)


def _stays_cached(problem: Scatter, hardware: Hardware) -> bool:
    held = _totals_bytes(problem)
    return tiling.fills_the_chip(problem.elements, hardware) and held * 4 <= (hardware.cache_bytes or 0)


def _tile_stride(tiles: int) -> int:
    """A step through the tiles that keeps neighbours apart in time, so each sees the other's extremes."""
    hop = tiles * _GOLDEN_SECTION[0] // _GOLDEN_SECTION[1]
    while gcd(hop, tiles) != 1:
        hop += 1
    return hop


def _slice_length(problem: Scatter, to: _Destination, hardware: Hardware) -> int | None:
    """Where each column has an index of its own, all updates to one slice of the columns come together."""
    last = len(problem.groups) - 1
    if _lane_order(problem, to)[-1] != last or to.strides[last] != 1:
        return None
    return tiling.cached_slice(problem.extent, problem.groups[-1], to.pointer.dtype.itemsize, hardware)


def _lane_order(problem: Scatter, to: _Destination) -> list[int]:
    """Lanes follow the source through memory, unless it is one value or cuts across the output's rows."""
    axis = len(problem.groups)
    by_source = problem.source.strides[axis] and not (problem.stride == 1 and is_nearby(problem))
    strides = problem.source.strides if by_source else to.strides
    order = _memory_order(problem.shape, strides, to.count_column)
    for first in range(axis + 1, len(problem.shape)):
        row = problem.shape[first:]
        if is_contiguous(row, to.strides[first:]) and math.prod(row) * problem.width >= SECTOR_BYTES:
            return sorted(order, key=lambda axis: axis * (axis >= first))
    return order


def _scatter(
    problem: Scatter,
    to: _Destination,
    counts: Scratch | None,
    hardware: Hardware,
    config: Config,
    atomic: bool,
) -> Launch:
    axis = len(problem.groups)
    order = _lane_order(problem, to)
    shape, width = _permuted(problem.shape, order), to.pointer.dtype.itemsize
    if length := _slice_length(problem, to, hardware):
        shape = (shape[-1] // length, *shape[:-1], length)

    def by_lane(strides: Shape) -> Shape:
        strides = _permuted(strides, order)
        return (strides[-1] * length, *strides) if length else strides

    def over_updates(strides: Shape) -> Shape:
        return by_lane((*strides[:axis], 0, *strides[axis + 1 :]))

    out = Layout(over_updates(to.strides), to.alignment)
    source = Layout(by_lane(problem.source.strides), problem.source.alignment)
    # Only a float32 sum has a vector atomic. The others stay scalar, so that neighbouring lanes coalesce.
    extreme = atomic and problem.reduce in ("amax", "amin")
    takes_vectors = to.pointer.dtype == torch.float32 and not extreme if atomic else source.strides[-1] <= 1
    vectorised = order[-1] > axis and takes_vectors
    vector = (
        tiling.whole_vector(width, shape[-1], out.run_divisor(width, to.strides[axis])) if vectorised else 1
    )
    hops = extreme and order[0] != axis and _stays_cached(problem, hardware)
    # A large program meets more of its own earlier updates, which spares their atomics.
    warps, unroll = (
        (16, 8) if hops else (4, 4 if vector == 1 and not extreme else 1 if to.count_column else 2)
    )
    warps = config.get("warps", warps)
    total, block = math.prod(shape) // vector, warps * WARP * config.get("unroll", unroll)
    column_strides = (0,) * (axis + 1) + contiguous_strides(problem.columns)
    args: dict[str, Any] = {
        "out": to.pointer,
        "counts": counts,
        "source": Pointer("source", problem.dtype),
        "index": Pointer("index", problem.index_dtype),
        "alpha": Pointer("alpha", problem.accumulator) if problem.scaled else None,
        "total": total,
        "extent": problem.extent,
        "stride": to.strides[axis],
        "source_step": source.strides[-1],
        "hop": _tile_stride(ceil_div(total, block)) if hops else None,
        **tiling.shape_args(tiling.in_vectors(shape, vector)),
        "out_strides": tiling.vector_strides(out.strides, vector),
        "source_strides": tiling.vector_strides(source.strides, vector),
        "index_strides": by_lane(problem.index.strides),
        "count_strides": over_updates(_count_strides(problem)) if counts else (),
        "column_strides": tiling.vector_strides(by_lane(column_strides), vector)
        if counts or to.count_column
        else (),
        "count_column": to.count_column,
        "cells": problem.targets * problem.row_length if to.copies > 1 or to.tiny_copy else 0,
        "COPIES": to.copies,
        "TINY_COPY": to.tiny_copy,
        "REDUCE": problem.reduce,
        "ATOMIC": atomic,
        "SELF": not atomic and problem.include_self and problem.reduce != "assign",
        "SOURCE": "each" if to.count_column else tiling.access(source, problem.width, vector),
        "WRAP": problem.wrap_negative,
        "WIDE": problem.wide,
        "BLOCK": block,
        "VECTOR": vector,
    }
    return Launch(
        scatter_atomic.scatter, (ceil_div(total, block),), args, tiling.checked_options(hardware, warps)
    )
