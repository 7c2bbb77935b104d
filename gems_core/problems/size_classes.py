"""The words of the classes that key a tuning table: coarse in size, exact in kind of layout.

Stored tables hold these words, so a change to their meaning needs a new version of the table's format.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from gems_core.problems.layout import MAX_ALIGNMENT, Layout


def size_class(problem: Hashable) -> str | None:
    """Such as ``copy 2B large along long-rows aligned``; None for a problem that names no class."""
    return getattr(problem, "size_class", None)


def named(problem: Any, *words: str) -> str:
    size = band(problem.elements * problem.width, "large", small=2**20, medium=2**24)
    return " ".join(filter(None, [type(problem).__name__.lower(), f"{problem.width}B", size, *words]))


def band(amount: float, otherwise: str, **limits: float) -> str:
    return next((name for name, limit in limits.items() if amount < limit), otherwise)


def flag(word: str, condition: object) -> str:
    return word if condition else ""


def rows(row_bytes: int) -> str:
    return band(row_bytes, "long", narrow=64, short=1024) + "-rows"


def aligned(length: int, width: int, *layouts: Layout) -> str:
    """Whether rows of `length` elements are made of whole vectors."""
    vector = MAX_ALIGNMENT // width
    return flag("aligned", length % vector == 0 and all(x.run_divisor(width) == vector for x in layouts))
