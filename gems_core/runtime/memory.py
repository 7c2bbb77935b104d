"""Where a plan's pointers lead: into the call's tensors, or into one block of scratch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gems_core._compat.torch_private import const_data_ptr
from gems_core.plugin import Operand, Plan, Pointer, Scratch, ceil_div
from gems_core.problems.layout import MAX_ALIGNMENT
from gems_core.symbolic import gcd, specialize

SCRATCH_SLOT = -1
_SCRATCH_ALIGNMENT = 256


class Place(NamedTuple):
    """`elements` of `dtype`, from `offset` bytes past the first element of the tensor in `slot`."""

    slot: int
    offset: int
    dtype: torch.dtype
    elements: int
    alignment: int
    is_inside: bool = False
    """It points past its operand's start, so a kernel may step back from it."""

    @property
    def is_within_2_gib(self) -> bool:
        """AMD's compiler then uses offsets of 32 bits without a sign."""
        return not self.is_inside and self.elements * self.dtype.itemsize < 2**31

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        start = (tensor.storage_offset() * tensor.element_size() + self.offset) // self.dtype.itemsize
        view: Any = tensor.new_empty(0, dtype=self.dtype)
        view.set_(tensor.untyped_storage(), start, (self.elements,), (1,))
        # Triton asks for both. torch's own `data_ptr` would copy a tensor that is shared until written.
        address, reach = const_data_ptr(view), 0 if self.is_within_2_gib else 2**31
        view.data_ptr, view.ptr_range = lambda: address, lambda: reach
        return view


class Memory:
    def __init__(self, plan: Plan, operands: Mapping[str, Operand]) -> None:
        self.operands = operands
        self.scratch_bytes = 0
        self._scratch_offsets = {}
        for scratch in plan.scratch:
            self._scratch_offsets[scratch] = self.scratch_bytes
            blocks = ceil_div(scratch.elements * scratch.dtype.itemsize, _SCRATCH_ALIGNMENT)
            self.scratch_bytes += (blocks or 1) * _SCRATCH_ALIGNMENT

    def place(self, value: Pointer | Scratch) -> Place:
        if isinstance(value, Scratch):
            return Place(
                SCRATCH_SLOT, self._scratch_offsets[value], value.dtype, value.elements, MAX_ALIGNMENT
            )
        if value.operand not in self.operands:
            raise LookupError(
                f"the problem has no operand {value.operand!r}; it has {', '.join(self.operands)}"
            )
        operand, width = self.operands[value.operand], value.dtype.itemsize
        offset = value.offset * width
        alignment = specialize(gcd(operand.alignment, offset))
        elements = (operand.span - offset) // width
        return Place(operand.slot, operand.offset + offset, value.dtype, elements, alignment, bool(offset))
