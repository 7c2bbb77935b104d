"""Work whose sizes change from one input to the next, made on the default device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from gems_core.bench.calls import BenchCall, rare, uniform
from gems_core.bench.models import Step, logits_with_forced_token, with_random_norm_weights

Inputs = tuple[Tensor, ...]
DrawInputs = Callable[[Random], Inputs]

_FEATURES = 128
_EDGES_PER_NODE = 4
_LLAMA_VOCABULARY = 32_000
_DEBERTA_VOCABULARY = 1000
_TRANSFORMER = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4}

# Within one power of two, and short enough that every output comes from the allocator's pool of small blocks.
HOST_LENGTHS = range(4097, 8192)
_HOST_WIDTH = 16


@dataclass(frozen=True)
class ChangingCall:
    """One PyTorch call. With `adds_in_place`, it sums into its first input."""

    run: Callable[..., Tensor]
    draw: DrawInputs
    adds_in_place: bool = False

    def bind(self, inputs: Inputs) -> BenchCall:
        initial = inputs[0].clone() if self.adds_in_place else None
        return BenchCall(self.run, inputs, floor_bytes=0, initial=initial)


@dataclass(frozen=True)
class ChangingStep:
    """One step of a model. `forward` returns a loss if there is an `optimizer`, and tokens otherwise."""

    forward: Callable[..., Tensor]
    draw: DrawInputs
    model: nn.Module
    optimizer: torch.optim.Optimizer | None = None
    logits: Callable[..., Tensor] | None = None
    """What is checked in place of tokens."""

    def run(self, *inputs: Tensor) -> None:
        output = self.forward(*inputs)
        if self.optimizer:
            output.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def outcome(self, inputs: Inputs) -> dict[str, Tensor]:
        """The output and the gradients. The weights stay as they are, so that two runs can be compared."""

        def without_update() -> Tensor:
            torch.manual_seed(0)  # For dropout.
            output = (self.logits or self.forward)(*inputs)
            if self.optimizer:
                output.backward()
            return output.detach()

        outcome = Step(without_update, dict(self.model.named_parameters())).outcome()
        self.model.zero_grad()
        return outcome


@dataclass(frozen=True)
class ShapeFamily:
    """A small call, with `inputs` for any of `HOST_LENGTHS`. They are views, so they allocate nothing."""

    call: ChangingCall
    inputs: Callable[[int], Inputs]


def _vary(size: int, random: Random) -> int:
    return int(size * random.uniform(0.8, 1.2))


def _graph(edges: int, random: Random) -> Inputs:
    edges = _vary(edges, random)
    nodes = edges // _EDGES_PER_NODE
    return torch.randn(nodes, _FEATURES), uniform(nodes, 2, edges)


def _messages(random: Random) -> Inputs:
    features, (targets, sources) = _graph(2**17, random)
    return features, targets, features[sources]


def _attention_scores(random: Random) -> Inputs:
    length = _vary(400, random)
    return torch.randn(8, 12, length, length, dtype=torch.bfloat16), rare(8, 1, length, length, rate=0.5)


def _flags(random: Random) -> Inputs:
    return (rare(_vary(2**15, random), 512, rate=1e-3),)


def _matrix(random: Random) -> Inputs:
    return (torch.randn(_vary(4096, random), _vary(2048, random)),)


def _tokens(ids: range, batch: int, shortest: int, longest: int, random: Random) -> Inputs:
    return (torch.randint(ids.start, ids.stop, (batch, random.randint(shortest, longest))),)


_INDEX = ChangingCall(lambda x, index, _: x[index], _messages)
_INDEX_ADD = ChangingCall(lambda x, index, rows: x.index_add_(0, index, rows), _messages, adds_in_place=True)
_MASKED_FILL = ChangingCall(lambda x, mask: x.masked_fill(mask, -1e4), _attention_scores)
_ANY = ChangingCall(lambda x: x.any(1), _flags)
_ROLL = ChangingCall(lambda x: x.roll((3, 3), (0, 1)), _matrix)


def _small_messages(call: ChangingCall) -> ShapeFamily:
    longest = HOST_LENGTHS[-1]
    x, rows = torch.randn(longest // _EDGES_PER_NODE, _HOST_WIDTH), torch.randn(longest, _HOST_WIDTH)
    index = uniform(HOST_LENGTHS[0] // _EDGES_PER_NODE, longest)
    return ShapeFamily(call, lambda edges: (x[: edges // _EDGES_PER_NODE], index[:edges], rows[:edges]))


def _leading_rows(call: ChangingCall, longest: Sequence[Tensor]) -> ShapeFamily:
    return ShapeFamily(call, lambda length: tuple(x[:length] for x in longest))


def _small_floats() -> Tensor:
    return torch.randn(HOST_LENGTHS[-1], _HOST_WIDTH)


def _small_flags() -> Tensor:
    return rare(HOST_LENGTHS[-1], _HOST_WIDTH, rate=0.05)


def _training(model: nn.Module, loss: Callable[..., Tensor], draw: DrawInputs) -> ChangingStep:
    return ChangingStep(loss, draw, model, torch.optim.AdamW(model.parameters(), lr=1e-5))


def _graph_training(edges: int, attention: bool = False) -> ChangingStep:
    from torch_geometric.nn import GAT, GraphSAGE

    sizes = {"in_channels": _FEATURES, "hidden_channels": _FEATURES, "num_layers": 3, "out_channels": 8}
    model = GAT(**sizes, heads=4) if attention else GraphSAGE(**sizes)
    return _training(model, lambda *graph: model(*graph).square().mean(), partial(_graph, edges))


def _deberta_training() -> ChangingStep:
    from transformers import DebertaV2Config, DebertaV2Model

    config = DebertaV2Config(
        **_TRANSFORMER,
        vocab_size=_DEBERTA_VOCABULARY,
        num_attention_heads=8,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
    )
    model = with_random_norm_weights(DebertaV2Model(config)).to(torch.bfloat16)
    draw = partial(_tokens, range(_DEBERTA_VOCABULARY), 8, 200, 512)
    return _training(model, lambda tokens: model(tokens).last_hidden_state.float().square().mean(), draw)


def _llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    config = LlamaConfig(**_TRANSFORMER, **heads, vocab_size=_LLAMA_VOCABULARY)
    return LlamaForCausalLM(config).to(torch.bfloat16)


def _llama_training() -> ChangingStep:
    model, draw = _llama(), partial(_tokens, range(_LLAMA_VOCABULARY), 16, 300, 900)
    return _training(model, lambda tokens: model(input_ids=tokens, labels=tokens).loss, draw)


def _llama_decoding(batch: int) -> ChangingStep:
    model = _llama().eval()
    generate = partial(model.generate, min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
    draw = partial(_tokens, range(1, _LLAMA_VOCABULARY), batch, 20, 300)

    def decode(prompt: Tensor, **options: Any) -> Any:
        return generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    def logits(prompt: Tensor) -> Tensor:
        return logits_with_forced_token(partial(decode, prompt)).to(model.dtype)

    return ChangingStep(decode, draw, model, logits=logits)


def _mlp_training() -> ChangingStep:
    width, model = 64, nn.Sequential()
    for _ in range(4):
        model.extend([nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()])
    return _training(
        model, lambda x: model(x).square().mean(), lambda random: (torch.randn(_vary(256, random), width),)
    )


CHANGING: dict[str, Callable[[], ChangingCall | ShapeFamily | ChangingStep]] = {
    "call/index": lambda: _INDEX,
    "call/index_add": lambda: _INDEX_ADD,
    "call/masked_fill": lambda: _MASKED_FILL,
    "call/any": lambda: _ANY,
    "call/roll": lambda: _ROLL,
    "host/index": lambda: _small_messages(_INDEX),
    "host/index_add": lambda: _small_messages(_INDEX_ADD),
    "host/masked_fill": lambda: _leading_rows(_MASKED_FILL, [_small_floats(), _small_flags()]),
    "host/any": lambda: _leading_rows(_ANY, [_small_flags()]),
    "host/roll": lambda: _leading_rows(_ROLL, [_small_floats()]),
    "step/sage_50k": lambda: _graph_training(50_000),
    "step/sage_150k": lambda: _graph_training(150_000),
    "step/sage_500k": lambda: _graph_training(500_000),
    "step/gat_50k": lambda: _graph_training(50_000, attention=True),
    "step/deberta_train": _deberta_training,
    "step/llama_train": _llama_training,
    "step/llama_decode_1": lambda: _llama_decoding(1),
    "step/llama_decode_64": lambda: _llama_decoding(64),
    "step/small_mlp": _mlp_training,
}
