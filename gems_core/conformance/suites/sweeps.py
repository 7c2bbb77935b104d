"""Dtypes for each operator, and layouts, forms and shapes for each problem.

Kernels see problems, so a problem's operators share its layouts out, and a new operator adds none.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from gems_core.backends.discovery import plugins
from gems_core.checking.judge import DEFAULT_TOLERANCE
from gems_core.conformance.checks import Check, CheckCall, dtype_name
from gems_core.conformance.drawing import FORMS, draw_call, forms_of, is_indexing, reductions_of, usual_dtype
from gems_core.plugin.operators import INDEXING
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
    peers, usual, narrow = _peers(op), usual_dtype(op), usual_dtype(op, torch.float16)
    for column, form in enumerate(FORMS):
        able = [peer for peer in peers if form in forms_of(peer)]
        for row, layout in enumerate(LAYOUTS):
            # Widths take turns, because alignment and vector width depend on them.
            dtype = (usual, narrow)[(row + column) % 2]
            shape: Shape = (3, 7, 16) if layout in ("contiguous", "offset", "broadcast") else (4, 7, 9)
            if _has_turn(op, able, row + column * (1 if is_indexing(op) else len(LAYOUTS))):
                quick = column == row % len(FORMS)
                yield _check(f"{op}/layout/{layout}-{form}", dtype, shape, form, quick, layout=layout)

    shapes = SHAPES | DEVICE_SHAPES if on_device else SHAPES
    for item, (shape, axis) in enumerate((sizes, axis) for sizes in shapes for axis in shapes[sizes]):
        if _has_turn(op, peers, item):
            name = f"{op}/shape/{'x'.join(map(str, shape)) or 'scalar'}-dim{axis}"
            yield _check(name, usual, shape, None, shape in QUICK_SHAPES, layout="contiguous", axis=axis)
    for axis in (axis for axis in (0, 1) if _has_turn(op, peers, axis)):
        name = f"{op}/shape/41x72-dim{axis}-broadcast"
        yield _check(
            name, usual_dtype(op, torch.bfloat16), (41, 72), None, False, layout="broadcast", axis=axis
        )

    reductions = reductions_of(op)
    for dtype in DTYPES:
        for reduction in reductions if len(reductions) > 1 else (None,):
            yield dtype_check(op, dtype, reduction)
    if not is_indexing(op):
        # Each has a lowering of its own, and few of so many get a turn at the layouts.
        for form in forms_of(op)[1:]:
            yield _check(f"{op}/form/{form}", usual, (9, 20), form, False, layout="contiguous")
    if is_indexing(op) or _has_turn(op, peers, 0):
        yield Check(f"{op}/cache/same_shape_other_layouts", partial(_in_sequence, op, narrow), narrow)


def dtype_check(op: str, dtype: torch.dtype, reduction: str | None = None) -> Check:
    name = f"{op}/dtype/{dtype_name(dtype)}" + (f"-{reduction}" if reduction else "")
    quick = dtype in (QUICK_DTYPES if is_indexing(op) else (usual_dtype(op), torch.bfloat16))
    return _check(name, dtype, (9, 20), None, quick, reduction=reduction)


def _peers(op: str) -> list[str]:
    """The operators of the same problem, in the order of their turns, with the families mixed.

    A plugin's are apart, so that it changes no other check.
    """
    installed = plugins()
    keys = {name: (name in installed.built_in, drawn[0].problem) for name, drawn in installed.drawn().items()}
    families: dict[str, list[str]] = {}
    for name in (name for name, key in keys.items() if key == keys[op]):
        families.setdefault(installed.family_of(name), []).append(name)
    if is_indexing(op):
        return families[INDEXING]
    families.pop(INDEXING, None)
    return [name for turn in itertools.zip_longest(*families.values()) for name in turn if name]


def _has_turn(op: str, peers: list[str], item: int) -> bool:
    """Whether `op` is among the `TURNS` of its `peers` that try the layout or shape numbered `item`."""
    if op not in peers:
        return False
    if is_indexing(op):
        return (peers.index(op) * TURNS + item) % len(peers) < TURNS
    return (peers.index(op) - item * TURNS) % len(peers) < TURNS


def _check(name: str, dtype: torch.dtype, shape: Shape, form: str | None, quick: bool, **fixed: Any) -> Check:
    op = name.partition("/")[0]
    return Check(
        name, lambda: draw_call(op, Draw.seeded(name, dtype, shape, **fixed), form), dtype, quick=quick
    )


def _in_sequence(op: str, dtype: torch.dtype) -> CheckCall:
    """Calls that a plan cache could confuse: one set of choices, with new values, alignment and strides."""
    calls = []
    for turn, layout in enumerate(("contiguous", "contiguous", "offset", "stepped")):
        draw = Draw.seeded(op, dtype, (6, 32), layout=layout)
        draw.data = generator(str(turn))
        calls.append(draw_call(op, draw))

    def each_with(function: Callable[..., Any]) -> Callable[..., Any]:
        def in_sequence(*arguments: Any) -> list[Any]:
            return [function(*args, **kwargs) for args, kwargs in arguments]

        return in_sequence

    first = calls[0]
    return CheckCall(
        each_with(first.function),
        tuple((call.args, call.kwargs) for call in calls),
        rounds=first.rounds,
        reference=first.reference and each_with(first.reference),
        tolerance=max(first.tolerance, DEFAULT_TOLERANCE * first.rounds),
        seeded=first.seeded,
    )
