"""The fused attentions in plain PyTorch, on the arguments by their names in an operator's schema."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gems_core.expression import philox
from gems_core.operators.attention.lowering import drop_threshold
from gems_core.plugin.schemas import schema_of

_WORD = 2**32 - 1


def reference(function: Any) -> Callable[..., Any]:
    schema = schema_of(function)
    name = schema.name

    def results(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        given = {p.name: value for p, value in zip(schema.parameters, args, strict=False)} | kwargs
        if "backward" in name:
            return backward(name, given)[: len(schema.returns)]
        out, logsumexp = forward(name, given)
        zero, sizes = out.new_zeros((), dtype=torch.int64), (None, None, out.shape[2], given["key"].shape[2])
        if "efficient" in name:
            return out, logsumexp, zero, zero.clone()
        if ends_align(name):
            seeds = zero.repeat(2).to(torch.uint64), zero.to(torch.uint64)
            return out, logsumexp, *sizes, *seeds, out.new_empty(0)
        return out, logsumexp, *sizes, zero, zero.clone(), None

    return results


def ends_align(name: str) -> bool:
    """Whether it is CUDA's flash attention, the only one with `AttentionCall.ends_align`."""
    return "flash" in name and "cpu" not in name


def _widened(x: Tensor, heads: int) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)).repeat_interleave(heads // x.shape[1], 1)


def _scores(name: str, given: dict[str, Any]) -> tuple[Tensor, float]:
    query, key = (_widened(given[x], given["query"].shape[1]) for x in ("query", "key"))
    scale = query.shape[3] ** -0.5 if given["scale"] is None else given["scale"]
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given["is_causal"]:
        lookahead = key.shape[2] - query.shape[2] if ends_align(name) else 0
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(lookahead + 1), -math.inf)
    return scores, scale


def forward(name: str, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Like any fused attention, it rounds the weights to the operands' dtype."""
    scores, value = _scores(name, given)[0], given["value"]
    logsumexp = scores.logsumexp(3, keepdim=True).nan_to_num(math.nan, math.inf, 0)
    weights = ((scores - logsumexp).exp() * _dropout_factors(given, scores)).to(value.dtype).to(scores.dtype)
    out = (weights @ _widened(value, scores.shape[1])).to(value.dtype)
    if "efficient" in name:
        return out, pad(logsumexp.squeeze(3), (0, -out.shape[2] % 32), value=math.inf)
    return out, logsumexp if "cudnn" in name else logsumexp.squeeze(3)


def backward(name: str, given: dict[str, Any]) -> tuple[Tensor, ...]:
    scores, scale = _scores(name, given)
    operands = given["query"], given["key"], given["value"], given["out"]
    grad_out = given["grad_out_" if "efficient" in name else "grad_out"]
    query, key, value, out, grad = (_widened(x, scores.shape[1]) for x in (*operands, grad_out))
    weights = (scores - given["logsumexp"].flatten(2)[..., : scores.shape[2], None]).exp()
    factors = _dropout_factors(given, scores)
    grad_scores = weights * (grad @ value.mT * factors - (grad * out).sum(3, keepdim=True))
    weights, rounded = (x.to(grad_out.dtype).to(x.dtype) for x in (weights * factors, grad_scores))
    each = rounded @ key * scale, rounded.mT @ query * scale, weights.mT @ grad
    grads = [
        g.unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype) for g, x in zip(each, operands, strict=False)
    ]
    bias = given.get("attn_bias")
    return (*grads, *(() if bias is None else (grad_scores.sum_to_size(bias.shape).to(bias.dtype),)))


def _dropout_factors(given: dict[str, Any], scores: Tensor) -> Tensor | float:
    """As `Dropout` has it. An axis is cut into sixteens, whose two halves have the same counters."""
    if "seed" not in given:
        return 1.0
    seed, rate = given["seed"], given["dropout_p"]
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_p must be at least 0 and less than 1, not {rate}")
    if (seed.dtype, seed.shape) != (torch.int32, (2,)):
        raise ValueError(f"seed must be two int32 values, not {seed.dtype}{list(seed.shape)}")
    batch, head = (torch.arange(size, device=seed.device) for size in scores.shape[:2])
    row, column = (
        torch.arange(size + -size % 16, device=seed.device).view(-1, 2, 8)[:, 0] for size in scores.shape[2:]
    )
    counter = column, row[..., None, None], head.view(-1, 1, 1, 1, 1), batch.view(-1, 1, 1, 1, 1, 1)
    words = _philox(torch.broadcast_tensors(*counter), seed.long().unbind())
    kept = torch.stack([word.int() >= drop_threshold(rate) for word in words]).unflatten(0, (2, 2))
    kept = kept.permute(2, 3, 4, 0, 5, 6, 1, 7).flatten(5).flatten(2, 4)
    return kept[..., : scores.shape[2], : scores.shape[3]].to(scores.dtype) / (1 - rate)


def _philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each word is the low half of an int64."""
    (a, b, c, d), (first, second) = counter, (number & _WORD for number in philox.MULTIPLIERS)
    for _ in range(philox.ROUNDS):
        left, right = (c & _WORD) * second, (a & _WORD) * first
        a, b, c, d = left >> 32 ^ b ^ key[0], left, right >> 32 ^ d ^ key[1], right
        key = [word + step for word, step in zip(key, philox.KEY_STEPS, strict=True)]
    return a, b, c, d
