"""Following a model's loss over many seeded steps, with gems and under two of stock's attention kernels."""

from __future__ import annotations

import math
import warnings
from contextlib import nullcontext
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import gems_core as gems
from gems_core.bench import workloads
from gems_core.bench.calls import skewed
from gems_core.bench.oracle import WrongResult
from gems_core.bench.peers import CONTENDERS, Contender
from gems_core.bench.report import GEMS, OTHER_ATTENTION, STOCK, Result, Row
from gems_core.bench.subject import BenchSubject
from gems_core.bench.timing import Device
from gems_core.bench.whole_steps import WholeStep
from gems_core.errors import GemsError

STEPS = 200
# High enough to move a weight in bfloat16.
_LR = 1e-4
_ATTENTION_KERNELS = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
)


def measure_losses(row: Row, name: str, subject: BenchSubject, device: Device) -> None:
    def follow(who: str, contender: Contender) -> None:
        step = _without_dropout(row, device)
        shape, vocabulary = step.inputs["input_ids"].shape, step.model.config.vocab_size
        # Some tokens are far likelier than others, so there is something to learn.
        batches = workloads.seeded(lambda: skewed(vocabulary, STEPS * shape.numel()), device.type)
        losses: list[float] = []
        row.results[who] = Result(losses=losses)
        with contender.scope_on(subject)():
            contender.change(step.model)
            for tokens in batches.view(STEPS, *shape):
                step.inputs = {"input_ids": tokens, "labels": tokens}
                with gems.record() if contender.with_gems and not losses else nullcontext() as log:
                    loss = step.run().item()
                if log:
                    row.note_step(who, log.calls)
                if not math.isfinite(loss):  # It is not kept, since a stored report cannot hold it.
                    raise WrongResult(f"under {who}, the loss of step {len(losses) + 1} is {loss}")
                losses.append(loss)

    follow(name, CONTENDERS[name])
    if name == GEMS:
        follow(STOCK, Contender())
        kernel = _other_attention(_without_dropout(row, device))
        row.other_attention = kernel.name.lower()
        follow(OTHER_ATTENTION, Contender(scope=partial(sdpa_kernel, kernel)))
    device.release_memory()


def _without_dropout(row: Row, device: Device) -> WholeStep:
    """Another attention kernel would draw other masks, which changes the loss far more than rounding."""
    step = WholeStep(workloads.build(row.name, device.type), _LR)
    step.model.train(not step.has_dropout)
    return step


def _other_attention(step: WholeStep) -> SDPBackend:
    """The first kernel that takes the model's calls and is not stock's own choice, by the bits it gives."""
    usual = step.loss().item()
    for kernel in _ATTENTION_KERNELS:
        try:
            with warnings.catch_warnings(), sdpa_kernel(kernel):
                warnings.simplefilter("ignore")  # A kernel says why it declines.
                if step.loss().item() != usual:
                    return kernel
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            continue
    raise GemsError("stock has no second attention kernel for this model")
