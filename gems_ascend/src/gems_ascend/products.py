"""Matmul and Attention on the cube cores: the core's kernels, in tiles that fit their buffers."""

from __future__ import annotations

from typing import Literal

from gems_ascend import chips
from gems_core.plugin import (
    Attention,
    AttentionBackward,
    Config,
    Decline,
    Hardware,
    Matmul,
    Plan,
    Tiling,
    View,
    attention_backward_launches,
    attention_launches,
    head_side,
    matmul_launches,
    padded_copy,
)

NOT_ON_950 = Decline("for a 950, the compiler turns tl.dot into routines that its library lacks")
NOT_IN_ROWS = Decline("a cube core moves only matrices whose rows are dense")
_FACTORS: tuple[Literal["left", "right"], ...] = ("left", "right")
_FRACTAL = 16
"""The side of the blocks that a cube core multiplies."""
_DEEPEST_HEAD = 256
_SMALL_HEAD_BYTES = 256


def plan_matmul(problem: Matmul, hardware: Hardware, config: Config) -> Plan | Decline:
    if chips.is_950(hardware.arch):
        return NOT_ON_950
    if not _has_dense_rows(problem.outputs[0]) and problem.grouped != "rows":
        problem = problem.transposed()
    if not all(map(_has_dense_rows, problem.outputs)):
        return NOT_IN_ROWS
    steps = []
    for name in _FACTORS:
        factor = getattr(problem, name)
        if not (_has_dense_rows(factor) or _has_dense_rows(factor.transposed())):
            copying = Tiling(_FRACTAL, 64, programs=hardware.compute_units)
            problem, copy = padded_copy(problem, name, hardware, copying, problem)
            steps.append(copy)
    # 128 by 256 totals fill a cube core's buffer, and leave the vector cores room for one row of addends.
    is_light = problem.width == 2 and all(view.layout.strides[1] == 0 for view in problem.inputs)
    columns, depth = (256, 256) if is_light else (128, 256 // problem.width)
    rows = _FRACTAL if problem.rows <= _FRACTAL else 128
    tiling = Tiling(rows, columns, depth, programs=_cube_cores(hardware))
    return Plan([*steps, *matmul_launches(problem, hardware, tiling)])


def plan_attention(problem: Attention, hardware: Hardware, config: Config) -> Plan | Decline:
    if refusal := _refusal(problem, hardware):
        return refusal
    side = _score_tile_side(problem)
    queries = _FRACTAL if problem.queries <= _FRACTAL else side
    tiling = Tiling(queries, 2 * side, programs=_cube_cores(hardware))
    return Plan(attention_launches(problem, hardware, tiling))


def plan_attention_backward(problem: AttentionBackward, hardware: Hardware, config: Config) -> Plan | Decline:
    if refusal := _refusal(problem.forward, hardware, problem.grad_out):
        return refusal
    side = _score_tile_side(problem.forward)
    tiling = Tiling(side, side, programs=_cube_cores(hardware))
    return Plan(attention_backward_launches(problem, hardware, tiling, tiling))


def _cube_cores(hardware: Hardware) -> int:
    """`Hardware.compute_units` counts vector cores, and each cube core has two."""
    return max(hardware.compute_units // 2, 1)


def _has_dense_rows(view: View) -> bool:
    return view.layout.strides[-1] == 1 and view.layout.strides[-2] > 0


def _refusal(problem: Attention, hardware: Hardware, *others: View) -> Decline | None:
    if chips.is_950(hardware.arch):
        return NOT_ON_950
    if max(problem.depth, problem.value_depth) > _DEEPEST_HEAD:
        return Decline("a head does not fit in one tile")
    views = (problem.query, problem.key, problem.value, *others)
    return None if all(map(_has_dense_rows, views)) else NOT_IN_ROWS


def _score_tile_side(problem: Attention) -> int:
    head_bytes = head_side(max(problem.depth, problem.value_depth)) * problem.width
    if problem.width == 2 and head_bytes <= _SMALL_HEAD_BYTES:
        return 64
    return 32 if head_bytes <= 2 * _SMALL_HEAD_BYTES else _FRACTAL
