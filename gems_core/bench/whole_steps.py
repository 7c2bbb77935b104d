"""The models of `model_steps` as people run them: loss, backward pass, clipping and AdamW, or sampling."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gems_core.bench import model_steps
from gems_core.bench.model_steps import ModelStep
from gems_core.bench.models import Step, logits_with_forced_token

NEW_TOKENS = 16
_TOP_K = 50


class WholeStep:
    def __init__(self, step: ModelStep, lr: float = 1e-5) -> None:
        self.model, self.inputs, self.has_dropout = step
        self._trains = "labels" in self.inputs
        self._optimizer = torch.optim.AdamW(self.model.train(self._trains).parameters(), lr=lr)

    def run(self) -> Tensor:
        """The loss, or the tokens."""
        if not self._trains:
            return self._sample()
        loss = self._backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def loss(self) -> Tensor:
        weight = next(self.model.parameters())
        with torch.autocast(weight.device.type, torch.bfloat16, enabled=weight.dtype == torch.float32):
            return self.model(**self.inputs).loss

    def outcome(self, seed: int = 0) -> dict[str, Tensor]:
        """What a step computes, for comparing. The weights stay as they are."""
        torch.manual_seed(seed)
        if self._trains:
            outcome = Step(self._backward, dict(self.model.named_parameters())).outcome()
            self.model.zero_grad()
            return outcome
        sampled = self._sample(output_logits=True, return_dict_in_generate=True)
        tokens = sampled.sequences[:, -NEW_TOKENS:].T
        # One more, since the end of the text is not allowed yet.
        least = torch.stack([logits.topk(_TOP_K + 1).values[:, -1] for logits in sampled.logits])
        chosen = torch.stack(sampled.logits).gather(2, tokens[..., None]).squeeze(2)
        return {
            "output": logits_with_forced_token(self._sample).to(self.model.dtype),
            "choice of a likely token": chosen >= least,
        }

    def nudge_weights(self) -> None:
        """Move each weight by about one rounding to bfloat16."""
        with torch.no_grad():
            for weight in self.model.parameters():
                weight.addcmul_(weight, torch.randn_like(weight), value=torch.finfo(torch.bfloat16).eps / 2)

    def _backward(self) -> Tensor:
        loss = self.loss()
        loss.backward()
        return loss.detach()

    def _sample(self, **options: Any) -> Any:
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        sampling = {"do_sample": True, "top_k": _TOP_K, "top_p": 0.9}
        return self.model.generate(**self.inputs, pad_token_id=0, **length, **sampling, **options)


STEP_WORKLOADS: dict[str, Callable[[], ModelStep]] = {
    f"whole/{name}": partial(model_steps.build, name, small=False) for name in model_steps.STEPS
}
LOSS_WORKLOADS = {f"loss/{name}": STEP_WORKLOADS[f"whole/{name}"] for name in ("gpt2_train", "llama_train")}
