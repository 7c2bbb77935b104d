"""Calls of each fused attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gems_core.operators.attention.reference import ends_align, forward
from gems_core.plugin import Draw
from gems_core.plugin.operators import Arguments
from gems_core.plugin.schemas import schema_of

_LONGEST = 150
_SEEDS = ("philox_seed", "philox_offset")


def drawing(function: Any) -> Callable[[Draw], Arguments]:
    """The shape's last two sizes are the numbers of queries and of keys."""
    schema = schema_of(function)
    name, parameters = schema.name, {p.name for p in schema.parameters}
    is_efficient = "efficient" in name
    is_on_cuda = is_efficient or "cudnn" in name or ends_align(name)
    has_dropout = "seed" in parameters

    def draw(d: Draw) -> Arguments:
        dtype = d.dtype if d.dtype.is_floating_point else torch.float32
        if is_on_cuda and dtype.itemsize > (4 if is_efficient else 2):
            dtype = torch.bfloat16
        queries, keys = (max(size if d.typical else size % _LONGEST, 1) for size in (1, 1, *d.shape)[-2:])
        batch, key_heads, group = d.plan.choice(((1, 2, 1), (2, 1, 1), (1, 2, 1 if is_efficient else 2)))
        depth = d.plan.choice((64, 8, 24, 16 if is_on_cuda else 19))
        heads, by_token = key_heads * group, d.chance()

        def operand(heads: int, length: int) -> Tensor:
            values = torch.randn((batch, heads, length, depth), generator=d.data).to(dtype)
            return values.transpose(1, 2).contiguous().transpose(1, 2) if by_token else values

        bias = None
        if parameters & {"attn_bias", "attn_mask"} and (
            d.chance() or ("attn_bias" in parameters and "backward" in name and not has_dropout)
        ):
            shape = (d.plan.choice((batch, 1)), d.plan.choice((heads, 1)), queries, keys)
            bias = torch.randn(shape, generator=d.data).masked_fill(d.mask(shape, 0.2), -math.inf).to(dtype)
            if is_efficient:
                bias = pad(bias, (0, -keys % 8))[..., :keys].expand(batch, heads, -1, -1)
        given: dict[str, Any] = {
            "query": operand(heads, queries),
            "key": operand(key_heads, keys),
            "value": operand(key_heads, keys),
            **dict.fromkeys(("attn_bias", "attn_mask"), bias),
            **dict.fromkeys(("grad_out", "grad_out_"), operand(heads, queries)),
            **dict.fromkeys(_SEEDS, torch.zeros((), dtype=torch.int64)),
            "is_causal": d.chance() and (queries <= keys or not ends_align(name)),
            "scale": d.plan.choice((None, 0.3)),
            "dropout_p": 0.0,
            "compute_log_sumexp": True,
            "return_debug_mask": False,
            "grad_input_mask": [True] * 4,
            "max_q": queries,
            "max_k": keys,
        }
        if has_dropout:
            given["seed"] = torch.randint(-(2**31), 2**31, (2,), generator=d.data, dtype=torch.int32)
            given["dropout_p"], given["wants_grad_bias"] = d.plan.choice((0.1, 0.5, 0.9)), d.chance(0.7)
        if "backward" in name:
            given["out"], given["logsumexp"] = forward(name, given)
        args = tuple(given.get(p.name) for p in schema.parameters if not p.keyword_only)
        return args, {p.name: given[p.name] for p in schema.parameters if p.keyword_only}

    return draw
