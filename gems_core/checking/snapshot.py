"""A tensor's values and layout, held on the host."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gems_core._compat.torch_private import const_data_ptr
from gems_core.checking.constants import constant_name
from gems_core.plugin import Operand
from gems_core.problems.layout import MAX_ALIGNMENT, Shape


def stored_shape(shape: Shape, strides: Shape) -> Shape:
    """`shape` with each broadcast axis counted once."""
    return tuple(size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class Snapshot:
    stored: Tensor
    """Contiguous, on the host, of the `stored_shape`."""
    shape: Shape
    strides: Shape
    offset: int
    """The elements between an aligned address and the first."""
    on_host: bool
    """A CPU tensor among the operands of a call on another device."""

    @classmethod
    def of(cls, tensor: Tensor, device: torch.device) -> Snapshot:
        shape, strides = tuple(tensor.shape), tensor.stride()
        distinct = tensor.as_subclass(Tensor).detach().as_strided(stored_shape(shape, strides), strides)
        stored = torch.empty(distinct.shape, dtype=tensor.dtype, device="cpu").copy_(distinct)
        offset = const_data_ptr(tensor) % MAX_ALIGNMENT // tensor.element_size()
        return cls(stored, shape, strides, offset, tensor.device != device)

    def values(self) -> Tensor:
        return self.stored.expand(self.shape)

    def restored(self, device: torch.device | str) -> Tensor:
        """A new tensor with the original's values, strides and alignment."""
        dtype = self.stored.dtype
        elements = self.offset + Operand(self.shape, self.strides, dtype).span // dtype.itemsize
        memory = torch.empty(elements, dtype=dtype, device="cpu" if self.on_host else device)
        memory.as_strided(self.stored.shape, self.strides, self.offset).copy_(self.stored)
        return memory.as_strided(self.shape, self.strides, self.offset)

    def __repr__(self) -> str:
        dtype = constant_name(self.stored.dtype)
        offset = f" offset {self.offset}" if self.offset else ""
        return f"<{dtype}{list(self.shape)} strides {list(self.strides)}{offset}>"
