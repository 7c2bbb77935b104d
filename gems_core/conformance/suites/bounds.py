"""An index out of range is reported as stock PyTorch reports it, and touches nothing outside a tensor."""

from collections.abc import Iterator
from functools import partial

import torch

from gems_core.conformance.checks import Call, Check, leaves
from gems_core.conformance.recipes import RECIPES, draw_call
from gems_core.samples.draw import Draw

SHAPE = (6, 40)
INDEXED = tuple(op for op in RECIPES if op.startswith(("gather", "index", "scatter")))


def bounds_checks(op: str) -> Iterator[Check]:
    if op not in INDEXED:
        return
    for detail, axis, value in (("past_the_end", 0, SHAPE[0]), ("far_below_zero", 1, -(2**30))):
        name = f"{op}/bounds/{detail}"
        build = partial(_build, name, axis, value)
        yield Check(name, build, torch.float32, quick=axis == 0, out_of_range=True)


def _build(name: str, axis: int, value: int) -> Call:
    draw = Draw.seeded(name, torch.float32, SHAPE, layout="contiguous", axis=axis)
    call = draw_call(name.partition("/")[0], draw)
    index = next(x for _, x in leaves(call.args) if isinstance(x, torch.Tensor) and not x.is_floating_point())
    index.view(-1)[-1] = value
    return call
