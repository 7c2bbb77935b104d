"""Whatever is done with a traced number, its template gives what plain numbers would, or nothing."""

import copy
import functools
import json
import math
import numbers
import pickle
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
import triton

from gems_core.plugin import at_most, ceil_div, gcd, next_power_of_2, specialize
from gems_core.symbolic import Tape, Template

SIZES = [*range(20), 63, 64, 65, 1000, 2**31 - 1, 2**31, 2**40]


def matched(n):
    match n:
        case bool() | float() | None:
            return -1
        case int(whole) if whole > 12:
            return whole
    return 0


def traced(function, *inputs):
    tape = Tape(inputs)
    return Template(tape, function(*map(tape.input, range(len(inputs)))))


@dataclass(frozen=True)
class Tile:
    rows: int


@functools.cache
def cached(n):
    return n * 2 + 1


FOLLOWED = {
    "arithmetic": lambda n: (n * 3 + 1, 7 - n, n // 4, -n // 4, n % 6, -n, ~n, abs(5 - n), +n, divmod(n, 5)),
    "bits": lambda n: (n << 3, n >> 2, n & 6, n | 1, n ^ 5, 2 ** n.bit_length(), n**2 if n < 2**31 else 0),
    "helpers": lambda n: (ceil_div(n, 8), next_power_of_2(n), gcd(n, 16, n + 8), triton.cdiv(n, 4)),
    "floats": lambda n: (n / 4, math.ceil(n / 3), math.floor(n * 0.7), n * 1.5 < 100.25, -(n + 0.5)),
    "branches": lambda n: (min(n, 64), max(n, 1), n or 1, 3 if n in (1, 2) else 4, sorted([n, 3])),
    "built-ins": lambda n: (
        sum([n, n]),
        math.prod([n, 2]),
        isinstance(n, int),
        isinstance(n, numbers.Integral),
    ),
    "classes": lambda n: (matched(n), n.__class__ is int),
    "containers": lambda n: {"tile": Tile(n + 1), "copy": copy.deepcopy([n]), "none": n is None or n == "x"},
    "few values": lambda n: (specialize(n % 2) * [0], {1: "a", 2: "b"}[gcd(n, 2)], n),
}


def test_one_template_serves_both_sides_of_a_limit():
    template = traced(at_most, 5, 64)
    assert all(template.instantiate([n, limit]) == min(n, limit) for n in SIZES for limit in SIZES)


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_can_be_followed_pins_nothing_and_serves_other_sizes(name):
    function = FOLLOWED[name]
    for first in SIZES:
        template = traced(function, first)
        assert not template.pins
        assert all(template.instantiate([n]) in (None, function(n)) for n in SIZES)
        assert template.instantiate([first]) == function(first)
    assert traced(function, 17).instantiate([19]) == function(19)


PINNED = {
    "range": lambda n: len(range(n)),
    "set": lambda n: n in {3, 8, 64},
    "dictionary": lambda n: {8: "eight"}.get(n),
    "hashed dataclass": lambda n: Tile(n) in {Tile(8)},
    "cache": cached,
    "text": lambda n: (f"{n:>4}", "%d" % n, str(n), repr([n])),  # noqa: UP031
    "math.gcd": lambda n: math.gcd(n, 12),
    "math.log2": lambda n: math.log2(n + 1),
    "int": lambda n: int(n / 3),
    "round": lambda n: round(n / 3),
    "repeat": lambda n: len((0,) * (n if n < 100 else n - n)) + int(n),
    "method": lambda n: n.bit_count(),
    "numpy": lambda n: int(np.array([n], dtype=np.int64)[0]),
    "fraction": lambda n: Fraction(1, 3) * n,
    "pickle": lambda n: pickle.loads(pickle.dumps(n)),
    "power": lambda n: n**0.5,
    "past 64 bits": lambda n: (n << 70) >> 69,
}


@pytest.mark.parametrize("name", PINNED)
def test_any_other_use_narrows_the_template_to_that_value(name):
    function = PINNED[name]
    template = traced(function, 9)
    assert template.pins
    assert [template.instantiate([n]) for n in SIZES if n not in (9, 10, 11)] == [None] * (len(SIZES) - 3)
    assert all(template.instantiate([n]) in (None, function(n)) for n in (9, 10, 11))


def test_a_pin_names_its_line():
    template = traced(PINNED["hashed dataclass"], 9)
    assert template.pins == (f"{__file__}:{PINNED['hashed dataclass'].__code__.co_firstlineno}",)


def test_c_code_cannot_read_a_traced_number_unseen():
    with pytest.raises(TypeError, match="not JSON serializable"):
        traced(json.dumps, 9)


def test_an_error_that_the_code_catches_is_guarded():
    def safely(n):
        try:
            return 100 // (n - 5)
        except ZeroDivisionError:
            return -1

    assert traced(safely, 5).instantiate([6]) is None
    assert traced(safely, 6).instantiate([5]) is None


def test_a_number_kept_past_its_trace_is_a_constant():
    kept = []
    traced(kept.append, 7)
    assert traced(lambda n: n + kept[0], 1).instantiate([2]) == 9
