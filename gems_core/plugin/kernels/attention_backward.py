"""Attention's gradients. Each launch computes the scores again, so that each element has one writer."""

import triton
import triton.language as tl

from gems_core.plugin.kernels.attention import (
    dropout_factors,
    exponential,
    finite_or_zero,
    in_units,
    scale_of,
    scores_of,
)
from gems_core.plugin.kernels.tiles import (
    at_least_one,
    load_tile,
    product,
    product_of_rows,
    store_tile,
    task_of,
    turns,
    zero_totals,
)


@triton.jit
def query_gradients(
    call, out, logsumexp, grad_out, grad_query, grad_biases, shifts, means, tasks, METHOD: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr,
    LOOPS: tl.constexpr,
):  # fmt: skip
    """For each query it also stores its scores' shift, and the mean of its weights' gradients."""
    for turn in range(turns(tasks, LOOPS)):
        queries, keys, tiles = call.queries, call.keys, tl.cdiv(call.queries, QUERIES)
        plane, row = task_of(turn) // tiles, (tiles - 1 - task_of(turn) % tiles) * QUERIES
        batch, head, key_head = plane // call.heads, plane % call.heads, plane % call.heads // call.group
        total = zero_totals(out, QUERIES, DEPTH)
        q = load_tile(call.query, batch, head, row, 0, queries, call.depth, QUERIES, DEPTH)
        g = load_tile(grad_out, batch, head, row, 0, queries, call.value_depth, QUERIES, VALUE_DEPTH)
        o = load_tile(out, batch, head, row, 0, queries, call.value_depth, QUERIES, VALUE_DEPTH)
        mean = tl.sum(g.to(total.dtype) * o.to(total.dtype), 1)[:, None]
        store_tile(means, mean, batch, head, row, 0, queries, 1, QUERIES, 1)
        shift = in_units(
            call, finite_or_zero(load_tile(logsumexp, batch, head, row, 0, queries, 1, QUERIES, 1))
        )
        store_tile(shifts, shift, batch, head, row, 0, queries, 1, QUERIES, 1)
        seen = keys if len(grad_biases) > 0 else tl.minimum(keys, row + QUERIES + call.lookahead)
        for step in range(at_least_one(tl.cdiv(seen, KEYS))):
            column = step * KEYS
            k = load_tile(call.key, batch, key_head, column, 0, keys, call.depth, KEYS, DEPTH)
            v = load_tile(call.value, batch, key_head, column, 0, keys, call.value_depth, KEYS, VALUE_DEPTH)
            weights = exponential(call, scores_of(call, q, k, batch, head, row, column, METHOD) - shift)
            grad_weights = product_of_rows(zero_totals(out, QUERIES, KEYS), g, v, METHOD)
            for dropout in call.dropouts:
                down, across = tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS)[None, :]
                grad_weights *= dropout_factors(call, dropout, batch, head, row, down, column, across)
            grad_scores = weights * (grad_weights - mean)
            for grad_bias in grad_biases:
                store_tile(grad_bias, grad_scores, batch, head, row, column, queries, keys, QUERIES, KEYS)
            total = product(total, grad_scores, k, METHOD)
        store_tile(
            grad_query, total * scale_of(call), batch, head, row, 0, queries, call.depth, QUERIES, DEPTH
        )


@triton.jit
def without_earlier_queries(weights, first, KEYS: tl.constexpr, QUERIES: tl.constexpr):
    """`first` is the first of the tile's queries that sees its first key."""
    return tl.where(tl.arange(0, QUERIES)[None, :] >= (first + tl.arange(0, KEYS))[:, None], weights, 0.0)


@triton.jit
def key_gradients(
    call, shifts, means, grad_out, grad_key, grad_value, tasks, METHOD: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr,
    LOOPS: tl.constexpr,
):  # fmt: skip
    """Scores have a row for each key here, so the bias, `shifts` and `means` come transposed.

    Lanes past the last query add nothing, since their `grad_out` and `means` are zeros.
    """
    for turn in range(turns(tasks, LOOPS)):
        queries, keys, key_heads = call.queries, call.keys, call.heads // call.group
        # Under a causal mask the first keys have the most to do.
        row, plane = (
            task_of(turn) // (call.batches * key_heads) * KEYS,
            task_of(turn) % (call.batches * key_heads),
        )
        batch, key_head = plane // key_heads, plane % key_heads
        k = load_tile(call.key, batch, key_head, row, 0, keys, call.depth, KEYS, DEPTH)
        v = load_tile(call.value, batch, key_head, row, 0, keys, call.value_depth, KEYS, VALUE_DEPTH)
        key_total, value_total = zero_totals(grad_key, KEYS, DEPTH), zero_totals(grad_key, KEYS, VALUE_DEPTH)
        skipped = tl.maximum(row - call.lookahead, 0) // QUERIES
        for member in range(at_least_one(call.group)):
            for step in range(at_least_one(tl.cdiv(queries, QUERIES) - skipped)):
                head, column = key_head * call.group + member, (skipped + step) * QUERIES
                q = load_tile(call.query, batch, head, column, 0, queries, call.depth, QUERIES, DEPTH)
                g = load_tile(
                    grad_out, batch, head, column, 0, queries, call.value_depth, QUERIES, VALUE_DEPTH
                )
                shift = load_tile(shifts, batch, head, 0, column, 1, queries, 1, QUERIES)
                mean = load_tile(means, batch, head, 0, column, 1, queries, 1, QUERIES)
                scores = product_of_rows(zero_totals(grad_key, KEYS, QUERIES), k, q, METHOD)
                scores *= in_units(call, scale_of(call))
                for bias in call.biases:
                    added = load_tile(bias, batch, head, row, column, keys, queries, KEYS, QUERIES)
                    scores += added.to(scores.dtype)
                weights = exponential(call, scores - shift)
                first = row - call.lookahead - column
                if call.masks == "everywhere":
                    weights = without_earlier_queries(weights, first, KEYS, QUERIES)
                elif first + KEYS > 1:
                    weights = without_earlier_queries(weights, first, KEYS, QUERIES)
                kept = weights
                for dropout in call.dropouts:
                    down, across = tl.arange(0, KEYS)[:, None], tl.arange(0, QUERIES)[None, :]
                    factors = dropout_factors(call, dropout, batch, head, column, across, row, down)
                    kept = weights * factors
                value_total = product(value_total, kept, g, METHOD)
                grad_weights = product_of_rows(zero_totals(grad_key, KEYS, QUERIES), v, g, METHOD)
                if len(call.dropouts) > 0:
                    grad_weights *= factors
                key_total = product(key_total, weights * (grad_weights - mean), q, METHOD)
        store_tile(
            grad_key, key_total * scale_of(call), batch, key_head, row, 0, keys, call.depth, KEYS, DEPTH
        )
        store_tile(
            grad_value, value_total, batch, key_head, row, 0, keys, call.value_depth, KEYS, VALUE_DEPTH
        )
