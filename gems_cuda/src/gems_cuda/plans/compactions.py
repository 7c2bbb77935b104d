"""The plans for Count and Compaction: one program to each segment."""

from __future__ import annotations

import torch

from gems_core.plugin import (
    Compaction,
    Config,
    Count,
    Decline,
    Hardware,
    Launch,
    Plan,
    Pointer,
    Scratch,
    Selection,
    strided,
    word_dtype,
)
from gems_cuda.kernels import compactions
from gems_cuda.plans import shared_memory, tiling

_WORDS = Selection.GRAIN // Selection.WORD
_POSITION_BYTES = 2
_COUNTS_AT_ONCE = 4096


def plan_count(problem: Count, hardware: Hardware, config: Config) -> Plan:
    selection, is_dense = problem.selection, problem.mask.strides == (1,)
    counts = Scratch("counts", torch.int32, selection.segments)
    is_narrow = problem.width <= 2 and is_dense and problem.mask.alignment == tiling.VECTOR_BYTES
    words = _WORDS if is_narrow else _WORDS // 2
    counting = {
        "mask": Pointer("mask", word_dtype(problem.width)),
        "bits": Pointer("bits", torch.int16),
        "counts": counts,
        "elements": selection.elements,
        "tiles": selection.segment // (words * Selection.WORD),
        **tiling.shape_args(problem.shape),
        "strides": problem.mask.strides,
        "MAGNITUDE": problem.magnitude,
        "DENSE": is_dense,
        "WIDE": problem.wide,
        "WORDS": words,
        "WORD": Selection.WORD,
    }
    summing = {
        "counts": counts,
        "starts": Pointer("starts", selection.dtype),
        "total": Pointer("total", selection.dtype),
        "segments": selection.segments,
        "BLOCK": _COUNTS_AT_ONCE,
    }
    steps = [
        Launch(compactions.count_segments, (selection.segments,), counting, tiling.options(8)),
        Launch(compactions.sum_counts, (1,), summing, tiling.options(32)),
    ]
    slower = None if "shared_bytes" in hardware.options else "only the portable kernel could compact"
    return Plan(tiling.with_pdl(steps, hardware), slower)


def plan_compaction(problem: Compaction, hardware: Hardware, config: Config) -> Plan | Decline:
    if "shared_bytes" not in hardware.options:
        return shared_memory.NO_BLOCK
    selection, columns, warps = problem.selection, problem.columns, 4
    magics, shifts = zip(*(tiling.divisors(column.shape) for column in columns), strict=True)
    # Loads want many lanes in flight. Coordinates load nothing, and idle lanes would only divide in vain.
    each = 4 if any(column.source.width for column in columns) else 2
    block_bytes = Selection.GRAIN * _POSITION_BYTES
    args = {
        "bits": Pointer("bits", torch.int16),
        "starts": Pointer("starts", selection.dtype),
        "sources": tuple(strided(column.source) for column in columns),
        "shapes": tuple(column.shape for column in columns),
        "magics": magics,
        "shifts": shifts,
        "out": strided(problem.out),
        "tiles": selection.segment // Selection.GRAIN,
        "WIDE": problem.wide,
        "WORDS": _WORDS,
        "WORD": Selection.WORD,
        "BLOCK": warps * tiling.WARP * each,
        "BYTES": block_bytes,
    }
    options = {**tiling.options(warps), "shared_bytes": block_bytes}
    return Plan([Launch(compactions.compact, (selection.segments,), args, options)])
