"""The Philox4x32-10 generator as a formula, and cuRAND's ways from its words to floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import c_float

import torch

from gems_core import expression as ex
from gems_core.expression import Expr

Block = Sequence[Expr]
"""Four values: the int32 words that one counter gives, or the floats that are made of them."""

BLOCK_WORDS = 4
ROUNDS = 10
MULTIPLIERS = (0xD2511F53 - 2**32, 0xCD9E8D57 - 2**32)
KEY_STEPS = (0x9E3779B9 - 2**32, 0xBB67AE85 - 2**32)
_SIGN = -(2**31)
_UNIT = 2.0**-32
_TURN = c_float(math.tau).value * _UNIT


def philox(counter: Block, key: Sequence[Expr]) -> Block:
    (a, b, c, d), (first, second) = counter, MULTIPLIERS
    for _ in range(ROUNDS):
        highs, lows = ((half(c, second), half(a, first)) for half in (ex.mulhi, ex.mullo))
        a, b, c, d = highs[0] ^ b ^ key[0], lows[0], highs[1] ^ d ^ key[1], lows[1]
        key = [word + step for word, step in zip(key, KEY_STEPS, strict=True)]
    return a, b, c, d


def block_of(state: Sequence[Expr], subsequence: Expr, number: Expr) -> Block:
    """The block that a thread of cuRAND draws after `number` others, from the words of a `random_state`."""
    *key, low, high = state
    moved = low + ex.cast(number, torch.int32)
    carry = ex.cast((moved ^ _SIGN) < (low ^ _SIGN), torch.int32)
    return philox((moved, high + carry, ex.cast(subsequence, torch.int32), ex.constant(0, torch.int32)), key)


def uniform(word: Expr) -> Expr:
    """A float32 above 0 and up to 1."""
    return ex.fma(ex.unsigned_to_float(word), _UNIT, _UNIT / 2)


def normal_pair(first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """Box and Muller's two float32 values."""
    radius = ex.sqrt(-2.0 * ex.log(uniform(first)))
    angle = ex.fma(ex.unsigned_to_float(second), _TURN, _TURN / 2)
    return ex.fast_sin(angle) * radius, ex.fast_cos(angle) * radius


def chosen(values: Sequence[Expr], index: Expr) -> Expr:
    """The one of `values` that the lowest bits of `index` name. Their count is a power of two."""
    bit = 1
    while len(values) > 1:
        is_odd = ex.ne(index & bit, 0)
        values = [ex.where(is_odd, odd, even) for even, odd in zip(values[::2], values[1::2], strict=True)]
        bit *= 2
    return values[0]
