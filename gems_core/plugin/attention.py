"""The launches that solve an Attention with the core's kernels, for a planner that has chosen their tiles."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gems_core import expression as ex
from gems_core.expression.body import Body
from gems_core.plugin.hardware import Hardware
from gems_core.plugin.loops import wrapping_options
from gems_core.plugin.matrices import Matrix, Tiling, matrix, over_tasks, product_method, scratch_view
from gems_core.plugin.plans import Launch, Pointer
from gems_core.plugin.sizing import ceil_div, next_power_of_2
from gems_core.problems import Attention, AttentionBackward, Layout, View
from gems_core.symbolic import specialize
from gems_core.symbolic.tape import apply

_JOINED_QUERIES = 4
# An older Triton may fail to overlap the loads of a loop that has a branch in it.
_PIPELINES_BRANCHES_FROM = (3, 4)


class _Dropout(NamedTuple):
    seed: Pointer
    philox: Body
    threshold: int
    gain: float | int


class _Call(NamedTuple):
    """What all the kernels take."""

    query: Matrix
    key: Matrix
    value: Matrix
    biases: tuple[Matrix, ...]
    dropouts: tuple[_Dropout, ...]
    batches: int
    heads: int
    group: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    lookahead: int
    scale: float | int
    unit: str
    masks: str


def head_side(depth: int) -> int:
    """The side of the tile that holds all of a head's `depth`."""
    return specialize(next_power_of_2(max(depth, 16)))


def attention_launches(problem: Attention, hardware: Hardware, tiling: Tiling) -> list[Launch]:
    """The rows of `tiling` are queries. Without ``tl.dot``, more than one takes tiles of three axes."""
    from gems_core.plugin.kernels import attention as kernels

    p, steps = problem, ceil_div(problem.keys, tiling.columns)
    tiling = _wrapping(tiling, p, hardware)
    results = {
        "out": matrix(p.out, p.queries, p.value_depth, hardware),
        "sums": (_column(p.logsumexp, p, hardware),) if p.logsumexp else (),
    }
    tasks = p.batch * p.heads * ceil_div(p.queries, tiling.rows)
    args = _shared(p, hardware, tiling)
    if tiling.parts == 1:
        args |= results | {"part_steps": steps, "SPLIT": False}
        return [over_tasks(kernels.attend, tasks, args, tiling, hardware)]
    part_steps = ceil_div(steps, tiling.parts)
    parts, wide = ceil_div(steps, part_steps), ex.opmath(p.dtype)
    outs = scratch_view("outs", wide, (parts * p.batch, p.heads, p.queries, p.value_depth))
    part_outs = matrix(outs, p.queries, p.value_depth, hardware)
    part_sums = _column(_scratch_column("sums", p, parts * p.batch), p, hardware)
    args |= {"out": part_outs, "sums": (part_sums,), "part_steps": part_steps, "SPLIT": True}
    joined = results | {
        "part_outs": part_outs,
        "part_sums": part_sums,
        "batches": p.batch,
        "heads": p.heads,
        "queries": p.queries,
        "value_depth": p.value_depth,
        "parts": parts,
        "QUERIES": _JOINED_QUERIES,
        "VALUE_DEPTH": args["VALUE_DEPTH"],
    }
    strips = p.batch * p.heads * ceil_div(p.queries, _JOINED_QUERIES)
    return [
        over_tasks(kernels.attend, tasks * parts, args, tiling, hardware),
        over_tasks(kernels.join_parts, strips, joined, replace(tiling, options={}), hardware),
    ]


def attention_backward_launches(
    problem: AttentionBackward, hardware: Hardware, by_queries: Tiling, by_keys: Tiling
) -> list[Launch]:
    """One launch holds a tile of queries, and the other one of keys. In both tilings, rows are queries."""
    from gems_core.plugin.kernels import attention_backward as kernels

    p = problem.forward
    assert p.logsumexp is not None
    by_queries, by_keys = _wrapping(by_queries, p, hardware), _wrapping(by_keys, p, hardware)
    passed_on = {name: _scratch_column(name, p, p.batch) for name in ("shifts", "means")}
    grad_out = matrix(problem.grad_out, p.queries, p.value_depth, hardware)
    first = _shared(p, hardware, by_queries) | {
        "out": matrix(p.out, p.queries, p.value_depth, hardware),
        "logsumexp": _column(p.logsumexp, p, hardware),
        **{name: matrix(view, p.queries, 1, hardware) for name, view in passed_on.items()},
        "grad_out": grad_out,
        "grad_query": matrix(problem.grad_query, p.queries, p.depth, hardware),
        "grad_biases": (matrix(problem.grad_bias, p.queries, p.keys, hardware),) if problem.grad_bias else (),
    }
    second: dict[str, Any] = _shared(p, hardware, by_keys) | {
        **{name: matrix(view.transposed(), 1, p.queries, hardware) for name, view in passed_on.items()},
        "grad_out": grad_out,
        "grad_key": matrix(problem.grad_key, p.keys, p.depth, hardware),
        "grad_value": matrix(problem.grad_value, p.keys, p.value_depth, hardware),
    }
    if p.bias:
        turned = matrix(p.bias.transposed(), p.keys, p.queries, hardware)
        second["call"] = second["call"]._replace(biases=(turned,))
    query_tasks = p.batch * p.heads * ceil_div(p.queries, by_queries.rows)
    key_tasks = p.batch * (p.heads // p.group) * ceil_div(p.keys, by_keys.columns)
    return [
        over_tasks(kernels.query_gradients, query_tasks, first, by_queries, hardware),
        over_tasks(kernels.key_gradients, key_tasks, second, by_keys, hardware),
    ]


def _shared(p: Attention, hardware: Hardware, tiling: Tiling) -> dict[str, Any]:
    method = product_method(p.dtype, hardware)
    call = _Call(
        query=matrix(p.query, p.queries, p.depth, hardware),
        key=matrix(p.key, p.keys, p.depth, hardware),
        value=matrix(p.value, p.keys, p.value_depth, hardware),
        biases=(matrix(p.bias, p.queries, p.keys, hardware),) if p.bias else (),
        dropouts=_dropouts(p),
        batches=p.batch,
        heads=p.heads,
        group=p.group,
        queries=p.queries,
        keys=p.keys,
        depth=p.depth,
        value_depth=p.value_depth,
        lookahead=p.lookahead,
        scale=_passed(p.scale, p),
        unit="bits" if p.width == 2 and method != "plain" and not p.bias else "nats",
        masks="at edges" if hardware.triton_version >= _PIPELINES_BRANCHES_FROM else "everywhere",
    )
    return {
        "call": call,
        "METHOD": method,
        "QUERIES": tiling.rows,
        "KEYS": tiling.columns,
        "DEPTH": head_side(p.depth),
        "VALUE_DEPTH": head_side(p.value_depth),
    }


def _passed(number: float, p: Attention) -> float | int:
    return apply("float_bits", number) if p.dtype == torch.float64 else number


def _dropouts(p: Attention) -> tuple[_Dropout, ...]:
    if not (d := p.dropout):
        return ()
    return (_Dropout(Pointer(str(d.seed.operand), d.seed.dtype), d.philox, d.threshold, _passed(d.gain, p)),)


def _wrapping(tiling: Tiling, p: Attention, hardware: Hardware) -> Tiling:
    """Philox's integers overflow on purpose."""
    return replace(tiling, options={**tiling.options, **wrapping_options(hardware)}) if p.dropout else tiling


def _scratch_column(name: str, p: Attention, batch: int) -> View:
    view = scratch_view(name, ex.opmath(p.dtype), (batch, p.heads, p.queries))
    return replace(view, layout=Layout((*view.layout.strides, 0)))


def _column(view: View, p: Attention, hardware: Hardware) -> Matrix:
    return matrix(view, p.queries, 1, hardware, ragged=-2)
