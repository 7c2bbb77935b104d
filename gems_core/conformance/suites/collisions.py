"""Many updates to few places: none may be lost, and under the deterministic flag their order is fixed."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from gems_core.conformance.checks import Call, Check, dtype_name
from gems_core.conformance.recipes import RECIPES, function_of
from gems_core.samples.draw import Draw

TARGETS, COLUMNS = 3, 4
# The reduction that a kernel would build on each atomic.
REDUCTION_OF = {"add": "sum", "max": "amax", "min": "amin", "cas": "prod"}
USUAL_DTYPES = (torch.float32, torch.bfloat16, torch.int32)


def collision_checks(atomics: Iterable[tuple[str, torch.dtype]], on_device: bool) -> Iterator[Check]:
    rows = 20_000 if on_device else 600
    declared = {(REDUCTION_OF[atomic], dtype) for atomic, dtype in atomics}
    for op in (
        "index_add",
        "index_reduce",
        "index_put",
        "index_copy",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    ):
        for reduction in RECIPES[op].reductions:
            dtypes = set(USUAL_DTYPES)
            if op == "scatter_reduce":
                dtypes |= {dtype for how, dtype in declared if how == reduction and dtype.is_signed}
            for dtype in sorted(dtypes, key=str) if reduction != "assign" else ():
                name = f"{op}/contention/{dtype_name(dtype)}-{reduction}"
                quick = dtype == torch.float32 and op in ("index_add", "scatter_reduce")
                yield Check(
                    name, partial(_colliding, name, dtype, reduction, rows, False), dtype, quick=quick
                )
            if reduction in ("assign", "sum", "mean"):
                name = f"{op}/deterministic/{reduction}"
                build = partial(_colliding, name, torch.float32, reduction, rows // 4, True)
                yield Check(name, build, torch.float32, quick=op in ("index_add", "scatter"), runs=3)


def _colliding(name: str, dtype: torch.dtype, reduction: str, rows: int, deterministic: bool) -> Call:
    op, draw = name.partition("/")[0], Draw.seeded(name, dtype, (rows, COLUMNS))
    if deterministic:
        # These do round, so another order of additions gives other bits.
        source = torch.rand(draw.shape, generator=draw.data)
    elif reduction in ("sum", "mean"):
        # All positive, so that lost updates cannot cancel.
        source = draw.integers(1, 4, draw.shape)
    elif reduction == "prod":
        source = draw.integers(0, 2, draw.shape) * 2 - 1
        source[:: rows // 6] *= 2
    else:
        source = draw.integers(-120, 121, draw.shape) * draw.mask(draw.shape, 60 / rows)
    target, source = torch.ones(TARGETS, COLUMNS, dtype=dtype), source.to(dtype)
    index = draw.positions(draw.shape if op.startswith("scatter") else (rows,), TARGETS)

    args: tuple[object, ...] = (target, 0, index, source)
    kwargs = {}
    if op == "index_put":
        args = (target, [index], source, reduction == "sum")
    elif op.endswith("_reduce"):
        args = (*args, reduction)
    elif op == "scatter" and reduction != "assign":
        kwargs = {"reduce": "add" if reduction == "sum" else "multiply"}
    return Call(function_of(op), args, kwargs, reduction != "assign", deterministic)
