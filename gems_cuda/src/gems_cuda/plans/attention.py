"""Plans for Attention and its gradients: the core's kernels, with tiles for each size of head."""

from __future__ import annotations

from dataclasses import replace

from gems_core.plugin import (
    Attention,
    AttentionBackward,
    Config,
    Decline,
    Hardware,
    Plan,
    Tiling,
    attention_backward_launches,
    attention_launches,
    ceil_div,
    head_side,
)
from gems_cuda.plans.tiling import Space

Tile = tuple[int, int, int, int]
"""Queries, keys, warps and stages."""

# By the bytes in a head: for the forward pass, for the queries' gradients and for the keys'.
_TILES: dict[int, tuple[Tile, Tile, Tile]] = {
    128: ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    256: ((64, 64, 4, 3), (64, 32, 4, 3), (32, 64, 4, 3)),
    512: ((64, 32, 4, 2), (64, 32, 4, 2), (32, 64, 8, 2)),
}
_DECODING: Tile = (16, 128, 4, 2)
_LEAST_STEPS_IN_A_PART = 2
_LEAST_SHARED_BYTES = 160 * 2**10
STOCK_WINS = "cuDNN and FlashAttention are faster"
NO_TILES = "its tiles are for 16-bit floats, heads of up to 256 and the shared memory of an A100"


def space(problem: Attention | AttentionBackward, hardware: Hardware) -> Space:
    return {"queries": (64, 128), "keys": (32, 64, 128), "warps": (4, 8), "stages": (2, 3)}


def plan(problem: Attention, hardware: Hardware, config: Config) -> Plan | Decline:
    if not (tiles := _tiles(problem, hardware)):
        return Decline(NO_TILES)
    tiling = _tiling(_DECODING if problem.queries <= _DECODING[0] else tiles[0], config)
    programs = problem.batch * problem.heads * ceil_div(problem.queries, tiling.rows)
    most = problem.keys // (tiling.columns * _LEAST_STEPS_IN_A_PART)
    parts = config.get("parts", min(2 * hardware.compute_units // programs, most))
    return Plan(
        attention_launches(problem, hardware, replace(tiling, parts=parts if parts > 1 else 1)),
        slower=STOCK_WINS,
    )


def plan_backward(problem: AttentionBackward, hardware: Hardware, config: Config) -> Plan | Decline:
    if not (tiles := _tiles(problem.forward, hardware)):
        return Decline(NO_TILES)
    # The second launch holds keys where the first holds queries.
    exchanged = {"queries": "keys", "keys": "queries"}
    by_keys = _tiling(tiles[2], {exchanged.get(name, name): value for name, value in config.items()})
    return Plan(
        attention_backward_launches(problem, hardware, _tiling(tiles[1], config), by_keys), slower=STOCK_WINS
    )


def _tiles(problem: Attention, hardware: Hardware) -> tuple[Tile, Tile, Tile] | None:
    if problem.width != 2 or (hardware.local_memory_bytes or 0) < _LEAST_SHARED_BYTES:
        return None
    head_bytes = head_side(max(problem.depth, problem.value_depth)) * problem.width
    return _TILES.get(max(head_bytes, min(_TILES)))


def _tiling(tile: Tile, config: Config) -> Tiling:
    queries, keys, warps, stages = tile
    options = {"num_warps": config.get("warps", warps), "num_stages": config.get("stages", stages)}
    return Tiling(config.get("queries", queries), config.get("keys", keys), options=options)
