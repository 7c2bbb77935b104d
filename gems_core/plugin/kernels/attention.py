"""Attention by a running softmax: a tile of queries passes over the keys, and rescales what it has summed."""

import triton
import triton.language as tl

from gems_core.plugin.kernels.tiles import (
    at_least_one,
    load_tile,
    product,
    product_of_rows,
    store_tile,
    task_of,
    tile_of,
    turns,
    zero_totals,
)


@triton.jit
def float_of(call, passed):
    """A float64 arrives as its bits."""
    if call.query.base.dtype.element_ty.is_fp64():
        number = passed.to(tl.int64).to(tl.float64, bitcast=True)
    else:
        number = passed
    return number


@triton.jit
def scale_of(call):
    return float_of(call, call.scale)


@triton.jit
def dropout_factors(call, dropout, batch, head, row, down, column, across):
    """For the queries ``row + down`` and the keys ``column + across``, in a tile that begins at a multiple
    of its sides. The four lanes that share a counter are one thread's under NVIDIA's ``tl.dot``, transposed
    or not, so the compiler can compute their words once."""
    rows, columns = (row & -9) | (down & -9), (column & -9) | (across & -9)
    low, high = tl.load(dropout.seed), tl.load(dropout.seed + 1)
    first, second, third, fourth = dropout.philox(
        columns.to(tl.int32), rows.to(tl.int32), head.to(tl.int32), batch.to(tl.int32), low, high
    )
    is_right = (column | across) & 8 != 0
    word = tl.where(
        (row | down) & 8 != 0, tl.where(is_right, fourth, third), tl.where(is_right, second, first)
    )
    return tl.where(word >= dropout.threshold, float_of(call, dropout.gain), 0.0)


@triton.jit
def in_units(call, value):
    """Scores are kept in bits where that saves a multiplication, and none can be so large as to overflow."""
    if call.unit == "bits":
        value = value * 1.4426950408889634
    return value


@triton.jit
def exponential(call, value):
    if call.unit == "bits":
        result = tl.exp2(value)
    else:
        result = tl.exp(value)
    return result


@triton.jit
def with_keys_hidden(call, scores, row, column):
    QUERIES: tl.constexpr = scores.shape[0]
    KEYS: tl.constexpr = scores.shape[1]
    last = tl.minimum(row + call.lookahead + tl.arange(0, QUERIES), call.keys - 1) - column
    return tl.where(tl.arange(0, KEYS)[None, :] <= last[:, None], scores, float("-inf"))


@triton.jit
def scores_of(call, q, k, batch, head, row, column, METHOD: tl.constexpr):
    """A row for each query, with -inf for the keys that it may not see."""
    QUERIES: tl.constexpr = q.shape[0]
    KEYS: tl.constexpr = k.shape[0]
    scores = product_of_rows(zero_totals(call.query, QUERIES, KEYS), q, k, METHOD)
    scores *= in_units(call, scale_of(call))
    for bias in call.biases:
        added = load_tile(bias, batch, head, row, column, call.queries, call.keys, QUERIES, KEYS)
        scores += added.to(scores.dtype)
    if call.masks == "everywhere":
        scores = with_keys_hidden(call, scores, row, column)
    elif column + KEYS > tl.minimum(call.keys, row + call.lookahead + 1):
        scores = with_keys_hidden(call, scores, row, column)
    return scores


@triton.jit
def finite_or_zero(top):
    """What to subtract from scores whose largest may be -inf."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def store_results(out, sums, total, top, weight, batch, head, row, queries, value_depth, SPLIT: tl.constexpr):
    """`top` is a natural logarithm. A part that saw no key must count for nothing when it is joined."""
    QUERIES: tl.constexpr = total.shape[0]
    weight = tl.where(weight == 0, 1.0, weight)
    store_tile(out, total * (1 / weight), batch, head, row, 0, queries, value_depth, QUERIES, total.shape[1])
    if not SPLIT:
        top = finite_or_zero(top)
    for logsumexp in sums:
        store_tile(logsumexp, top + tl.log(weight), batch, head, row, 0, queries, 1, QUERIES, 1)


@triton.jit
def attend(
    call, out, sums, part_steps, tasks, METHOD: tl.constexpr, SPLIT: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr, LOOPS: tl.constexpr,
):  # fmt: skip
    """Part ``p`` of the keys stores its results as the batch ``p * batches + batch``."""
    for turn in range(turns(tasks, LOOPS)):
        tiles = tl.cdiv(call.queries, QUERIES)
        # Under a causal mask the last queries have the most to do, so they begin first.
        plane, row = task_of(turn) // tiles, (tiles - 1 - task_of(turn) % tiles) * QUERIES
        place, head = plane // call.heads, plane % call.heads
        batch, first, key_head = place % call.batches, place // call.batches * part_steps, head // call.group
        q = load_tile(call.query, batch, head, row, 0, call.queries, call.depth, QUERIES, DEPTH)
        total, weight = zero_totals(out, QUERIES, VALUE_DEPTH), zero_totals(out, QUERIES, 1)
        top = weight - float("inf")
        steps = tl.cdiv(tl.minimum(call.keys, row + QUERIES + call.lookahead), KEYS)
        for step in range(at_least_one(tl.minimum(part_steps, steps - first))):
            column = (first + step) * KEYS
            k = load_tile(call.key, batch, key_head, column, 0, call.keys, call.depth, KEYS, DEPTH)
            scores = scores_of(call, q, k, batch, head, row, column, METHOD)
            highest = tl.maximum(top, tl.max(scores, 1)[:, None])
            shift = finite_or_zero(highest)
            weights, decay = exponential(call, scores - shift), exponential(call, top - shift)
            top, weight = highest, weight * decay + tl.sum(weights, 1)[:, None]
            for dropout in call.dropouts:
                down, across = tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS)[None, :]
                weights *= dropout_factors(call, dropout, batch, head, row, down, column, across)
            v = load_tile(
                call.value, batch, key_head, column, 0, call.keys, call.value_depth, KEYS, VALUE_DEPTH
            )
            total = product(total * decay, weights, v, METHOD)
        if call.unit == "bits":
            top *= 0.6931471805599453
        store_results(out, sums, total, top, weight, place, head, row, call.queries, call.value_depth, SPLIT)


@triton.jit
def join_parts(
    part_outs, part_sums, out, sums, batches, heads, queries, value_depth, parts, tasks,
    QUERIES: tl.constexpr, VALUE_DEPTH: tl.constexpr, LOOPS: tl.constexpr,
):  # fmt: skip
    for turn in range(turns(tasks, LOOPS)):
        plane, row, _ = tile_of(task_of(turn), queries, value_depth, QUERIES, VALUE_DEPTH)
        batch, head = plane // heads, plane % heads
        total, weight = zero_totals(out, QUERIES, VALUE_DEPTH), zero_totals(out, QUERIES, 1)
        top = weight - float("inf")
        for part in range(parts):
            place = part * batches + batch
            own = load_tile(part_sums, place, head, row, 0, queries, 1, QUERIES, 1)
            values = load_tile(part_outs, place, head, row, 0, queries, value_depth, QUERIES, VALUE_DEPTH)
            highest = tl.maximum(top, own)
            shift = finite_or_zero(highest)
            share, decay = tl.exp(own - shift), tl.exp(top - shift)
            top, weight, total = highest, weight * decay + share, total * decay + values * share
        store_results(out, sums, total, top, weight, batch, head, row, queries, value_depth, False)
