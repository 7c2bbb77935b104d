"""Whole steps of unmodified models with random weights, made on the default device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from gems_core.bench.calls import skewed, uniform, values

Model = TypeVar("Model", bound=torch.nn.Module)


@dataclass(frozen=True)
class Step:
    """`run` returns a loss or tokens, and leaves a gradient on each of `leaves`."""

    run: Callable[[], Tensor]
    leaves: dict[str, Tensor] = field(default_factory=dict)

    def outcome(self) -> dict[str, Tensor]:
        """Run once from cleared gradients, and return everything that the step computed."""
        for leaf in self.leaves.values():
            leaf.grad = None
        output = self.run()
        grads = {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        return {"output": output} | {f"gradient of {name}": grad.clone() for name, grad in grads.items()}


def with_random_norm_weights(model: Model) -> Model:
    """The mean square of a new layer norm's output is constant, so its gradients would be rounding noise."""
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
    return model


def logits_with_forced_token(generate: Callable[..., Any]) -> Tensor:
    """Each step's logits. The token is fixed, since a rounding can turn a near tie and all that follows."""
    options = {"sequence_bias": [[[7], 1e4]], "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(generate(**options).logits)


def training_step(model: torch.nn.Module, forward: Callable[[], Tensor], **inputs: Tensor) -> Step:
    def run() -> Tensor:
        model.zero_grad(set_to_none=True)
        loss = forward().float().square().mean()
        loss.backward()
        return loss.detach()

    return Step(run, {**dict(model.named_parameters()), **inputs})


def _swin() -> Step:
    from transformers import SwinConfig, SwinModel

    model = with_random_norm_weights(SwinModel(SwinConfig())).to(torch.bfloat16).eval()
    images = values(128, 3, 224, 224, dtype=torch.bfloat16)
    return training_step(model, lambda: model(images).last_hidden_state)


def _deberta() -> Step:
    from transformers import DebertaV2Config, DebertaV2Model

    config = DebertaV2Config(
        num_hidden_layers=4, relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"]
    )
    model = with_random_norm_weights(DebertaV2Model(config)).to(torch.bfloat16).eval()
    tokens = uniform(1000, 8, 512)
    return training_step(model, lambda: model(tokens).last_hidden_state)


def _graph_layer(kind: str) -> Step:
    from torch_geometric.nn import GATConv, SAGEConv

    nodes, edges = 169_343, 2_315_598
    layer = GATConv(128, 32, heads=8) if kind == "gat" else SAGEConv(128, 256, aggr=kind)
    x = values(nodes, 128).requires_grad_()
    edge_index = torch.stack([skewed(nodes, edges), skewed(nodes, edges)])
    return training_step(layer, lambda: layer(x, edge_index), features=x)


def _beam_search() -> Step:
    """Bound by the host, so it shows what interception costs."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model, prompt = GPT2LMHeadModel(GPT2Config(n_layer=6)).eval(), uniform(1000, 2, 32)
    return Step(
        lambda: model.generate(
            prompt, max_new_tokens=32, min_new_tokens=32, num_beams=4, do_sample=False, pad_token_id=0
        )
    )


MODELS: dict[str, Callable[[], Step]] = {
    "model/swin_train": _swin,
    "model/deberta_train": _deberta,
    "model/sage_mean_train": lambda: _graph_layer("mean"),
    "model/sage_max_train": lambda: _graph_layer("max"),
    "model/gat_train": lambda: _graph_layer("gat"),
    "model/gpt2_beam_search": _beam_search,
}
