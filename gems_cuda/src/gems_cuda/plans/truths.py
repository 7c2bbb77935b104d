"""The plan for Truth."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from gems_core.plugin import (
    Config,
    Hardware,
    Launch,
    Layout,
    Plan,
    Pointer,
    Truth,
    ceil_div,
    gcd,
    next_power_of_2,
    specialize,
    word_dtype,
)
from gems_cuda.kernels import truths
from gems_cuda.plans import tiling
from gems_cuda.plans.tiling import VECTOR_BYTES, WARP, WORD_BYTES, Shape, Space

_LINE_BYTES = 128
_WIDE_TILE_BYTES = 2048
_SHORT_ROW = 16
_LEAST_UNALIGNED_BYTES = 96
_MOST_NARROW_BYTES = 17
_PRESET_BLOCK = 1024


def space(problem: Truth, hardware: Hardware) -> Space:
    return {
        "warps": (2, 4, 8),
        "unroll": (2, 4, 8),
        "waves": (8, 16, 32),
        "line_bytes": (128, 256, 512, 2048),
    }


@dataclass(frozen=True)
class _Words:
    """How a run is read: `vector` words at a time, each of `width` bytes and `packed` elements."""

    width: int
    packed: int
    vector: int

    @property
    def elements(self) -> int:
        return self.packed * self.vector

    def strides(self, strides: Shape, runs: bool) -> Shape:
        in_words = tuple(stride // self.packed for stride in strides)
        return (*in_words[:-1], self.vector) if runs and self.elements > 1 else in_words


def _words(problem: Truth, size: int, run: Shape, others: Shape, large: bool) -> _Words:
    width = problem.width
    layout = Layout((*others, *run), problem.source.alignment)
    run_bytes = specialize(gcd(layout.run_divisor(width), size)) * width
    if run_bytes < WORD_BYTES or (run_bytes < VECTOR_BYTES and not large):
        return _Words(width, 1, 1)
    word = max(width, WORD_BYTES)
    return _Words(word, word // width, run_bytes // word)


@dataclass(frozen=True)
class _Method:
    """A kernel, its own arguments, and how many tiles its rows and each row's elements make."""

    kernel: Any
    args: dict[str, Any]
    row_tiles: int
    tiles: int


def plan(problem: Truth, hardware: Hardware, config: Config) -> Plan:
    large = tiling.fills_the_chip(problem.elements, hardware)
    if large and _has_narrow_rows(problem):
        return Plan([_narrow(problem, config)])
    if large and (fold := _fold(problem)) > 1:
        return Plan(_folded(problem, fold, hardware, config))
    reduction = _reduction(problem, large, hardware, config)
    return Plan(tiling.with_pdl([_preset(problem), reduction], hardware) if reduction.racy else [reduction])


def _has_narrow_rows(problem: Truth) -> bool:
    """Whether the source is dense rows of a few bytes that are not whole, aligned words."""
    row_bytes = problem.length * problem.width
    return (
        problem.source.strides == (problem.length, 1)
        and problem.width < WORD_BYTES
        and problem.width < row_bytes <= _MOST_NARROW_BYTES
        and gcd(row_bytes, problem.source.alignment) < WORD_BYTES
    )


def _fold(problem: Truth) -> int:
    """The lines that `_folded` should take side by side, or 1."""
    if problem.source.strides != (1, problem.rows) or problem.source.alignment < VECTOR_BYTES:
        return 1
    fold = VECTOR_BYTES // specialize(gcd(problem.rows * problem.width, VECTOR_BYTES))
    return fold if problem.rows > 1 and problem.length >= fold * _SHORT_ROW else 1


def _narrow(problem: Truth, config: Config) -> Launch:
    warps, steps = config.get("warps", 4), config.get("unroll", 4) * 2
    args = {
        "out": Pointer("out", torch.int8),
        "source": Pointer("source", word_dtype(problem.width)),
        "rows": problem.rows,
        "length": problem.length,
        "out_step": problem.out.strides[0],
        **_masks(problem, WORD_BYTES // problem.width),
        "EVERY": problem.every,
        "WIDE": problem.wide,
        "ROWS": warps * WARP,
        "STEPS": steps,
        "WORDS": specialize(ceil_div((problem.length - 1) * problem.width, WORD_BYTES) + 1),
    }
    programs = ceil_div(problem.rows, warps * WARP * steps)
    return Launch(truths.truth_narrow, (programs,), args, tiling.options(warps))


def _folded(problem: Truth, fold: int, hardware: Hardware, config: Config) -> list[Launch]:
    """Columns of a dense matrix: `fold` lines side by side are whole vectors. The last few lines go first."""
    columns, lines = problem.rows, problem.length
    last = _reduction(replace(problem, reduced=(_SHORT_ROW,)), False, hardware, {})
    start = Pointer("source", word_dtype(problem.width), (lines - _SHORT_ROW) * columns)
    source = Layout((1, columns * fold), problem.source.alignment)
    folded = replace(problem, kept=(columns * fold,), reduced=(lines // fold,), source=source)
    if folded.rows * problem.width >= 4 * _WIDE_TILE_BYTES:
        # Programs share answers in any case, so threads need not.
        config = {"waves": 8, "line_bytes": _WIDE_TILE_BYTES, **config}
    rest = _reduction(folded, True, hardware, config)
    return [
        replace(last, args={**last.args, "source": start}),
        replace(rest, args={**rest.args, "period": columns, "SPLIT": True, "RUN": False}, racy=True),
    ]


def _reduction(problem: Truth, large: bool, hardware: Hardware, config: Config) -> Launch:
    """It is racy if programs share rows, and the output must then hold the undecided answer."""
    kept, reduced = problem.kept_strides, problem.reduced_strides
    warps, unroll = config.get("warps", 4), config.get("unroll", 4)
    words = _words(problem, problem.reduced[-1], reduced, kept, large)
    in_vectors = words.width * words.vector == VECTOR_BYTES
    unaligned = large and not in_vectors and reduced == (1,) and problem.width <= WORD_BYTES
    short = problem.length == 1 or (large and problem.length < _SHORT_ROW and words.elements == 1)
    if problem.rows >= (2 if large else WARP) and (short or kept[-1] < reduced[-1]):
        method = _across(problem, warps * WARP, unroll, large, hardware.compute_units, config)
    elif unaligned and problem.length * problem.width >= _LEAST_UNALIGNED_BYTES:
        method = _unaligned(problem, warps * WARP * max(unroll // 2, 1))
    else:
        method = _along(problem, words, warps * WARP * unroll, large)

    wanted = hardware.compute_units * config.get("waves", 16)
    # Parts that can stop early are made shorter, so that later ones learn from them.
    shares = wanted * (1 if method.kernel is truths.truth_across else 2)
    span = max(ceil_div(method.tiles, ceil_div(shares, method.row_tiles)), 2)
    # A second launch costs more than a few idle multiprocessors do.
    parts = 1 if method.row_tiles * 4 >= wanted else ceil_div(method.tiles, span)
    args = {
        "out": Pointer("out", torch.int8),
        "span": span if parts > 1 else method.tiles,
        "EVERY": problem.every,
        "SPLIT": parts > 1,
        "WIDE": problem.wide,
        **method.args,
    }
    return Launch(method.kernel, (method.row_tiles * parts,), args, tiling.options(warps), racy=parts > 1)


def _in_words(problem: Truth, words: _Words, across: bool) -> dict[str, Any]:
    kept = tiling.in_vectors(problem.kept, words.elements if across else 1)
    reduced = tiling.in_vectors(problem.reduced, 1 if across else words.elements)
    return {
        "source": Pointer("source", word_dtype(words.width)),
        "rows": math.prod(kept),
        "length": math.prod(reduced),
        **tiling.shape_args(kept, "kept", "kept_"),
        **tiling.shape_args(reduced, "reduced"),
        "out_strides": tiling.vector_strides(problem.out.strides, words.elements if across else 1),
        "kept_strides": words.strides(problem.kept_strides, runs=across),
        "reduced_strides": words.strides(problem.reduced_strides, runs=not across),
        **_masks(problem, words.packed),
        "VECTOR": words.vector,
    }


def _along(problem: Truth, words: _Words, vectors: int, large: bool) -> _Method:
    args = _in_words(problem, words, across=False)
    cells = vectors * min(VECTOR_BYTES // (words.width * words.vector), 2)
    columns = _columns(args["length"], cells, large)
    args |= {"ROWS": cells // columns, "COLUMNS": columns}
    return _Method(
        truths.truth_along, args, ceil_div(problem.rows, args["ROWS"]), ceil_div(args["length"], columns)
    )


def _unaligned(problem: Truth, cells: int) -> _Method:
    packed = WORD_BYTES // problem.width
    vectors = problem.length * problem.width // VECTOR_BYTES
    columns = _columns(vectors, cells, large=True)
    args = {
        "source": Pointer("source", word_dtype(problem.width)),
        "rows": problem.rows,
        "length": problem.length,
        **tiling.shape_args(problem.kept, "kept", "kept_"),
        "out_strides": problem.out.strides,
        "kept_strides": problem.kept_strides,
        **_masks(problem, packed),
        "ROWS": cells // columns,
        "COLUMNS": columns,
        "PACKED": packed,
    }
    return _Method(
        truths.truth_unaligned, args, ceil_div(problem.rows, cells // columns), ceil_div(vectors, columns)
    )


def _across(problem: Truth, threads: int, unroll: int, large: bool, units: int, config: Config) -> _Method:
    words = _words(problem, problem.kept[-1], problem.kept_strides, problem.reduced_strides, large)
    args = _in_words(problem, words, across=True)
    if problem.length < _SHORT_ROW:
        rows, columns, steps = threads * unroll * (2 if words.elements == 1 else 1), 1, 1
    else:
        vector_bytes = words.width * words.vector
        steps = unroll * (4 if vector_bytes < WORD_BYTES else 2)
        rows = config.get("line_bytes", 0) // vector_bytes or _breadth(
            problem, words, threads, steps, large, units
        )
        columns = max(threads // rows, 1)
    shallow = large and columns == 1 and problem.length <= threads
    args |= {
        "out_step": problem.out.strides[-1],
        "period": None,
        "ROWS": rows,
        "COLUMNS": columns,
        "STEPS": steps,
        "PACKED": words.packed,
        "RUN": shallow and tiling.access(problem.out, 1, words.elements) == "run",
    }
    return _Method(
        truths.truth_across, args, ceil_div(args["rows"], rows), ceil_div(problem.length, columns * steps)
    )


def _breadth(problem: Truth, words: _Words, threads: int, steps: int, large: bool, units: int) -> int:
    """The vectors side by side in a tile. Threads that share one let few rows fill the chip unsplit."""
    vectors, line = problem.rows // words.elements, _LINE_BYTES // (words.width * words.vector)
    if vectors < line * units * 4 and problem.length > threads * 8:
        if vectors >= threads:
            return threads if words.vector > 1 else line
        return next_power_of_2(vectors) if large else line
    sharers = tiling.power_of_2_within(problem.length // (steps * 2))
    return max(line, threads // max(sharers, 1)) if large else line


def _columns(length: int, cells: int, large: bool) -> int:
    """The tile's width: the widest that the rows fill well, from fewer choices if speed hardly matters."""
    if not large:
        return cells if length > cells // 4 else min(cells, WARP)
    fitted = min(next_power_of_2(length), cells)
    fills = fitted <= 8 or ceil_div(length, fitted) * fitted * 4 <= length * 5
    return fitted if fills else fitted // 4


def _masks(problem: Truth, packed: int) -> dict[str, Any]:
    """The constants of `kernels.truths.deciding`, for words of `packed` elements."""
    if packed == 1:
        return {"MAGNITUDE": problem.magnitude, "LOW": 0}
    bits = problem.width * 8
    each_element = sum(1 << shift for shift in range(0, 32, bits))
    magnitude = problem.magnitude & (2**bits - 1)
    return {
        "MAGNITUDE": tiling.as_int32(magnitude * each_element),
        "LOW": (2 ** (bits - 1) - 1) * each_element,
    }


def _preset(problem: Truth) -> Launch:
    """Fill the output with the answer for an empty row, which any part of a split row may then overwrite."""
    args = {
        "out": Pointer("out", torch.int8),
        "rows": problem.rows,
        **tiling.shape_args(problem.kept, "kept"),
        "out_strides": problem.out.strides,
        "EVERY": problem.every,
        "WIDE": problem.wide,
        "BLOCK": _PRESET_BLOCK,
    }
    return Launch(truths.presume, (ceil_div(problem.rows, _PRESET_BLOCK),), args, tiling.options(4))
