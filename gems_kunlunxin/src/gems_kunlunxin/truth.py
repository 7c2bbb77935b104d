"""The plan for Truth: stages that each leave a smaller Truth over dense flags, until one flag a row is left.

No stage reduces in a loop, since the compiler mishandles the tail of such a loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from gems_core.plugin import (
    Config,
    Copy,
    Decline,
    Hardware,
    Kernel,
    Launch,
    Layout,
    Plan,
    Pointer,
    Scratch,
    Truth,
    ceil_div,
    contiguous_strides,
    gcd,
    is_contiguous,
    specialize,
    word_dtype,
)
from gems_kunlunxin import copies, tiling
from gems_kunlunxin.chip import CORES, ELEMENT_OPTIONS, MAX_REDUCED_LANES, RUN_OPTIONS
from gems_kunlunxin.kernels import truth
from gems_kunlunxin.tiling import SHORT_COLUMNS, Space

_WORD = 4
"""Narrow elements are read in words of the vector unit's integer width."""

Memory = Pointer | Scratch


@dataclass(frozen=True)
class Stage:
    parts: int
    """The flags that it leaves for each result."""
    launches: Callable[[Memory], list[Launch]]
    """Takes the memory for the flags."""
    parts_first: bool = False
    """The flags lie as ``[parts, results]``, not ``[results, parts]``."""


def plan(problem: Truth, hardware: Hardware, config: Config) -> Plan | Decline:
    steps: list[Launch] = []
    rest, rows = problem, problem.rows
    source: Memory = Pointer("source", word_dtype(problem.width))
    while (stage := _stage(rest, source, hardware, config)).parts > 1:
        source = Scratch(f"flags{len(steps)}", word_dtype(_WORD), rows * stage.parts)
        steps += stage.launches(source)
        strides = (1, rows) if stage.parts_first else (stage.parts, 1)
        rest = Truth((rows,), (stage.parts,), _WORD, -1, problem.every, Layout((1,)), Layout(strides))
    if is_contiguous(problem.kept, problem.out.strides):
        return tiling.plan_of([*steps, *stage.launches(Pointer("out", torch.int8))], hardware)
    answers = Scratch("answers", torch.int8, rows)
    shape, to, start = tiling.in_memory_order(
        problem.kept, problem.out.strides, contiguous_strides(problem.kept)
    )
    placing = Copy(shape, 1, Layout(to), Layout(start), shifts=(0,) * len(shape))
    steps += [*stage.launches(answers), copies.by_elements(placing, hardware, config, answers)]
    return tiling.plan_of(steps, hardware)


def _stage(problem: Truth, source: Memory, hardware: Hardware, config: Config) -> Stage:
    if _results_are_neighbours(problem):
        return _across(problem, source, hardware, config)
    return _short(problem, source) if _is_short(problem) else _long(problem, source, hardware, config)


def _results_are_neighbours(problem: Truth) -> bool:
    return problem.kept_strides[-1] == 1 and problem.kept[-1] >= CORES


def _is_short(problem: Truth) -> bool:
    return problem.reduced[-1] <= SHORT_COLUMNS[-1] * _packing(problem)


def _packing(problem: Truth) -> int:
    """How many elements to read as one word. Only a row that needs two stages anyway may leave some over."""
    packed = gcd(max(_WORD // problem.width, 1), problem.source.run_divisor(problem.width))
    return specialize(packed if problem.reduced[-1] > MAX_REDUCED_LANES else gcd(packed, problem.reduced[-1]))


def _reading(problem: Truth, source: Memory, packed: int) -> dict[str, Any]:
    """The arguments for reading along the last axis in words of `packed` elements."""
    *strides, step = problem.source.strides
    shape = problem.shape[:-1]
    first = int(shape[0] == 1 and len(shape) > 1)  # Skips the lone result of a full reduction.
    if packed > 1:
        source = replace(source, dtype=word_dtype(problem.width * packed))
    return {
        "source": source,
        "step": step,
        "shape": shape[first:],
        "strides": tuple(stride // packed for stride in strides[first:]),
        "FIELDS": packed,
        **_common_args(problem),
    }


def _common_args(problem: Truth) -> dict[str, Any]:
    return {"MAGNITUDE": problem.magnitude, "EVERY": problem.every, "WIDE": problem.wide}


def _long(problem: Truth, source: Memory, hardware: Hardware, config: Config) -> Stage:
    """Few long rows: a program for each chunk of a row, and one more for what fills no word."""
    rows, packed = math.prod(problem.shape[:-1]), _packing(problem)
    words, leftover = divmod(problem.reduced[-1], packed)
    lanes = tiling.block("reduced_lanes", CORES, rows, words, hardware, config)
    chunks, forms = ceil_div(words, lanes), [tiling.form(problem.reduced_strides[-1])]
    parts = chunks + bool(leftover)

    def launches(flags: Memory) -> list[Launch]:
        def piece(fields: int, start: int, length: int, first_part: int) -> Launch:
            placed = {"flags": flags, "parts": parts, "first_part": first_part, "start": start}
            args = {**_reading(problem, source, fields), **placed, "SOURCE": forms[0]}
            return tiling.over_rows(truth.truth_long, rows, length, lanes, forms, args)

        tail = [piece(1, words * packed, leftover, chunks)] if leftover else []
        return [piece(packed, 0, words, 0), *tail]

    return Stage(rows // problem.rows * parts, launches)


def _short(problem: Truth, source: Memory) -> Stage:
    """Many short rows: tiles of whole rows. Rows are never masked; a last, partial tile is clamped."""
    rows, packed = math.prod(problem.shape[:-1]), _packing(problem)
    length = problem.reduced[-1] // packed
    height, columns = tiling.short_tile(length)
    args = {**_reading(problem, source, packed), "length": length, "ROWS": height, "COLUMNS": columns}
    whole = rows // height * height if args["step"] == 1 and len(args["shape"]) == 1 else 0

    def launches(flags: Memory) -> list[Launch]:
        def piece(first: int, end: int, runs: bool) -> Launch:
            tiles = ceil_div(end - first, height)
            placed = {**args, "flags": flags, "tiles": tiles, "first_row": first, "rows": end, "WHOLE": runs}
            options = RUN_OPTIONS if runs else ELEMENT_OPTIONS
            return Launch(truth.truth_short, tiling.grid(tiles), placed, options)

        pieces = ((0, whole, True), (whole, rows, False))
        return [piece(first, end, runs) for first, end, runs in pieces if end > first]

    return Stage(rows // problem.rows, launches)


def _across(problem: Truth, source: Memory, hardware: Hardware, config: Config) -> Stage:
    """The results are neighbours in memory: fold runs of them together, with no reduction at all."""
    rows, length = math.prod(problem.kept[:-1]), problem.kept[-1]
    lanes, parts = tiling.lanes_and_parts(problem, hardware, config)
    args = {
        **_common_args(problem),
        "source": source,
        "rows": rows,
        "depth": problem.length,
        "parts": parts,
        "shape": tiling.outer(problem.kept, 1),
        "strides": tiling.outer(problem.kept_strides),
        "reduced": problem.reduced,
        "reduced_strides": problem.reduced_strides,
    }

    def launches(flags: Memory) -> list[Launch]:
        placed = {**args, "flags": flags}
        return [tiling.over_rows(truth.truth_across, parts * rows, length, lanes, ["run"], placed)]

    return Stage(parts, launches, parts_first=True)


def _space(problem: Truth, hardware: Hardware) -> Space:
    if _results_are_neighbours(problem):
        return tiling.space("vectors")
    return {} if _is_short(problem) else tiling.space("reduced_lanes")


KERNELS = (Kernel("kunlunxin.truth", Truth, plan, space=_space),)
