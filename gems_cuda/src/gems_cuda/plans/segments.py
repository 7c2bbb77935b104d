"""The plan for Scatter that sorts updates by target and reduces each run."""

from __future__ import annotations

from typing import Any

import torch

from gems_core.plugin import (
    Config,
    Decline,
    Hardware,
    Launch,
    Plan,
    Pointer,
    Scatter,
    Scratch,
    ceil_div,
    is_contiguous,
    next_power_of_2,
)
from gems_cuda import stock
from gems_cuda.kernels import segments
from gems_cuda.plans import grouping, tiling
from gems_cuda.plans.grouping import by_group
from gems_cuda.plans.tiling import VECTOR_BYTES, WARP, Space
from gems_cuda.plans.traits import (
    has_wide_rows,
    is_crowded,
    is_float_sum,
    stock_adds_in_place,
    stock_sorts,
    sums_may_overflow,
)

# The fewest updates in a strip.
_LEAST_SPAN = 8
_SHORT_RUN = 16
_FACTORS_IN_FLIGHT = 8
_LEAST_LONE_BYTES = 256
_LEAST_SPARSE_BYTES = 128


def space(problem: Scatter, hardware: Hardware) -> Space:
    return {
        "warps": (1, 2, 4),
        "batch": (2, 4, 8),
        "threads": (512, 768, 1024, 2048, 4096),
        "joined": (16, 32, 64),
        **grouping.SPACE,
    }


def plan(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if max(problem.updates * 2, problem.targets, problem.row_length * 4) >= tiling.INT32_LIMIT:
        return Decline("an edge holds its target and its update in 32 bits each")
    edges = Scratch("edges", torch.int64, problem.updates)
    steps, least_elements = grouping.grouped(problem, edges, hardware, config)
    # Stock multiplies by compare-and-swap, which retries where updates crowd.
    retries = problem.reduce == "prod" and problem.row_length > 1 and is_crowded(problem)
    # Each short row of the output is then a random read and write for an update or two.
    sparse = problem.count <= problem.extent * 2 and problem.row_length * problem.width < _LEAST_SPARSE_BYTES
    suits = retries or (has_wide_rows(problem) and not (sparse and stock_adds_in_place(problem)))
    # Where its kernel would race, the deterministic flag makes stock sort too.
    both_sort = stock_sorts(problem) or (problem.deterministic and stock.races(problem))
    slower = None
    if not (both_sort or (suits and problem.elements >= least_elements)):
        slower = "sorting costs more than stock's atomics on rows this narrow or this few"
    return Plan(tiling.with_pdl([*steps, *_reducing(problem, edges, hardware, config)], hardware), slower)


def _reducing(problem: Scatter, edges: Scratch, hardware: Hardware, config: Config) -> list[Launch]:
    width, length = problem.width, problem.row_length
    out_groups, _, out_columns = problem.split(problem.out)
    source_groups, source_step, source_columns = problem.split(problem.source)
    runs = [is_contiguous(problem.columns, strides) for strides in (out_columns, source_columns)]
    divisors = (problem.out.run_divisor(width, problem.stride), problem.source.run_divisor(width))
    vector = tiling.whole_vector(width, length, *divisors) if all(runs) else 1
    columns = min(next_power_of_2(length), WARP * min(VECTOR_BYTES // width, 8))
    if not tiling.fills_the_chip(problem.elements, hardware):
        vector, columns = 1, WARP
    combines_own = problem.include_self and problem.reduce != "assign"
    warps, per_thread = config.get("warps", 1), vector
    if vector == 1 or (columns * width >= _LEAST_LONE_BYTES and not combines_own):
        # A warp to each strip, even if that shortens the vectors.
        per_thread = max(columns // WARP, 1)
        vector = min(vector, per_thread)
    strips_per_program = max(warps * WARP * per_thread // columns, 1)
    # Reading the output's row late spares registers, which only lone elements run short of.
    late = vector == 1 and strips_per_program == 1
    own_row = ("late" if late else "early") if combines_own else None
    # Deep batches hide the most latency, until a thread needs over 64 registers and strips must queue.
    is_heavy = own_row == "early" or (vector == 1 and per_thread > 4)
    batch = config.get("batch", 2 if is_heavy else 8 if vector > 1 and strips_per_program > 1 else 4)

    # As many strips as keep the chip busy, and no more: each may leave two pieces to join.
    lanes = hardware.compute_units * config.get("threads", 1024) * per_thread
    span = max(ceil_div(problem.updates, max(lanes // (ceil_div(length, columns) * columns), 1)), _LEAST_SPAN)
    span = ceil_div(span, batch) * batch
    strips, pitch = ceil_div(problem.updates, span), ceil_div(length, 4) * 4
    totals = _total_dtype(problem)
    runs_in_strips = {
        "out": Pointer("out", problem.dtype),
        "source": Pointer("source", problem.dtype),
        "edges": edges,
        "pieces": Scratch("pieces", totals, 2 * strips * pitch),
        "piece_keys": Scratch("piece_keys", torch.int32, 2 * strips),
        "updates": problem.updates,
        "targets": problem.targets,
        "strips": strips,
        "span": span,
        "row_length": length,
        "pitch": pitch,
        "update_shape": by_group(problem, problem.groups, problem.count),
        "target_shape": by_group(problem, problem.groups, problem.extent),
        "columns": problem.columns,
        "update_strides": by_group(problem, source_groups, source_step),
        "target_strides": by_group(problem, out_groups, problem.stride),
        "source_columns": () if runs[1] else source_columns,
        "out_columns": () if runs[0] else out_columns,
        "WIDE": problem.wide,
    }
    reducing = {
        **runs_in_strips,
        "alpha": Pointer("alpha", problem.accumulator) if problem.scaled else None,
        "piece_counts": Scratch("piece_counts", torch.int32, 2 * strips),
        "REDUCE": problem.reduce,
    }
    tile = {
        "SELF": own_row,
        "STRIPS": strips_per_program,
        "COLUMNS": columns,
        "VECTOR": vector,
        "BATCH": batch,
    }
    programs = ceil_div(strips, strips_per_program) * ceil_div(length, columns)
    stripping = Launch(segments.reduce_strips, (programs,), reducing | tile, tiling.options(warps))
    if problem.reduce == "assign" or strips == 1:
        return [stripping]
    if problem.reduce == "prod" and problem.dtype.is_floating_point:
        return [stripping, _multiplying(runs_in_strips)]
    reducing["OVERFLOWS"] = sums_may_overflow(problem) and totals == problem.accumulator
    return [stripping, _joining(reducing, tiling.fills_the_chip(problem.elements, hardware), config)]


def _total_dtype(problem: Scatter) -> torch.dtype:
    """Stock's fixed order rounds some sums better than strips do. In float64, strips match it on all."""
    return torch.float64 if problem.deterministic and is_float_sum(problem) else problem.accumulator


def _joining(args: dict[str, Any], large: bool, config: Config) -> Launch:
    """Few strips come of very long rows, so the tile is then wide where it is otherwise tall."""
    strips, joined = args["strips"], config.get("joined", 32)
    tall, wide = (joined // 8, WARP * 8) if large and strips <= joined // 2 else (joined, WARP)
    programs = ceil_div(strips, tall) * ceil_div(args["row_length"], wide)
    tile = {"STRIPS": tall, "COLUMNS": wide, "SHORT": _SHORT_RUN}
    return Launch(segments.join_runs, (programs,), args | tile, tiling.options(joined // 4))


def _multiplying(args: dict[str, Any]) -> Launch:
    tall, wide = (1, WARP) if args["row_length"] > WARP // 4 else (WARP, 1)
    programs = ceil_div(args["strips"], tall) * ceil_div(args["row_length"], wide)
    tile = {"STRIPS": tall, "COLUMNS": wide, "BATCH": _FACTORS_IN_FLIGHT}
    return Launch(segments.multiply_runs, (programs,), args | tile, tiling.options(1))
