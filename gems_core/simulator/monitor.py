"""Watching the interpreter run a plan's launches, and holding each step to the rules."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gems_core.errors import SimulationError
from gems_core.plugin import Driver, Hardware, Launch
from gems_core.plugin.drivers import Assembly
from gems_core.problems.layout import Shape
from gems_core.simulator import rules
from gems_core.simulator.regions import Region
from gems_core.simulator.rules import Violation

# A kernel's pointers carry their region's number above the bits of a host address, so an overrun is
# caught even where it lands in a neighbouring operand.
_TAG_SHIFT = 52
_HOST_BITS = np.uint64(2**_TAG_SHIFT - 1)

# Repeated over an element, these bytes are large, negative, NaN and zero: no reduction ignores them all.
_GARBAGE_BYTES = np.array([0x5A, 0xDA, 0xFF, 0x00], np.uint8)
_KINDS = {"load": "a load", "store": "a store", "atomic": "an atomic"}


class Monitor:
    """Lasts for one run of one plan. Programs are numbered from 1, on through all its launches."""

    def __init__(self, hardware: Hardware, problem: object, driver: Driver | None) -> None:
        self.hardware, self.fills_other = hardware, hardware.masked_load_fills_other
        self._order = rules.OrderRule(problem)
        self._regions: list[Region] = []
        self._program, self._first_of_launch, self._racy = 0, 1, False
        self._new_assembly = driver.assembly if driver else None
        self._options: Mapping[str, Any] = {}
        self._assembly: Assembly | None = None

    def address_of(self, region: Region) -> int:
        """The address by which kernels reach the start of `region`."""
        if region not in self._regions:
            self._regions.append(region)
        return (self._regions.index(region) + 1 << _TAG_SHIFT) + region.start

    def next_launch(self, launch: Launch) -> None:
        self._first_of_launch, self._racy = self._program + 1, launch.racy
        self._order.next_launch(launch)
        self._options = launch.options

    def next_program(self) -> None:
        self._program += 1
        self._assembly = self._new_assembly(self._options) if self._new_assembly else None

    def assembly(self, text: str, operands: list[np.ndarray]) -> np.ndarray:
        if self._assembly is None:
            raise Violation("assembly", f"no plugin's driver simulates {text!r}")
        try:
            return self._assembly.run(text, operands)
        except ValueError as fault:
            raise Violation("assembly", str(fault)) from None

    def barrier(self) -> None:
        if self._assembly:
            self._assembly.barrier()

    def assertion(self, holds: bool, message: str) -> None:
        """A compiler drops an assert unless the launch asks for it."""
        if not holds and self.hardware.device_assert and self._options.get("debug"):
            raise SimulationError(f"device-side assert triggered: {message}")

    def tile(self, shape: Shape) -> None:
        rules.check_tile(shape, self.hardware)

    def reduction(self, shape: Shape, axis: int | None) -> None:
        rules.check_reduction(shape, axis, self.hardware)

    def atomic(self, operation: str, dtype: torch.dtype) -> None:
        rules.check_atomic(operation, dtype, self.hardware)
        self._order.next_atomic(operation, dtype)

    def garbage(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """What the masked lanes of a load hold when nothing fills them."""
        lanes = _GARBAGE_BYTES[np.arange(math.prod(shape)) % len(_GARBAGE_BYTES)]
        return np.repeat(lanes, dtype.itemsize).view(dtype).reshape(shape)

    def access(self, kind: str, addresses: np.ndarray, live: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """Check a ``load``, ``store`` or ``atomic`` before it happens, and return its host addresses."""
        rules.check_dtype(dtype, self.hardware)
        width = dtype.itemsize
        if not live.all():
            rules.check_mask(live, self.hardware)
            if kind == "load" and not self.hardware.masks_guard_indirect_loads:
                self._check_masked_lanes(addresses, live, width)
        for region, offsets in self._by_region(addresses[live]):
            if region is None:
                raise Violation("bounds", f"{_KINDS[kind]} outside a tensor, far from every operand")
            positions = region.locate(_KINDS[kind], offsets, width)
            if kind != "load":
                rivals = range(0) if self._racy else range(self._first_of_launch, self._program)
                region.write(positions, width, self._program if kind == "store" else -self._program, rivals)
        self._order.check(kind, addresses[live], self._program)
        return addresses & _HOST_BITS

    def _check_masked_lanes(self, addresses: np.ndarray, live: np.ndarray, width: int) -> None:
        masked = self._by_region(addresses[~live])
        inside = all(region and region.holds(offsets, width).all() for region, offsets in masked)
        if not inside and not rules.is_plain_run(addresses):
            raise Violation(
                "bounds", "a masked lane of an indirect load is outside a tensor, and this chip reads it"
            )

    def _by_region(self, addresses: np.ndarray) -> Iterator[tuple[Region | None, np.ndarray]]:
        """The addresses as offsets, in groups by the region that their pointers came from."""
        while addresses.size:
            tags = addresses >> np.uint64(_TAG_SHIFT)
            tag, same = int(tags[0]), tags == tags[0]
            region = self._regions[tag - 1] if 1 <= tag <= len(self._regions) else None
            yield region, (addresses[same] & _HOST_BITS).astype(np.int64) - (region.start if region else 0)
            addresses = addresses[~same]
