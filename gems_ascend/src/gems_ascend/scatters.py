"""Plans for Scatter: plain stores or atomic adds where they suffice, and otherwise a sort.

The chip has no working compare-and-swap, so after the sort each output row has a single writer.
"""

from __future__ import annotations

from typing import Any

import torch

from gems_ascend import indexed, tuning
from gems_ascend.kernels import scatters, sorted_runs
from gems_ascend.tiling import Buffer, Footprint, Tiling, choose_tiling, innermost, long_axes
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
    contiguous_strides,
)

# Up to so many targets, float32 keys are exact.
_EXACT_IN_FLOAT32 = 2**24
# On-chip bytes for each element: of a product with alpha, of a key, and of a total on its way to a result.
_SCALING_BYTES = 4
_KEY_BYTES = 64
_FLOAT_TOTAL_BYTES = 32
_INTEGER_TOTAL_BYTES = 128
# A2's compiler asks for over 400 in a mean of one-byte integers.
_BYTE_MEAN_BYTES = 512


def plan_rows(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if declined := _why_not_direct(problem, hardware):
        return declined
    if problem.row_length == 1:
        return Decline("each element has an index entry of its own")
    row_axes = [axis for axis in long_axes(problem.shape) if axis > len(problem.groups)]
    tasks, args = indexed.by_rows(problem, row_axes, _SCALING_BYTES, hardware, config)
    args |= _operands(problem)
    return Plan(
        [tuning.persistent(scatters.scatter_rows, tasks, args, hardware, config, racy=_races(problem))]
    )


def plan_elements(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if declined := _why_not_direct(problem, hardware):
        return declined
    source = problem.source.strides
    column_axis = innermost(long_axes(problem.shape), problem.index.strides)
    tiling, args = indexed.by_elements(problem, Buffer(source, problem.width), column_axis, hardware, config)
    args |= {
        "out_strides": tiling.arrange(problem.out.strides),
        **tiling.operand("source", source),
        **_operands(problem),
    }
    launch = tuning.persistent(
        scatters.scatter_elements, tiling.tiles, args, hardware, config, indirect=True, racy=_races(problem)
    )
    return Plan([launch])


def plan_sorted(problem: Scatter, hardware: Hardware, config: Config) -> Plan | Decline:
    if problem.dtype not in hardware.dtypes:
        return Decline(f"the chip has no {problem.dtype}")
    # torch_npu sorts floats on the vector cores, and integers on a much slower control processor.
    key = torch.float32 if problem.targets <= _EXACT_IN_FLOAT32 else torch.int64
    sort = Sort(
        Scratch("keys", key, problem.updates),
        Scratch("sorted_keys", key, problem.updates),
        Scratch("order", torch.int64, problem.updates),
    )
    return Plan([_keying(problem, sort, hardware, config), sort, _reducing(problem, sort, hardware, config)])


def _why_not_direct(problem: Scatter, hardware: Hardware) -> Decline | None:
    """Why updates cannot go straight to the output, if they cannot."""
    adds = problem.reduce == "sum" and problem.include_self and ("add", problem.dtype) in hardware.atomics
    if problem.reduce != "assign" and not adds:
        return Decline("only plain stores and sums into 32-bit elements go straight to the output")
    if problem.deterministic and problem.order_shows:
        return Decline("cores apply their updates in no fixed order")
    return None


def _races(problem: Scatter) -> bool:
    return problem.reduce == "assign" and not problem.unique


def _operands(problem: Scatter) -> dict[str, Any]:
    return {
        "out": Pointer("out", problem.dtype),
        "source": Pointer("source", problem.dtype),
        "alpha": Pointer("alpha", problem.accumulator) if problem.scaled else None,
        "REDUCE": problem.reduce,
    }


def _keying(problem: Scatter, sort: Sort, hardware: Hardware, config: Config) -> Launch:
    shape = (*problem.groups, problem.count)
    index = problem.index.strides[: len(shape)]
    keys = contiguous_strides(shape)
    first_targets = (*(stride // problem.count * problem.extent for stride in keys[:-1]), 0)
    buffers = [Buffer(keys, sort.keys.dtype.itemsize), Buffer(index, problem.index_dtype.itemsize)]
    axes, footprint = long_axes(shape), Footprint(buffers, _KEY_BYTES)
    tiling = choose_tiling(shape, innermost(axes, keys), axes, footprint, hardware, config)
    args = {
        "keys": sort.keys,
        "counts": tiling.counts(),
        "target_strides": tiling.arrange(first_targets),
        **indexed.index_args(problem),
        **tiling.args,
        **tiling.operand("keys", keys),
        **tiling.operand("index", index),
    }
    return tuning.persistent(sorted_runs.target_keys, tiling.tiles, args, hardware, config)


def _reducing(problem: Scatter, sort: Sort, hardware: Hardware, config: Config) -> Launch:
    out_groups, _, out = problem.split(problem.out)
    source_groups, source_step, source = problem.split(problem.source)
    tiling = Tiling(problem.columns, None, innermost(long_axes(problem.columns), out))
    if problem.row_length > 1:
        buffers = [Buffer(strides, problem.width) for strides in (out, out, source)]
        total = _FLOAT_TOTAL_BYTES if problem.dtype.is_floating_point else _INTEGER_TOTAL_BYTES
        if problem.reduce == "mean" and problem.width == 1:
            total = _BYTE_MEAN_BYTES
        footprint = Footprint(buffers, total)
        tiling = choose_tiling(tiling.shape, tiling.column_axis, (), footprint, hardware, config)
    run = indexed.run_length(problem.updates, tiling.tiles, hardware)
    args = {
        "keys": sort.sorted_keys,
        "order": sort.order,
        "tiles": tiling.tiles,
        "counts": tiling.counts(),
        "updates": problem.updates,
        "run": run,
        "count": problem.count,
        "extent": problem.extent,
        "stride": problem.stride,
        "source_step": source_step,
        "own": int(problem.include_self and problem.reduce != "assign"),
        "groups": problem.groups,
        "out_groups": out_groups,
        "source_groups": source_groups,
        **_operands(problem),
        **tiling.args,
        **tiling.operand("out", out),
        **tiling.operand("source", source),
    }
    tasks = tiling.tiles * ceil_div(problem.updates, run)
    return tuning.persistent(sorted_runs.reduce_runs, tasks, args, hardware, config)
