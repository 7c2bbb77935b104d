"""Plans for Gather: whole rows where they share an index entry, and otherwise element by element."""

from __future__ import annotations

from gems_ascend import indexed, tuning
from gems_ascend.kernels import gathers
from gems_ascend.tiling import WIDEST_WORD, Buffer, innermost, long_axes
from gems_core.plugin import Config, Decline, Gather, Hardware, Plan, Pointer, word_dtype


def _pointers(problem: Gather) -> dict[str, Pointer]:
    return {name: Pointer(name, word_dtype(problem.width)) for name in ("out", "source")}


def plan_rows(problem: Gather, hardware: Hardware, config: Config) -> Plan | Decline:
    if problem.index.strides[-1]:
        return Decline("each element of a row has an index entry of its own")
    problem = problem.in_words(WIDEST_WORD)
    row_axes = [axis for axis in long_axes(problem.shape) if not problem.index.strides[axis]]
    tasks, args = indexed.by_rows(problem, row_axes, 0, hardware, config)
    return Plan([tuning.persistent(gathers.gather_rows, tasks, args | _pointers(problem), hardware, config)])


def plan_collapsed(problem: Gather, hardware: Hardware, config: Config) -> Plan:
    out = problem.out.strides
    column_axis = innermost(long_axes(problem.shape), out)
    tiling, args = indexed.by_elements(problem, Buffer(out, problem.width), column_axis, hardware, config)
    args |= {
        "source_strides": tiling.arrange(problem.source.strides),
        **tiling.operand("out", out),
        **_pointers(problem),
    }
    return Plan(
        [tuning.persistent(gathers.gather_collapsed, tiling.tiles, args, hardware, config, indirect=True)]
    )
