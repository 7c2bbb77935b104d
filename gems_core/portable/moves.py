"""Portable plans for Copy and Gather."""

from __future__ import annotations

from gems_core.plugin import Config, Copy, Decline, Gather, Hardware, Plan, Pointer, word_dtype
from gems_core.portable.kernels import moves
from gems_core.portable.tiling import grid_stride_launch, is_wide, lacking


def _widest_word(hardware: Hardware) -> int:
    return max(width for width in (1, 2, 4, 8) if word_dtype(width) in hardware.dtypes)


def plan_copy(problem: Copy, hardware: Hardware, config: Config) -> Plan | Decline:
    problem = problem.in_words(_widest_word(hardware))
    word, mask = word_dtype(problem.width), problem.mask
    args = {
        "out": Pointer("out", word),
        "source": Pointer("source", word),
        "mask": mask and Pointer("mask", word_dtype(1)),
        "fill": Pointer("fill", word) if mask and problem.fill is None else None,
        "fill_bits": problem.fill or 0,
        "start": problem.start,
        "rotation": problem.rotation,
        "shape": problem.shape,
        "shifts": problem.shifts,
        "out_strides": problem.out.strides,
        "source_strides": problem.source.strides,
        "mask_strides": mask.strides if mask else (),
        "WIDE": is_wide(problem, hardware),
    }
    return lacking(hardware, word) or Plan(
        [grid_stride_launch(problem.elements, moves.copy, args, hardware, config)]
    )


def plan_gather(problem: Gather, hardware: Hardware, config: Config) -> Plan | Decline:
    problem = problem.in_words(_widest_word(hardware))
    word = word_dtype(problem.width)
    args = {
        "out": Pointer("out", word),
        "source": Pointer("source", word),
        "index": Pointer("index", problem.index_dtype),
        "extent": problem.extent,
        "stride": problem.stride,
        "shape": problem.shape,
        "out_strides": problem.out.strides,
        "source_strides": problem.source.strides,
        "index_strides": problem.index.strides,
        "WRAP": problem.wrap_negative,
        "CHECK": hardware.device_assert,
        "WIDE": is_wide(problem, hardware),
    }
    launch = grid_stride_launch(problem.elements, moves.gather, args, hardware, config)
    return lacking(hardware, word, problem.index_dtype) or Plan([launch])
