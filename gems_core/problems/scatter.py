"""Scatter: combine values into an output through an index along one axis."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch

from gems_core.expression import opmath
from gems_core.problems import size_classes
from gems_core.problems.layout import Layout, Shape, needs_64_bits
from gems_core.problems.leeway import Leeway
from gems_core.problems.scatter_leeway import ScatterLeeway

Reduction = Literal["assign", "sum", "prod", "mean", "amax", "amin"]


@dataclass(frozen=True)
class Scatter:
    """For each coordinate ``c`` of `shape`, combine ``source[c]`` into ``out[c + index[c] * stride]``.

    Operands: ``out`` (updated in place), ``source``, ``index``, and if `scaled` the one-element
    ``alpha``. The axes are `groups`, each with an index of its own, then the `count` updates of a
    group (the output's stride is zero there), then `columns`, which share the index. An index
    outside ``[0, extent)`` must not be followed.

    NaN wins ``amax`` and ``amin``. An integer ``mean`` floors, after its sum and count have
    wrapped to `dtype`. Elements that no update reaches keep their value.
    """

    groups: Shape
    count: int
    columns: Shape
    dtype: torch.dtype
    """A real number type; for ``assign``, a signed integer of the element's width."""
    reduce: Reduction
    out: Layout
    source: Layout
    index: Layout
    index_dtype: torch.dtype
    extent: int
    """The output's size along the indexed axis."""
    stride: int
    """The output's stride along the indexed axis."""
    include_self: bool = True
    """An element's own value takes part, where an update reaches it."""
    scaled: bool = False
    """Multiply each value by ``alpha``, which has the `accumulator` dtype. Only with ``sum``."""
    wrap_negative: bool = False
    """Add `extent` to a negative index first."""
    unique: bool = False
    """No index repeats within a group."""
    deterministic: bool = False
    """The result must repeat bit for bit, and the last of several ``assign`` updates must win."""
    zeroed: bool = False
    """The output holds only zeros, so a kernel may as well write one where no update reaches."""

    writes = ("out",)

    @property
    def shape(self) -> Shape:
        return (*self.groups, self.count, *self.columns)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.dtype.itemsize

    @property
    def accumulator(self) -> torch.dtype:
        """The dtype that values are combined in: 32 bits at least."""
        return opmath(self.dtype)

    @property
    def updates(self) -> int:
        """The number of distinct index entries: `count` for each group."""
        return math.prod(self.groups) * self.count

    @property
    def targets(self) -> int:
        """The number of output rows that an index could name: `extent` for each group."""
        return math.prod(self.groups) * self.extent

    @property
    def row_length(self) -> int:
        """The number of elements that share one index entry."""
        return math.prod(self.columns)

    @property
    def order_shows(self) -> bool:
        """Whether another order of the updates could give another result."""
        if self.reduce == "assign":
            return not self.unique and self.split(self.source)[1] != 0
        return not self.unique and self.dtype.is_floating_point and self.reduce not in ("amax", "amin")

    @property
    def leeway(self) -> Leeway:
        """For the judge of results. Planners have no use for it."""
        return ScatterLeeway(self)

    def split(self, layout: Layout) -> tuple[Shape, int, Shape]:
        """An operand's strides over the groups, the updates and the columns."""
        axis = len(self.groups)
        return layout.strides[:axis], layout.strides[axis], layout.strides[axis + 1 :]

    @property
    def wide(self) -> bool:
        """Whether positions or offsets need 64 bits."""
        out = self.out.reach(self.shape) + (self.extent - 1) * self.stride
        others = (self.source.reach(self.shape), self.index.reach(self.shape))
        return needs_64_bits(self.elements, self.targets * self.row_length, out, *others)

    @property
    def bits_depend_on_plan(self) -> bool:
        """Whether the result must repeat, and another plan could round it otherwise."""
        return self.deterministic and self.order_shows and self.reduce != "assign"

    @property
    def size_class(self) -> str:
        """The words under which a tuning table keeps its settings."""
        return size_classes.named(
            self,
            "float" if self.dtype.is_floating_point else "integer",
            {"amax": "extreme", "amin": "extreme"}.get(self.reduce, self.reduce),
            "whole-rows" if self.out.strides[-1] == 1 else "along" if self.stride == 1 else "across",
            size_classes.rows(self.row_length * self.width),
            size_classes.aligned(self.columns[-1], self.width, self.out, self.source),
            size_classes.band(self.count / self.extent, "crowded", sparse=0.25, even=4, busy=64),
            size_classes.band(self.extent, "many", few=2**10, some=2**16) + "-targets",
            size_classes.flag("fresh", not self.include_self),
            size_classes.flag("unique", self.unique),
            size_classes.flag("ordered", self.deterministic),
        )
