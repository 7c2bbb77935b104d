"""The operations that a tape can record. The gate's program.h has the same ones, in the same order."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from ctypes import c_float
from typing import Any, NamedTuple

import torch

INT64 = range(-(2**63), 2**63)
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def double_bits(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def _cast(value: complex, dtype: torch.dtype) -> int:
    """The first word of `value` as PyTorch converts it. A value that does not fit raises `OverflowError`."""
    try:
        # Two elements, because filling a single one skips the overflow check that operators make.
        converted = torch.full((2,), value, dtype=dtype, device="cpu")
    except RuntimeError as error:
        raise OverflowError(str(error)) from None
    return int(converted.view(WORDS[min(dtype.itemsize, 8)])[0])


def _require(actual: int, expected: int) -> int:
    if actual != expected:
        raise ValueError
    return actual


# Each takes two operands, and the unary ones ignore the second.
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "guard": _require,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "and_": operator.and_,
    "or_": operator.or_,
    "xor": operator.xor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "gcd": math.gcd,
    "abs": lambda value, _: abs(value),
    "bit_length": lambda value, _: value.bit_length(),
    "cast": _cast,
    "to_float": lambda value, _: float(value),
    "from_bits": lambda bits, _: struct.unpack("d", struct.pack("q", bits))[0],
    "float_add": operator.add,
    "float_sub": operator.sub,
    "float_mul": operator.mul,
    "float_truediv": operator.truediv,
    "float_lt": operator.lt,
    "float_le": operator.le,
    "float_eq": operator.eq,
    "float_neg": lambda value, _: -value,
    "float_abs": lambda value, _: abs(value),
    "float_floor": lambda value, _: math.floor(value),
    "float_cast": _cast,
    "float_bits": lambda value, _: double_bits(value),
    "float_single_bits": lambda value, _: struct.unpack("i", c_float(value))[0],
}

CONVERSIONS = ("cast", "float_cast", "float_floor")
"""These raise for a value that does not fit."""
PARTIAL = ("floordiv", "mod", "float_truediv", "lshift", "rshift")
"""These raise for some values of their right operand."""
MISSES = (ValueError, ArithmeticError)
"""What an operation raises for inputs that a template does not serve."""


class Instruction(NamedTuple):
    """Its operands are the numbers of earlier registers, and its result is the next register."""

    operation: str
    left: int
    right: int
