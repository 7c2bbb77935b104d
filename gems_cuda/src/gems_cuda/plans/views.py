"""The operands and axes of a problem that has views, as the kernels take them."""

from __future__ import annotations

from typing import Any, NamedTuple

from gems_core.plugin import Hardware, Map, Reduce, Scan, View, body_options, gcd, strided
from gems_cuda.plans import tiling
from gems_cuda.plans.tiling import VECTOR_BYTES, Shape


class Accessed(NamedTuple):
    """A `Strided`, and what a kernel may assume of its offsets."""

    kind: str
    base: Any
    strides: Shape
    access: str | tuple[str, str]


class Axes(NamedTuple):
    """Sizes, with the constants that divide by them."""

    shape: Shape
    magics: Shape
    shifts: Shape


def axes(shape: Shape) -> Axes:
    return Axes(shape, *tiling.divisors(shape))


def accessed(view: View, access: str | tuple[str, str], strides: Shape | None = None) -> Accessed:
    kind, base, own = strided(view)
    # A coordinate's start is part of its alignment.
    kind = "aligned coordinate" if kind == "coordinate" and access in ("run", "dense") else kind
    return Accessed(kind, base, own if strides is None else strides, access)


def starts_aligned(view: View, vector: int) -> bool:
    if view.width:
        return view.layout.alignment >= min(view.width * vector, VECTOR_BYTES)
    return gcd(vector, view.start) == vector


def runs_along(view: View, axis: int, vector: int) -> bool:
    """Whether each `vector` neighbours on `axis` are an aligned run, if the axis is a multiple of that."""
    strides = list(view.layout.strides)
    return strides.pop(axis) == 1 and starts_aligned(view, vector) and gcd(vector, *strides) == vector


def options(problem: Map | Reduce | Scan, hardware: Hardware, warps: int) -> dict[str, Any]:
    return tiling.options(warps) | body_options(problem, hardware)
