"""Launch choices that the portable planners share."""

from __future__ import annotations

from typing import Any

import torch

from gems_core.errors import ConfigError
from gems_core.plugin import Config, Decline, Hardware, Launch, ceil_div


def grid(tiles: int, hardware: Hardware, config: Config) -> tuple[int]:
    programs = config.get("programs", min(tiles, hardware.max_programs))
    if (
        not isinstance(programs, int)
        or isinstance(programs, bool)
        or not 1 <= programs <= hardware.max_programs
    ):
        raise ConfigError(f"programs must be an integer from 1 to {hardware.max_programs}, not {programs!r}")
    return (programs,)


def over(
    total: int, kernel: Any, args: dict[str, Any], hardware: Hardware, config: Config, racy: bool = False
) -> Launch:
    """Launch a kernel that loops over `total` positions, `BLOCK` at a time."""
    block = hardware.preferred_tile
    options = hardware.assert_options() if args.get("CHECK") else {}
    programs = grid(ceil_div(total, block), hardware, config)
    return Launch(kernel, programs, {**args, "total": total, "BLOCK": block}, options, racy)


def lacking(hardware: Hardware, *dtypes: torch.dtype) -> Decline | None:
    missing = next((dtype for dtype in dtypes if dtype not in hardware.dtypes), None)
    return None if missing is None else Decline(f"the hardware has no {missing}")
