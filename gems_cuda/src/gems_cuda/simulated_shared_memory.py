"""The simulator's model of the plugin's inline PTX, and of the shared memory that ``shared_bytes`` adds."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from gems_cuda.primitives import RECIPROCAL, SIGN_BITS

_LAST_BYTES = re.compile(
    r".*%dynamic_smem_size; sub\.s32 (\w+), \1, (\d+);.*global_smem; add\.s32 \$0, \$0, \1; \}"
)
_LOAD = re.compile(r"ld\.shared\.u(8|16|32) \$0, \[\$1\];")
_UPDATE = re.compile(
    r"\{ \.reg \.pred (\w+); setp\.ge\.s32 \1, \$1, 0; @\1 "
    r"(?:st\.shared\.b(8|16|32)|red\.shared\.(add\.f32|add\.s32|max\.s32|min\.s32)) \[\$1\], \$2; \}"
)
_RANKED_INCREMENT = re.compile(r"\{ .*vote\.sync\.ballot.*%lanemask_lt.*st\.shared\.b32 \[\$1\].* \}")
_REDUCTIONS: dict[str, tuple[np.ufunc, type]] = {
    "add.f32": (np.add, np.float32),
    "add.s32": (np.add, np.int32),
    "max.s32": (np.maximum, np.int32),
    "min.s32": (np.minimum, np.int32),
}
# The block's address. It is not 0, as on a card, where Triton's own shared memory comes first.
_START = 1024
_GARBAGE = 0x5A
"""The byte that fills the block before a kernel has written it."""


class SharedMemory:
    def __init__(self, size: int) -> None:
        self._block = np.full(size, _GARBAGE, np.uint8)
        self._since_barrier: str | None = None

    def barrier(self) -> None:
        self._since_barrier = None

    def run(self, text: str, operands: list[np.ndarray]) -> np.ndarray:
        """The 32-bit result of one piece of inline assembly."""
        if text == RECIPROCAL:
            return np.reciprocal(operands[0]).view(np.int32)
        if text == SIGN_BITS:
            return operands[0] >> 31
        if match := _LAST_BYTES.fullmatch(text):
            if int(match[2]) != self._block.size:
                raise ValueError(
                    f"in shared memory, a block of {match[2]} bytes, and the launch has {self._block.size}"
                )
            return np.array([_START], np.int32)
        if match := _LOAD.fullmatch(text):
            cells, places = self._reach("a load", operands[0], f"uint{match[1]}")
            return cells[places].astype(np.int32)
        if _RANKED_INCREMENT.fullmatch(text):
            cells, places = self._reach("an atomic", operands[0], np.int32)
            ranks = cells[places] + np.tril(places[:, None] == places, -1).sum(1, dtype=np.int32)
            np.add.at(cells, places, 1)
            return ranks
        if not (match := _UPDATE.fullmatch(text)):
            raise ValueError(f"the simulator does not know {text!r}")
        addresses, words = np.broadcast_arrays(*operands)
        live = addresses >= 0
        if match[2]:
            cells, places = self._reach("a store", addresses[live], f"uint{match[2]}")
            cells[places] = words[live]
        else:
            function, dtype = _REDUCTIONS[match[3]]
            cells, places = self._reach("an atomic", addresses[live], dtype)
            function.at(cells, places, words[live].view(dtype))
        return np.zeros_like(addresses)

    def _reach(self, kind: str, addresses: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        """The block as cells of `dtype`, and the cell at each address."""
        if self._since_barrier not in (None, kind):
            raise ValueError(
                f"in shared memory, {kind} follows {self._since_barrier} with no barrier between"
            )
        self._since_barrier = kind
        cells = self._block.view(dtype)
        places, within = np.divmod(addresses - _START, cells.itemsize)
        if (stray := (places < 0) | (places >= cells.size) | (within != 0)).any():
            where = f"byte {addresses[stray][0] - _START} of a block of {self._block.size}"
            raise ValueError(f"in shared memory, {kind} of {cells.itemsize} bytes at {where}")
        return cells, places
