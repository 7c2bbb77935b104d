"""The three fused attentions of PyTorch's CUDA build. Each keeps its log-sum-exp as stock does, so that
either pass of a pair may go to stock."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.expression.nodes import HALVES
from gems_core.operators.attention.conventions import attention, by_token, like, zero_seed
from gems_core.operators.attention.lowering import AttentionCall
from gems_core.plugin import (
    MapBuilder,
    Operand,
    call_device,
    ceil_div,
    contiguous_strides,
    gcd,
    output,
    require,
)
from gems_core.plugin.lowering import current

aten = torch.ops.aten

_DEEPEST_HEAD = 256
# The memory-efficient kernel pads each head's log-sum-exp, and each row of the bias' gradient.
_PADDED_QUERIES, _PADDED_KEYS = 32, 16


def _require_pairing() -> None:
    is_known = call_device().type == "cpu" or current.get().hardware.stock_attention_is_cudas
    require(is_known, "it is not known how this device's own attention keeps its log-sum-exp")


def _is_aligned(x: Operand) -> bool:
    vector = 16 // x.dtype.itemsize
    steps = (stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.strides, strict=False))
    return x.strides[3] == 1 and x.alignment == 16 and gcd(vector, *steps) == vector


def _checked_16_bit(call: AttentionCall) -> AttentionCall:
    require(call.query.dtype in HALVES, "this attention takes only 16-bit floats")
    depths = call.query.shape[3], call.value.shape[3]
    require(gcd(8, *depths) == 8 and max(depths) <= _DEEPEST_HEAD, "this attention has no such size of head")
    return call


def _flash(
    query: Operand, key: Operand, value: Operand, dropout: float, causal: bool, scale: Any
) -> AttentionCall:
    _require_pairing()
    call = _checked_16_bit(AttentionCall(query, key, value, None, dropout, causal, scale, ends_align=True))
    require(query.shape[3] == value.shape[3], "the sizes do not match")
    return call


def _cudnn(call: AttentionCall) -> AttentionCall:
    if call.bias:
        require(call.bias.dtype == call.query.dtype, "the mask has another dtype")
        require(call.bias.rank in (2, 4), "the mask has the wrong rank")
    return _checked_16_bit(call)


def _efficient(call: AttentionCall) -> AttentionCall:
    query, key, value, bias = call.query, call.key, call.value, call.bias
    require(query.dtype != torch.float64, "this attention takes no float64")
    require(query.shape[1] == key.shape[1], "this attention has no grouped heads")
    require(
        not bias or (bias.dtype, bias.shape) == (query.dtype, call.scores), "the mask does not fit the call"
    )
    vector = 16 // query.dtype.itemsize
    require(gcd(vector, query.shape[3], value.shape[3]) == vector, "this attention has no such size of head")
    require(
        all(_is_aligned(x) for x in (query, key, value, bias) if x), "an operand is not aligned to 16 bytes"
    )
    return call


@attention(aten._scaled_dot_product_flash_attention.default)
def flash(
    query: Operand, key: Operand, value: Operand, dropout: float, is_causal: bool, wants_debug_mask: bool,
    *, scale: float | None,
) -> tuple[Any, ...]:  # fmt: skip
    require(not wants_debug_mask, "the scores are never stored")
    call = _flash(query, key, value, dropout, is_causal, scale)
    out, logsumexp = like(query), output(call.shape[:3], torch.float32)
    call.forward(out, logsumexp)
    seeds = zero_seed(torch.uint64, (2,)), zero_seed(torch.uint64)
    return out, logsumexp, None, None, *call.scores[2:], *seeds, output((0,), query.dtype)


@attention(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(
    grad_out: Operand, query: Operand, key: Operand, value: Operand, out: Operand, logsumexp: Operand,
    query_starts: Operand | None, key_starts: Operand | None, queries: int, keys: int, dropout: float,
    is_causal: bool, *seeds: Operand | None, scale: float | None,
) -> tuple[Operand, ...]:  # fmt: skip
    require(query_starts is None and key_starts is None, "the sequences are packed")
    call = _flash(query, key, value, dropout, is_causal, scale)
    grads = like(query), like(key), like(value)
    call.backward(grad_out, out, logsumexp, *grads, None)
    return grads


@attention(aten._scaled_dot_product_cudnn_attention.default)
def cudnn(
    query: Operand, key: Operand, value: Operand, bias: Operand | None, wants_logsumexp: bool, dropout: float,
    is_causal: bool, wants_debug_mask: bool, *, scale: float | None,
) -> tuple[Any, ...]:  # fmt: skip
    require(not wants_debug_mask, "the scores are never stored")
    call = _cudnn(AttentionCall(query, key, value, bias, dropout, is_causal, scale))
    out, logsumexp = like(query, call.shape), None
    if wants_logsumexp:
        _require_pairing()
        logsumexp = output((*call.shape[:3], 1), torch.float32)
    call.forward(out, logsumexp)
    return out, logsumexp, None, None, *call.scores[2:], zero_seed(), zero_seed(), None


@attention(aten._scaled_dot_product_cudnn_attention_backward.default)
def cudnn_backward(
    grad_out: Operand, query: Operand, key: Operand, value: Operand, out: Operand, logsumexp: Operand,
    seed: Operand | None, offset: Operand | None, bias: Operand | None, query_starts: Operand | None,
    key_starts: Operand | None, queries: int, keys: int, dropout: float, is_causal: bool,
    *, scale: float | None,
) -> tuple[Operand, ...]:  # fmt: skip
    _require_pairing()
    require(query_starts is None and key_starts is None, "the sequences are packed")
    call = _cudnn(AttentionCall(query, key, value, bias, dropout, is_causal, scale))
    grads = like(query), like(key), like(value)
    call.backward(grad_out, out, logsumexp, *grads, None)
    return grads


@attention(aten._scaled_dot_product_efficient_attention.default)
def efficient(
    query: Operand, key: Operand, value: Operand, bias: Operand | None, wants_logsumexp: bool, dropout: float,
    is_causal: bool, *, scale: float | None,
) -> tuple[Operand, ...]:  # fmt: skip
    call = _efficient(AttentionCall(query, key, value, bias, dropout, is_causal, scale))
    batch, heads, queries, _ = call.shape
    padded = ceil_div(queries, _PADDED_QUERIES) * _PADDED_QUERIES if wants_logsumexp else 0
    out, logsumexp = by_token(call.shape, query.dtype), output((batch, heads, padded), torch.float32)
    if wants_logsumexp:
        _require_pairing()
        # Stock's backward reads the padding, and needs it to give weights of zero.
        loop = MapBuilder(logsumexp.shape)
        loop.write(logsumexp, ex.constant(math.inf, torch.float32))
        loop.solve()
    call.forward(out, logsumexp if wants_logsumexp else None)
    return out, logsumexp, zero_seed(), zero_seed()


@attention(
    aten._scaled_dot_product_efficient_attention_backward.default,
    host_scalars=("philox_seed", "philox_offset"),
)
def efficient_backward(
    grad_out: Operand, query: Operand, key: Operand, value: Operand, bias: Operand | None, out: Operand,
    logsumexp: Operand, seed: Any, offset: Any, dropout: float, wanted: Sequence[bool], is_causal: bool,
    *, scale: float | None,
) -> tuple[Operand | None, ...]:  # fmt: skip
    _require_pairing()
    call = _efficient(AttentionCall(query, key, value, bias, dropout, is_causal, scale))
    batch, heads, queries, keys = call.scores
    padded = ceil_div(queries, _PADDED_QUERIES) * _PADDED_QUERIES
    require(logsumexp.shape == (batch, heads, padded), "the log-sum-exp does not fit the call")
    grads: list[Operand | None] = [by_token(x.shape, x.dtype) for x in (query, key, value)]
    strides = contiguous_strides((batch, heads, queries, ceil_div(keys, _PADDED_KEYS) * _PADDED_KEYS))
    grads.append(output(call.scores, query.dtype, strides) if bias and wanted[3] else None)
    call.backward(grad_out, out, logsumexp.viewed(call.shape[:3], logsumexp.strides), *grads)
    return tuple(grads)
