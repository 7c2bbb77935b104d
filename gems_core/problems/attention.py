"""Attention and its gradients, for kernels that never store the scores."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gems_core.expression.body import Body
from gems_core.problems import size_classes
from gems_core.problems.leeway import Leeway, ProductLeeway
from gems_core.problems.view import View


@dataclass(frozen=True)
class Dropout:
    """Which of the softmax's weights count, whatever the tiles.

    A weight's counter is ``(column & ~8, row & ~8, head, batch)``. Of that counter's four words it takes the
    one numbered ``(row & 8) // 4 + (column & 8) // 8``.
    """

    seed: View
    """The two adjacent int32 words of the key."""
    philox: Body
    """Gives the four int32 words of a counter and a key, in the chip's primitives."""
    threshold: int
    """A weight whose word is less becomes zero."""
    gain: float
    """What any other is multiplied by."""


@dataclass(frozen=True)
class Attention:
    """For each batch and head: ``out = softmax(scale * query @ key.T + bias) @ value``.

    Every view has four axes: the batch, the head, and a matrix. A query whose scores are all -inf gets zeros.
    """

    batch: int
    heads: int
    group: int
    """So many neighbouring heads share one head of `key` and `value`."""
    queries: int
    keys: int
    depth: int
    """Of a query and of a key."""
    value_depth: int
    query: View
    key: View
    value: View
    bias: View | None
    out: View
    logsumexp: View | None
    """One column, with the natural logarithm of each query's sum of exponentials; 0 if that sum is zero."""
    scale: float
    lookahead: int
    """Query ``i`` sees the keys up to ``i + lookahead``. It is never negative."""
    dropout: Dropout | None = None
    """It leaves `logsumexp` as it is. A planner must apply it, or decline."""

    bits_depend_on_plan = True

    @property
    def elements(self) -> int:
        """The number of scores."""
        return self.batch * self.heads * self.queries * self.keys

    @property
    def dtype(self) -> torch.dtype:
        """Of every view, but that `logsumexp` and `bias` may be wider."""
        return self.query.dtype

    @property
    def width(self) -> int:
        """The bytes in an element of `query`."""
        return self.dtype.itemsize

    @property
    def writes(self) -> tuple[str, ...]:
        """The names of the outputs."""
        return tuple(str(view.operand) for view in (self.out, self.logsumexp) if view)

    @property
    def leeway(self) -> Leeway:
        """For the judge of results. Planners have no use for it."""
        return ProductLeeway()

    @property
    def size_class(self) -> str:
        """The words under which a tuning table keeps its settings."""
        return size_classes.named(
            self,
            size_classes.band(max(self.depth, self.value_depth), "huge", small=65, large=129) + "-heads",
            size_classes.flag("decoding", self.queries <= 16),
            size_classes.flag("biased", self.bias),
            size_classes.flag("dropout", self.dropout),
        )


@dataclass(frozen=True)
class AttentionBackward:
    """The gradients of `forward`, whose `out` and `logsumexp` are inputs here. They must repeat bit for bit.

    Stock's forward may have left an infinite `logsumexp` for a query that sees no key.
    """

    forward: Attention
    grad_out: View
    grad_query: View
    grad_key: View
    grad_value: View
    grad_bias: View | None
    """It has an element for each score."""

    bits_depend_on_plan = True

    @property
    def writes(self) -> tuple[str, ...]:
        """The names of the outputs."""
        views = (self.grad_query, self.grad_key, self.grad_value, self.grad_bias)
        return tuple(str(view.operand) for view in views if view)

    @property
    def leeway(self) -> Leeway:
        """For the judge of results. Planners have no use for it."""
        return self.forward.leeway

    @property
    def size_class(self) -> str:
        """The words under which a tuning table keeps its settings."""
        return f"{self.forward.size_class} backward"
