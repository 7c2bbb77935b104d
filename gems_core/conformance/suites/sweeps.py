"""Dtypes for each operator, and layouts, forms and shapes for each problem.

Kernels see problems, so a problem's operators share its layouts out, and a new operator adds none.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from gems_core.backends.discovery import plugins
from gems_core.checking.judge import DEFAULT_TOLERANCE
from gems_core.conformance.checks import Call, Check, dtype_name
from gems_core.conformance.drawing import FORMS, draw_call, forms_of, reductions_of
from gems_core.operators.registry import built_in_names
from gems_core.samples.draw import LAYOUTS, Draw, Shape, generator

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128)
QUICK_DTYPES = (torch.bfloat16, torch.int64, torch.bool)

# Each shape with the axes to work along. The longer ones need several programs and leave a ragged tail.
SHAPES: dict[Shape, tuple[int, ...]] = {
    (): (0,),
    (1,): (0,),
    (3, 0, 2): (0, 1),
    (2, 3, 1, 2, 3, 2): (3,),
    (2309,): (0,),
    (3, 1031): (0, 1),
    (523, 5): (0, 1),
    (5, 16, 32): (1,),
}
QUICK_SHAPES = ((), (3, 0, 2), (2309,))
# Too slow to interpret, but a device needs them to fill its grid.
DEVICE_SHAPES: dict[Shape, tuple[int, ...]] = {
    (1_000_003,): (0,),
    (3, 200_003): (0, 1),
    (70_001, 6): (0, 1),
    (24, 130, 256): (0, 1, 2),
}
# How many of a problem's operators try each layout and shape.
TURNS = 3


def sweep_checks(op: str, on_device: bool) -> Iterator[Check]:
    peers = _peers(op)
    for column, form in enumerate(FORMS):
        able = [peer for peer in peers if form in forms_of(peer)]
        for row, layout in enumerate(LAYOUTS):
            # Widths take turns, because alignment and vector width depend on them.
            dtype = (torch.float32, torch.float16)[(row + column) % 2]
            shape: Shape = (3, 7, 16) if layout in ("contiguous", "offset", "broadcast") else (4, 7, 9)
            if _has_turn(op, able, row + column):
                quick = column == row % len(FORMS)
                yield _check(f"{op}/layout/{layout}-{form}", dtype, shape, form, quick, layout=layout)

    shapes = SHAPES | DEVICE_SHAPES if on_device else SHAPES
    for item, (shape, axis) in enumerate((sizes, axis) for sizes in shapes for axis in shapes[sizes]):
        if _has_turn(op, peers, item):
            name = f"{op}/shape/{'x'.join(map(str, shape)) or 'scalar'}-dim{axis}"
            yield _check(
                name, torch.float32, shape, None, shape in QUICK_SHAPES, layout="contiguous", axis=axis
            )
    for axis in (axis for axis in (0, 1) if _has_turn(op, peers, axis)):
        name = f"{op}/shape/41x72-dim{axis}-broadcast"
        yield _check(name, torch.bfloat16, (41, 72), None, False, layout="broadcast", axis=axis)

    reductions = reductions_of(op)
    for dtype in DTYPES:
        for reduction in reductions if len(reductions) > 1 else (None,):
            name = f"{op}/dtype/{dtype_name(dtype)}" + (f"-{reduction}" if reduction else "")
            yield _check(name, dtype, (9, 20), None, dtype in QUICK_DTYPES, reduction=reduction)

    yield Check(f"{op}/cache/same_shape_other_layouts", partial(_in_sequence, op), torch.float16)


def _peers(op: str) -> list[str]:
    """The operators of the same problem. A plugin's are apart, so that it changes no other check."""
    core = built_in_names()
    keys = {name: (name in core, drawn[0].problem) for name, drawn in plugins().drawn().items()}
    return [name for name, key in keys.items() if key == keys[op]]


def _has_turn(op: str, peers: list[str], item: int) -> bool:
    return op in peers and (peers.index(op) * TURNS + item) % len(peers) < TURNS


def _check(name: str, dtype: torch.dtype, shape: Shape, form: str | None, quick: bool, **fixed: Any) -> Check:
    op = name.partition("/")[0]
    return Check(
        name, lambda: draw_call(op, Draw.seeded(name, dtype, shape, **fixed), form), dtype, quick=quick
    )


def _in_sequence(op: str) -> Call:
    """Calls that a plan cache could confuse: one set of choices, with new values, alignment and strides."""
    calls = []
    for turn, layout in enumerate(("contiguous", "contiguous", "offset", "stepped")):
        draw = Draw.seeded(op, torch.float16, (6, 32), layout=layout)
        draw.data = generator(str(turn))
        calls.append(draw_call(op, draw))

    def in_sequence(*arguments: Any) -> list[torch.Tensor]:
        return [calls[0].function(*args, **kwargs) for args, kwargs in arguments]

    arguments, rounds = tuple((call.args, call.kwargs) for call in calls), calls[0].rounds
    return Call(
        in_sequence, arguments, rounds=rounds, tolerance=max(calls[0].tolerance, DEFAULT_TOLERANCE * rounds)
    )
