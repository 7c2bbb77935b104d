"""Gather: read through an index along one axis."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from gems_core.problems import size_classes
from gems_core.problems.layout import Layout, Shape, needs_64_bits
from gems_core.symbolic import gcd, specialize


@dataclass(frozen=True)
class Gather:
    """For each coordinate ``c`` of `shape`: ``out[c] = source[c + index[c] * stride]``.

    Operands: ``out``, ``source``, ``index``. The source's strides are zero on the axes that the
    index replaces. Axes are ordered by the output's strides, largest first. An index outside
    ``[0, extent)`` must not be followed.
    """

    shape: Shape
    width: int
    """Bytes in an element: 1, 2, 4 or 8."""
    out: Layout
    source: Layout
    index: Layout
    index_dtype: torch.dtype
    extent: int
    """The source's size along the indexed axis."""
    stride: int
    """The source's stride along the indexed axis."""
    wrap_negative: bool = False
    """Add `extent` to a negative index first."""

    writes = ("out",)
    fills = ("out",)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def wide(self) -> bool:
        """Whether positions or offsets need 64 bits."""
        source = self.source.reach(self.shape) + (self.extent - 1) * self.stride
        others = (self.out.reach(self.shape), self.index.reach(self.shape))
        return needs_64_bits(self.elements, self.extent, source, *others)

    @property
    def size_class(self) -> str:
        """The words under which a tuning table keeps its settings."""
        length, width = self.shape[-1], self.width
        if not self.index.strides[-1]:
            return size_classes.named(
                self,
                "whole-rows" if self.source.strides[-1] == 1 else "strided",
                size_classes.rows(length * width),
                size_classes.aligned(length, width, self.out, self.source),
            )
        return size_classes.named(
            self,
            "along" if self.stride == 1 else "across",
            size_classes.rows(length * width),
            size_classes.aligned(length, width, self.out),
            size_classes.band(self.extent * width, "far", near=2**12, mid=2**16) + "-reach",
            size_classes.flag("shared-index", 0 in self.index.strides),
        )

    def in_words(self, max_width: int) -> Gather:
        """The same gather on the widest elements, up to `max_width` bytes, that the layout allows."""
        if self.index.strides[-1]:
            return self
        factor = gcd(
            max(max_width // self.width, 1),
            self.shape[-1],
            self.out.run_divisor(self.width),
            self.source.run_divisor(self.width, self.stride),
        )
        factor = specialize(factor)
        return replace(
            self,
            shape=(*self.shape[:-1], self.shape[-1] // factor),
            width=self.width * factor,
            out=self.out.coarsened(factor),
            source=self.source.coarsened(factor),
            stride=self.stride // factor,
        )
