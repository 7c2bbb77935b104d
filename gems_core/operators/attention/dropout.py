"""Attention with dropout, as two operators of gems' own.

No kernel can repeat the mask of stock's fused attentions, and gems may be off by the backward pass. These two
are pure functions of a seed, so the passes agree whether kernels run them or plain PyTorch does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gems_core import expression as ex
from gems_core._compat.torch_private import below_autograd, hide_from_dynamo, without_autocast
from gems_core.operators.attention import reference
from gems_core.operators.attention.conventions import attention, like
from gems_core.operators.attention.generic import checked_bias, gradients
from gems_core.operators.attention.lowering import AttentionCall
from gems_core.plugin import Operand, output
from gems_core.plugin.schemas import schema_of

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_bias, Tensor seed, float dropout_p, "
    "bool is_causal, float? scale"
)
_library = torch.library.Library("gems", "FRAGMENT")
_library.define(f"attention_with_dropout({_INPUTS}) -> (Tensor out, Tensor logsumexp)")
_library.define(
    f"attention_with_dropout_backward(Tensor grad_out, Tensor out, Tensor logsumexp, {_INPUTS}, "
    "bool wants_grad_bias) -> (Tensor, Tensor, Tensor, Tensor)"
)
FORWARD = torch.ops.gems.attention_with_dropout.default
BACKWARD = torch.ops.gems.attention_with_dropout_backward.default


def _call(
    query: Operand, key: Operand, value: Operand, bias: Operand | None, seed: Operand, *options: Any
) -> AttentionCall:
    rate, is_causal, scale = options
    return checked_bias(AttentionCall(query, key, value, bias, rate, is_causal, scale, seed=seed), range(5))


@attention(FORWARD, is_stock_on_cpu=True)
def with_dropout(*inputs: Any) -> tuple[Operand, Operand]:
    call = _call(*inputs)
    out, logsumexp = like(call.query, call.shape), output(call.shape[:3], ex.opmath(call.query.dtype))
    call.forward(out, logsumexp)
    return out, logsumexp


@attention(BACKWARD, is_stock_on_cpu=True)
def with_dropout_backward(
    grad_out: Operand, out: Operand, logsumexp: Operand, *others: Any
) -> tuple[Operand | None, ...]:
    *inputs, wants_grad_bias = others
    return gradients(_call(*inputs), grad_out, out, logsumexp, wants_grad_bias)


def _by_name(function: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    return {p.name: value for p, value in zip(schema_of(function).parameters, args, strict=True)}


def _laid_out(result: Tensor, x: Tensor) -> Tensor:
    """As `like` has it."""
    if result.shape == x.shape:
        return torch.empty_like(x).copy_(result)
    order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
    return torch.empty_permuted(result.shape, order, dtype=x.dtype, device=x.device).copy_(result)


@hide_from_dynamo
def _plain_forward(*args: Any) -> tuple[Tensor, Tensor]:
    with without_autocast():
        out, logsumexp = reference.forward(FORWARD.name(), _by_name(FORWARD, args))
    return _laid_out(out, args[0]), logsumexp.contiguous()


@hide_from_dynamo
def _plain_backward(*args: Any) -> tuple[Tensor | None, ...]:
    given = _by_name(BACKWARD, args)
    with without_autocast():
        grads = reference.backward(BACKWARD.name(), given)
    operands = given["query"], given["key"], given["value"]
    has_grad_bias = given["wants_grad_bias"] and given["attn_bias"] is not None
    return *map(_laid_out, grads, operands), grads[3].contiguous() if has_grad_bias else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        with below_autograd():
            out, logsumexp = FORWARD(*inputs)
        ctx.save_for_backward(out, logsumexp, *inputs[:5])
        ctx.options = inputs[5:]
        ctx.mark_non_differentiable(logsumexp)
        ctx.set_materialize_grads(False)
        return out, logsumexp

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return (None,) * 8
        wants_grad_bias = ctx.needs_input_grad[3]
        return *BACKWARD(grad_out, *ctx.saved_tensors, *ctx.options, wants_grad_bias), None, None, None, None


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        with below_autograd():
            return BACKWARD(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError(
            "fused attention has no second derivative; use torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
        )


_library.impl(FORWARD, _plain_forward, "CompositeExplicitAutograd")
_library.impl(BACKWARD, _plain_backward, "CompositeExplicitAutograd")
_library.impl(FORWARD, hide_from_dynamo(lambda *inputs: _Attention.apply(*inputs)), "Autograd")
_library.impl(BACKWARD, hide_from_dynamo(lambda *args: _Gradients.apply(*args)), "Autograd")
