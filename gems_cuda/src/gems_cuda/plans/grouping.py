"""The steps that bring each target's updates together: by ranking, a counting sort or a stable sort."""

from __future__ import annotations

from typing import Any

import torch

from gems_core.plugin import Config, Hardware, Launch, Pointer, Scatter, Scratch, Sort, at_most, ceil_div
from gems_cuda.kernels import buckets
from gems_cuda.plans import tiling
from gems_cuda.plans.tiling import Shape
from gems_cuda.plans.traits import needs_fixed_order

_BUCKET_BLOCK = 1024
# The most programs of the first phase, which reads the index and finds whether it is sorted already.
_MAX_CHECKERS = 512
# The most counters for one target.
_MOST_SPREAD = 8
_MOST_PASSES = 8
# With more targets, a counting sort would mostly scan empty counters.
_MOST_TARGETS_PER_UPDATE = 16
# Ranking compares each update with every other, so it takes only a few.
_MOST_RANKED_PER_UNIT = 32
_RANKED_TOGETHER = 8

SPACE = {"spread": (1, 2, 4, _MOST_SPREAD), "passes": (1, 2, 4, _MOST_PASSES)}


def grouped(
    problem: Scatter, edges: Scratch, hardware: Hardware, config: Config
) -> tuple[list[Launch | Sort], int]:
    """The steps that fill `edges`, and the fewest elements that repay them."""
    units = hardware.compute_units
    sparse = problem.targets > max(problem.updates * _MOST_TARGETS_PER_UPDATE, 2**16)
    by_sort = (
        needs_fixed_order(problem) or sparse or (problem.targets + 1) * _MOST_SPREAD >= tiling.INT32_LIMIT
    )
    if problem.updates <= units * _MOST_RANKED_PER_UNIT * (2 if by_sort else 1):
        return [_ranking(problem, edges, hardware)], units * 2**14
    if by_sort:
        return _sorting(problem, edges, hardware), units * 2**17
    return _counting(problem, edges, hardware, config), units * 2**15


def by_group(problem: Scatter, groups: Shape, last: int) -> Shape:
    """Values for the groups and one more axis; a single group is left out, which saves a division."""
    return (last,) if problem.groups == (1,) else (*groups, last)


def _index_args(problem: Scatter) -> dict[str, Any]:
    return {
        "index": Pointer("index", problem.index_dtype),
        "updates": problem.updates,
        "count": problem.count,
        "extent": problem.extent,
        "targets": problem.targets,
        "shape": by_group(problem, problem.groups, problem.count),
        "strides": by_group(problem, *problem.split(problem.index)[:2]),
        "WRAP": problem.wrap_negative,
        "WIDE": problem.wide,
    }


def _ranking(problem: Scatter, edges: Scratch, hardware: Hardware) -> Launch:
    args = {"edges": edges, **_index_args(problem), "OWN": _RANKED_TOGETHER, "BLOCK": 8 * tiling.WARP}
    programs = ceil_div(problem.updates, _RANKED_TOGETHER)
    return Launch(buckets.rank_all, (programs,), args, tiling.checked_options(hardware, 8))


def _bucket(problem: Scatter, hardware: Hardware, phase: Any, programs: int, **args: Any) -> Launch:
    args |= {
        "keys": Scratch("keys", torch.int32, problem.updates),
        **_index_args(problem),
        "phase": phase.value,
        "checkers": _checkers(problem, hardware),
        "MAX_CHECKERS": _MAX_CHECKERS,
        "BLOCK": _BUCKET_BLOCK,
    }
    return Launch(buckets.bucket, (programs,), args, tiling.checked_options(hardware, 16))


def _checkers(problem: Scatter, hardware: Hardware) -> int:
    """No more than run at once, since a few left for a second wave would double the time."""
    counters = at_most(problem.targets, problem.updates * _MOST_TARGETS_PER_UPDATE)
    wanted = ceil_div(max(problem.updates, counters), _BUCKET_BLOCK)
    return at_most(wanted, min(hardware.compute_units * 3, _MAX_CHECKERS))


def _counting(problem: Scatter, edges: Scratch, hardware: Hardware, config: Config) -> list[Launch | Sort]:
    spread, bucket_count = config.get("spread", 4), problem.targets + 1
    passes = config.get("passes", _passes(problem, hardware))
    shared = {
        "window": ceil_div(bucket_count, passes),
        "SPREAD": spread,
        "edges": edges,
        "ranks": Scratch("ranks", torch.int32, problem.updates),
        "counters": Scratch("counters", torch.int32, spread * bucket_count),
        "disorder": Scratch("disorder", torch.int32, _MAX_CHECKERS),
    }
    tiles, checkers = ceil_div(problem.updates, _BUCKET_BLOCK), _checkers(problem, hardware)
    phases = ((buckets.CHECK_ORDER, checkers), (buckets.COUNT, tiles), (buckets.PLACE, tiles * passes))
    check, count, place = (_bucket(problem, hardware, *phase, **shared) for phase in phases)
    names = ("counters", "disorder", "targets", "checkers", "MAX_CHECKERS", "SPREAD", "BLOCK")
    args = {name: check.args[name] for name in names} | {
        "shares": Scratch("shares", torch.int32, _MAX_CHECKERS)
    }
    grid = (at_most(ceil_div(bucket_count, _BUCKET_BLOCK), _MAX_CHECKERS),)
    measure, allot = (
        Launch(buckets.allot, grid, {**args, "measuring": flag}, tiling.options(8)) for flag in (1, 0)
    )
    return [check, count, measure, allot, place]


def _passes(problem: Scatter, hardware: Hardware) -> int:
    """Each costs a read of the keys and ranks, and should write no more edges than stay in the cache."""
    edge_bytes = problem.updates * torch.int64.itemsize
    return at_most(ceil_div(edge_bytes * 3 // 2, hardware.cache_bytes or edge_bytes * 2), _MOST_PASSES)


def _sorting(problem: Scatter, edges: Scratch, hardware: Hardware) -> list[Launch | Sort]:
    unused = dict.fromkeys(("edges", "ranks", "counters", "disorder", "window"))
    check = _bucket(problem, hardware, buckets.CHECK_ORDER, _checkers(problem, hardware), SPREAD=1, **unused)
    keys, order = (
        Scratch("sorted_keys", torch.int32, problem.updates),
        Scratch("order", torch.int64, problem.updates),
    )
    args = {"edges": edges, "keys": keys, "order": order, "updates": problem.updates, "BLOCK": _BUCKET_BLOCK}
    pairing = Launch(buckets.pair, (ceil_div(problem.updates, _BUCKET_BLOCK),), args)
    return [check, Sort(check.args["keys"], keys, order), pairing]
