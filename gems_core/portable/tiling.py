"""Launch choices that the portable planners share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gems_core.errors import ConfigError
from gems_core.plugin import Config, Decline, Hardware, Launch, RowProblem, ceil_div

LEAST_SIDE = 16
"""Of a tile that ``tl.dot`` takes."""
_LEAST_STEPS_IN_A_PART = 4
# Few widths of tile, so that rows of any length compile few kernels.
_TERMS = (8, 64)


def grid(tiles: int, hardware: Hardware, config: Config) -> tuple[int]:
    programs = config.get("programs", min(tiles, hardware.max_programs))
    if (
        isinstance(programs, bool)
        or not isinstance(programs, int)
        or not 1 <= programs <= hardware.max_programs
    ):
        raise ConfigError(f"programs must be an integer from 1 to {hardware.max_programs}, not {programs!r}")
    return (programs,)


def grid_stride_launch(
    total: int,
    kernel: Any,
    args: dict[str, Any],
    hardware: Hardware,
    config: Config,
    options: Mapping[str, Any] | None = None,
    racy: bool = False,
) -> Launch:
    """Launch a kernel that loops over `total` positions, `BLOCK` at a time."""
    block = hardware.preferred_tile
    options = hardware.assert_options() if args.get("CHECK") else options or {}
    programs = grid(ceil_div(total, block), hardware, config)
    return Launch(kernel, programs, {**args, "total": total, "BLOCK": block}, options, racy)


def is_wide(problem: Any, hardware: Hardware) -> bool:
    """Whether a kernel must count in 64 bits. Each one divides positions by sizes."""
    return problem.wide or not hardware.exact_int32_division


def reducible(lanes: int, hardware: Hardware) -> int:
    """The power of two `lanes`, or the largest one that the chip can reduce."""
    return min(lanes, 1 << (hardware.max_reduce_elements or lanes).bit_length() - 1)


def row_tile(problem: RowProblem, last_stride: int, hardware: Hardware) -> tuple[int, int]:
    """The rows and the terms in a tile. Where neighbouring rows are adjacent, it takes many of them."""
    longest = reducible(hardware.preferred_tile, hardware)
    most = _TERMS[-1] if problem.rows >= _TERMS[0] and last_stride != 1 else longest
    terms = min(next((terms for terms in _TERMS if problem.length <= terms), most), longest)
    return hardware.preferred_tile // terms, terms


def lacking(hardware: Hardware, *dtypes: torch.dtype) -> Decline | None:
    missing = next((dtype for dtype in dtypes if dtype not in hardware.dtypes), None)
    return None if missing is None else Decline(f"the hardware has no {missing}")


def programs(hardware: Hardware, config: Config) -> int | None:
    """For a `Tiling`."""
    return grid(1, hardware, config)[0] if "programs" in config else None


def largest_side(hardware: Hardware) -> int:
    """Of a square of totals. It is larger than other tiles, since each load then serves more products."""
    elements = min(4 * hardware.preferred_tile, hardware.max_tile_elements)
    return max(1 << (elements.bit_length() - 1) // 2, LEAST_SIDE)


def parts_to_fill(tiles: int, steps: int, hardware: Hardware) -> int:
    """Into how many parts to split sums of so many `steps`, so that few `tiles` fill the chip."""
    parts = min(hardware.compute_units // tiles, steps // _LEAST_STEPS_IN_A_PART)
    return parts if parts > 1 else 1
