"""The plan for Scatter along an axis so short that shared memory holds it for several lines at once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gems_core.plugin import Config, Decline, Hardware, Launch, Plan, Scatter, ceil_div
from gems_cuda.kernels import slabs
from gems_cuda.plans import shared_memory, tiling
from gems_cuda.plans.shared_memory import KIB
from gems_cuda.plans.tiling import WARP, Shape, Space
from gems_cuda.plans.traits import has_wide_rows, is_nearby, lands_directly

NAME = "cuda.scatter_slabs"
_USUAL_BYTES = 16 * KIB
_FEW_UPDATES = 8
_LEAST_ASSIGNED_BYTES = 768
_OPERANDS = ("out", "source", "index")


def space(problem: Scatter, hardware: Hardware) -> Space:
    return {"warps": (4, 8, 16, 32), "unroll": (2, 4), "updates": (2048, 4096, 16384)}


@dataclass(frozen=True)
class _Axis:
    size: int = 1
    strides: Shape = (0, 0, 0)
    """One for each of `_OPERANDS`."""


def _axes(problem: Scatter) -> tuple[list[_Axis], _Axis, _Axis]:
    """The outer axes from the outermost, the indexed one, and the output's fastest if that is another."""
    layouts = (problem.out, problem.source, problem.index)
    axes = [
        _Axis(size, tuple(layout.strides[axis] for layout in layouts))
        for axis, size in enumerate(problem.shape)
    ]
    indexed = _Axis(problem.count, (problem.stride, *axes.pop(len(problem.groups)).strides[1:]))
    outer = sorted((axis for axis in axes if axis.size > 1), key=lambda axis: -axis.strides[0])
    # An axis of one element has any stride, so the source's order decides then.
    operand = 0 if problem.extent > 1 else 1
    inner = outer.pop() if outer and outer[-1].strides[operand] < indexed.strides[operand] else _Axis()
    return outer or [_Axis()], indexed, inner


def _is_coalesced(problem: Scatter, indexed: _Axis, inner: _Axis) -> bool:
    """Whether stores or atomics straight on the output would fill whole sectors too."""
    assigns = problem.reduce == "assign"
    if has_wide_rows(problem) or (problem.count < _FEW_UPDATES and (assigns or lands_directly(problem))):
        return True
    if not assigns:
        return False
    if inner.size > 1:
        return inner.strides[2] != 1 or is_nearby(problem)
    _, source_step, index_step = indexed.strides
    return index_step != 1 or (
        problem.extent * problem.width < _LEAST_ASSIGNED_BYTES and source_step in (0, 1)
    )


def plan(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if "shared_bytes" not in hardware.options:
        return shared_memory.NO_BLOCK
    if not shared_memory.fits_a_word(problem):
        return shared_memory.NO_ATOMIC
    outer, indexed, inner = _axes(problem)
    counted, cell_bytes = shared_memory.needs_counts(problem), shared_memory.cell_bytes(problem)
    line_bytes = problem.extent * cell_bytes * (1 + counted)
    least_lanes = min(inner.size, tiling.SECTOR_BYTES // problem.width)
    room = shared_memory.largest_block(hardware) // line_bytes
    if room < least_lanes or problem.count * WARP * 2 >= tiling.INT32_LIMIT:
        return Decline("the indexed axis is too long for shared memory")

    lines = max(min(_USUAL_BYTES // line_bytes, config.get("updates", 4096) // problem.count), 1)
    holds_a_warp = line_bytes * WARP <= shared_memory.MEDIUM_BLOCK_BYTES
    wanted = max(lines // WARP * WARP, WARP if holds_a_warp else least_lanes)
    lanes = inner.size if inner.size <= min(wanted * 3 // 2, room) else wanted
    all_layers = math.prod(axis.size for axis in outer)
    layers = min(max(lines // lanes, 1), all_layers)
    programs = ceil_div(all_layers, layers) * ceil_div(inner.size, lanes)
    block_bytes = shared_memory.block_for(max(layers * lanes * line_bytes, _USUAL_BYTES), hardware)
    warps, busy = shared_memory.warps_for(block_bytes, programs, layers * lanes * problem.count, hardware)
    if not tiling.asked_for(NAME, config):
        dense = problem.count * (2 if problem.reduce == "assign" else 4) >= problem.extent
        if not (busy and dense and tiling.fills_the_chip(problem.elements, hardware)):
            return Decline("the slabs are too few, or too little of each is used")
        if _is_coalesced(problem, indexed, inner):
            return Decline("the updates would reach the output in whole sectors all the same")

    # An index that no two lines share comes from memory, which takes more warps to wait for.
    warps = config.get("warps", max(warps, 8) if problem.row_length == 1 else warps)
    args = {
        **shared_memory.scatter_args(problem),
        **shared_memory.block_args(problem, cell_bytes, block_bytes),
        "layers": layers,
        "all_layers": all_layers,
        "all_lanes": inner.size,
        **tiling.shape_args((problem.extent, lanes), "cell_sizes", "cell_"),
        **tiling.shape_args((problem.count, lanes), "update_sizes", "update_"),
        **tiling.shape_args(tuple(axis.size for axis in outer), "outer"),
        "COUNTED": counted,
        "ACROSS": inner.size > 1,
        "BLOCK": warps * WARP * config.get("unroll", 4),
    }
    for position, role in enumerate(_OPERANDS):
        args[f"{role}_strides"] = tuple(axis.strides[position] for axis in outer)
        args[f"{role}_steps"] = (indexed.strides[position], inner.strides[position])
    options = shared_memory.options(hardware, warps, block_bytes)
    return Plan([Launch(slabs.scatter_slabs, (programs,), args, options)])
