"""The CPU's fused attention, which simulation reaches, and the one that PyTorch leaves to other devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gems_core import expression as ex
from gems_core.operators.attention.conventions import attention, by_token, like, zero_seed
from gems_core.operators.attention.lowering import AttentionCall
from gems_core.plugin import Operand, ReduceBuilder, empty, output, require

aten = torch.ops.aten


def checked_bias(call: AttentionCall, ranks: Sequence[int]) -> AttentionCall:
    if call.bias:
        require(call.bias.dtype in (call.query.dtype, torch.float32), "the mask has another dtype")
        require(call.bias.rank in ranks, "the mask has the wrong rank")
    return call


def _on_the_cpu(call: AttentionCall) -> AttentionCall:
    require(call.query.shape[3] == call.value.shape[3], "the sizes do not match")
    # Stock reads a float32 mask as if it had the float64 of the other operands.
    require(
        not call.bias or call.bias.dtype.itemsize >= call.query.dtype.itemsize, "the mask has another dtype"
    )
    return checked_bias(call, (2, 4))


@attention(aten._scaled_dot_product_flash_attention_for_cpu.default, is_stock_on_cpu=True)
def for_cpu(
    query: Operand, key: Operand, value: Operand, dropout: float, is_causal: bool,
    *, attn_mask: Operand | None, scale: float | None,
) -> tuple[Operand, Operand]:  # fmt: skip
    call = _on_the_cpu(AttentionCall(query, key, value, attn_mask, dropout, is_causal, scale))
    out, logsumexp = like(query), by_token(query.shape[:3], ex.opmath(query.dtype))
    call.forward(out, logsumexp)
    return out, logsumexp


@attention(aten._scaled_dot_product_flash_attention_for_cpu_backward.default, is_stock_on_cpu=True)
def for_cpu_backward(
    grad_out: Operand, query: Operand, key: Operand, value: Operand, out: Operand, logsumexp: Operand,
    dropout: float, is_causal: bool, *, attn_mask: Operand | None, scale: float | None,
) -> tuple[Operand, ...]:  # fmt: skip
    call = _on_the_cpu(AttentionCall(query, key, value, attn_mask, dropout, is_causal, scale))
    grads = tuple(by_token(x.shape, x.dtype) for x in (query, key, value))
    call.backward(grad_out, out, logsumexp, *grads, None)
    return grads


@attention(aten._scaled_dot_product_fused_attention_overrideable.default)
def overrideable(
    query: Operand, key: Operand, value: Operand, bias: Operand | None, dropout: float, is_causal: bool,
    wants_debug_mask: bool, *, scale: float | None,
) -> tuple[Any, ...]:  # fmt: skip
    require(not wants_debug_mask, "the scores are never stored")
    call = checked_bias(AttentionCall(query, key, value, bias, dropout, is_causal, scale), range(5))
    out, logsumexp = like(query, call.shape), output(call.shape[:3], ex.opmath(query.dtype))
    call.forward(out, logsumexp)
    return out, logsumexp, None, None, *call.scores[2:], zero_seed(), zero_seed(), None


@attention(aten._scaled_dot_product_fused_attention_overrideable_backward.default)
def overrideable_backward(
    grad_out: Operand, query: Operand, key: Operand, value: Operand, bias: Operand | None,
    wanted: Sequence[bool], out: Operand, logsumexp: Operand, query_starts: Operand | None,
    key_starts: Operand | None, queries: int, keys: int, dropout: float, is_causal: bool,
    *seeds: Operand | None, scale: float | None,
) -> tuple[Operand | None, ...]:  # fmt: skip
    require(query_starts is None and key_starts is None, "the sequences are packed")
    call = checked_bias(AttentionCall(query, key, value, bias, dropout, is_causal, scale), range(5))
    return gradients(call, grad_out, out, logsumexp, wanted[3])


def gradients(
    call: AttentionCall, grad_out: Operand, out: Operand, logsumexp: Operand, of_bias: bool
) -> tuple[Operand | None, ...]:
    """Each has the shape of its operand, even if the bias is broadcast."""
    query, bias = call.query, call.bias
    grads = like(query), like(call.key), like(call.value)
    if not (bias and of_bias):
        call.backward(grad_out, out, logsumexp, *grads, None)
        return *grads, None
    grad_bias = output(bias.shape, bias.dtype)
    spread = grad_bias.broadcast_to(call.scores)
    summed = [axis for axis in range(4) if spread.strides[axis] == 0]
    each = empty(call.scores, ex.opmath(query.dtype)) if summed else spread
    call.backward(grad_out, out, logsumexp, *grads, each)
    if summed:
        loop = ReduceBuilder(call.scores, summed)
        loop.write_row(spread, loop.sum(loop.read(each)))
        loop.solve()
    return *grads, grad_bias
