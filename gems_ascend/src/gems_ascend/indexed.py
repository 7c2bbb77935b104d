"""What Gather and Scatter share: following an index a row at a time, or an element at a time."""

from __future__ import annotations

from typing import Any

from gems_ascend.tiling import Buffer, Footprint, Tiling, choose_tiling, innermost, long_axes
from gems_core.plugin import Config, Gather, Hardware, Pointer, Scatter, ceil_div

# Several tasks for each core even out their ends; a long run pays for a task's divisions.
_TASKS_PER_CORE = 4
_LONGEST_RUN = 256
# The scalar unit visits every lane of a tile, even those past its edges, so such tiles stay small.
_MOST_INDIRECT_LANES = 1024
# On-chip bytes for each element of the operand that the index reaches.
_VALUE_BYTES = 8


def index_args(problem: Gather | Scatter) -> dict[str, Any]:
    return {
        "index": Pointer("index", problem.index_dtype),
        "extent": problem.extent,
        "WRAP": problem.wrap_negative,
    }


def by_rows(
    problem: Gather | Scatter, row_axes: list[int], working_bytes: int, hardware: Hardware, config: Config
) -> tuple[int, dict[str, Any]]:
    """The tasks and arguments of a kernel that moves one tile over `row_axes` for each index entry.

    A task takes a run of entries along the longest of the other axes.
    """
    shape, out, source, index = problem.shape, problem.out, problem.source, problem.index
    along = max(
        (axis for axis in long_axes(shape) if axis not in row_axes), key=shape.__getitem__, default=None
    )
    entries = 1 if along is None else shape[along]
    steps = [0 if along is None else layout.strides[along] for layout in (out, source, index)]
    tiling = choose_tiling(
        tuple(1 if axis == along else size for axis, size in enumerate(shape)),
        innermost(row_axes, out.strides),
        row_axes,
        Footprint([Buffer(layout.strides, problem.width) for layout in (out, source)], working_bytes),
        hardware,
        config,
    )
    run = run_length(entries, tiling.tiles, hardware)
    return tiling.tiles * ceil_div(entries, run), {
        "tiles": tiling.tiles,
        "counts": tiling.counts(),
        "entries": entries,
        "run": run,
        "stride": problem.stride,
        **dict(zip(("out_step", "source_step", "index_step"), steps, strict=True)),
        "index_strides": tiling.arrange(index.strides),
        **index_args(problem),
        **tiling.args,
        **tiling.operand("out", out.strides),
        **tiling.operand("source", source.strides),
    }


def run_length(entries: int, tiles: int, hardware: Hardware) -> int:
    """How many index entries one task takes, when each entry has `tiles` tiles."""
    return min(ceil_div(entries * tiles, hardware.compute_units * _TASKS_PER_CORE), _LONGEST_RUN)


def by_elements(
    problem: Gather | Scatter, streamed: Buffer, column_axis: int | None, hardware: Hardware, config: Config
) -> tuple[Tiling, dict[str, Any]]:
    """The tiling and arguments of a kernel in which the index and the `streamed` operand move in blocks."""
    buffers = [streamed, Buffer(problem.index.strides, problem.index_dtype.itemsize)]
    footprint = Footprint(buffers, _VALUE_BYTES, _MOST_INDIRECT_LANES)
    tiling = choose_tiling(problem.shape, column_axis, long_axes(problem.shape), footprint, hardware, config)
    return tiling, {
        "counts": tiling.counts(),
        "stride": problem.stride,
        **index_args(problem),
        **tiling.args,
        **tiling.operand("index", problem.index.strides),
    }
