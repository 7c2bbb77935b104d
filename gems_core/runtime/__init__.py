"""Turning plans into launches on a device. Importing this package loads no Triton."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

Run = Callable[[Sequence[torch.Tensor]], None]
"""A plan made ready; it takes the call's tensors by slot, and last the block of scratch if it has any."""

Step = Callable[[Sequence[torch.Tensor], Sequence[int]], None]
"""One launch or sort of a run; it takes the tensors and their addresses."""

compiled_kernels: set[str] = set()


class DriverLaunch(NamedTuple):
    """A launch that needs no Python."""

    kernel: tuple[int, ...]
    """As `triton_private.DriverKernel.handles`."""
    grid: tuple[int, ...]
    parameters: list[int]
    pointers: list[tuple[int, int]]
    """Each parameter that holds an offset into a tensor, and that tensor's slot."""


@dataclass(frozen=True)
class DeviceRun:
    """A `Run` on a device. It has `launches` if the driver alone can take every step."""

    steps: list[Step]
    launches: list[DriverLaunch] | None

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        for step in self.steps:
            step(tensors, addresses)


def driver_launches(runs: Sequence[Run]) -> list[DriverLaunch] | None:
    launches = []
    for run in runs:
        if not isinstance(run, DeviceRun) or run.launches is None:
            return None
        launches += run.launches
    return launches


class CompileFailure(Exception):
    """The device's compiler refused a kernel. Nothing has been launched."""


def compiled_variants() -> int:
    """How many distinct kernels this process has compiled or loaded."""
    return len(compiled_kernels)
