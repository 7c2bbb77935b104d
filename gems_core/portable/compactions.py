"""The portable plans for Count and Compaction."""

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
from gems_core.portable.kernels import compactions
from gems_core.portable.tiling import grid, is_wide, lacking, reducible


def plan_count(problem: Count, hardware: Hardware, config: Config) -> Plan | Decline:
    selection, block, dtype = problem.selection, _block(hardware), word_dtype(problem.width)
    if decline := lacking(hardware, dtype, torch.int16, selection.dtype):
        return decline
    counts = Scratch("counts", torch.int32, selection.segments)
    counting = {
        "mask": Pointer("mask", dtype),
        "bits": Pointer("bits", torch.int16),
        "counts": counts,
        "elements": selection.elements,
        "segments": selection.segments,
        "tiles": selection.segment // block,
        "shape": problem.shape,
        "strides": problem.mask.strides,
        "MAGNITUDE": problem.magnitude,
        "WIDE": is_wide(problem, hardware),
        "WORDS": block // Selection.WORD,
        "WORD": Selection.WORD,
    }
    summing = {
        "counts": counts,
        "starts": Pointer("starts", selection.dtype),
        "total": Pointer("total", selection.dtype),
        "segments": selection.segments,
        "BLOCK": block,
    }
    first = Launch(compactions.count_segments, grid(selection.segments, hardware, config), counting)
    return Plan([first, Launch(compactions.sum_counts, (1,), summing)])


def plan_compaction(problem: Compaction, hardware: Hardware, config: Config) -> Plan | Decline:
    if hardware.tail_masks_only:
        return Decline("the hardware cannot store only the lanes that a mask selects")
    selection, columns, block = problem.selection, problem.columns, _block(hardware)
    if decline := lacking(hardware, problem.out.dtype):
        return decline
    args = {
        "bits": Pointer("bits", torch.int16),
        "starts": Pointer("starts", selection.dtype),
        "sources": tuple(strided(column.source) for column in columns),
        "shapes": tuple(column.shape for column in columns),
        "out": strided(problem.out),
        "elements": selection.elements,
        "segments": selection.segments,
        "tiles": selection.segment // block,
        "WIDE": is_wide(problem, hardware),
        "BLOCK": block,
        "WORD": Selection.WORD,
    }
    return Plan([Launch(compactions.compact, grid(selection.segments, hardware, config), args)])


def _block(hardware: Hardware) -> int:
    return max(reducible(min(hardware.preferred_tile, Selection.GRAIN), hardware), Selection.WORD)
