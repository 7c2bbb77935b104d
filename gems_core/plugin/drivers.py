"""Launching compiled kernels without Triton's launcher, which lets repeated calls stay out of Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gems_core.plugin.hardware import Hardware
from gems_core.plugin.validation import expect_annotated_types

CompileTarget = tuple[str, Any, int]


@dataclass(frozen=True)
class Card:
    """A device that ``gems warm`` can compile for where it is not present."""

    hardware: Hardware
    """Exactly what `Backend.hardware` gives on that device, under the installed torch and Triton."""
    target: CompileTarget
    """What `Driver.target` gives there."""

    def __post_init__(self) -> None:
        expect_annotated_types(self)


@dataclass(frozen=True, eq=False)
class NativeKernel:
    """A kernel that a `Driver` has loaded. It stays loaded for the life of the process."""

    launch: Callable[[Sequence[int], Sequence[int]], None]
    """``launch(grid, words)`` queues it on the device's current stream. The grid has three sizes. There is a
    64-bit word for each argument that is not compiled in, whose low bytes hold the value."""
    handle: tuple[int, ...]
    """The 64-bit words by which ``gems_launch`` in `Driver.source` knows the kernel."""


class Assembly(Protocol):
    """What the simulator calls for the inline assembly of one program."""

    def run(self, text: str, operands: list[Any]) -> Any:
        """The 32-bit result, from NumPy arrays. It raises `ValueError` where the kernel is at fault."""

    def barrier(self) -> None:
        """The program has met ``tl.debug_barrier``."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Driver:
    """A device's own way to load and launch kernels. Without one, gems launches through Triton."""

    target: Callable[[int], CompileTarget | None]
    """For a device's index, Triton's backend, architecture and warp size. None if it is not this driver's."""
    load: Callable[[Any, Mapping[str, Any], int], NativeKernel | None]
    """``load(compiled, options, device)`` takes what ``triton.compile`` gave, with the launch's options. None
    leaves a kernel to Triton's launcher."""
    source: Path
    """C++ that defines ``extern "C" int gems_launch(const int64_t* handle, int device, const int64_t* grid,
    int64_t* words, size_t count)``. It does what `NativeKernel.launch` does, and returns 0 for success.

    It may also define ``extern "C" bool gems_take_state(void* generator, uint64_t count, uint64_t* seed,
    uint64_t* offset)``, which moves a locked ``c10::GeneratorImpl`` on by ``count`` and gives its former
    state. Without it, or where it returns false, gems calls ``get_offset`` and ``set_offset``."""
    prologue: Callable[[Mapping[str, Any]], str] | None = None
    """For a launch's options, a Triton statement for the kernel to begin with, or an empty string."""
    assembly: Callable[[Mapping[str, Any]], Assembly] | None = None
    """For a launch's options, what simulates the inline assembly of one program."""
