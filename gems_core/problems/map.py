"""Map: compute each element of the outputs from the same element of the inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gems_core.expression.body import Body
from gems_core.problems import size_classes
from gems_core.problems.layout import MAX_ALIGNMENT, Shape, needs_64_bits
from gems_core.problems.leeway import Leeway
from gems_core.problems.view import Table, View


@dataclass(frozen=True)
class Map:
    """For each coordinate ``c`` of `shape`: ``outputs[c] = body(inputs[c], scalars, live)``.

    Promotion and casts are in the body. Axes are ordered by the first output's strides, largest first.
    An output may be the very memory of an input, so a program must read a tile before it writes it.
    """

    shape: Shape
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    scalars: tuple[int | float | Table, ...]
    """What a loop only passes on to the body. Their values never cause another compilation."""
    body: Body
    """A result may have a smaller shape than the tile, or none, and is then to be broadcast."""
    exact: bool = False
    """It uses nothing that chips round differently."""
    either_zero: bool = False
    """It takes a maximum or a minimum, which may be either of two zeros."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def views(self) -> tuple[View, ...]:
        """The outputs, then the inputs."""
        return self.outputs + self.inputs

    @property
    def width(self) -> int:
        """The bytes in the widest element that is loaded or stored."""
        return max(view.width for view in self.views)

    @property
    def wide(self) -> bool:
        """Whether positions or offsets need 64 bits."""
        return needs_64_bits(self.elements, *(view.reach(self.shape) for view in self.views))

    @property
    def bodies(self) -> tuple[Body, ...]:
        """As `Reduce.bodies`."""
        return (self.body,)

    @property
    def writes(self) -> tuple[str, ...]:
        """The names of the outputs."""
        return tuple(str(view.operand) for view in self.outputs)

    @property
    def allows_exact_alias(self) -> bool:
        """Whether each element is read only on the way to the same element of the outputs."""
        return not any(type(scalar) is Table for scalar in self.scalars)

    @property
    def leeway(self) -> Leeway:
        """For the judge of results. Planners have no use for it."""
        leeway = Leeway()
        leeway.rounds, leeway.either_zero = not self.exact, self.either_zero
        leeway.decays = any(value.op in ("exp", "fast_exp") for value in self.body.values)
        return leeway

    @property
    def size_class(self) -> str:
        """The words under which a tuning table keeps its settings."""
        memory = [view for view in self.views if view.width]
        last = [view.layout.strides[-1] for view in memory]
        return size_classes.named(
            self,
            f"{len(memory)}-operands",
            "along" if all(stride in (0, 1) for stride in last) else "strided",
            size_classes.rows(self.shape[-1] * self.width),
            size_classes.flag("aligned", self.shape[-1] * self.width % MAX_ALIGNMENT == 0),
        )
