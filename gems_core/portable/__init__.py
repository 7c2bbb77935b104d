"""Kernels for every problem that any chip can run: Triton 3.0, small tiles, grid-stride loops."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gems_core.plugin import (
    Attention,
    AttentionBackward,
    Compaction,
    Config,
    Copy,
    Count,
    Decline,
    Gather,
    Hardware,
    Kernel,
    Launch,
    Map,
    Matmul,
    Plan,
    Reduce,
    Scan,
    Scatter,
    Sorting,
    Truth,
)
from gems_core.portable import attention, compactions, loops, matmul, moves, scans, scatters, sorts, truth


def _portable(name: str, kind: type, plan: Callable[[Any, Hardware, Config], Plan | Decline]) -> Kernel:
    """Its launches also get the chip's `Hardware.indirect_options`."""

    def with_options(problem: Any, hardware: Hardware, config: Config) -> Plan | Decline:
        planned, options = plan(problem, hardware, config), hardware.indirect_options
        if isinstance(planned, Decline) or not options:
            return planned
        steps = [
            replace(step, options={**options, **step.options}) if isinstance(step, Launch) else step
            for step in planned.steps
        ]
        return replace(planned, steps=steps)

    return Kernel(f"portable.{name}", kind, with_options)


KERNELS = (
    _portable("copy", Copy, moves.plan_copy),
    _portable("gather", Gather, moves.plan_gather),
    _portable("truth", Truth, truth.plan),
    _portable("scatter_plain", Scatter, scatters.plan_plain),
    _portable("scatter_atomic", Scatter, scatters.plan_atomic),
    _portable("scatter_cas", Scatter, scatters.plan_cas),
    _portable("scatter_sorted", Scatter, scatters.plan_sorted),
    _portable("map", Map, loops.plan_map),
    _portable("reduce", Reduce, loops.plan_reduce),
    _portable("scan", Scan, scans.plan),
    _portable("scan_lanes", Scan, scans.plan_lanes),
    _portable("sort", Sorting, sorts.plan),
    _portable("count", Count, compactions.plan_count),
    _portable("compaction", Compaction, compactions.plan_compaction),
    _portable("matmul", Matmul, matmul.plan),
    _portable("attention", Attention, attention.plan),
    _portable("attention_backward", AttentionBackward, attention.plan_backward),
)
