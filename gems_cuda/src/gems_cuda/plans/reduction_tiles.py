"""The tile that a Reduce is walked in. Each choice is a kernel to compile, so there are few."""

from __future__ import annotations

from typing import NamedTuple

from gems_core.plugin import Config, Hardware, Reduce, View, ceil_div, gcd
from gems_cuda.plans import views
from gems_cuda.plans.tiling import VECTOR_BYTES, WARP

REGISTERS_IN_A_UNIT = 2**16

# By the vectors in the longest row that it holds: the lanes that share a row, and the tiles that each loads.
# Rows of three times a power of two are common, and an empty fourth tile costs a norm a fifth of its time.
_HELD = {8: (2, 4), 24: (8, 3), 32: (8, 4), 64: (16, 4), 128: (32, 4), 192: (64, 3), 256: (64, 4)}
_HELD |= {512: (128, 4), 1024: (256, 4)}
_HELD_UNALIGNED = {32: (8, 4), 256: (32, 8), 1024: (128, 8)}
# By whether it has whole vectors. A row that is only totalled gains nothing from several warps.
_MOST_HELD_FOR_TOTALS = {True: 128, False: 256}
# The only lengths, in vectors, that a row over several axes is held in.
_HELD_FOR_SEVERAL_AXES = (32, 256, 1024)
# A lane keeps a sum for each of its columns, so it takes few.
_MOST_COLUMNS_IN_A_LANE = 16
_SHORTEST_SHARED_ROW = 9
_LONG_ROW = 4096
# Of 64 registers, those that are left for a lane's state and its loads.
_MOST_DATA_REGISTERS = 44


class Tile(NamedTuple):
    axis: int
    """Of the terms: 1 where memory runs along them, and 0 where it runs along the rows."""
    vector: int
    rows: int
    terms: int
    warps: int
    depth: int
    """The tiles that a thread loads at once."""
    registers: int | None = None
    """For each thread of a loop; None if `depth` tiles hold a whole row. Unless it is told that it may use
    so many, ptxas waits for each load before it makes the next."""
    peels: bool = False
    """Rows begin off a vector, and their ends are taken apart."""

    def programs_at_once(self, hardware: Hardware) -> int:
        return hardware.compute_units * max(
            REGISTERS_IN_A_UNIT // ((self.registers or 64) * self.warps * WARP), 1
        )


def choose(problem: Reduce, hardware: Hardware, config: Config) -> Tile:
    if problem.column_sums:
        tile = _with_columns(problem)
    else:
        tile = _columns(problem, hardware) if _is_across(problem) else _rows(problem)
    return (
        tile._replace(depth=config.get("loads", tile.depth))
        if tile.registers and not problem.column_sums
        else tile
    )


def joining(final: Reduce) -> Tile:
    """The parts are few, so only latency counts: many lanes each make their loads at once."""
    return Tile(0, 1, 64, 4, 8, 4, 128) if final.length <= 16 else Tile(0, 1, 4, 64, 8, 8, 128)


def _first_tensor(problem: Reduce) -> View | None:
    """The first operand that is a tensor, and not a coordinate."""
    return next((view for view in problem.views if view.width), None)


def _is_across(problem: Reduce) -> bool:
    """Whether neighbouring lanes should take neighbouring rows, and not neighbouring terms."""
    first = _first_tensor(problem)
    if problem.rows == 1 or first is None:
        return False
    row_stride, term_stride = first.layout.strides[len(problem.kept) - 1], first.layout.strides[-1]
    return 0 < row_stride < term_stride or problem.length < _SHORTEST_SHARED_ROW


def _vector(problem: Reduce, axis: int) -> int:
    """The full vector if the first input has them along this axis of the problem, and otherwise 1."""
    first, vector = _first_tensor(problem), VECTOR_BYTES // problem.width
    fits = first and gcd(vector, problem.shape[axis]) == vector and views.runs_along(first, axis, vector)
    return vector if fits else 1


def _is_light(problem: Reduce, vector: int) -> bool:
    """Whether 64 registers hold a lane's state and four tiles of each input."""
    state = sum(value.dtype.itemsize for value in problem.steps(0).start.results) // 4 * vector
    tile = sum(ceil_div(view.width * vector, 4) for view in problem.inputs)
    return state + 4 * tile <= _MOST_DATA_REGISTERS


def _rows(problem: Reduce) -> Tile:
    vector = _vector(problem, -1)
    for most, (lanes, depth) in (_HELD if vector > 1 else _HELD_UNALIGNED).items():
        if problem.length <= most * vector and _is_worth_a_kernel(problem, most, vector):
            warps = max(lanes // WARP, 4)
            return Tile(1, vector, warps * WARP // lanes, lanes * vector, warps, depth)
    peels = vector == 1 and _can_peel(problem) and (problem.outputs or problem.length > _LONG_ROW)
    vector = VECTOR_BYTES // problem.width if peels else vector
    registers, is_long = 64 if _is_light(problem, vector) else 128, problem.length > _LONG_ROW * vector
    if problem.outputs:
        # With one long row on each multiprocessor, the second pass finds most of it in the cache.
        warps = REGISTERS_IN_A_UNIT // (registers * WARP) if is_long else 4 if peels else 8
        return Tile(1, vector, 1, warps * WARP * vector, warps, 4, registers, bool(peels))
    if is_long or peels:
        return Tile(1, vector, 1, 8 * WARP * vector, 8, 4, registers, bool(peels))
    return Tile(1, vector, 4, WARP * vector, 4, 4 if vector > 1 else 8, registers)


def _is_worth_a_kernel(problem: Reduce, most: int, vector: int) -> bool:
    """For a tile of `most` vectors. More axes mean an image's norm, which has other launches too."""
    if problem.outputs:
        return len(problem.reduced) == 1 or most in _HELD_FOR_SEVERAL_AXES
    if len(problem.shape) > 2:
        return most == _HELD_FOR_SEVERAL_AXES[0]
    return most <= _MOST_HELD_FOR_TOTALS[vector > 1]


def _can_peel(problem: Reduce) -> bool:
    """Whether each row is one run, which begins as far off a vector in every operand."""
    first, vector = _first_tensor(problem), VECTOR_BYTES // problem.width
    return (
        len(problem.reduced) == 1
        and first in problem.inputs
        and first.layout.strides[-1] == 1
        and all(
            view.layout.strides == first.layout.strides and views.starts_aligned(view, vector)
            for view in problem.views
            if view.width
        )
    )


def _with_columns(problem: Reduce) -> Tile:
    vector = _vector(problem, -1)
    depth = min(_MOST_COLUMNS_IN_A_LANE // vector, 4 if vector > 1 else 8)
    for lanes in (8, 16, 32, 64, 128, 256, 512, 1024) if vector > 1 else (8, 32, 128, 256, 512, 1024):
        for tiles in (3, 4) if depth == 4 and lanes in (8, 64) else (depth,):
            if problem.length <= lanes * tiles * vector:
                warps = max(lanes // WARP, 4)
                return Tile(
                    1, vector, warps * WARP // lanes, lanes * vector, warps, tiles, 64 if warps > 16 else 128
                )
    raise AssertionError("the row is longer than Hardware.column_sums_up_to")


def _columns(problem: Reduce, hardware: Hardware) -> Tile:
    vector = _vector(problem, len(problem.kept) - 1)
    is_light = _is_light(problem, vector)

    def tile(lanes: int) -> Tile:
        depth = 4 if problem.length <= 8 or (is_light and lanes < 64) else 8
        return Tile(0, vector, lanes * vector, 4 * WARP // lanes, 4, depth, 64 if is_light else 128)

    if problem.length <= 32:
        return tile(4 * WARP)
    if problem.rows <= 12 * vector:
        return tile(4)
    # The narrowest that runs in one wave, since a program's lanes join their totals faster than parts do.
    tiles = [tile(lanes) for lanes in ((8, 16, 32, 64) if vector > 1 else (32,))]
    fitting = (each for each in tiles if problem.rows <= each.rows * each.programs_at_once(hardware))
    return next(fitting, tile(4 * WARP))
