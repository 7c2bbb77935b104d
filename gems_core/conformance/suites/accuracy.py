"""Sums and products that punish a careless order: each must be as close to float64 as stock's is."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gems_core.conformance.checks import Check, CheckCall, dtype_name
from gems_core.conformance.subject import Subject
from gems_core.conformance.suites.crowded import Geometry, Update, geometries, updates_of
from gems_core.samples.draw import generator

# The first four targets each get a hazard, and at most so many updates.
# Stock multiplies by compare-and-swap, whose time grows with the square of a run.
_MOST_TERMS = (2**19, 64, 4096, 64)
_MOST_FACTORS = (512, 64, 512, 64)
_HAZARDS = len(_MOST_TERMS)


def accuracy_checks(op: str, subject: Subject) -> Iterator[Check]:
    for update in (update for update in updates_of(op) if update.rounds):
        for number, geometry in enumerate(geometries(op, subject)):
            for dtype in (torch.float32, torch.bfloat16, *[torch.float64] * (number == 0)):
                name = f"{op}/accuracy/{update.reduction}-{dtype_name(dtype)}-{geometry.name}"
                quick = number == 0 and dtype == torch.float32
                yield Check(name, partial(_build, name, update, geometry, dtype), dtype, quick=quick)


def _build(name: str, update: Update, geometry: Geometry, dtype: torch.dtype) -> CheckCall:
    own, index, source = hazards(update.reduction, geometry.count, geometry.extent, dtype, name)
    return update.call(geometry, geometry.spread(own), index, geometry.spread(source))


def hazards(
    reduction: str, count: int, extent: int, dtype: torch.dtype, seed: str
) -> tuple[Tensor, Tensor, Tensor]:
    """One line of an output, its index and its source. Taken in order, no update leaves `dtype`'s range."""
    data, multiplies = generator(seed), reduction == "prod"
    index = torch.randint(_HAZARDS, extent, (count,), generator=data)
    # The last two updates are neighbours, so that kernels put them in one group.
    free = torch.randperm(count - 2, generator=data)
    index[-2:] = 2
    for target, most in enumerate(_MOST_FACTORS if multiplies else _MOST_TERMS):
        length = min(count // (4, 6, 6, 6)[target], most)
        index[free[:length]], free = target, free[length:]
    own, source = (torch.randn(size, generator=data, dtype=torch.float64) for size in (extent, count))
    limits, last_run = torch.finfo(dtype), (index == 3).nonzero()[:, 0]
    if multiplies:
        huge, tiny = limits.max**0.7, limits.tiny**0.7
        source = 1 + source / 512
        own[1], source[index == 1] = 0, huge  # A zero meets factors that overflow by themselves.
        own[2], source[-2:] = tiny, huge  # The same, where the true product is finite.
        own[3], source[last_run[-2:]] = huge, tiny  # Factors that underflow by themselves.
    else:
        huge, subnormal = limits.max * 0.6, limits.tiny / 16
        own[0], source[index == 0] = 0, 0.1  # A long run, whose roundings all lean one way.
        own[1], source[index == 1] = subnormal, subnormal
        own[2], source[-2:] = -huge, huge  # Terms that overflow without the output's own value.
        source[last_run[::2]], source[last_run[1::2]] = huge, -huge  # And some that do in another order.
    return own.to(dtype), index, source.to(dtype)
