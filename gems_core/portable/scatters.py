"""Portable plans for Scatter, tried in this order: plain stores, atomics, compare-and-swap, a sort."""

from __future__ import annotations

from typing import Any

import torch

from gems_core.plugin import (
    Config,
    Decline,
    Hardware,
    Plan,
    Pointer,
    Scatter,
    Scratch,
    Sort,
    contiguous_strides,
    word_dtype,
)
from gems_core.portable.kernels import scatters
from gems_core.portable.tiling import grid_stride_launch, is_wide, lacking

_ATOMIC_FOR = {"sum": "add", "mean": "add", "amax": "max", "amin": "min"}
_MAX_TARGETS_PER_UPDATE = 64


def _updates(problem: Scatter, hardware: Hardware) -> dict[str, Any]:
    """The arguments with which a kernel finds each update's value and index."""
    return {
        "source": Pointer("source", problem.dtype),
        "index": Pointer("index", problem.index_dtype),
        "alpha": Pointer("alpha", problem.accumulator) if problem.scaled else None,
        "extent": problem.extent,
        "shape": problem.shape,
        "source_strides": problem.source.strides,
        "index_strides": problem.index.strides,
        "REDUCE": problem.reduce,
        "WRAP": problem.wrap_negative,
        "CHECK": hardware.device_assert,
        "WIDE": is_wide(problem, hardware),
    }


def _lacking(problem: Scatter, hardware: Hardware) -> Decline | None:
    return lacking(hardware, problem.dtype, problem.index_dtype)


def plan_plain(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if not problem.unique and (problem.reduce != "assign" or problem.deterministic):
        return Decline("repeated indices would race")
    args = {
        **_updates(problem, hardware),
        "out": Pointer("out", problem.dtype),
        "stride": problem.stride,
        "out_strides": problem.out.strides,
        "SELF": problem.include_self and problem.reduce != "assign",
    }
    launch = grid_stride_launch(
        problem.elements, scatters.scatter_plain, args, hardware, config, racy=not problem.unique
    )
    return _lacking(problem, hardware) or Plan([launch])


def plan_atomic(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    operation = _ATOMIC_FOR.get(problem.reduce)
    # Maxima and minima are taken over integers that order as the floats do, since atomics mishandle NaN.
    dtype = problem.accumulator if operation == "add" else word_dtype(problem.accumulator.itemsize)
    if operation == "add" and problem.dtype == torch.bfloat16:
        dtype = torch.float64  # A float32 atomic may flush subnormals, which stock's own sums keep.
    needed = {(operation, dtype), *([("add", torch.int32)] if problem.reduce == "mean" else [])}
    if not needed <= hardware.atomics:
        return Decline(f"the hardware has no atomic for {problem.reduce} on {dtype}")
    return _accumulated(problem, hardware, config, dtype, cas=False)


def plan_cas(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    word = word_dtype(problem.accumulator.itemsize)
    if not {("cas", word), ("cas", torch.int32)} <= hardware.atomics:
        return Decline(f"the hardware has no compare-and-swap on {word}")
    return _accumulated(problem, hardware, config, word, cas=True)


def _accumulated(
    problem: Scatter, hardware: Hardware, config: Config, dtype: torch.dtype, cas: bool
) -> Plan | Decline:
    """Start a wide copy of the output, combine into it with atomics, and write back what was reached."""
    # Of the two zeros, a maximum by compare-and-swap may keep whichever came first.
    ordered = problem.dtype.is_floating_point and (cas or problem.reduce not in ("amax", "amin"))
    if problem.reduce == "assign" or (problem.deterministic and ordered):
        return Decline("atomics apply updates in no fixed order")
    if problem.targets > problem.updates * _MAX_TARGETS_PER_UPDATE:
        return Decline("a pass over the whole output costs more than sorting so few updates")
    axis, cells = len(problem.groups), problem.targets * problem.row_length
    out_shape = (*problem.groups, problem.extent, *problem.columns)
    dense = contiguous_strides(out_shape)
    shared = {
        "totals": Scratch("totals", dtype, cells),
        "counts": Scratch("counts", torch.int32, problem.targets),
        "row_length": problem.row_length,
        "ENCODING": "bits" if cas else "ordered" if problem.reduce in ("amax", "amin") else "value",
        "REDUCE": problem.reduce,
        "WIDE": is_wide(problem, hardware),
    }
    whole_output = {
        **shared,
        "out": Pointer("out", problem.dtype),
        "shape": out_shape,
        "out_strides": (*problem.out.strides[:axis], problem.stride, *problem.out.strides[axis + 1 :]),
        "SELF": problem.include_self,
    }
    combining = {
        **shared,
        **_updates(problem, hardware),
        "total_strides": (*dense[:axis], 0, *dense[axis + 1 :]),
    }
    steps = [
        grid_stride_launch(cells, scatters.start_totals, whole_output, hardware, config),
        grid_stride_launch(problem.elements, scatters.scatter_atomic, combining, hardware, config, racy=True),
        grid_stride_launch(cells, scatters.finish_totals, whole_output, hardware, config),
    ]
    return _lacking(problem, hardware) or Plan(steps)


def plan_sorted(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    key = torch.int64 if is_wide(problem, hardware) else torch.int32
    keys, ordered = (Scratch(name, key, problem.updates) for name in ("keys", "sorted_keys"))
    order = Scratch("order", torch.int64, problem.updates)
    axis = len(problem.groups)
    update_shape = problem.shape[: axis + 1]
    out_groups, _, out_columns = problem.split(problem.out)
    keying = {
        "keys": keys,
        "index": Pointer("index", problem.index_dtype),
        "extent": problem.extent,
        "count": problem.count,
        "shape": update_shape,
        "index_strides": problem.index.strides[: axis + 1],
        "WRAP": problem.wrap_negative,
        "CHECK": hardware.device_assert,
        "WIDE": is_wide(problem, hardware),
    }
    reducing = {
        "out": Pointer("out", problem.dtype),
        "source": Pointer("source", problem.dtype),
        "alpha": Pointer("alpha", problem.accumulator) if problem.scaled else None,
        "keys": ordered,
        "order": order,
        "updates": problem.updates,
        "row_length": problem.row_length,
        "update_shape": update_shape,
        "target_shape": (*problem.groups, problem.extent),
        "columns": problem.columns,
        "update_strides": problem.source.strides[: axis + 1],
        "target_strides": (*out_groups, problem.stride),
        "source_columns": problem.split(problem.source)[2],
        "out_columns": out_columns,
        "REDUCE": problem.reduce,
        "SELF": problem.include_self,
        "WIDE": is_wide(problem, hardware),
    }
    steps = (
        grid_stride_launch(problem.updates, scatters.target_keys, keying, hardware, config),
        Sort(keys, ordered, order),
        grid_stride_launch(problem.elements, scatters.reduce_runs, reducing, hardware, config),
    )
    return _lacking(problem, hardware) or lacking(hardware, torch.int64) or Plan(steps)
