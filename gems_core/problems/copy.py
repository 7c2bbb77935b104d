"""Copy: write each output element from a source whose axes may broadcast, wrap or reverse."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from gems_core.problems import size_classes
from gems_core.problems.layout import MAX_ALIGNMENT, Layout, Shape, needs_64_bits
from gems_core.symbolic import gcd, specialize


@dataclass(frozen=True)
class Copy:
    """For each coordinate ``c`` of `shape`: ``out[c] = source[start + ((c + shifts) % shape)]``.

    Operands: ``out``, ``source``, and with a mask ``mask`` (one byte each) and perhaps ``fill``.
    Source strides may be zero or negative. Axes are ordered by the output's strides, largest first.
    """

    shape: Shape
    width: int
    """Bytes in an element: 1, 2, 4 or 8."""
    out: Layout
    source: Layout
    shifts: Shape
    start: int = 0
    """Offset of the source element at coordinate zero; not zero where an axis is reversed."""
    rotation: int = 0
    """Flat position ``p`` reads flat position ``(p + rotation) % elements``. Excludes shifts and a mask."""
    mask: Layout | None = None
    """Where it is true the output takes the fill value. With a mask, ``out`` may be ``source``."""
    fill: int | None = None
    """The fill value's bits as a signed integer; None when the one-element operand ``fill`` holds it."""

    writes = ("out",)
    fills = ("out",)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def wide(self) -> bool:
        """Whether positions or offsets need 64 bits."""
        layouts = (self.out, self.source, self.mask or self.out)
        return needs_64_bits(self.elements, *(layout.reach(self.shape) for layout in layouts))

    @property
    def size_class(self) -> str:
        """The words under which a tuning table keeps its settings."""
        *outer, last = self.source.strides
        along = (("along", 1), ("broadcast", 0), ("reversed", -1))
        return size_classes.named(
            self,
            next((word for word, stride in along if last == stride), "")
            or ("transposed" if 1 in outer else "strided"),
            size_classes.rows(self.shape[-1] * self.width),
            size_classes.aligned(self.shape[-1], self.width, self.out, *[self.source] * (last == 1)),
            size_classes.flag("turned", (self.shifts[-1] + self.rotation) * self.width % MAX_ALIGNMENT),
            size_classes.flag("repeated", 0 in outer),
            size_classes.flag("masked", self.mask),
        )

    def in_words(self, max_width: int) -> Copy:
        """The same copy on the widest elements, up to `max_width` bytes, that the layout allows."""
        if self.mask is not None:
            return self
        factor = gcd(
            max(max_width // self.width, 1),
            self.shape[-1],
            self.out.run_divisor(self.width),
            self.source.run_divisor(self.width, self.start, self.shifts[-1], self.rotation),
        )
        factor = specialize(factor)
        return replace(
            self,
            shape=(*self.shape[:-1], self.shape[-1] // factor),
            width=self.width * factor,
            out=self.out.coarsened(factor),
            source=self.source.coarsened(factor),
            shifts=(*self.shifts[:-1], self.shifts[-1] // factor),
            start=self.start // factor,
            rotation=self.rotation // factor,
        )
