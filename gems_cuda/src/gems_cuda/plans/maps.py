"""Plans for Map."""

from __future__ import annotations

import math

import torch

from gems_core.plugin import (
    Config,
    Decline,
    Hardware,
    Launch,
    Map,
    Plan,
    View,
    body_scalars,
    ceil_div,
    is_contiguous,
)
from gems_cuda.kernels import maps
from gems_cuda.plans import stored, tiling, views
from gems_cuda.plans.tiling import VECTOR_BYTES, WARP, Space

TRANSPOSED = "cuda.map_transposed"
STOCK_KEEPS_UP = "stock PyTorch is as fast on dense operands of one dtype"
_LEAST_TRANSPOSED_SIDE = 8
# More would leave registers for few threads.
_MOST_BYTES_IN_A_LANE = 128


def stream_space(problem: Map, hardware: Hardware) -> Space:
    return {"warps": (4, 8), "unroll": (1, 2, 4)}


def plan_stream(problem: Map, hardware: Hardware, config: Config) -> Plan:
    return Plan([streaming(problem, hardware, config)], stock_keeps_up=_stock_keeps_up(problem))


def streaming(problem: Map, hardware: Hardware, config: Config) -> Launch:
    # The widest operand sets the length, so that all have one layout and none passes through shared memory.
    widths = [view.width for view in problem.views if view.layout.strides[-1] or view in problem.outputs]
    vector, unroll = VECTOR_BYTES // max(widths), 2
    if problem.shape[-1] % vector and not all(_is_dense(problem, view, vector) for view in problem.views):
        # Each element is located and loaded alone, so neighbouring lanes should take near ones.
        vector, unroll = min(vector, 2), 4 if _tables_bytes(problem) <= problem.width else 2
    elif _tables_bytes(problem) > _MOST_BYTES_IN_A_LANE // vector:
        vector, unroll = max(vector // 2, 1), 1
    is_ragged = problem.shape[-1] % vector != 0
    if any(access(problem, view, vector, is_ragged) not in ("dense", "run") for view in problem.outputs):
        vector, unroll, is_ragged = 1, 4, False
    warps = config.get("warps", 4)
    block = warps * WARP * config.get("unroll", unroll)

    def accessed(group: tuple[View, ...]) -> tuple[views.Accessed, ...]:
        return tuple(views.accessed(view, access(problem, view, vector, is_ragged)) for view in group)

    args = {
        "inputs": accessed(problem.inputs),
        "outputs": accessed(problem.outputs),
        "scalars": body_scalars(problem),
        "total": problem.elements,
        "axes": views.axes(problem.shape),
        "BODY": stored.through_copies(problem.body, len(problem.outputs)),
        "RAGGED": is_ragged,
        "WIDE": problem.wide,
        "BLOCK": block,
        "VECTOR": vector,
    }
    grid = (ceil_div(problem.elements, block * vector),)
    return Launch(
        maps.map_vectors,
        grid,
        args,
        views.options(problem, hardware, warps),
    )


def _is_dense(problem: Map, view: View, vector: int) -> bool:
    return views.starts_aligned(view, vector) and is_contiguous(problem.shape, view.layout.strides)


def _tables_bytes(problem: Map) -> int:
    """What the body loads by itself for one element."""
    return sum(value.dtype.itemsize for value in problem.body.values if value.op == "load")


def access(problem: Map, view: View, vector: int, is_ragged: bool) -> str:
    """How a vector's elements lie. It is ``apart`` if the vector may span rows, so that each is located."""
    if _is_dense(problem, view, vector):
        return "dense"
    if is_ragged or vector == 1:
        return "apart"
    if view.layout.strides[-1] == 0:
        return "same"
    return "run" if views.runs_along(view, -1, vector) else "stepped"


def _stock_keeps_up(problem: Map) -> str | None:
    """Stock is quick only on dense operands that it need not cast, and for one common cast."""
    if len(problem.shape) > 1 or len(problem.outputs) > 1 or not problem.allows_exact_alias:
        return None
    if not all(view.width and view.layout.strides == (1,) for view in problem.views):
        return None
    # With 16-bit elements, stock's exponentials take longer than their memory.
    if any(value.op == "fast_exp" for value in problem.body.values):
        return None
    read, written = {view.dtype for view in problem.inputs}, problem.outputs[0].dtype
    tests = written == torch.int8 and any(x.dtype == torch.bool for x in problem.body.results[0].args)
    narrows = (
        read == {torch.float32} and written in (torch.float16, torch.bfloat16) and len(problem.inputs) == 1
    )
    return STOCK_KEEPS_UP if read <= {written} or narrows or (len(read) == 1 and tests) else None


def transposed_space(problem: Map, hardware: Hardware) -> Space:
    return {"warps": (4, 8), "across": (8, 32, 64), "inner": (32, 64, 128, 256)}


def plan_transposed(problem: Map, hardware: Hardware, config: Config) -> Plan | Decline:
    transposed_inputs = [view for view in problem.inputs if view.width and view.layout.strides[-1] > 1]
    strides = (enumerate(view.layout.strides[:-1]) for view in transposed_inputs)
    axis = next((axis for each in strides for axis, stride in each if stride == 1), None)
    if axis is None:
        return Decline("no input runs along another axis than the output")
    across, inner = problem.shape[axis], problem.shape[-1]
    suits = min(across, inner) >= _LEAST_TRANSPOSED_SIDE and tiling.fills_the_chip(problem.elements, hardware)
    if not (suits or tiling.asked_for(TRANSPOSED, config)):
        return Decline("tiles would be mostly empty")

    def whole(along: int) -> int:
        """The vector in which all the operands that run along an axis can move."""
        running = [view for view in problem.views if view.width and view.layout.strides[along] == 1]
        vector = VECTOR_BYTES // max([view.width for view in running] or [VECTOR_BYTES])
        fits = problem.shape[along] % vector == 0 and all(views.runs_along(v, along, vector) for v in running)
        return vector if fits else 1

    def accessed(view: View) -> views.Accessed:
        own = view.layout.strides
        how = "any" if not view.width else "along" if own[-1] == 1 else "across" if own[axis] == 1 else "any"
        return views.accessed(view, how, (*(own[:axis] + own[axis + 1 : -1] or (0,)), own[axis], own[-1]))

    planes = problem.shape[:axis] + problem.shape[axis + 1 : -1] or (1,)
    tile = (8, 256) if across <= 16 else (128, 16) if inner <= 16 else (32, 64)
    tile = config.get("across", tile[0]), config.get("inner", tile[1])
    args = {
        "inputs": tuple(map(accessed, problem.inputs)),
        "outputs": tuple(map(accessed, problem.outputs)),
        "scalars": body_scalars(problem),
        "across": across,
        "inner": inner,
        "planes": views.axes(planes),
        "BODY": stored.through_copies(problem.body, len(problem.outputs)),
        "READ": whole(axis),
        "WRITE": whole(-1),
        "WIDE": problem.wide,
        "ACROSS": tile[0],
        "INNER": tile[1],
    }
    grid = (math.prod(planes) * ceil_div(across, tile[0]) * ceil_div(inner, tile[1]),)
    return Plan(
        [Launch(maps.map_transposed, grid, args, views.options(problem, hardware, config.get("warps", 4)))]
    )
