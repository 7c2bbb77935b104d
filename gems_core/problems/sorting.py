"""Sorting: each row in order, or only the first few of that order."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gems_core import expression as ex
from gems_core.expression.body import Body
from gems_core.expression.nodes import mantissa_bits, parameter
from gems_core.problems import size_classes
from gems_core.problems.layout import Shape, needs_64_bits
from gems_core.problems.leeway import Leeway
from gems_core.problems.view import View
from gems_core.symbolic.instructions import WORDS


@dataclass(frozen=True)
class Sorting:
    """For each coordinate of `kept`, a row: the positions of its `count` least keys, and their elements.

    Layouts have a stride for each of `kept`, and then one along the row. Elements move as bits, so their
    views may have the signed integer of their width. The stable order is always a right answer.
    """

    kept: Shape
    """Ordered by the source's strides, largest first."""
    length: int
    count: int
    dtype: torch.dtype
    """What the bits mean."""
    source: View
    values: View
    indices: View
    """int64."""
    descending: bool = False
    stable: bool = True
    """Equal keys must keep their order. Otherwise stock PyTorch has an order of its own for them, and a plan
    that gives another must call itself ``slower``."""
    selects: bool = False
    """It is a ``topk``, even if it keeps the whole row."""
    ordered: bool = True
    """If false, the `count` elements may come in any order."""
    nan_by_bits: bool = False
    """Results are ordered as a radix sort leaves them, where a negative NaN is the least of all values."""

    deterministic = True

    def key(self, selecting: bool = False) -> Body:
        """``key(bits)`` is an int32 or an int64 that fits in the element's width, and rises with the order.

        NaN is the largest value, and both zeros are equal. When `selecting`, -0.0 is below 0.0.
        """
        return _key(
            self.source.dtype, self.dtype, self.descending, selecting, self.nan_by_bits and not selecting
        )

    @property
    def rows(self) -> int:
        """The number of rows."""
        return math.prod(self.kept)

    @property
    def elements(self) -> int:
        return self.rows * self.length

    @property
    def width(self) -> int:
        """The bytes in an element."""
        return self.dtype.itemsize

    @property
    def wide(self) -> bool:
        """Whether positions or offsets need 64 bits."""
        results = (view.reach((*self.kept, self.count)) for view in (self.values, self.indices))
        return needs_64_bits(self.elements, self.source.reach((*self.kept, self.length)), *results)

    @property
    def bodies(self) -> tuple[Body, ...]:
        """As `Reduce.bodies`."""
        return (self.key(),)

    @property
    def writes(self) -> tuple[str, ...]:
        """The names of the outputs."""
        return str(self.values.operand), str(self.indices.operand)

    @property
    def leeway(self) -> Leeway:
        """For the judge of results. Planners have no use for it."""
        return Leeway() if self.stable else _TiesLeeway(self)

    @property
    def size_class(self) -> str:
        """The words under which a tuning table keeps its settings."""
        return size_classes.named(
            self,
            "along" if self.source.layout.strides[-1] == 1 else "across",
            size_classes.band(self.length, "deep", shallow=129, middling=4097),
            size_classes.flag("selecting", self.selects),
        )


@functools.cache
def _key(
    stored: torch.dtype, dtype: torch.dtype, descending: bool, signed_zeros: bool, nan_by_bits: bool
) -> Body:
    bits, word = parameter("bits", stored), WORDS[dtype.itemsize]
    key, largest = ex.widen(ex.bitcast(bits, word)), torch.iinfo(word).max
    if dtype == torch.uint8:
        key = (key & 0xFF) - 0x80
    elif dtype.is_floating_point:
        size, infinity = key & largest, largest >> mantissa_bits(dtype) << mantissa_bits(dtype)
        key = ex.where(key < 0, ~size if signed_zeros else -size, size)
        key = key if nan_by_bits else ex.where(size > infinity, infinity + 1, key)
    return Body([bits], [~key if descending else key])


class _TiesLeeway(Leeway):
    def __init__(self, problem: Sorting) -> None:
        self._problem = problem

    def is_possible_winner(self, operands: Mapping[str, Tensor], result: Tensor) -> bool:
        """Whether the values are the right ones, and the indices are distinct and point at them."""
        problem = self._problem
        if not operands:
            return False
        source, values, indices = (
            operands[str(view.operand)].detach().as_strided((*problem.kept, size), view.layout.strides).cpu()
            for view, size in (
                (problem.source, problem.length),
                (problem.values, problem.count),
                (problem.indices, problem.count),
            )
        )
        if not ((indices >= 0) & (indices < problem.length)).all() or not indices.sort()[0].diff().all():
            return False
        wanted = source.sort(descending=problem.descending)[0][..., : problem.count]
        given = values if problem.ordered else values.sort(descending=problem.descending)[0]
        return _equal(wanted, given) and _equal(source.gather(-1, indices), values)


def _equal(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
