"""Giving a launch its random state, which is in no route and no key."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gems_core.expression.philox import BLOCK_WORDS
from gems_core.planning.calls import Call
from gems_core.planning.routes import Served
from gems_core.plugin.lowering import StateWord
from gems_core.runtime.steps import NativeLaunch, Step
from gems_core.symbolic import map_traced

TakeRandom = Callable[[torch.Generator, int], tuple[int, int] | None]
"""Moves a generator on under the lock that stock's draws take, which only C++ can hold.

It gives the seed and the former offset, or None if the generator keeps none."""


def given_generator(call: Call) -> torch.Generator | None:
    return next((x for x in (*call.args, *call.kwargs.values()) if isinstance(x, torch.Generator)), None)


def generator_of(call: Call, device: torch.device) -> torch.Generator:
    """The call's own, or else the device's. The CPU's stands in for a device that has none."""
    defaults = getattr(torch.get_device_module(device), "default_generators", None)
    return given_generator(call) or (defaults[device.index or 0] if defaults else torch.default_generator)


def may_keep_an_offset(generator: torch.Generator) -> bool:
    return generator.device.type != "cpu"


def draws_from_the_devices_offset(call: Call, device: torch.device) -> bool:
    """The gate can make such a draw by itself, since that generator lasts as long as the process."""
    return not given_generator(call) and may_keep_an_offset(generator_of(call, device))


def seeded(route: Served, generator: torch.Generator, take_random: TakeRandom | None) -> Served:
    """`route` for one call, with the state that it takes from `generator` in place of each `StateWord`."""
    seed, offset = _take(generator, route.random_offset, take_random)
    counter = offset // BLOCK_WORDS
    words = [(number + 2**31) % 2**32 - 2**31 for number in (seed, seed >> 32, counter, counter >> 32)]
    return route._replace(steps=tuple(_with_state(step, words) for step in route.steps))


def _take(generator: torch.Generator, count: int, take_random: TakeRandom | None) -> tuple[int, int]:
    """A seed, and an offset from which `count` words are this call's alone."""
    if take_random and (state := take_random(generator, count)):
        return state
    # Stock draws this under its own lock, so no other draw has the same seed.
    seed = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    return int(seed), 0


def _with_state(step: Any, words: Sequence[int]) -> Step:
    if type(step) is NativeLaunch:  # A search of the whole step would take longer than the launch.
        return step._replace(words=tuple(words[x] if type(x) is StateWord else x for x in step.words))
    return map_traced(words.__getitem__, step, kind=StateWord)
