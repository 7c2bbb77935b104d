"""The differential fuzzer. A call depends only on its check's id, and on whether a device runs it."""

import dataclasses
import math
import random
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from gems_core.backends.discovery import plugins
from gems_core.conformance.checks import Check, CheckCall, leaves, map_leaves
from gems_core.conformance.drawing import draw_call, drawn_declarations, forms_of, stock_takes
from gems_core.conformance.suites.sweeps import DTYPES
from gems_core.samples.draw import HAZARDS, Draw, Shape, generator

SIZES = (1, 2, 3, 5, 8, 16, 17, 32, 63, 64, 130, 256, 1025, 2048)
DEVICE_SIZES = (*SIZES, 4099, 16384, 70_001)
INVALID_SHARE = 0.1
HAZARD_SHARE = 0.5
# A size keeps its remainder by this, and so its alignment, among the calls of one layout.
_ALIGNED = 16


def fuzz_checks(op: str, ops: Sequence[str], count: int, seed: int, on_device: bool) -> Iterator[Check]:
    """The share of `op` in `count` calls, for which those of `ops` that can draw one take turns."""
    names = list(filter(drawn_declarations, ops))
    turns = range(names.index(op), count, len(names)) if op in names else ()
    dtypes = _dtypes(op) if turns else []
    for number in range(len(turns)):
        layout = _layout(op, number) if on_device else number
        plan_seed, name = f"{op} {seed}-{layout}", f"{op}/fuzz/{seed}-{number}"
        dtype = random.Random(f"dtype {plan_seed}").choice(dtypes)
        invalid = random.Random(name).random() < INVALID_SHARE and _checks_its_arguments(op)
        build = partial(_build, name, plan_seed, dtype, invalid, on_device)
        yield Check(name, build, dtype, "either" if invalid else "kernel", layout=plan_seed)


def _dtypes(op: str) -> list[torch.dtype]:
    dtypes = [*DTYPES, *DTYPES[:3], torch.float32]
    if not plugins().needs_threshold(op):
        return dtypes
    return [dtype for dtype in dtypes if not dtype.is_complex and stock_takes(op, dtype)] or dtypes


def _layout(op: str, number: int) -> int:
    """A new layout may cost a compilation, so ever more calls share each. Formulas share their loops too."""
    return math.isqrt(number // 4 if plugins().needs_threshold(op) else number * 8)


def _checks_its_arguments(op: str) -> bool:
    """ATen's inner operators trust their callers, and read past the end of an operand that is too short."""
    return not re.search("_backward|native_|^_fused|^_scaled_dot|batch_norm", op)


def _build(name: str, plan_seed: str, dtype: torch.dtype, invalid: bool, on_device: bool) -> CheckCall:
    op, plan = name.partition("/")[0], random.Random(plan_seed)
    # Values are no part of a layout, so calls that share one each get their own.
    values = random.Random(f"values {name}")
    shape = tuple(_similar(size, values) if on_device else size for size in _shape(plan, on_device))
    draw = Draw(plan, generator(name), dtype, shape)
    if not invalid and values.random() < HAZARD_SHARE:
        draw.hazard, draw.crowd = values.choice(HAZARDS), values.choice((1, 512 if on_device else 24))
    call = draw_call(op, draw, plan.choice((None, *forms_of(op))))
    if invalid:
        call = _spoil(call, random.Random(f"spoil {plan_seed}"))
    # A spoilt call may still be valid, and then write one place twice.
    return dataclasses.replace(call, deterministic=draw.chance(0.1) or (invalid and not call.rounds))


def _similar(size: int, rng: random.Random) -> int:
    """A size with the same alignment, between the same powers of two."""
    steps = (size - 1 - (1 << max(size - 1, 1).bit_length()) // 2) // _ALIGNED
    lower = size - _ALIGNED * rng.randint(0, max(steps, 0))
    return lower if steps > 0 or size < 4 * _ALIGNED else size + _ALIGNED * rng.randint(0, size // 128)


def _shape(plan: random.Random, on_device: bool) -> Shape:
    sizes, limit = (DEVICE_SIZES, 150_000) if on_device and plan.random() < 0.25 else (SIZES, 2500)
    shape: list[int] = []
    for _ in range(plan.choices((0, 1, 2, 3, 4), (1, 6, 14, 10, 3))[0]):
        shape.append(plan.choice([size for size in sizes if size * math.prod(shape) <= limit]))
    if shape and plan.random() < 0.04:
        shape[0] = 0
    plan.shuffle(shape)
    return tuple(shape)


def _spoil(call: CheckCall, rng: random.Random) -> CheckCall:
    """Change one argument into something that PyTorch probably rejects."""
    # PyTorch prints a warning when it resizes an out= that is not empty.
    emptied = {name: call.kwargs[name].new_empty(0) for name in call.outs}
    arguments = (call.args, call.kwargs | emptied)
    values = [value for _, value in leaves(arguments)]
    victims = [n for n, value in enumerate(values) if isinstance(value, torch.Tensor | int | str)]
    victim = rng.choice(victims or [-1])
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
