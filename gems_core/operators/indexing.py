"""The checks, the measures of size and the building of a Gather, for the operators that take an index."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gems_core.operators.halves import MAX_WIDTH, split_elements
from gems_core.plugin import Operand, require, solve
from gems_core.plugin.lowering import INDEX_DTYPES
from gems_core.problems import Gather, Layout
from gems_core.problems.layout import Axis, Shape, axes_of, in_memory_order, merged, sizes, strides_of
from gems_core.symbolic import specialize


def single_index(indexed: Operand, indices: Sequence[Operand | None]) -> tuple[int, Operand]:
    """The one integer tensor among `indices`, and the axis that it applies to."""
    given = [(axis, picks) for axis, picks in enumerate(indices) if picks is not None]
    require(given, "there is no index tensor")
    require(len(indices) <= indexed.rank, "more indices than axes")
    require(given[0][1].dtype in INDEX_DTYPES, "the index is not int32 or int64")
    require(indexed.shape[given[0][0]] or 0 in given[0][1].shape, "the indexed axis is empty")
    return given[0]


def require_within(index: Operand, other: Operand, except_axis: int | None = None) -> None:
    require(index.rank == other.rank, "the index has another rank")
    fits = (axis == except_axis or size <= other.shape[axis] for axis, size in enumerate(index.shape))
    require(all(fits), "the index is larger than the tensor that it goes with")


def replaced(values: Shape, axis: int, new: Shape) -> Shape:
    return values[:axis] + new + values[axis + 1 :]


def size_of(parameter: str) -> Callable[[Mapping[str, Any]], int]:
    return lambda call: call[parameter].elements


def size_of_slices(call: Mapping[str, Any]) -> int:
    """The elements in the slices of ``self`` that ``index`` picks along ``dim``."""
    indexed, dim = call["self"], specialize(call["dim"])
    extent = indexed.shape[dim] if -indexed.rank <= dim < indexed.rank else 1
    return indexed.elements // (extent or 1) * call["index"].elements


def size_of_subscript(call: Mapping[str, Any]) -> int:
    """`size_of_slices` for the first tensor among ``indices``."""
    for dim, index in enumerate(call["indices"]):
        if index is not None:
            return size_of_slices({"self": call["self"], "dim": dim, "index": index})
    return 0


def gather_along(
    out: Operand,
    source: Operand,
    along: Axis,
    source_strides: Shape,
    index: Operand,
    index_strides: Shape,
    wrap_negative: bool = False,
) -> None:
    """`along` is the source's indexed axis, and both lists of strides span the axes of `out`."""
    extent, (stride,), width = along.size, along.strides, source.dtype.itemsize
    if not out.elements:
        return
    axes = axes_of(out.shape, out.strides, source_strides, index_strides)
    if width > MAX_WIDTH:
        axes, width, stride = split_elements(axes, (1, 1, 0)), width // 2, stride * 2
    axes = merged(in_memory_order(axes), 3)
    problem = Gather(
        shape=sizes(axes),
        width=width,
        out=Layout(strides_of(axes, 0), out.alignment),
        source=Layout(strides_of(axes, 1), source.alignment),
        index=Layout(strides_of(axes, 2), index.alignment),
        index_dtype=index.dtype,
        extent=extent,
        stride=stride if extent > 1 else 0,
        wrap_negative=wrap_negative,
    )
    solve(problem, out=out, source=source, index=index)
