"""The differential fuzzer. A call depends only on the seed, its number and whether a device runs it."""

import dataclasses
import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from gems_core.conformance.checks import Call, Check, leaves, map_leaves
from gems_core.conformance.recipes import RECIPES, draw_call
from gems_core.conformance.suites.sweeps import DTYPES
from gems_core.samples.draw import Draw, Shape, generator

SIZES = (1, 2, 3, 5, 8, 16, 17, 32, 63, 64, 130, 256, 1025, 2048)
DEVICE_SIZES = (*SIZES, 4099, 16384, 70_001)
# A new layout may cost a compilation, so a long run goes on to give each layout to several calls.
FRESH_CALLS, CALLS_PER_LAYOUT = 3200, 32
INVALID_SHARE = 0.1


def fuzz_checks(ops: Sequence[str], count: int, seed: int, on_device: bool) -> Iterator[Check]:
    """The first `count` calls of the operators `ops`, taken from the sequence that has all operators."""
    names = list(RECIPES)
    number = 0
    while count and not set(ops).isdisjoint(names):
        layout = number if number < FRESH_CALLS else FRESH_CALLS + (number - FRESH_CALLS) // CALLS_PER_LAYOUT
        op = names[layout % len(names)]
        if op in ops:
            plan_seed, name = f"{seed}-{layout}", f"{op}/fuzz/{seed}-{number}"
            dtype = random.Random(f"dtype {plan_seed}").choice((*DTYPES, *DTYPES[:3], torch.float32))
            invalid = random.Random(name).random() < INVALID_SHARE
            build = partial(_build, name, plan_seed, dtype, invalid, on_device)
            yield Check(name, build, dtype, "either" if invalid else "kernel")
            count -= 1
        number += 1


def _build(name: str, plan_seed: str, dtype: torch.dtype, invalid: bool, on_device: bool) -> Call:
    op, plan = name.partition("/")[0], random.Random(plan_seed)
    draw = Draw(plan, generator(name), dtype, _shape(plan, on_device))
    call = draw_call(op, draw, plan.choice(("functional", *RECIPES[op].forms)))
    if invalid:
        call = _spoil(call, random.Random(f"spoil {name}"))
    # A spoilt call may still be valid, and then write one place twice.
    return dataclasses.replace(call, deterministic=draw.chance(0.1) or (invalid and not call.rounds))


def _shape(plan: random.Random, on_device: bool) -> Shape:
    sizes, limit = (DEVICE_SIZES, 150_000) if on_device and plan.random() < 0.25 else (SIZES, 2500)
    shape: list[int] = []
    for _ in range(plan.choices((0, 1, 2, 3, 4), (1, 6, 14, 10, 3))[0]):
        shape.append(plan.choice([size for size in sizes if size * math.prod(shape) <= limit]))
    if shape and plan.random() < 0.04:
        shape[0] = 0
    plan.shuffle(shape)
    return tuple(shape)


def _spoil(call: Call, rng: random.Random) -> Call:
    """Change one argument into something that PyTorch probably rejects."""
    # PyTorch prints a warning when it resizes an out= that is not empty.
    emptied = {"out": call.kwargs["out"].new_empty(0)} if "out" in call.kwargs else {}
    arguments = (call.args, call.kwargs | emptied)
    values = [value for _, value in leaves(arguments)]
    victim = rng.choice([n for n, value in enumerate(values) if isinstance(value, torch.Tensor | int | str)])
    numbers = iter(range(len(values)))
    args, kwargs = map_leaves(
        lambda value: _spoilt(value, rng) if next(numbers) == victim else value, arguments
    )
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def _spoilt(value: Any, rng: random.Random) -> Any:
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return rng.choice((-7, -2, 0, 5))
    if isinstance(value, str):
        return "median"
    change = rng.choice(
        ("dtype", "add axis", "drop axis", "shorten", "lengthen") if value.dim() else ("dtype",)
    )
    if change == "dtype":
        other = torch.float64 if value.dtype != torch.float64 else torch.int16
        return torch.ones(value.shape, dtype=other)
    if change == "add axis":
        return value.unsqueeze(0)
    if change == "drop axis" and len(value):
        return value[0]
    return value[1:] if change == "shorten" else torch.cat((value, value))
