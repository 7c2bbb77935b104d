"""What a formula keeps in the unified buffer, in bytes for each element of a tile."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from gems_core.plugin import Body, Steps
from gems_core.plugin import expression as ex

# The compiler expands a cast, a sine or a selection into several instructions, with results of their own.
_EXPANSION_BYTES = 16
# A2's compiler asks for over 400 to cut a wider integer down to one byte.
_NARROWING_BYTES = 512
# For a read from a table it computes the 64-bit addresses apart, from a second copy of the indices.
_TABLE_BYTES = 32
# The primitives whose instructions take a constant as a scalar, and not as a tile.
_TAKE_SCALARS = ("add", "sub", "mul", "maximum", "minimum", "where")


def _bytes(values: Iterable[ex.Expr]) -> int:
    return sum(max(value.dtype.itemsize, 2) for value in values)


def _narrows_to_a_byte(value: ex.Expr) -> bool:
    return value.op == "cast" and value.dtype.itemsize == 1 < value.args[0].dtype.itemsize


@functools.lru_cache(maxsize=4096)
def working_bytes(body: Body) -> int:
    """For the most values that are alive at once. Its operands' transfers are counted apart."""
    computed = [value for value in body.values if value.args]
    alive, most = {value for value in body.results if value.args}, 0
    for value in reversed(computed):
        alive |= {arg for arg in value.args if arg.args}
        most = max(most, _bytes(alive))
        alive.discard(value)
    # These constants are spread over a tile once, ahead of the loop.
    spread = {
        x for value in computed if value.op not in _TAKE_SCALARS for x in value.args if x.op == "constant"
    }
    narrowing = _NARROWING_BYTES * sum(map(_narrows_to_a_byte, computed))
    tables = _TABLE_BYTES * sum(value.op == "load" for value in computed)
    return most + _bytes(spread) + narrowing + tables + _EXPANSION_BYTES


@functools.lru_cache(maxsize=4096)
def reducing_bytes(steps: Steps, across: bool) -> int:
    """Each lane's state lasts through the loop. Results that lie `across` a tile may be one for each lane."""
    bodies = [steps.accumulate, steps.fold, steps.element, *([steps.row] if across else [])]
    return _bytes(steps.start.results) + max(map(working_bytes, bodies))
