"""Plans for Copy."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypeVar

from gems_core.plugin import (
    Config,
    Copy,
    Decline,
    Gather,
    Hardware,
    Launch,
    Layout,
    Plan,
    Pointer,
    Scratch,
    ceil_div,
    is_contiguous,
    word_dtype,
)
from gems_cuda.kernels import copies
from gems_cuda.plans import tiling
from gems_cuda.plans.tiling import VECTOR_BYTES, WARP, WORD_BYTES, Space

TRANSPOSE = "cuda.transpose"
_SHORT_VECTOR = 4
_LEAST_TRANSPOSED_SIDE = 16

Move = TypeVar("Move", Copy, Gather)


def stream_space(problem: Copy, hardware: Hardware) -> Space:
    return {"warps": (4, 8), "unroll": (1, 2, 4), "policy": ("", "evict_first")}


def in_wider_words(problem: Move, hardware: Hardware) -> Move:
    """`problem` on 32-bit words or wider if its layout allows; a small one only if whole vectors result."""
    vectors = problem.in_words(VECTOR_BYTES)
    if vectors.width == VECTOR_BYTES:
        return problem.in_words(WORD_BYTES)
    return vectors if tiling.fills_the_chip(problem.elements, hardware) else problem


def stream(
    problem: Copy | Gather, vector: int, config: Config, policy: str, lone: bool = False
) -> tuple[tuple[int], dict[str, Any], int]:
    """The grid, the arguments that `addressing.write` and its kernel need, and the warps.

    With `lone`, neighbouring elements go to neighbouring lanes, and are not joined into wide stores.
    """
    warps = config.get("warps", 4)
    total = problem.elements // vector
    per_store = 2 if lone else max(min(VECTOR_BYTES // (problem.width * vector), 8), 1)
    block = warps * WARP * config.get("unroll", 2) * per_store
    args = {
        "out": Pointer("out", word_dtype(problem.width)),
        "source": Pointer("source", word_dtype(problem.width)),
        "total": total,
        "source_step": problem.source.strides[-1],
        **tiling.shape_args(tiling.in_vectors(problem.shape, vector)),
        "out_strides": tiling.vector_strides(problem.out.strides, vector),
        "source_strides": tiling.vector_strides(problem.source.strides, vector),
        "DENSE": vector == 1 and not lone and is_contiguous(problem.shape, problem.out.strides),
        "POLICY": config.get("policy", policy),
        "WIDE": problem.wide,
        "BLOCK": block,
        "VECTOR": vector,
    }
    return (ceil_div(total, block),), args, warps


def ragged_vector(problem: Copy | Gather, hardware: Hardware, *stretches: int) -> int | None:
    """The length of vectors that should straddle the rows. None may span three of a row's `stretches`."""
    full = VECTOR_BYTES // problem.width
    vector = full if full <= min(stretches) + 1 else _SHORT_VECTOR
    suits = (
        problem.shape[-1] % full != 0
        and _SHORT_VECTOR <= vector <= min(full, min(stretches) + (problem.width < WORD_BYTES))
        and is_contiguous(problem.shape, problem.out.strides)
        and tiling.fills_the_chip(problem.elements, hardware)
    )
    return vector if suits else None


def ragged_stream(
    problem: Copy | Gather, vector: int, config: Config, policy: str
) -> tuple[tuple[int], dict[str, Any], int]:
    """As `stream`, for the kernels whose vectors straddle rows."""
    _, args, warps = stream(problem, 1, config, policy)
    block = warps * WARP * config.get("unroll", 2) * (VECTOR_BYTES // (problem.width * vector))
    for unused in ("total", "source_step", "out_strides", "DENSE"):
        del args[unused]
    args |= {"elements": problem.elements, "BLOCK": block, "VECTOR": vector}
    return (ceil_div(problem.elements, block * vector),), args, warps


def plan_stream(problem: Copy, hardware: Hardware, config: Config) -> Plan:
    problem, mirror = _mirrored_words(in_wider_words(problem, hardware))
    width, mask, turn = problem.width, problem.mask, problem.shifts[-1]
    plain = not (mask or mirror or problem.rotation)
    is_memcpy = plain and not turn and problem.out.strides == problem.source.strides == (1,)
    keeps_up = "stock PyTorch copies one run of memory as fast" if is_memcpy else None
    stretches = turn or problem.shape[-1], problem.shape[-1] - turn
    if plain and (ragged := ragged_vector(problem, hardware, *stretches)):
        config = {"warps": 2, **config} if width < WORD_BYTES else config
        grid, args, warps = ragged_stream(problem, ragged, config, policy="")
        step = problem.source.strides[-1]
        args |= {
            "start": problem.start,
            "step": None if step == 1 else step,
            "turns": problem.shifts if any(problem.shifts) else (),
        }
        return Plan([Launch(copies.copy_ragged, grid, args, tiling.options(warps))], stock_keeps_up=keeps_up)
    vector = tiling.whole_vector(width, problem.shape[-1], problem.out.run_divisor(width), problem.rotation)
    splits_vectors = turn % vector != 0
    turns = (*problem.shifts[:-1], 0 if splits_vectors else turn // vector)
    grid, args, warps = stream(problem, vector, config, policy="")
    args |= {
        "mask": mask and Pointer("mask", word_dtype(1)),
        "fill": Pointer("fill", word_dtype(width)) if mask and problem.fill is None else None,
        "fill_bits": problem.fill or 0,
        "start": problem.start,
        "rotation": problem.rotation // vector or None,
        "lane_turn": turn if splits_vectors else None,
        "turns": turns if any(turns) else (),
        "mask_step": mask.strides[-1] if mask else 0,
        "mask_strides": tiling.vector_strides(mask.strides, vector) if mask else (),
        "SOURCE": "each" if splits_vectors else tiling.access(problem.source, width, vector, problem.start),
        "MASK": mask and tiling.access(mask, 1, vector),
        "MIRROR": mirror,
    }
    return Plan([Launch(copies.copy, grid, args, tiling.options(warps))], stock_keeps_up=keeps_up)


def _mirrored_words(problem: Copy) -> tuple[Copy, int]:
    """A reversed run of narrow elements as reversed words, and the width to mirror within each, or 0."""
    if problem.source.strides[-1] != -1 or problem.width >= WORD_BYTES:
        return problem, 0
    forwards = Layout((*problem.source.strides[:-1], 1), problem.source.alignment)
    words = replace(problem, source=forwards, start=problem.start + 1).in_words(WORD_BYTES)
    if words.width != WORD_BYTES:
        return problem, 0
    backwards = Layout((*words.source.strides[:-1], -1), words.source.alignment)
    return replace(words, source=backwards, start=words.start - 1), problem.width


def transpose_space(problem: Copy, hardware: Hardware) -> Space:
    return {"warps": (4, 8), "across": (32, 64, 128), "inner": (32, 64, 128)}


def plan_transpose(problem: Copy, hardware: Hardware, config: Config) -> Plan | Decline:
    axis = next((axis for axis, stride in enumerate(problem.source.strides[:-1]) if stride == 1), None)
    if axis is None or abs(problem.source.strides[-1]) <= 1:
        return Decline("the source does not run along another axis than the output")
    if (
        problem.mask
        or problem.rotation
        or problem.shifts[axis]
        or not is_contiguous(problem.shape, problem.out.strides)
    ):
        return Decline("it takes no mask, no turn along the source's run and no gaps in the output")
    narrowest = min(problem.shape[axis], math.prod(problem.shape[axis + 1 :]))
    suits = narrowest >= _LEAST_TRANSPOSED_SIDE and tiling.fills_the_chip(problem.elements, hardware)
    if not (suits or tiling.asked_for(TRANSPOSE, config)):
        return Decline("tiles would be mostly empty")
    word = word_dtype(problem.width)
    return Plan([transposing(problem, axis, Pointer("out", word), Pointer("source", word), config)])


def _transposed_tile(across: int, inner: int, width: int, in_vectors: bool) -> tuple[int, int]:
    """An empty lane costs as much as a full one, so a narrow matrix gets a narrow tile."""
    if width > WORD_BYTES:
        return WARP, WARP
    if min(across, inner) <= WARP:
        return (WARP, 4 * WARP) if across <= inner else (4 * WARP, WARP)
    # Lone bytes take a register each, too many in the larger tile.
    side = 4 * WARP if width == 1 and in_vectors and min(across, inner) > 2 * WARP else 2 * WARP
    return side, side


def transposing(problem: Copy, axis: int, out: Pointer | Scratch, source: Pointer, config: Config) -> Launch:
    """The launch for a copy into a dense output, from a source whose stride is 1 on `axis`."""
    shape, turns, strides = (
        values[:axis] + values[axis + 1 :]
        for values in (problem.shape, problem.shifts, problem.source.strides)
    )
    width = problem.width
    outer, across, inner = math.prod(shape[:axis]), problem.shape[axis], math.prod(shape[axis:])
    read = tiling.whole_vector(width, across, problem.start, *strides)
    write = tiling.whole_vector(width, inner)
    tile = _transposed_tile(across, inner, width, in_vectors=min(read, write) > 1)
    tile = config.get("across", tile[0]), config.get("inner", tile[1])
    args = {
        "out": out,
        "source": source,
        "start": problem.start,
        "outer": outer,
        "across": across,
        "inner": inner,
        **tiling.shape_args(shape),
        "turns": turns if any(turns) else (),
        "source_strides": strides,
        # Copies of one source tile are written together, while it is in the cache.
        "OUTER_FIRST": not any(strides[:axis]),
        "READ": read,
        "WRITE": write,
        "WIDE": problem.wide,
        "ACROSS": tile[0],
        "INNER": tile[1],
    }
    programs = outer * ceil_div(across, tile[0]) * ceil_div(inner, tile[1])
    return Launch(copies.transpose, (programs,), args, tiling.options(config.get("warps", 4)))
