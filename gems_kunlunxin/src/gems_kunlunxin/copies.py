"""Plans for Copy: by rows where they are long, and otherwise by elements."""

from __future__ import annotations

import math
from typing import Any

from gems_core.plugin import (
    Config,
    Copy,
    Decline,
    Hardware,
    Kernel,
    Launch,
    Plan,
    Pointer,
    Scratch,
    is_contiguous,
    word_dtype,
)
from gems_kunlunxin import tiling
from gems_kunlunxin.kernels import copies
from gems_kunlunxin.tiling import COMPUTED_WIDTH, WIDEST_WORD, Space, form, outer, output_form

_ROWS = "kunlunxin.copy_rows"


def plan_rows(problem: Copy, hardware: Hardware, config: Config) -> Plan | Decline:
    if problem.rotation:
        return Decline("a flat rotation of a strided source has no rows in common with the output")
    if len(problem.shape) > 1 and not tiling.goes_by_rows(_ROWS, problem.shape[-1], problem.width, config):
        return tiling.SHORT_ROWS
    problem = problem.in_words(WIDEST_WORD)
    rows, length, shift = math.prod(problem.shape[:-1]), problem.shape[-1], problem.shifts[-1]
    out_step, source_step = problem.out.strides[-1], problem.source.strides[-1]
    mask_strides = problem.mask.strides if problem.mask else (1,)
    forms = _forms(problem)
    # A mask is widened to 32 bits before it is tested.
    width = max(problem.width, COMPUTED_WIDTH) if problem.mask else problem.width
    lanes = tiling.row_block(rows, length, width, forms, hardware, config)
    args = {
        **_operands(problem),
        "out_step": out_step,
        "source_step": source_step,
        "mask_step": mask_strides[-1],
        "shape": outer(problem.shape, 1),
        "shifts": outer(problem.shifts),
        "out_strides": outer(problem.out.strides),
        "source_strides": outer(problem.source.strides),
        "mask_strides": outer(mask_strides),
        **dict(zip(("OUT", "SOURCE", "MASK"), forms, strict=True)),
    }

    def piece(to: int, start: int, count: int) -> Launch:
        starts = {"out_start": to * out_step, "source_start": problem.start + start * source_step}
        return tiling.over_rows(copies.copy_rows, rows, count, lanes, forms, args | starts)

    # A row that wraps is two plain pieces.
    wrapped = [piece(length - shift, 0, shift)] if shift else []
    return tiling.plan_of([piece(0, shift, length - shift), *wrapped], hardware)


def plan_elements(problem: Copy, hardware: Hardware, config: Config) -> Plan | Decline:
    return tiling.plan_of([by_elements(problem.in_words(WIDEST_WORD), hardware, config)], hardware)


def by_elements(problem: Copy, hardware: Hardware, config: Config, source: Scratch | None = None) -> Launch:
    """The launch that solves `problem`, reading `source` in place of the operand if it is given."""
    args = {
        **_operands(problem),
        **({"source": source} if source else {}),
        "start": problem.start,
        "rotation": problem.rotation,
        "shape": problem.shape,
        "shifts": problem.shifts,
        "out_strides": problem.out.strides,
        "source_strides": problem.source.strides,
        "mask_strides": problem.mask.strides if problem.mask else (),
        "DENSE": is_contiguous(problem.shape, problem.out.strides),
    }
    return tiling.over_elements(copies.copy_elements, problem.elements, args, hardware, config)


def _operands(problem: Copy) -> dict[str, Any]:
    word = word_dtype(problem.width)
    return {
        "out": Pointer("out", word),
        "source": Pointer("source", word),
        "mask": Pointer("mask", word_dtype(1)) if problem.mask else None,
        "fill": Pointer("fill", word) if problem.mask and problem.fill is None else None,
        "fill_bits": problem.fill or 0,
        "WIDE": problem.wide,
    }


def _forms(problem: Copy) -> list[str]:
    """Of the output, the source and the mask."""
    mask = form(problem.mask.strides[-1]) if problem.mask else "run"
    return [output_form(problem.out.strides[-1]), form(problem.source.strides[-1]), mask]


def _row_space(problem: Copy, hardware: Hardware) -> Space:
    return tiling.row_space(_forms(problem))


KERNELS = (
    Kernel(_ROWS, Copy, plan_rows, space=_row_space),
    Kernel("kunlunxin.copy_elements", Copy, plan_elements, space=tiling.element_space),
)
