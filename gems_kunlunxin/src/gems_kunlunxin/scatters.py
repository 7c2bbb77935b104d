"""Plans for Scatter. With no sound atomics, updates are sorted by target and each target has one writer."""

from __future__ import annotations

import math
from typing import Any

import torch

from gems_core.plugin import (
    Config,
    Decline,
    Hardware,
    Kernel,
    Launch,
    Plan,
    Pointer,
    Scatter,
    Scratch,
    Sort,
    contiguous_strides,
    is_contiguous,
    word_dtype,
)
from gems_kunlunxin import tiling
from gems_kunlunxin.chip import CORES
from gems_kunlunxin.kernels import scatters
from gems_kunlunxin.tiling import Space, form, outer, output_form

_ROWS = "kunlunxin.scatter_rows"
_INFINITY_BITS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F800000}
_CELLS_PER_PROGRAM = 4 * CORES
"""Roughly how many output elements a pass gets through in the time that a program takes to start."""
_FEWEST_PARTS = 4


def plan_rows(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    """A program for each update and row; that of a target's first update does all the target's work."""
    if problem.dtype not in hardware.dtypes:
        return _no_such_dtype(problem)
    rows, length = math.prod(problem.columns[:-1]), problem.columns[-1]
    sparse = problem.updates * rows * _CELLS_PER_PROGRAM <= problem.targets * problem.row_length
    if not (sparse or tiling.goes_by_rows(_ROWS, length, problem.width, config)):
        return tiling.SHORT_ROWS
    out_groups, _, out_columns = problem.split(problem.out)
    source_groups, update_stride, source_columns = problem.split(problem.source)
    keying, sort = _sorting(problem, hardware, config)
    steps: list[Launch | Sort] = [keying]
    runs: dict[str, Scratch | None] = {"keys": sort.keys, "order": None, "ends": None}
    if not problem.unique:
        ends = Scratch("ends", sort.keys.dtype, problem.updates)
        steps += [sort, _searching(problem, sort, ends, True, hardware, config)]
        runs = {"keys": sort.sorted_keys, "order": sort.order, "ends": ends}
    forms = _forms(problem)
    args = {
        **_value_args(problem),
        **runs,
        "rows": rows,
        "out_step": out_columns[-1],
        "source_step": source_columns[-1],
        "target_shape": (*problem.groups, problem.extent),
        "target_strides": (*out_groups, problem.stride),
        "update_shape": (*problem.groups, problem.count),
        "update_strides": (*source_groups, update_stride),
        "shape": outer(problem.columns, 1),
        "out_strides": outer(out_columns),
        "source_strides": outer(source_columns),
        "OUT": forms[0],
        "SOURCE": forms[1],
    }
    writers = min(problem.updates, problem.targets) * rows
    lanes = tiling.row_block(writers, length, problem.accumulator.itemsize, forms, hardware, config)
    reducing = tiling.over_rows(scatters.scatter_rows, problem.updates * rows, length, lanes, forms, args)
    return tiling.plan_of([*steps, reducing], hardware)


def plan_elements(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    """A lane for each output element, in memory order, which fetches the updates of its target."""
    if problem.dtype not in hardware.dtypes:
        return _no_such_dtype(problem)
    out_groups, _, out_columns = problem.split(problem.out)
    source_groups, update_stride, source_columns = problem.split(problem.source)
    shape, out_strides, source_strides, target_strides = tiling.in_memory_order(
        (*problem.groups, problem.extent, *problem.columns),
        (*out_groups, problem.stride, *out_columns),
        (*source_groups, 0, *source_columns),
        (*contiguous_strides((*problem.groups, problem.extent)), *(0 for _ in problem.columns)),
    )
    keying, sort = _sorting(problem, hardware, config)
    starts = Scratch("starts", sort.keys.dtype, problem.targets + 1)
    steps: list[Launch | Sort] = [keying, sort, _searching(problem, sort, starts, False, hardware, config)]
    cells, parts = problem.targets * problem.row_length, _parts(problem, hardware)
    args = {
        **_value_args(problem),
        "partials": None,
        "order": sort.order,
        "starts": starts,
        "parts": parts,
        "extent": problem.extent,
        "count": problem.count,
        "update_stride": update_stride,
        "shape": shape,
        "source_strides": source_strides,
        "target_strides": target_strides,
    }
    if parts > 1:
        dtype = word_dtype(problem.accumulator.itemsize) if _is_extreme(problem) else problem.accumulator
        args["partials"] = Scratch("partials", dtype, parts * cells)
        folding = {name: value for name, value in args.items() if name not in ("out", "SELF")}
        steps.append(tiling.over_elements(scatters.fold_parts, parts * cells, folding, hardware, config))
    args |= {"out_strides": out_strides, "DENSE": is_contiguous(shape, out_strides)}
    steps.append(tiling.over_elements(scatters.scatter_elements, cells, args, hardware, config))
    return tiling.plan_of(steps, hardware)


def _no_such_dtype(problem: Scatter) -> Decline:
    return Decline(f"the hardware has no {problem.dtype}")


def _is_extreme(problem: Scatter) -> bool:
    return problem.reduce in ("amax", "amin")


def _parts(problem: Scatter, hardware: Hardware) -> int:
    """How many lanes share a target's updates, where a few targets would leave most cores idle."""
    # A part of a float product can overflow where the whole does not, and infinity times zero is NaN.
    if problem.reduce == "assign" or (problem.reduce == "prod" and problem.dtype.is_floating_point):
        return 1
    spare_lanes = hardware.compute_units * hardware.preferred_tile // (problem.targets * problem.row_length)
    updates_per_target = problem.count // problem.extent
    if updates_per_target < _FEWEST_PARTS**2 or spare_lanes < _FEWEST_PARTS:
        return 1
    return spare_lanes if spare_lanes**2 <= updates_per_target else _isqrt(updates_per_target)


def _isqrt(number: int) -> int:
    """``math.isqrt`` from 1 to 2^48, by Newton's method: the built-in one would pin a template's sizes."""
    root = 1 << (number.bit_length() + 1) // 2
    for _ in range(4):
        root = (root + number // root) // 2
    return min(root, number // root)


def _value_args(problem: Scatter) -> dict[str, Any]:
    """Floats are compared, and bfloat16 is converted, as integers: the chip gets NaN wrong in both."""
    bfloat = problem.dtype == torch.bfloat16 and not _is_extreme(problem)
    infinity = _INFINITY_BITS.get(problem.dtype, 0) if _is_extreme(problem) else 0
    stored = word_dtype(problem.width) if bfloat or infinity else problem.dtype
    return {
        "out": Pointer("out", stored),
        "source": Pointer("source", stored),
        "alpha": Pointer("alpha", problem.accumulator) if problem.scaled else None,
        "REDUCE": problem.reduce,
        "SELF": problem.include_self,
        "BFLOAT": bfloat,
        "INFINITY": infinity,
        "WIDE": problem.wide,
    }


def _sorting(problem: Scatter, hardware: Hardware, config: Config) -> tuple[Launch, Sort]:
    key = torch.int64 if problem.wide else torch.int32
    keys, sorted_keys = (Scratch(name, key, problem.updates) for name in ("keys", "sorted_keys"))
    index_groups, index_stride, _ = problem.split(problem.index)
    args = {
        "keys": keys,
        "index": Pointer("index", problem.index_dtype),
        "extent": problem.extent,
        "count": problem.count,
        "shape": (*problem.groups, problem.count),
        "strides": (*index_groups, index_stride),
        "WRAP": problem.wrap_negative,
        "WIDE": problem.wide,
    }
    keying = tiling.over_elements(scatters.number_targets, problem.updates, args, hardware, config)
    return keying, Sort(keys, sorted_keys, Scratch("order", torch.int64, problem.updates))


def _searching(
    problem: Scatter, sort: Sort, found: Scratch, ends: bool, hardware: Hardware, config: Config
) -> Launch:
    args = {
        "found": found,
        "keys": sort.sorted_keys,
        "updates": problem.updates,
        "halvings": problem.updates.bit_length(),
        "ENDS": ends,
        "WIDE": problem.wide,
    }
    return tiling.over_elements(scatters.find_runs, found.elements, args, hardware, config)


def _forms(problem: Scatter) -> list[str]:
    """Of the output and the source."""
    return [output_form(problem.out.strides[-1]), form(problem.source.strides[-1])]


def _row_space(problem: Scatter, hardware: Hardware) -> Space:
    return tiling.row_space(_forms(problem))


KERNELS = (
    Kernel(_ROWS, Scatter, plan_rows, space=_row_space),
    Kernel("kunlunxin.scatter_elements", Scatter, plan_elements, space=tiling.element_space),
)
