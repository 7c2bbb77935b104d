"""Sorting problems into the classes that key a tuning table: coarse in size, exact in kind of layout.

Stored tables hold these words, so a change to their meaning needs a new version of the table's format.
"""

from __future__ import annotations

from collections.abc import Hashable

from gems_core.problems import Copy, Gather, Layout, Scatter, Truth
from gems_core.problems.layout import MAX_ALIGNMENT


def size_class(problem: Hashable) -> str | None:
    """Such as ``copy 2B large along long-rows aligned``; None for a problem that a plugin defines."""
    if isinstance(problem, Copy):
        words = _copy(problem)
    elif isinstance(problem, Gather):
        words = _gather(problem)
    elif isinstance(problem, Truth):
        words = _truth(problem)
    elif isinstance(problem, Scatter):
        words = _scatter(problem)
    else:
        return None
    size = _band(problem.elements * problem.width, "large", small=2**20, medium=2**24)
    return " ".join(filter(None, [type(problem).__name__.lower(), f"{problem.width}B", size, *words]))


def _band(amount: float, otherwise: str, **limits: float) -> str:
    return next((name for name, limit in limits.items() if amount < limit), otherwise)


def _flag(word: str, condition: object) -> str:
    return word if condition else ""


def _rows(row_bytes: int) -> str:
    return _band(row_bytes, "long", narrow=64, short=1024) + "-rows"


def _aligned(length: int, width: int, *layouts: Layout) -> str:
    """Whether rows of `length` elements are made of whole vectors."""
    vector = MAX_ALIGNMENT // width
    return _flag("aligned", length % vector == 0 and all(x.run_divisor(width) == vector for x in layouts))


def _copy(problem: Copy) -> list[str]:
    *outer, last = problem.source.strides
    return [
        {1: "along", 0: "broadcast", -1: "reversed"}.get(last, "transposed" if 1 in outer else "strided"),
        _rows(problem.shape[-1] * problem.width),
        _aligned(problem.shape[-1], problem.width, problem.out, *[problem.source] * (last == 1)),
        _flag("turned", (problem.shifts[-1] + problem.rotation) * problem.width % MAX_ALIGNMENT),
        _flag("repeated", 0 in outer),
        _flag("masked", problem.mask),
    ]


def _gather(problem: Gather) -> list[str]:
    length, width = problem.shape[-1], problem.width
    if not problem.index.strides[-1]:
        return [
            "whole-rows" if problem.source.strides[-1] == 1 else "strided",
            _rows(length * width),
            _aligned(length, width, problem.out, problem.source),
        ]
    return [
        "along" if problem.stride == 1 else "across",
        _rows(length * width),
        _aligned(length, width, problem.out),
        _band(problem.extent * width, "far", near=2**12, mid=2**16) + "-reach",
        _flag("shared-index", 0 in problem.index.strides),
    ]


def _truth(problem: Truth) -> list[str]:
    along = problem.reduced_strides[-1] == 1
    run = problem.reduced[-1] if along else problem.kept[-1]
    return [
        "along" if along else "across" if problem.kept_strides[-1] == 1 else "strided",
        _rows(run * problem.width),
        _band(problem.length, "deep", shallow=64, middling=2**16),
        _flag("aligned", (run * problem.width | problem.source.alignment) % MAX_ALIGNMENT == 0),
    ]


def _scatter(problem: Scatter) -> list[str]:
    whole_rows = problem.out.strides[-1] == 1
    return [
        "float" if problem.dtype.is_floating_point else "integer",
        {"amax": "extreme", "amin": "extreme"}.get(problem.reduce, problem.reduce),
        "whole-rows" if whole_rows else "along" if problem.stride == 1 else "across",
        _rows(problem.row_length * problem.width),
        _aligned(problem.columns[-1], problem.width, problem.out, problem.source),
        _band(problem.count / problem.extent, "crowded", sparse=0.25, even=4, busy=64),
        _band(problem.extent, "many", few=2**10, some=2**16) + "-targets",
        _flag("fresh", not problem.include_self),
        _flag("unique", problem.unique),
        _flag("ordered", problem.deterministic),
    ]
