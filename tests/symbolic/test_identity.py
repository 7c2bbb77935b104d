"""Code that could tell a traced number from a plain one is noticed, and other code is not."""

import builtins
import copy
import enum
import operator
import sys
from builtins import type as kind_of
from dataclasses import dataclass, replace

import pytest

from gems_core.symbolic.identity import identity_use

ONE = 1


class Method(enum.Enum):
    ROWS = 1


@dataclass(frozen=True)
class Tile:
    rows: int
    type: str = "square"


def is_whole(n):
    return type(n) is int


def closing_over(ask):
    return lambda n: ask(n)


def checked(n):
    if not isinstance(n, int):
        raise TypeError(type(n))
    return n


NOTICED = {
    "compared": (lambda n: type(n) in (int, float), "type"),
    "in a helper": (lambda n: is_whole(n), "type"),
    "in a generator": (lambda n: all(type(size) is int for size in (n, n)), "type"),
    "passed on": (lambda n: set(map(type, [n])), "type"),
    "renamed": (lambda n: kind_of(n), "type"),
    "from its module": (lambda n: builtins.type(n), "type"),
    "a default": (lambda n, ask=type: ask(n), "type"),
    "a closure": (closing_over(type), "type"),
    "id": (lambda n: id(n), "id"),
    "either of two": (lambda n: n is (ONE if n else None), "is"),
    "a global": (lambda n: n is not ONE, "is"),
    "two sizes": (lambda n, m=1: n is m, "is"),
    "a field": (lambda n: n is Tile(n).rows, "is"),
    "as a function": (lambda n: operator.is_(n, 1), "is_"),
}
HARMLESS = {
    "constants": lambda n: (n is None, n is not True, n is Method.ROWS, n is sys.stdout, n.__class__ is int),
    "an attribute of that name": lambda n: Tile(n).type,
    "a line that does not run": checked,
    "a dataclass's methods": lambda n: (replace(Tile(n), rows=2) == Tile(2), repr(Tile(n)), hash(Tile(n))),
    "the standard library": lambda n: copy.deepcopy([n]),
}


@pytest.mark.parametrize("name", NOTICED)
def test_a_question_of_type_or_identity_is_named_each_time(name):
    function, word = NOTICED[name]
    for _ in range(2):
        use = identity_use(lambda: function(1))
        assert use.startswith(f"{__file__}:") and f"`{word}" in use


@pytest.mark.parametrize("name", HARMLESS)
def test_other_code_is_not_reported(name):
    assert identity_use(lambda: HARMLESS[name](1)) is None


def test_a_debugger_keeps_its_hook_and_one_that_takes_over_is_noticed():
    def debugger(*event):
        return None

    usual = sys.gettrace()
    sys.settrace(debugger)
    try:
        with pytest.raises(ZeroDivisionError):
            identity_use(lambda: 1 // 0)
        assert sys.gettrace() is debugger
        assert "debugger" in identity_use(lambda: sys.settrace(None))
    finally:
        sys.settrace(usual)
