"""Seeded operands in a chosen layout: the raw material of the kit, the tuner and the random benchmark."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Shape = tuple[int, ...]

LAYOUTS = ("contiguous", "permuted", "sliced", "stepped", "offset", "broadcast")
HAZARDS = ("rounding", "equal", "subnormal", "huge")
_TYPICAL_LAYOUTS = (*["contiguous"] * 7, "permuted", "sliced", "offset")


@dataclass
class Draw:
    """Choices for one call. `plan` makes those that a launch plan can see, `data` the values.

    Make tensors on the default device. Where `data` is None, torch's own generator for that device is used.
    """

    plan: random.Random
    data: torch.Generator | None
    dtype: torch.dtype
    shape: Shape
    layout: str | None = None
    """Of every tensor. Like `axis` and `reduction`, it is drawn where it is None."""
    axis: int | None = None
    """The one that `dim` gives."""
    reduction: str | None = None
    """One of `Operator.reductions`."""
    hazard: str | None = None
    """One of `HAZARDS`, for float terms whose sum or product does depend on their order."""
    crowd: int = 1
    """Indices that may repeat name only one in so many places, which makes long runs."""
    differentiable: bool = False
    """The call is to be differentiated, so it must be one that PyTorch's backward pass takes."""
    typical: bool = False
    """The call is to be timed, so its values are finite and of ordinary size, and its layouts common ones."""
    fan_in: int = 1
    """An indexed tensor is this many times shorter along `axis` than `shape`, as a graph has few nodes."""

    @classmethod
    def seeded(cls, seed: str, dtype: torch.dtype, shape: Shape, **fixed: Any) -> "Draw":
        return cls(random.Random(seed), generator(seed), dtype, shape, **fixed)

    def chance(self, probability: float = 0.5) -> bool:
        return self.plan.random() < probability

    def dim(self) -> int:
        """An axis, counted from either end. A scalar has one axis."""
        rank = max(len(self.shape), 1)
        axis = self.plan.randrange(rank) if self.axis is None else self.axis % rank
        return axis - rank if self.chance() else axis

    def dims(self) -> list[int]:
        """Some distinct axes, at least one."""
        first = self.dim()
        others = [axis for axis in range(len(self.shape)) if axis != first % len(self.shape)]
        return [first, *(axis for axis in others if self.axis is None and self.chance())]

    def integers(self, low: int, high: int, shape: Sequence[int]) -> torch.Tensor:
        return torch.randint(low, high, tuple(shape), generator=self.data)

    def mask(self, shape: Sequence[int], probability: float) -> torch.Tensor:
        return torch.rand(tuple(shape), generator=self.data) < probability

    def values(self, shape: Sequence[int]) -> torch.Tensor:
        """Values from the dtype's whole range, the special ones among them, unless the call is `typical`."""
        if self.dtype == torch.bool:
            return self.mask(shape, 0.5)
        if self.typical:
            inexact = self.dtype.is_floating_point or self.dtype.is_complex
            plain = (
                torch.randn(tuple(shape), generator=self.data) if inexact else self.integers(1, 100, shape)
            )
            return plain.to(self.dtype)
        if self.dtype.is_complex:
            parts = self._floats((*shape, 2), self.dtype.to_real())
            return torch.view_as_complex(parts.contiguous())
        if self.dtype.is_floating_point:
            return self._floats(shape, self.dtype)
        return self.integers(-(2**63), 2**63 - 1, shape).to(self.dtype)

    def _floats(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        limits = torch.finfo(dtype)
        special = (math.nan, -math.nan, math.inf, -math.inf, -0.0, limits.tiny / 2, limits.max, limits.min)
        return self._sprinkle(self._normal(shape) * 30, special, 0.05).to(dtype)

    def terms(self, shape: Sequence[int], reduction: str) -> torch.Tensor:
        """Values whose reduction, in float32 or wider, does not depend on their order, but for a `hazard`.

        Those of a `typical` call are rounded as any program's are.
        """
        if self.dtype == torch.bool or reduction in ("amax", "amin", "assign"):
            return self.values(shape)
        floating = self.dtype.is_floating_point
        if self.typical:
            return 1 + self.values(shape) / 512 if floating and reduction == "prod" else self.values(shape)
        if floating and self.hazard:
            return (self._hard_factors if reduction == "prod" else self._hard_terms)(shape).to(self.dtype)
        if reduction == "prod":
            # Few factors other than one, so that no partial product overflows.
            terms = self._sprinkle(self.integers(0, 2, shape) * 2 - 1, (2, -2, 0), _about(12, shape))
        else:
            terms = self.integers(-9 if self.dtype.is_signed else 0, 10, shape)
        if floating:
            terms = self._sprinkle(terms.double(), (math.nan, math.inf, -math.inf), _about(1, shape))
        elif self.dtype.is_complex and reduction != "prod":
            terms = terms + 1j * self.integers(-9, 10, shape)
        return terms.to(self.dtype)

    def _hard_terms(self, shape: Sequence[int]) -> torch.Tensor:
        limits, terms = torch.finfo(self.dtype), self._normal(shape)
        if self.hazard == "huge":
            return self._sprinkle(terms, [limits.max * share for share in (0.3, -0.3, 0.45, -0.45)], 0.5)
        if self.hazard == "subnormal":
            return terms * (limits.tiny / 4)
        return terms.fill_(0.1) if self.hazard == "equal" else terms

    def _hard_factors(self, shape: Sequence[int]) -> torch.Tensor:
        limits, factors = torch.finfo(self.dtype), 1 + self._normal(shape) / 64
        if self.hazard in ("huge", "subnormal"):
            return self._sprinkle(factors, (limits.max**0.7, limits.tiny**0.7, limits.tiny**0.35, 0), 0.3)
        return factors.fill_(1.01) if self.hazard == "equal" else factors

    def _normal(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.randn(tuple(shape), generator=self.data, dtype=torch.float64)

    def truths(self, shape: Sequence[int], dims: Sequence[int], usual: bool) -> torch.Tensor:
        """Values that are nearly all true, or all false, so that about half the groups hold an exception."""
        group = math.prod(shape[dim] for dim in dims) if shape else 1
        true = self.mask(shape, 0.6 / max(group, 1)) ^ usual
        if self.typical:
            return true.to(self.dtype)
        zeros = torch.zeros(tuple(shape))
        if self.dtype.is_floating_point or self.dtype.is_complex:
            zeros = self._sprinkle(zeros, (-0.0,), 0.5)
        values = self.values(shape)
        if self.dtype.is_complex:
            values = torch.where(self.mask(shape, 0.5), values, 1j)
        return torch.where(true, values, zeros.to(self.dtype))

    def _sprinkle(self, values: torch.Tensor, special: Sequence[float], probability: float) -> torch.Tensor:
        chosen = torch.tensor(special, dtype=values.dtype).take(self.integers(0, len(special), values.shape))
        return torch.where(self.mask(values.shape, probability), chosen, values)

    def positions(self, shape: Sequence[int], bound: int, distinct_along: int | None = None) -> torch.Tensor:
        """Indices below `bound`, all different along one axis if that is asked for."""
        if distinct_along is None or not shape:
            return self.integers(0, max(bound // self.crowd, 1), shape)
        keys = torch.rand(resized(shape, distinct_along, bound), generator=self.data)
        return keys.argsort(distinct_along).narrow(distinct_along, 0, shape[distinct_along])

    def index_dtype(self) -> torch.dtype:
        return torch.int32 if self.chance(0.3) and not self.differentiable else torch.int64

    def lay_out(
        self, values: torch.Tensor, *, written: bool = False, keep: int | None = None
    ) -> torch.Tensor:
        """`values` in the layout. Broadcasting spares the axis `keep`, and any tensor that is written."""
        layouts = _TYPICAL_LAYOUTS if self.typical else ("contiguous", "contiguous", *LAYOUTS)
        layout = self.layout or self.plan.choice(layouts)
        if self.typical and layout == "contiguous":
            return values.contiguous()
        shape, rank = values.shape, values.dim()
        if layout == "broadcast" and not written and values.numel() and rank:
            axes = [axis for axis in range(rank) if keep is None or axis != keep % rank]
            part = values
            for axis in (
                axes if keep is not None and self.chance() else self.plan.sample(axes, min(len(axes), 1))
            ):
                part = part.narrow(axis, 0, 1)
            return part.contiguous().expand(shape)
        order = list(range(rank))
        if layout == "permuted":
            order = order[::-1] if self.chance() else order[1:] + order[:1]
        strides, extent = [0] * rank, 2 if layout == "stepped" else 1
        for axis in reversed(order):
            strides[axis] = extent
            # Padding several short axes of a large tensor would multiply its memory.
            padded = layout == "sliced" and axis and (axis == rank - 1 or not self.typical)
            extent *= max(shape[axis], 1) + (self.plan.choice((1, 3, 16)) if padded else 0)
        offset = {"offset": self.plan.choice((1, 3)), "sliced": self.plan.choice((0, 2, 16))}.get(layout, 0)
        # The memory around the view is non-zero, so that a stray read or write shows.
        memory = torch.full((offset + extent + offset,), 77, dtype=torch.uint8).to(values.dtype)
        return memory.as_strided(shape, strides, offset).copy_(values)


class FirstChoices(random.Random):
    """As `Draw.plan`, it gives an operator's plainest form: each first option, and no `Draw.chance`."""

    def __init__(self) -> None:
        super().__init__(0)

    # Without this, `randrange` would draw from `random` until it got a smaller number.
    getrandbits = random.Random.getrandbits

    def random(self) -> float:
        return math.nextafter(1, 0)

    def choice(self, seq: Any) -> Any:
        return seq[0]


def generator(seed: str) -> torch.Generator:
    return torch.Generator().manual_seed(random.Random(seed).getrandbits(32))


def samples_of(source: Callable[..., Iterable[Any]], *args: Any) -> list[Any]:
    """Samples that draw from PyTorch's global generator, made the same in every process."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return list(source(*args))


def resized(shape: Sequence[int], dim: int, size: int) -> Shape:
    sizes = list(shape)
    if sizes:
        sizes[dim] = size
    return tuple(sizes)


def _about(count: int, shape: Sequence[int]) -> float:
    """The probability that picks about `count` elements, and never most of them."""
    return min(count / max(math.prod(shape), 1), 0.2)
