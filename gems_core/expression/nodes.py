"""One value in a formula, and walking the values that it is made of."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch

Number = bool | int | float

HALVES = (torch.float16, torch.bfloat16)


def mantissa_bits(dtype: torch.dtype) -> int:
    """Those that a float stores, as 23 for float32."""
    return round(-math.log2(torch.finfo(dtype).eps))


class Expr:
    """A primitive applied to other values. Equal formulas are one object, so sharing needs no search.

    It has Python's arithmetic, ordering and bit operators. Both sides must have one dtype, and a Python
    number becomes a constant of that dtype. ``==`` compares the formulas themselves; `eq` compares values.
    """

    __slots__ = ("__weakref__", "args", "detail", "dtype", "op")
    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...]
    detail: Any
    """What is compiled in: a constant's value, a parameter's label or an axis."""

    def __new__(cls, op: str, dtype: torch.dtype, args: Iterable[Expr] = (), detail: Hashable = None) -> Expr:
        made = super().__new__(cls)
        made.op, made.dtype, made.args, made.detail = op, dtype, tuple(args), detail
        # By its text, since 0.0 equals -0.0 and NaN equals nothing.
        return _interned.setdefault((op, dtype, made.args, repr(detail)), made)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.dtype, self.args, self.detail)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype if self.detail is None else self.detail}>"

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value that only the kernel knows; use where")

    def __add__(self, other: Value) -> Expr:
        return arithmetic("add", self, other)

    def __radd__(self, other: Value) -> Expr:
        return arithmetic("add", other, self)

    def __sub__(self, other: Value) -> Expr:
        return arithmetic("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return arithmetic("sub", other, self)

    def __mul__(self, other: Value) -> Expr:
        return _product(self, other)

    def __rmul__(self, other: Value) -> Expr:
        return _product(other, self)

    def __truediv__(self, other: Value) -> Expr:
        return arithmetic("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return arithmetic("div", other, self)

    def __neg__(self) -> Expr:
        # Triton subtracts from zero, which gives 0.0 the wrong sign.
        return self * -1 if self.dtype.is_floating_point else 0 - self

    def __lt__(self, other: Value) -> Expr:
        return comparison("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return comparison("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return comparison("gt", self, other)

    def __ge__(self, other: Value) -> Expr:
        return comparison("ge", self, other)

    def __and__(self, other: Value) -> Expr:
        return _bitwise("bitwise_and", self, other)

    def __or__(self, other: Value) -> Expr:
        return _bitwise("bitwise_or", self, other)

    def __xor__(self, other: Value) -> Expr:
        return _bitwise("bitwise_xor", self, other)

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype == torch.bool else -1)

    def __lshift__(self, other: Value) -> Expr:
        return arithmetic("shift_left", self, other)

    def __rshift__(self, other: Value) -> Expr:
        return arithmetic("shift_right", self, other)


Value = Expr | Number

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


def constant(value: Number, dtype: torch.dtype) -> Expr:
    """A number that is compiled in. One that a call supplies should be a `MapBuilder.scalar` instead."""
    if dtype in HALVES:
        return Expr("cast", dtype, [constant(value, torch.float32)])
    plain = bool if dtype == torch.bool else float if dtype.is_floating_point else int
    return Expr("constant", dtype, detail=plain(value))


def parameter(label: Hashable, dtype: torch.dtype) -> Expr:
    return Expr("parameter", dtype, detail=label)


def is_constant(value: Expr, number: Number) -> bool:
    return value.op == "constant" and value.detail == number


def alike(op: str, *values: Value) -> list[Expr]:
    """`values` with their numbers as constants of the dtype that the others share."""
    dtypes = {value.dtype for value in values if type(value) is Expr}
    if len(dtypes) != 1:
        raise TypeError(f"{op} needs operands of one dtype, not {sorted(map(str, dtypes))}; use cast")
    (dtype,) = dtypes
    return [value if isinstance(value, Expr) else constant(value, dtype) for value in values]


def arithmetic(op: str, *values: Value) -> Expr:
    args = alike(op, *values)
    if args[0].dtype.itemsize < 4:
        raise TypeError(f"{op} does not compute in {args[0].dtype}; use widen")
    return Expr(op, args[0].dtype, args)


def comparison(op: str, left: Value, right: Value) -> Expr:
    return Expr(op, torch.bool, arithmetic(op, left, right).args)


def _product(left: Value, right: Value) -> Expr:
    product = arithmetic("mul", left, right)
    first, second = product.args
    return first if is_constant(second, 1) else second if is_constant(first, 1) else product


def _bitwise(op: str, left: Value, right: Value) -> Expr:
    args = alike(op, left, right)
    return Expr(op, torch.bool, args) if args[0].dtype == torch.bool else arithmetic(op, *args)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda value: False) -> list[Expr]:
    """Each value under `roots` once, after its arguments. Those of a value that `stop` names are left out."""
    seen: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready or value in seen or stop(value):
            seen[value] = None
        else:
            pending += [(value, True), *((arg, False) for arg in reversed(value.args))]
    return list(seen)


def substitute(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    roots, new = list(roots), dict(replacements)
    for value in walk(roots, replacements.__contains__):
        if value not in new:
            new[value] = Expr(value.op, value.dtype, (new[arg] for arg in value.args), value.detail)
    return tuple(new[root] for root in roots)
