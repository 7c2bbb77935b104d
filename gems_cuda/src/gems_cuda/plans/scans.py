"""Plans for Scan."""

from __future__ import annotations

from typing import Any, NamedTuple

from gems_core.plugin import Config, Hardware, Launch, Plan, Scan, Scratch, View, ceil_div
from gems_cuda.kernels import scans
from gems_cuda.plans import tiling, views
from gems_cuda.plans.tiling import VECTOR_BYTES, WARP, Space

# By the longest row that it holds, a tile's rows. Few lengths, so that few kernels are compiled.
_HELD = {32: 64, 128: 16, 512: 4, 2048: 1}
_HELD_UNALIGNED = {32: 32, 64: 16, 128: 8, 256: 4, 512: 2, 1024: 1}
# Where each lane walks its own rows: the terms in a tile, and the longest row that is always walked so.
_SHALLOW, _LONGEST_WALKED = 8, 64
# By `Tile.axis`.
_MOST_PARTS = 64, 1024


class Tile(NamedTuple):
    axis: int
    """Of the terms: 1 where memory runs along them, and 0 where it runs along the rows."""
    vector: int
    rows: int
    terms: int
    warps: int


def space(problem: Scan, hardware: Hardware) -> Space:
    return {"vectors": (2, 4, 8), "warps": (4, 8, 16)}


def plan(problem: Scan, hardware: Hardware, config: Config) -> Plan:
    tile = _columns(problem, hardware, config) if _is_across(problem) else _rows(problem, config)
    blocks, tiles = ceil_div(problem.rows, tile.rows), ceil_div(problem.length, tile.terms)
    options, args = views.options(problem, hardware, tile.warps), _arguments(problem, tile)
    if tiles == 1:
        return Plan([Launch(scans.scan_held, (blocks,), args, options)])
    # Parts cost a second read, which only an idle chip repays.
    is_split = blocks * 2 < hardware.compute_units and tiles >= 4
    each = ceil_div(tiles, _MOST_PARTS[tile.axis]) if is_split else tiles
    parts = ceil_div(tiles, each)
    totals = Scratch("totals", problem.accumulator, problem.rows * parts) if is_split else None
    args |= {
        "totals": totals,
        "tiles": each,
        "START": problem.start,
        "JOIN": problem.join(tile.axis),
        "REDUCE": problem.reduce,
        "PARTS": _MOST_PARTS[tile.axis],
    }
    scanning = Launch(scans.scan_tiles, (blocks * parts,), args, options)
    if not is_split:
        is_walked = not tile.axis and tile.vector == 1 and tile.terms == _SHALLOW
        return Plan([scanning], stock_keeps_up="stock PyTorch walks each column too" if is_walked else None)
    totalling = Launch(scans.scan_tiles, scanning.grid, args | {"out": None}, options)
    is_flat = problem.rows == 1 and problem.source.dtype == problem.out.dtype
    keeps_up = "stock PyTorch reads a single row only once" if is_flat else None
    return Plan(tiling.with_pdl([totalling, scanning], hardware), stock_keeps_up=keeps_up)


def _is_across(problem: Scan) -> bool:
    """Whether neighbouring lanes should take neighbouring rows, and not neighbouring terms."""
    strides = problem.out.layout.strides
    return problem.rows > 1 and (strides[len(problem.kept) - 1] < strides[-1] or problem.length <= _SHALLOW)


def _vector(problem: Scan, axis: int) -> int:
    vector = VECTOR_BYTES // problem.width
    runs = all(views.runs_along(view, axis, vector) for view in (problem.source, problem.out))
    return vector if problem.shape[axis] % vector == 0 and runs else 1


def _rows(problem: Scan, config: Config) -> Tile:
    vector = _vector(problem, -1)
    for terms, rows in (_HELD if vector > 1 else _HELD_UNALIGNED).items():
        if problem.length <= terms:
            return Tile(1, vector, rows, terms, 4)
    warps = config.get("warps", 8)
    return Tile(1, vector, 1, warps * WARP * vector * config.get("vectors", 4 if vector > 1 else 8), warps)


def _columns(problem: Scan, hardware: Hardware, config: Config) -> Tile:
    vector, warps = _vector(problem, len(problem.kept) - 1), config.get("warps", 4)
    vectors = problem.rows // vector
    # With short rows, or enough to fill the chip, each lane walks its own, and nothing passes between lanes.
    if problem.length <= _LONGEST_WALKED or vectors >= hardware.compute_units * 2 * warps * WARP:
        return Tile(0, vector, warps * WARP * vector, _SHALLOW, warps)
    lanes = 8 if vector > 1 else WARP if problem.rows > 16 else 4
    return Tile(0, vector, lanes * vector, warps * WARP // lanes * config.get("vectors", 8), warps)


def _arguments(problem: Scan, tile: Tile) -> dict[str, Any]:
    group, along = (problem.reduced, -1) if tile.axis else (problem.kept, len(problem.kept) - 1)

    def accessed(view: View) -> views.Accessed:
        if not views.runs_along(view, along, tile.vector):
            return views.accessed(view, ("apart", "apart"))
        run = "unit" if len(group) == 1 else "run"
        return views.accessed(view, ("aligned", run) if tile.axis else (run, "aligned"))

    return {
        "source": accessed(problem.source),
        "out": accessed(problem.out),
        "rows": problem.rows,
        "length": problem.length,
        "kept": views.axes(problem.kept),
        "scanned": views.axes(problem.reduced),
        "TILE": problem.tile(tile.axis),
        "RESULT": problem.result,
        "AXIS": tile.axis,
        "VECTOR": tile.vector,
        "WIDE": problem.wide,
        "ROWS": tile.rows,
        "TERMS": tile.terms,
    }
