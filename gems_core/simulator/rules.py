"""The rules that need only a chip's `Hardware` and the shape of what a kernel does."""

from __future__ import annotations

import math

import numpy as np
import torch

from gems_core.plugin import Hardware, Launch, word_dtype
from gems_core.problems.layout import Shape


class Violation(Exception):
    """A broken rule, before it is known which kernel broke it."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"breaks the {rule} rule: {detail}")


def check_launch(launch: Launch, hardware: Hardware) -> None:
    grid = launch.grid
    if not (isinstance(grid, tuple) and 1 <= len(grid) <= 3 and all(type(n) is int and n > 0 for n in grid)):
        raise Violation("grid", f"{grid!r} is not a tuple of one to three positive integers")
    if math.prod(grid) > hardware.max_programs:
        raise Violation("grid", f"{math.prod(grid)} programs, and the limit is {hardware.max_programs}")
    if unknown := sorted(set(launch.options) - hardware.options):
        raise Violation("option", f"the compiler does not accept {', '.join(unknown)}")
    if (size := launch.options.get("shared_bytes", 0)) > (hardware.local_memory_bytes or 0):
        raise Violation("shared", f"{size} bytes, and the limit is {hardware.local_memory_bytes or 0}")


def check_tile(shape: Shape, hardware: Hardware) -> None:
    if math.prod(shape) > hardware.max_tile_elements:
        raise Violation("tile", f"a tile of {shape}, and the limit is {hardware.max_tile_elements} elements")
    if hardware.max_tile_rank is not None and len(shape) > hardware.max_tile_rank:
        raise Violation("tile", f"a tile of {shape}, and the limit is rank {hardware.max_tile_rank}")


def check_reduction(shape: Shape, axis: int | None, hardware: Hardware) -> None:
    """`axis` is None for a reduction over the whole tile."""
    reduced = range(len(shape)) if axis is None else [axis % len(shape)]
    if hardware.reduce_last_axis_only and reduced[0] != len(shape) - 1:
        raise Violation("reduction", f"axis {reduced[0]} of a tile of {shape} is not the last")
    lanes, limit = math.prod(shape[axis] for axis in reduced), hardware.max_reduce_elements
    if limit is not None and lanes > limit:
        raise Violation("reduction", f"{lanes} lanes, and the limit is {limit}")


def check_dtype(dtype: torch.dtype, hardware: Hardware) -> None:
    if dtype not in hardware.dtypes and _signed(dtype) not in hardware.dtypes:
        raise Violation("dtype", f"the hardware has no {dtype}")


def check_atomic(operation: str, dtype: torch.dtype, hardware: Hardware) -> None:
    if hardware.atomics.isdisjoint({(operation, dtype), (operation, _signed(dtype))}):
        raise Violation("atomic", f"the hardware has no atomic {operation} on {dtype}")


class OrderRule:
    """Where a result must repeat, writes that a device would apply in any order must not meet.

    Programs run one after another here, so comparing two runs would show nothing.
    """

    def __init__(self, problem: object) -> None:
        self._holds = getattr(problem, "deterministic", False) and getattr(problem, "order_shows", False)
        self._unordered: dict[str, bool] = {}
        self._writers: dict[int, int] = {}

    def next_launch(self, launch: Launch) -> None:
        self._unordered, self._writers = {"store": launch.racy}, {}

    def next_atomic(self, operation: str, dtype: torch.dtype) -> None:
        rounds = operation == "add" and dtype.is_floating_point
        self._unordered["atomic"] = rounds or operation in ("cas", "xchg")

    def check(self, kind: str, addresses: np.ndarray, program: int) -> None:
        if not (self._holds and self._unordered.get(kind)):
            return
        places = addresses.tolist()
        if len(set(places)) < len(places) or any(self._writers.get(at, program) != program for at in places):
            raise Violation(
                "order", f"{kind}s meet on one element in no fixed order, and the result must repeat"
            )
        self._writers.update(dict.fromkeys(places, program))


def check_mask(live: np.ndarray, hardware: Hardware) -> None:
    if hardware.tail_masks_only:
        corner = tuple(slice(int(live.sum(axis).max())) for axis in range(live.ndim))
        if not live[corner].all():
            raise Violation("mask", "a mask does more than cut off the end of each axis")


def is_plain_run(addresses: np.ndarray) -> bool:
    """Whether the addresses step evenly along each axis, so that a block transfer could make the access."""
    steps = (np.diff(addresses, axis=axis) for axis, size in enumerate(addresses.shape) if size > 1)
    return all((step == step.flat[0]).all() for step in steps)


def _signed(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else word_dtype(dtype.itemsize)
