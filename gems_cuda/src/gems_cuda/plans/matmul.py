"""Plans for Matmul: the core's kernel, on padded copies of the factors that lack whole vectors."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gems_core.plugin import (
    Config,
    Hardware,
    Launch,
    Matmul,
    Plan,
    Tiling,
    View,
    ceil_div,
    has_whole_vectors,
    matmul_launches,
    padded_copy,
    specialize,
)
from gems_cuda.plans.tiling import Space

CUBLAS_WINS = "cuBLAS is as fast on this product"
# Narrow loads beat a copy only for a factor that is read once or twice, in a short loop.
_MOST_LINES_WITHOUT_A_COPY, _MOST_DEPTH_WITHOUT_A_COPY = 128, 512
# The scratch for padded copies. A larger product is taken a slice at a time.
_SLICE_BYTES = 2**28
_LEAST_STEPS_IN_A_PART = 8
_LEAST_SIDE = 64
_LEAST_SIDE_FOR_A_COPY = 512
_LEAST_MULTIPLICATIONS = 2**30
_SHORT_DEPTH = 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def space(problem: Matmul, hardware: Hardware) -> Space:
    sides = {"rows": (16, 64, 128), "columns": (64, 128, 256), "warps": (4, 8)}
    return sides | {"depth": (32, 64), "stages": (3, 4)} if problem.dtype in hardware.dot_dtypes else {}


def plan(problem: Matmul, hardware: Hardware, config: Config) -> Plan:
    if problem.grouped:
        tiling = _tiling(problem, False, hardware, config)
        return Plan(matmul_launches(problem, hardware, tiling), slower=CUBLAS_WINS)
    left, right = _how_read(problem)
    beats_cublas = _slows_cublas(problem) and (left == right == "whole" or _repays_a_copy(problem, hardware))
    if right == "copied" and (left != "copied" or problem.columns > problem.rows):
        problem, left, right = problem.transposed(), right, left
    tiling = _tiling(problem, "narrowly" in (left, right), hardware, config)
    if left == "copied":
        steps = _on_copies(problem, right == "copied", hardware, tiling)
    else:
        steps = matmul_launches(problem, hardware, tiling)
    # A program can forbid split sums, and only cuBLAS is told of that.
    return Plan(steps, slower=None if beats_cublas and tiling.parts == 1 else CUBLAS_WINS)


def _slows_cublas(problem: Matmul) -> bool:
    """Whether it takes a kernel for older cards, since 16-bit lines begin off 16-byte boundaries."""
    views = (problem.left, problem.right, *problem.outputs)
    is_ragged = any(not has_whole_vectors(view, 0, 0) and 1 in view.layout.strides[1:] for view in views)
    if problem.width != 2 or not is_ragged:
        return False
    shortest = min(problem.rows, problem.columns, problem.depth)
    return problem.elements * problem.depth >= _LEAST_MULTIPLICATIONS and shortest >= _LEAST_SIDE


def _repays_a_copy(problem: Matmul, hardware: Hardware) -> bool:
    """In a thinner or smaller product, copying a factor can take longer than all of cuBLAS' work."""
    return (
        min(problem.rows, problem.columns) >= _LEAST_SIDE_FOR_A_COPY
        and problem.elements * problem.depth >= 2 * _LEAST_MULTIPLICATIONS
        and not _has_few_tiles(problem, hardware)
    )


def _has_few_tiles(problem: Matmul, hardware: Hardware) -> bool:
    return _tile_count(problem, 128, 128) * 2 < hardware.compute_units


def _how_read(problem: Matmul) -> tuple[str, str]:
    """For each factor. Loads of 32 bits are asynchronous as they are, and those of 16 are not."""

    def how(view: View, rows: int, columns: int, uses: int) -> str:
        if problem.width > 2 or has_whole_vectors(view, rows, columns):
            return "whole"
        is_little_used = uses <= _MOST_LINES_WITHOUT_A_COPY and problem.depth <= _MOST_DEPTH_WITHOUT_A_COPY
        return "narrowly" if is_little_used else "copied"

    return (
        how(problem.left, problem.rows, problem.depth, problem.columns),
        how(problem.right, problem.depth, problem.columns, problem.rows),
    )


def _tiling(problem: Matmul, reads_narrowly: bool, hardware: Hardware, config: Config) -> Tiling:
    if problem.dtype not in hardware.dot_dtypes:
        return Tiling(64, 64, options={"num_warps": 8})
    tile = _tile(problem, reads_narrowly, hardware)
    rows, columns, depth, warps, stages = (config.get(*each) for each in zip(Tile._fields, tile, strict=True))
    fitting = (hardware.local_memory_bytes or 0) // ((rows + columns) * depth * problem.width)
    spare = hardware.compute_units // _tile_count(problem, rows, columns)
    parts = min(spare, problem.depth // (depth * _LEAST_STEPS_IN_A_PART))
    options = {"num_warps": warps, "num_stages": min(stages, fitting)}
    return Tiling(rows, columns, depth, parts if parts > 1 else 1, config.get("programs"), options)


def _tile_count(problem: Matmul, rows: int, columns: int) -> int:
    planes = 1 if problem.grouped == "rows" else problem.batch
    return planes * ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)


def _tile(problem: Matmul, reads_narrowly: bool, hardware: Hardware) -> Tile:
    if problem.width == 4 and not problem.tf32:
        return Tile(16, 64, 32, 4, 3) if problem.rows <= 16 else Tile(64, 64, 16, 4, 3)
    depth, units = 128 // problem.width, hardware.compute_units
    if problem.rows <= 16:
        return Tile(16, 64, 2 * depth, 4, 4)
    if reads_narrowly:
        return Tile(64, 64, depth // 2, 4, 2)
    if problem.depth <= depth:
        return Tile(64, 128, depth, 4, 1)
    if min(problem.rows, problem.columns) <= 64 or _has_few_tiles(problem, hardware):
        return Tile(64, 64, depth, 4, 4)
    # Two of the smaller tiles share a multiprocessor, so that one stores while the other multiplies.
    is_short = problem.depth <= _SHORT_DEPTH and has_whole_vectors(problem.outputs[0], 0, 0)
    if is_short or problem.columns <= 128 or _tile_count(problem, 128, 256) * 8 < units * 7:
        return Tile(128, 128, depth, 4, 3)
    return Tile(128, 256, depth, 8, 4)


def _on_copies(problem: Matmul, right: bool, hardware: Hardware, tiling: Tiling) -> list[Launch]:
    """Of the left factor, and maybe the `right`. Slices of the batch or the rows share the scratch."""
    rows, columns = (8, 512) if min(problem.rows, problem.depth) >= 2048 else (16, 128)
    copying, steps = Tiling(rows, columns, options={"num_warps": 4}), []
    axis: Literal[0, 1] = 0 if problem.batch > 1 else 1
    if axis == 0:
        copied = (problem.rows + (problem.columns if right else 0)) * problem.depth
        unit, length = 16, problem.batch
    else:
        # Whole waves of tiles, since one slice must end before the next begins.
        wave = max(hardware.compute_units // ceil_div(problem.columns, tiling.columns), 1)
        copied, unit, length = problem.depth, wave * tiling.rows, problem.rows
    step = max(_SLICE_BYTES // (copied * unit * problem.width), 1) * unit
    largest = problem.narrow(axis, 0, min(step, length))
    for number in range(specialize(ceil_div(length, step))):
        part = problem.narrow(axis, number * step, min(step, length - number * step))
        part, copy = padded_copy(part, "left", hardware, copying, largest)
        steps.append(copy)
        if right:
            part, copy = padded_copy(part, "right", hardware, copying, largest)
            steps += [copy] if axis == 0 or number == 0 else []
        steps += matmul_launches(part, hardware, tiling)
    return steps
