"""The operands and the bodies of a Map or a Reduce, as its kernels take them.

The compiler rewrites whatever is a bfloat16, so a kernel holds one as an int16 from load to store.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from gems_core.plugin import (
    Body,
    Map,
    Pointer,
    Reduce,
    Scratch,
    Steps,
    Strided,
    View,
    body_scalars,
    is_contiguous,
    strided,
)
from gems_kunlunxin.tiling import Shape, form, output_form

_AS_INT16 = (("bitcast.int16.bfloat16", "{0}"),)
_NO_FOLDS = tuple((f"fold_{name}", "{0}") for name in ("sum", "prod", "max", "min"))


@functools.lru_cache(maxsize=4096)
def body(original: Body, spellings: tuple[tuple[str, str], ...] = ()) -> Body:
    return Body(original.parameters, original.results, original.spellings + _AS_INT16 + spellings)


def steps(problem: Reduce, axis: int | None) -> Steps:
    """With no `axis`, for tiles in which each lane has a total of its own."""
    return Steps(*(body(step, _NO_FOLDS if axis is None else ()) for step in problem.steps(axis or 0)))


def _bfloat16_as_int16(value: Any) -> Any:
    is_bfloat = isinstance(value, Pointer | Scratch) and value.dtype == torch.bfloat16
    return replace(value, dtype=torch.int16) if is_bfloat else value


def arguments(views: Iterable[View], arrange: Callable[[Shape], Shape] = tuple) -> tuple[Strided, ...]:
    return tuple(Strided(x.kind, _bfloat16_as_int16(x.base), arrange(x.strides)) for x in map(strided, views))


def scalars(problem: Map | Reduce) -> tuple[Any, ...]:
    return tuple(map(_bfloat16_as_int16, body_scalars(problem)))


def forms(views: Iterable[View], axis: int = -1) -> tuple[str, ...]:
    """Of inputs along `axis`. A coordinate is computed, and costs no more than a run."""
    return tuple(form(x.layout.strides[axis]) if x.width else "run" for x in views)


def output_forms(views: Iterable[View]) -> tuple[str, ...]:
    return tuple(output_form(x.layout.strides[-1]) for x in views)


def table_forms(problem: Map | Reduce) -> tuple[str, ...]:
    """Of what the body reads for itself, with an address for each lane."""
    return tuple("stepped" for x in body_scalars(problem) if isinstance(x, Pointer))


def dense(views: Iterable[View], shape: Shape) -> tuple[bool, ...]:
    return tuple(is_contiguous(shape, x.layout.strides) for x in views)
