"""Plans for Gather: by rows where they are long, and otherwise by elements."""

from __future__ import annotations

import math
from typing import Any

from gems_core.plugin import (
    Config,
    Decline,
    Gather,
    Hardware,
    Kernel,
    Plan,
    Pointer,
    is_contiguous,
    word_dtype,
)
from gems_kunlunxin import tiling
from gems_kunlunxin.kernels import gathers
from gems_kunlunxin.tiling import WIDEST_WORD, Space, form, outer, output_form

_ROWS = "kunlunxin.gather_rows"


def plan_rows(problem: Gather, hardware: Hardware, config: Config) -> Plan | Decline:
    if len(problem.shape) > 1 and not tiling.goes_by_rows(_ROWS, problem.shape[-1], problem.width, config):
        return tiling.SHORT_ROWS
    problem = problem.in_words(WIDEST_WORD)
    rows, length, forms = math.prod(problem.shape[:-1]), problem.shape[-1], _forms(problem)
    args = {
        **_operands(problem),
        "out_step": problem.out.strides[-1],
        "source_step": problem.source.strides[-1],
        "index_step": problem.index.strides[-1],
        "shape": outer(problem.shape, 1),
        "out_strides": outer(problem.out.strides),
        "source_strides": outer(problem.source.strides),
        "index_strides": outer(problem.index.strides),
        "OUT": forms[0],
        "SOURCE": forms[1],
        "INDEX": form(problem.index.strides[-1]),
    }
    lanes = tiling.row_block(rows, length, problem.width, forms, hardware, config)
    launch = tiling.over_rows(gathers.gather_rows, rows, length, lanes, forms, args)
    return tiling.plan_of([launch], hardware)


def plan_elements(problem: Gather, hardware: Hardware, config: Config) -> Plan | Decline:
    problem = problem.in_words(WIDEST_WORD)
    args = {
        **_operands(problem),
        "shape": problem.shape,
        "out_strides": problem.out.strides,
        "source_strides": problem.source.strides,
        "index_strides": problem.index.strides,
        "DENSE": is_contiguous(problem.shape, problem.out.strides),
    }
    launch = tiling.over_elements(gathers.gather_elements, problem.elements, args, hardware, config)
    return tiling.plan_of([launch], hardware)


def _operands(problem: Gather) -> dict[str, Any]:
    word = word_dtype(problem.width)
    return {
        "out": Pointer("out", word),
        "source": Pointer("source", word),
        "index": Pointer("index", problem.index_dtype),
        "extent": problem.extent,
        "stride": problem.stride,
        "WRAP": problem.wrap_negative,
        "WIDE": problem.wide,
    }


def _forms(problem: Gather) -> list[str]:
    """Of the output and the source, which is a run only where a whole row shares one index."""
    source = "stepped" if problem.index.strides[-1] else form(problem.source.strides[-1])
    return [output_form(problem.out.strides[-1]), source]


def _row_space(problem: Gather, hardware: Hardware) -> Space:
    return tiling.row_space(_forms(problem))


KERNELS = (
    Kernel(_ROWS, Gather, plan_rows, space=_row_space),
    Kernel("kunlunxin.gather_elements", Gather, plan_elements, space=tiling.element_space),
)
