"""Portable plans for Attention and its gradients."""

from __future__ import annotations

from dataclasses import replace

from gems_core.plugin import (
    Attention,
    AttentionBackward,
    Config,
    Decline,
    Hardware,
    Plan,
    Tiling,
    attention_backward_launches,
    attention_launches,
    ceil_div,
    head_side,
)
from gems_core.portable.tiling import LEAST_SIDE, largest_side, parts_to_fill, programs, reducible

_DEEPEST_HEAD = 256


def plan(problem: Attention, hardware: Hardware, config: Config) -> Plan | Decline:
    tiling = _tiling(problem, hardware, config)
    if isinstance(tiling, Decline):
        return tiling
    tiles = problem.batch * problem.heads * ceil_div(problem.queries, tiling.rows)
    parts = parts_to_fill(tiles, problem.keys // tiling.columns, hardware)
    return Plan(attention_launches(problem, hardware, replace(tiling, parts=parts)))


def plan_backward(problem: AttentionBackward, hardware: Hardware, config: Config) -> Plan | Decline:
    tiling = _tiling(problem.forward, hardware, config)
    if isinstance(tiling, Decline):
        return tiling
    return Plan(attention_backward_launches(problem, hardware, tiling, tiling))


def _tiling(problem: Attention, hardware: Hardware, config: Config) -> Tiling | Decline:
    depth, side = head_side(max(problem.depth, problem.value_depth)), largest_side(hardware)
    if depth > min(_DEEPEST_HEAD, hardware.max_reduce_elements or depth):
        return Decline("a head does not fit in one tile")
    keys = max(min(2 * side, 4 * side * side // depth) // problem.width, LEAST_SIDE)
    keys = reducible(keys, hardware)
    if problem.dtype in hardware.dot_dtypes:
        queries = LEAST_SIDE if problem.queries <= LEAST_SIDE else keys
    elif (hardware.max_tile_rank or 3) < 3:
        queries = 1
    else:
        keys, room = min(keys, LEAST_SIDE), min(hardware.max_tile_elements, 2 * side * side)
        queries = min(max(room // (keys * depth), 1), keys)
    return Tiling(queries, keys, programs=programs(hardware, config))
