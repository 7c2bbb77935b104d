"""Host-side counterparts of `kernels.addressing`, and launch choices that the planners share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gems_core.plugin import (
    Config,
    Hardware,
    Launch,
    Layout,
    Sort,
    ceil_div,
    gcd,
    next_power_of_2,
    specialize,
)

Shape = tuple[int, ...]
Space = Mapping[str, Sequence[Any]]

VECTOR_BYTES = 16
WORD_BYTES = 4
SECTOR_BYTES = 32
WARP = 32
# Keeps the lanes that count past the end of a last tile within 32 bits.
INT32_LIMIT = 2**31 - 2**24


def divisors(shape: Shape) -> tuple[Shape, Shape]:
    """For each size, the multiplier and the shift that divide any number below 2**31 by it."""
    # A larger size makes its problem `wide`, and a wide kernel divides without them.
    shape = tuple(min(size, 2**31) for size in shape)
    shifts = tuple(31 + (size - 1).bit_length() for size in shape)
    magics = (ceil_div(2**shift, size) for size, shift in zip(shape, shifts, strict=True))
    return tuple(as_int32(magic) for magic in magics), shifts


def as_int32(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def power_of_2_within(limit: int) -> int:
    """The largest that does not pass `limit`; 0 for 0."""
    return next_power_of_2(limit + 1) // 2


def shape_args(shape: Shape, name: str = "shape", prefix: str = "") -> dict[str, Shape]:
    magics, shifts = divisors(shape)
    return {name: shape, f"{prefix}magics": magics, f"{prefix}shifts": shifts}


def in_vectors(shape: Shape, vector: int) -> Shape:
    return (*shape[:-1], shape[-1] // vector)


def vector_strides(strides: Shape, vector: int) -> Shape:
    return (*strides[:-1], strides[-1] * vector)


def access(layout: Layout, width: int, vector: int, *offsets: int) -> str:
    """How `addressing.spread` finds a vector's elements: as an aligned run, all the same, or each apart."""
    if vector == 1 or layout.strides[-1] == 0:
        return "same"
    runs = layout.strides[-1] == 1 and not any(step % vector for step in (*layout.strides[:-1], *offsets))
    return "run" if runs and layout.alignment >= min(width * vector, VECTOR_BYTES) else "each"


def whole_vector(width: int, *multiples: int) -> int:
    """The elements in a full vector if it divides all `multiples`, else 1: two variants, not five."""
    vector = VECTOR_BYTES // width
    return vector if gcd(vector, *multiples) == vector else 1


def slice_length(row: int, wanted: int, width: int) -> int | None:
    """The longest slice of about `wanted` elements that divides a row, in whole vectors if the row is."""
    step = whole_vector(width, row)
    longest, shortest = min(wanted * 3 // 2, row // 2), max(wanted // 8, SECTOR_BYTES // width)
    if longest < shortest:
        return None
    # The search has round ends, so that one template serves many values of `wanted`.
    top, bottom = specialize(next_power_of_2(longest)), specialize(power_of_2_within(shortest))
    lengths = range(top // step * step, bottom - 1, -step)
    return next((length for length in lengths if row % length == 0 and shortest <= length <= longest), None)


def cached_slice(extent: int, row: int, width: int, hardware: Hardware) -> int | None:
    """For picks that differ by column: a slice of all `extent` rows that stays in the L2 cache."""
    room = (hardware.cache_bytes or 0) // 4 // (extent * width)
    return slice_length(row, min(room, 1024), width) if row > room * 2 else None


def fills_the_chip(elements: int, hardware: Hardware) -> bool:
    """Whether a problem is large enough for a special kernel to repay its compilation."""
    return elements >= hardware.compute_units * 8192


def asked_for(name: str, config: Config) -> bool:
    """Whether `config` names this kernel, which then skips its tests of whether it would be fast."""
    return bool(config.get("kernel") == name)


def options(warps: int) -> dict[str, Any]:
    # Under TRITON_DEBUG, Triton would assert on the terms that `addressing.locate` lets wrap.
    # Fusing `alpha`'s product into a sum would give other bits than stock's, and let order show in a pair.
    return {"num_warps": warps, "sanitize_overflow": False, "enable_fp_fusion": False}


def with_pdl(steps: Sequence[Launch | Sort], hardware: Hardware) -> list[Launch | Sort]:
    """`steps` as programmatic dependent launches, if the card has them.

    Each is set up while the one before it ends, which saves 1 to 2 µs at each gap.
    """
    early = {"launch_pdl": True} if "launch_pdl" in hardware.options else {}
    return [
        replace(step, options={**step.options, **early}) if isinstance(step, Launch) else step
        for step in steps
    ]


def checked_options(hardware: Hardware, warps: int) -> dict[str, Any]:
    """For a kernel that asserts on a bad index."""
    return {**options(warps), **hardware.assert_options()}
