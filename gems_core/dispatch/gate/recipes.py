"""A served route as the 64-bit words that recipe.h reads."""

from __future__ import annotations

import array
import ctypes
import itertools
from collections.abc import Sequence

import torch

from gems_core.planning.routes import Served
from gems_core.runtime import DriverLaunch

_FIXED_DTYPES = {torch.bool: -1, torch.uint8: -2}


def of(route: Served) -> array.array[int] | None:
    """None if the route needs Python: to resize, fill or sort, or for a launcher of unknown convention."""
    if route.resized or route.driver_launches is None:
        return None
    like = {dtype: slot for slot, dtype in enumerate(route.input_dtypes)} | _FIXED_DTYPES
    if any(value is not None or dtype not in like for _, _, dtype, value in route.allocations):
        return None
    inputs = len(route.input_dtypes)
    allocations = [
        [like[dtype], *_counted(shape), *_counted(strides)] for shape, strides, dtype, _ in route.allocations
    ]
    slots = inputs + len(allocations)
    launches = [_launch(launch, slots) for launch in route.driver_launches]
    words = [inputs, route.result_slot, route.written_span]
    return array.array("q", words + _items(route.read_spans) + _items(allocations) + _items(launches))


def _launch(launch: DriverLaunch, slots: int) -> list[int]:
    patches = [(parameter, slot % slots) for parameter, slot in launch.pointers]
    signed = [ctypes.c_int64(value).value for value in launch.parameters]
    return [*launch.kernel, *_counted(launch.grid), *_counted(signed), *_items(patches)]


def _counted(numbers: Sequence[int]) -> list[int]:
    return [len(numbers), *numbers]


def _items(items: Sequence[Sequence[int]]) -> list[int]:
    return [len(items), *itertools.chain.from_iterable(items)]
