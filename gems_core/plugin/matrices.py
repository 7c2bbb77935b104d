"""What the core's kernels for Matmul and Attention take: a chip's tiles, and operands as matrices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gems_core.plugin.hardware import Hardware
from gems_core.plugin.plans import Launch, Pointer, Scratch
from gems_core.plugin.sizing import ceil_div
from gems_core.problems import Layout, View
from gems_core.problems.layout import MAX_ALIGNMENT, Shape, contiguous_strides, needs_64_bits
from gems_core.symbolic import gcd


@dataclass(frozen=True)
class Tiling:
    """How one launch divides a Matmul or an Attention. Sides are powers of two, from 16 under ``tl.dot``."""

    rows: int
    """Of a product, or queries."""
    columns: int
    """Of a product, or keys."""
    depth: int = 1
    """The terms that a product takes at a time. Without ``tl.dot``, more than 1 needs tiles of three axes.

    Attention ignores it.
    """
    parts: int = 1
    """Up to so many programs share one sum over the depth or the keys. A later launch joins them."""
    programs: int | None = None
    """If given, so many programs loop over the tiles. Otherwise each tile has one, if the chip allows."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Launch options, such as ``num_warps``."""


class Matrix(NamedTuple):
    """A `View` as the argument of `kernels.tiles`. Its strings are compiled in."""

    base: Pointer | Scratch
    strides: Shape
    """Of two axes that pick a matrix, then of its rows and its columns."""
    run: str
    """The axis whose stride is 1: ``columns``, ``rows`` or ``none``. A ``clamped`` one trusts no mask."""
    vectors: str
    """``whole`` if each run is made of aligned vectors."""
    offsets: str
    """``wide`` if those within one matrix need 64 bits."""


def running_axis(view: View, rows: int, columns: int) -> int | None:
    """The axis, -1 or -2, along which the elements of each of `view`'s matrices are neighbours."""
    *_, row, column = view.layout.strides
    if row == 1 and (column != 1 or columns == 1):
        return -2
    return -1 if column == 1 else None


def has_whole_vectors(view: View, rows: int, columns: int) -> bool:
    """Whether `view`'s matrices can move in aligned vectors of 16 bytes, which most chips need for speed."""
    axis, vector = running_axis(view, rows, columns), MAX_ALIGNMENT // view.width
    if axis is None or view.layout.alignment < MAX_ALIGNMENT:
        return False
    others = list(view.layout.strides)
    del others[axis]
    # A plan's own copy has zeros up to the end of its last vector.
    length = 0 if isinstance(view.operand, Scratch) else (rows, columns)[axis]
    return gcd(vector, length, *others) == vector


def matrix(view: View, rows: int, columns: int, hardware: Hardware, ragged: int | None = None) -> Matrix:
    """`view` has three or four axes. Along the `ragged` one, a tile may begin and end anywhere."""
    operand, strides = view.operand, view.layout.strides
    base = operand if isinstance(operand, Scratch) else Pointer(str(operand), view.dtype, view.start)
    strides = (strides[0], 0, *strides[1:]) if len(strides) == 3 else strides
    offsets = "wide" if needs_64_bits(Layout(strides[2:]).reach((rows, columns))) else "narrow"
    if not hardware.masked_load_fills_other:
        return Matrix(base, strides, "clamped", "broken", offsets)
    axis = running_axis(view, rows, columns)
    is_whole = axis != ragged and has_whole_vectors(view, rows, columns)
    run = "none" if axis is None else ("rows", "columns")[axis]
    return Matrix(base, strides, run, "whole" if is_whole else "broken", offsets)


def scratch_view(name: str, dtype: torch.dtype, shape: Shape) -> View:
    """Contiguous scratch, but for rows that are padded to whole vectors."""
    vector = MAX_ALIGNMENT // dtype.itemsize
    strides = contiguous_strides((*shape[:-1], ceil_div(shape[-1], vector) * vector))
    return View(Scratch(name, dtype, shape[0] * strides[0]), dtype, Layout(strides))


def product_method(dtype: torch.dtype, hardware: Hardware, tf32: bool = False) -> str:
    """As `kernels.tiles.product` takes it."""
    if dtype not in hardware.dot_dtypes:
        return "plain"
    return "tf32" if tf32 and hardware.dot_tf32 else "ieee"


def over_tasks(kernel: Any, tasks: int, args: dict[str, Any], tiling: Tiling, hardware: Hardware) -> Launch:
    """A launch of a kernel that takes ``tasks`` and ``LOOPS``. Without a loop it needs fewer registers."""
    most = tiling.programs or hardware.max_programs
    loops = tiling.programs is not None or tasks > most
    grid = (min(tasks, most) if loops else tasks,)
    return Launch(kernel, grid, {**args, "tasks": tasks, "LOOPS": loops}, tiling.options)
