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
    Sort,
    ceil_div,
    is_contiguous,
    next_power_of_2,
)
from gems_cuda.kernels import buckets, segments
from gems_cuda.plans import tiling
from gems_cuda.plans.elementwise import has_wide_rows, needs_fixed_order
from gems_cuda.plans.tiling import VECTOR_BYTES, WARP, Shape, Space

_BUCKET_BLOCK = 1024
_SURVEYORS = 512
_MOST_SPREAD = 8
_MOST_TARGETS_PER_UPDATE = 16
_LEAST_SPAN = 8
_SHORT_RUN = 16
_LEAST_LONE_BYTES = 256
_LEAST_ELEMENTS_PER_UNIT = 2**15


def space(problem: Scatter, hardware: Hardware) -> Space:
    return {
        "warps": (1, 2, 4),
        "batch": (2, 4, 8),
        "threads": (512, 768, 1024, 2048, 4096),
        "joined": (16, 32, 64),
        "spread": (1, 4, _MOST_SPREAD),
    }


def plan(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if max(problem.updates * 2, problem.targets, problem.row_length * 4) >= tiling.INT32_LIMIT:
        return Decline("an edge holds its target and its update in 32 bits each")
    edges = Scratch("edges", torch.int64, problem.updates)
    few_updates = problem.targets > max(problem.updates * _MOST_TARGETS_PER_UPDATE, 2**16)
    by_sort = (
        needs_fixed_order(problem)
        or few_updates
        or (problem.targets + 1) * _MOST_SPREAD >= tiling.INT32_LIMIT
    )
    grouping = _sorting(problem, edges, hardware) if by_sort else _counting(problem, edges, hardware, config)
    repays = problem.elements >= hardware.compute_units * _LEAST_ELEMENTS_PER_UNIT * (4 if by_sort else 1)
    slower = None
    if not (problem.deterministic or (repays and has_wide_rows(problem))):
        slower = "sorting costs more than stock's atomics on rows this narrow or this few"
    return Plan([*grouping, *_reducing(problem, edges, hardware, config)], slower)


def _by_group(problem: Scatter, groups: Shape, last: int) -> Shape:
    """Values for the groups and one more axis; a single group is left out, which saves a division."""
    return (last,) if problem.groups == (1,) else (*groups, last)


def _bucket(problem: Scatter, hardware: Hardware, phase: Any, programs: int, **args: Any) -> Launch:
    args |= {
        "keys": Scratch("keys", torch.int32, problem.updates),
        "index": Pointer("index", problem.index_dtype),
        "phase": phase.value,
        "updates": problem.updates,
        "count": problem.count,
        "extent": problem.extent,
        "targets": problem.targets,
        "surveyors": _surveyors(problem, hardware),
        "shape": _by_group(problem, problem.groups, problem.count),
        "strides": _by_group(problem, *problem.split(problem.index)[:2]),
        "WRAP": problem.wrap_negative,
        "WIDE": problem.wide,
        "SURVEYORS": _SURVEYORS,
        "BLOCK": _BUCKET_BLOCK,
    }
    return Launch(buckets.bucket, (programs,), args, tiling.checked_options(hardware, 16))


def _surveyors(problem: Scatter, hardware: Hardware) -> int:
    """No more than run at once, since a few left for a second wave would double the time."""
    counters = min(problem.targets, problem.updates * _MOST_TARGETS_PER_UPDATE)
    return min(
        ceil_div(max(problem.updates, counters), _BUCKET_BLOCK), hardware.compute_units * 3, _SURVEYORS
    )


def _counting(problem: Scatter, edges: Scratch, hardware: Hardware, config: Config) -> list[Launch | Sort]:
    spread, bucket_count = config.get("spread", 4), problem.targets + 1
    memory = {
        "edges": edges,
        "ranks": Scratch("ranks", torch.int32, problem.updates),
        "counters": Scratch("counters", torch.int32, spread * bucket_count + 1),
        "disorder": Scratch("disorder", torch.int32, _SURVEYORS),
    }
    tiles = ceil_div(problem.updates, _BUCKET_BLOCK)
    phases = (
        (buckets.SURVEY, _surveyors(problem, hardware)),
        (buckets.COUNT, tiles),
        (buckets.ALLOT, ceil_div(bucket_count, _BUCKET_BLOCK)),
        (buckets.PLACE, tiles),
    )
    return [
        _bucket(problem, hardware, phase, programs, SPREAD=spread, **memory) for phase, programs in phases
    ]


def _sorting(problem: Scatter, edges: Scratch, hardware: Hardware) -> list[Launch | Sort]:
    unused = dict.fromkeys(("edges", "ranks", "counters", "disorder"))
    survey = _bucket(problem, hardware, buckets.SURVEY, _surveyors(problem, hardware), SPREAD=1, **unused)
    keys, order = (
        Scratch("sorted_keys", torch.int32, problem.updates),
        Scratch("order", torch.int64, problem.updates),
    )
    args = {"edges": edges, "keys": keys, "order": order, "updates": problem.updates, "BLOCK": _BUCKET_BLOCK}
    pairing = Launch(buckets.pair, (ceil_div(problem.updates, _BUCKET_BLOCK),), args)
    return [survey, Sort(survey.args["keys"], keys, order), pairing]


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
        "target_shape": _by_group(problem, problem.groups, problem.extent),
        "columns": problem.columns,
        "target_strides": _by_group(problem, out_groups, problem.stride),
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
        "update_shape": _by_group(problem, problem.groups, problem.count),
        "update_strides": _by_group(problem, source_groups, source_step),
        "source_columns": () if runs[1] else source_columns,
        "SELF": own_row,
        "STRIPS": strips_per_program,
        "COLUMNS": columns,
        "VECTOR": vector,
        "BATCH": batch,
    }
    programs = ceil_div(strips, strips_per_program) * ceil_div(length, columns)
    launches = [Launch(segments.reduce_strips, (programs,), stripping, {"num_warps": warps})]
    if problem.reduce != "assign":
        joined = config.get("joined", 32)
        joining = {**shared, "STRIPS": joined, "COLUMNS": WARP, "SHORT": _SHORT_RUN}
        programs = ceil_div(strips, joined) * ceil_div(length, WARP)
        launches.append(Launch(segments.join_runs, (programs,), joining, {"num_warps": joined // 4}))
    return launches
