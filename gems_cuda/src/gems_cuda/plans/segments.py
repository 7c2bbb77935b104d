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
from gems_cuda.plans.traits import has_wide_rows, is_crowded, stock_adds_in_place, stock_sorts

_LEAST_SPAN = 8
_SHORT_RUN = 16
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
    return Plan(tiling.chained([*steps, *_reducing(problem, edges, hardware, config)], hardware), slower)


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
    # A product starts from it all the same, since a zero there must not meet an overflow.
    late = vector == 1 and strips_per_program == 1 and problem.reduce != "prod"
    own_row = ("late" if late else "early") if combines_own else None
    # Deep batches hide the most latency, until a thread needs over 64 registers and strips must queue.
    crowded = own_row == "early" or (vector == 1 and per_thread > 4)
    batch = config.get("batch", 2 if crowded else 8 if vector > 1 and strips_per_program > 1 else 4)

    # As many strips as keep the chip busy, and no more: each may leave two pieces to join.
    lanes = hardware.compute_units * config.get("threads", 1024) * per_thread
    span = max(ceil_div(problem.updates, max(lanes // (ceil_div(length, columns) * columns), 1)), _LEAST_SPAN)
    span = ceil_div(span, batch) * batch
    strips, pitch = ceil_div(problem.updates, span), ceil_div(length, 4) * 4
    shared = {
        "out": Pointer("out", problem.dtype),
        "pieces": Scratch("pieces", problem.accumulator, 2 * strips * pitch),
        "piece_keys": Scratch("piece_keys", torch.int32, 2 * strips),
        "piece_counts": Scratch("piece_counts", torch.int32, 2 * strips),
        "strips": strips,
        "row_length": length,
        "pitch": pitch,
        "target_shape": by_group(problem, problem.groups, problem.extent),
        "columns": problem.columns,
        "target_strides": by_group(problem, out_groups, problem.stride),
        "out_columns": () if runs[0] else out_columns,
        "REDUCE": problem.reduce,
        "WIDE": problem.wide,
    }
    stripping = {
        **shared,
        "source": Pointer("source", problem.dtype),
        "alpha": Pointer("alpha", problem.accumulator) if problem.scaled else None,
        "edges": edges,
        "updates": problem.updates,
        "targets": problem.targets,
        "span": span,
        "update_shape": by_group(problem, problem.groups, problem.count),
        "update_strides": by_group(problem, source_groups, source_step),
        "source_columns": () if runs[1] else source_columns,
        "SELF": own_row,
        "STRIPS": strips_per_program,
        "COLUMNS": columns,
        "VECTOR": vector,
        "BATCH": batch,
    }
    programs = ceil_div(strips, strips_per_program) * ceil_div(length, columns)
    launches = [Launch(segments.reduce_strips, (programs,), stripping, {"num_warps": warps})]
    if problem.reduce != "assign" and strips > 1:
        launches.append(_joining(shared, tiling.fills_the_chip(problem.elements, hardware), config))
    return launches


def _joining(shared: dict[str, Any], large: bool, config: Config) -> Launch:
    """Few strips come of very long rows, so the tile is then wide where it is otherwise tall."""
    strips, joined = shared["strips"], config.get("joined", 32)
    tall, wide = (joined // 8, WARP * 8) if large and strips <= joined // 2 else (joined, WARP)
    args = {**shared, "STRIPS": tall, "COLUMNS": wide, "SHORT": _SHORT_RUN}
    programs = ceil_div(strips, tall) * ceil_div(shared["row_length"], wide)
    return Launch(segments.join_runs, (programs,), args, {"num_warps": joined // 4})
