"""The steps of a route: plain data, each with a method that takes the call's tensors and their addresses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gems_core.plugin import NativeKernel
from gems_core.runtime.memory import Place


class Step(Protocol):
    def run(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> None: ...


class NativeLaunch(NamedTuple):
    """A launch through the backend's `Driver`, which the gate can make too."""

    kernel: NativeKernel
    grid: tuple[int, ...]
    words: tuple[int, ...]
    pointers: tuple[tuple[int, int], ...]
    """Each word that holds an offset into a tensor, and that tensor's slot."""

    def run(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> None:
        words = list(self.words)
        for position, slot in self.pointers:
            words[position] += addresses[slot]
        if all(self.grid):
            self.kernel.launch(self.grid, words)


class TritonLaunch(NamedTuple):
    """A launch through Triton's own launcher."""

    launch: Callable[[tuple[int, ...], Sequence[Any]], None]
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    """With a `Place` for each pointer."""

    def run(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> None:
        self.launch(self.grid, [a.view(tensors[a.slot]) if type(a) is Place else a for a in self.args])


class SortStep(NamedTuple):
    keys: Place
    sorted_keys: Place
    order: Place

    def run(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> None:
        keys, sorted_keys, order = (place.view(tensors[place.slot]) for place in self)
        torch.sort(keys, stable=True, out=(sorted_keys, order))
