"""Type promotion: the dtype that a call computes in, and the dtype of its result."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence

import torch

from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.operands import HostScalar, Number, Operand, require

Input = Operand | HostScalar | Number

FLOATS = frozenset(dtype for dtype in REAL_DTYPES if dtype.is_floating_point)
NUMBERS = REAL_DTYPES - {torch.bool}
INTEGERS = NUMBERS - FLOATS
BITS = REAL_DTYPES - FLOATS


class Promotion(enum.Enum):
    """How the operands of a pointwise operator get their common dtype, and what its result is."""

    DEFAULT = enum.auto()
    """As ``maximum``: that of ``torch.result_type``. A destination of another dtype is left to stock, since
    many of its CUDA kernels would compute in that one."""
    ARITHMETIC = enum.auto()
    """As ``add``: the same, but a destination has any dtype that ``can_cast`` allows."""
    INT_TO_FLOAT = enum.auto()
    """As ``sin``: the same, but integers and bools become the default dtype."""
    ALWAYS_BOOL = enum.auto()
    """As ``eq``: the operands are promoted, and the result is a bool."""
    PREDICATE = enum.auto()
    """As ``isnan``: the same, but a destination must be a bool too."""
    SAME_DTYPE = enum.auto()
    """As ``neg``: the operands and the destination have one dtype."""
    WITH_SCALARS = enum.auto()
    """As ``clamp``: every number among the arguments takes part. A destination has the common dtype."""
    NO_OPMATH = enum.auto()
    """As ``where``: the promoted values are only moved, so not widened. A destination has their dtype."""

    def common_dtype(self, inputs: Sequence[Input]) -> torch.dtype:
        """It declines the call if the rule does not take `inputs`."""
        dtype = result_type(inputs)
        if self is Promotion.SAME_DTYPE:
            tensors = (x for x in inputs if isinstance(x, Operand | HostScalar))
            require(all(x.dtype == dtype for x in tensors), "the operands have different dtypes")
        becomes_float = self is Promotion.INT_TO_FLOAT and not dtype.is_floating_point
        return torch.get_default_dtype() if becomes_float else dtype

    def result_dtype(self, common: torch.dtype) -> torch.dtype:
        """The dtype of a new result."""
        return torch.bool if self in (Promotion.ALWAYS_BOOL, Promotion.PREDICATE) else common

    def can_store(self, result: torch.dtype, destination: torch.dtype) -> bool:
        """Whether an in-place or ``out=`` form takes a `destination` of that dtype."""
        casts = self in (Promotion.ARITHMETIC, Promotion.INT_TO_FLOAT, Promotion.ALWAYS_BOOL)
        return result == destination or (casts and _category(result) <= _category(destination))


def require_float(dtype: torch.dtype) -> None:
    require(dtype in FLOATS, "the dtype is not a real float of 16 bits or more")


def result_type(inputs: Iterable[Input]) -> torch.dtype:
    """As ``torch.result_type``, for any number of real inputs. It declines the call for others."""
    # A 0-d tensor, and after it a number, counts only if it is of a higher category than what came before.
    tiers: tuple[list[torch.dtype], ...] = [], [], []
    for value in inputs:
        if isinstance(value, Operand | HostScalar):
            tiers[0 if isinstance(value, Operand) and value.rank else 1].append(value.dtype)
        else:
            tiers[2].append(_number_dtype(value))
    require(all(REAL_DTYPES.issuperset(tier) for tier in tiers), "an operand is complex, or of a rare dtype")
    return max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=_category)


def _number_dtype(number: Number) -> torch.dtype:
    if isinstance(number, bool):
        return torch.bool
    if isinstance(number, int):
        return torch.int64
    return torch.get_default_dtype() if isinstance(number, float) else torch.complex128


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)
