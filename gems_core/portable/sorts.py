"""The portable plan for Sorting: a launch for each doubling of the runs, which never outgrow `count`."""

from __future__ import annotations

import torch

from gems_core.plugin import Config, Decline, Hardware, Plan, Scratch, Sorting, specialize, strided
from gems_core.portable.kernels import sorts
from gems_core.portable.tiling import grid_stride_launch, is_wide, lacking

OTHER_TIES = "it keeps equal elements in their order, and stock PyTorch may not"


def plan(problem: Sorting, hardware: Hardware, config: Config) -> Plan | Decline:
    passes = max(specialize((problem.length - 1).bit_length()), 1)
    key = torch.int64 if problem.width == 8 else torch.int32
    length, run, steps = problem.length, 1, []
    held: tuple[Scratch | None, ...] = None, None
    for number in range(passes):
        is_last, merged_run = number == passes - 1, min(2 * run, problem.count)
        pairs, rest = divmod(length, 2 * run)
        merged_length = pairs * merged_run + min(rest, merged_run)
        merged = tuple(
            None if is_last else Scratch(f"{name}{number % 2}", dtype, problem.elements)
            for name, dtype in (("keys", key), ("positions", torch.int32))
        )
        args = {
            "source": strided(problem.source),
            "keys": held[0],
            "positions": held[1],
            "merged_keys": merged[0],
            "merged_positions": merged[1],
            "values": strided(problem.values) if is_last else None,
            "indices": strided(problem.indices) if is_last else None,
            "length": length,
            "run": run,
            "merged_length": merged_length,
            "merged_run": merged_run,
            "steps": run.bit_length(),
            "kept": problem.kept,
            "KEY": problem.key(problem.selects),
            "WIDE": is_wide(problem, hardware),
        }
        steps.append(
            grid_stride_launch(problem.rows * merged_length, sorts.merge_runs, args, hardware, config)
        )
        length, run, held = merged_length, merged_run, merged
    lacks = lacking(hardware, problem.source.dtype, torch.int64)
    return lacks or Plan(steps, slower=None if problem.stable else OTHER_TIES)
