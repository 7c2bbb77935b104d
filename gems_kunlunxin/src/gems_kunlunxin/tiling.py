"""Block sizes, grids and options, from the chip's constants.

Blocks and grids take few values, so that a new size seldom compiles again. No kernel loops over tiles,
since the compiler itself deals a grid's programs out to the clusters.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gems_core.plugin import (
    Config,
    ConfigError,
    Decline,
    Hardware,
    Launch,
    Plan,
    Reduce,
    Sort,
    Truth,
    ceil_div,
    next_power_of_2,
)
from gems_kunlunxin.chip import (
    BROADCAST_OPTIONS,
    BUFFER_BYTES,
    CORES,
    ELEMENT_OPTIONS,
    MAX_REDUCED_LANES,
    RUN_OPTIONS,
    VECTOR_BYTES,
)

Shape = tuple[int, ...]
Space = dict[str, Sequence[int]]

WIDEST_WORD = 8
COMPUTED_WIDTH = 4
"""Narrower elements are widened to this before any arithmetic."""
SHORT_COLUMNS = (16, MAX_REDUCED_LANES // CORES)
"""The widths of a tile that reduces several rows."""
SHORTEST_RUN_BYTES = 4 * VECTOR_BYTES
SHORT_ROWS = Decline("the rows are too short to get a program each")
_LEAST_TERMS_IN_A_PART = 64


def _powers_of_2(least: int, most: int) -> tuple[int, ...]:
    return tuple(2**exponent for exponent in range(least.bit_length() - 1, most.bit_length()))


# Each is an amount for one core. A lane with its own address holds up to four 8-byte values at once.
_CHOICES = {
    "vectors": _powers_of_2(1, BUFFER_BYTES // VECTOR_BYTES),
    "lanes": _powers_of_2(1, BUFFER_BYTES // (4 * 8)),
    "reduced_lanes": _powers_of_2(VECTOR_BYTES // 4, MAX_REDUCED_LANES // CORES),
}
_DEFAULTS = {"vectors": (1, 8, 32), "lanes": (16, 64), "reduced_lanes": (16, 128)}


def space(*names: str) -> Space:
    return {name: _CHOICES[name] for name in names}


def element_space(problem: object, hardware: Hardware) -> Space:
    return space("lanes")


def row_space(forms: Sequence[str]) -> Space:
    return space(_choice_for(forms))


def block(name: str, unit: int, rows: int, length: int, hardware: Hardware, config: Config) -> int:
    """Lanes for a program: `unit` times the choice `name`, by default the most that idles no cluster."""
    if name in config:
        if config[name].__class__ is not int or config[name] not in _CHOICES[name]:
            raise ConfigError(f"{name} must be one of {_CHOICES[name]}, not {config[name]!r}")
        return config[name] * unit
    smallest, *larger = (amount * unit for amount in _DEFAULTS[name])
    if name == "reduced_lanes" and length <= MAX_REDUCED_LANES:
        # Taking the row whole saves a stage.
        return next(lanes for lanes in (smallest, *larger) if lanes >= length)
    fitting = [lanes for lanes in larger if lanes <= next_power_of_2(length)]
    busy = [lanes for lanes in fitting if rows * ceil_div(length, lanes) >= hardware.compute_units]
    return max(busy, default=smallest)


def goes_by_rows(kernel: str, length: int, width: int, config: Config) -> bool:
    """Whether a row of `length` elements is worth a program of its own, or `config` asks for `kernel`."""
    return length * width >= SHORTEST_RUN_BYTES or config.get("kernel") == kernel


def form(step: int) -> str:
    """How a kernel reaches a row whose elements are `step` apart; see `kernels.rows.load_row`."""
    return "run" if step == 1 else "stepped" if step else "same"


def output_form(step: int) -> str:
    """As `form`. Only an output of one element has a step of zero."""
    return form(step or 1)


def _choice_for(forms: Sequence[str]) -> str:
    """The tuning choice that sizes the blocks of rows in these forms."""
    return "lanes" if "stepped" in forms else "vectors"


def _options_for(forms: Sequence[str]) -> Mapping[str, Any]:
    """Forms are compile-time constants, so each binary has one set of options, as the launch cache needs."""
    return ELEMENT_OPTIONS if "stepped" in forms else BROADCAST_OPTIONS if "same" in forms else RUN_OPTIONS


def outer(values: Shape, default: int = 0) -> Shape:
    """`values` without the last axis, but never empty."""
    return values[:-1] or (default,)


def outer_and_last(strides: Shape) -> Shape:
    return (*outer(strides), strides[-1])


def in_memory_order(shape: Shape, *strides: Shape) -> list[Shape]:
    """`shape` and each of `strides`, with the axes ordered by the first of them and those of size 1 gone."""
    axes = sorted(zip(shape, *strides, strict=True), key=lambda axis: -axis[1])
    return list(zip(*([axis for axis in axes if axis[0] > 1] or axes[:1]), strict=True))


def row_block(
    rows: int, length: int, width: int, forms: Sequence[str], hardware: Hardware, config: Config
) -> int:
    name = _choice_for(forms)
    unit = CORES * VECTOR_BYTES // width if name == "vectors" else CORES
    return block(name, unit, rows, length, hardware, config)


def short_tile(length: int) -> tuple[int, int]:
    """The rows and the columns of a tile that reduces several rows. It holds `length` terms if any does."""
    columns = next((columns for columns in SHORT_COLUMNS if columns >= length), SHORT_COLUMNS[-1])
    return MAX_REDUCED_LANES // columns, columns


def lanes_and_parts(problem: Reduce | Truth, hardware: Hardware, config: Config) -> tuple[int, int]:
    """For a lane to each result: a program's lanes, and how many programs share each result's terms."""
    runs, length = math.prod(problem.kept[:-1]), problem.kept[-1]
    most, width = max(problem.length // _LEAST_TERMS_IN_A_PART, 1), max(problem.width, COMPUTED_WIDTH)
    lanes = row_block(runs * most, length, width, ["run"], hardware, config)
    return lanes, min(most, ceil_div(hardware.compute_units, runs * ceil_div(length, lanes)))


def grid(programs: int) -> tuple[int]:
    """A power of two, since the 3.6 compiler compiles again for each grid. Spare programs store nothing."""
    return (next_power_of_2(programs),)


def over_rows(
    kernel: Any, rows: int, length: int, lanes: int, forms: Sequence[str], args: dict[str, Any]
) -> Launch:
    """One program for each chunk of `lanes` in each row."""
    chunks = ceil_div(length, lanes)
    sized = {**args, "length": length, "chunks": (rows, chunks), "BLOCK": lanes}
    return Launch(kernel, grid(rows * chunks), sized, _options_for(forms))


def over_elements(
    kernel: Any, total: int, args: dict[str, Any], hardware: Hardware, config: Config
) -> Launch:
    """One lane for each of `total` flat positions."""
    lanes = block("lanes", CORES, 1, total, hardware, config)
    sized = {**args, "total": total, "BLOCK": lanes}
    return Launch(kernel, grid(ceil_div(total, lanes)), sized, ELEMENT_OPTIONS)


def plan_of(steps: Sequence[Launch | Sort], hardware: Hardware) -> Plan | Decline:
    """The plan of `steps`, unless a grid is too large."""
    if any(isinstance(step, Launch) and step.grid[0] > hardware.max_programs for step in steps):
        return Decline("the problem needs more programs than a grid can number")
    return Plan(steps)
