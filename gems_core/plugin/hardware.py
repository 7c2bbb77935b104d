"""What a chip and its compiler can do. The core reads these fields and never a vendor's name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gems_core.expression import Expr
from gems_core.expression.spellings import SPELLINGS
from gems_core.plugin.plans import Decline
from gems_core.plugin.validation import expect, expect_annotated_types
from gems_core.problems import Scatter

_COMMON_DTYPES = frozenset(
    {
        torch.int8,
        torch.uint8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.float16,
        torch.bfloat16,
        torch.float32,
    }
)

_ATOMICS = ("add", "max", "min", "cas", "and", "or", "xor", "xchg")
_POWERS_OF_TWO = ("vector_bytes", "preferred_tile")
_POSITIVE = (
    *_POWERS_OF_TWO,
    "compute_units",
    "warp_size",
    "local_memory_bytes",
    "max_programs",
    "max_tile_elements",
    "max_tile_rank",
    "max_reduce_elements",
    "stock_philox_threads",
)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device under one compiler. The defaults promise no atomics, no asserts and no float64.

    The portable kernels adapt to it, and the simulator holds every kernel to its limits.
    """

    name: str
    """The chip's name, which also keys its tuning table."""
    compute_units: int
    """Multiprocessors, vector cores or clusters: how many programs it takes to fill the chip."""
    arch: str = ""
    """The compiler's name for the chip."""
    triton_version: tuple[int, int] = (3, 0)
    """The level of Triton's language that the compiler accepts."""
    warp_size: int | None = None
    """The lanes in a warp or a wavefront."""
    vector_bytes: int = 16
    """The widest single access; a power of two."""
    local_memory_bytes: int | None = None
    """On-chip memory for one program."""
    cache_bytes: int | None = None
    """The last-level cache."""

    max_programs: int = 65535
    """The limit on the product of a grid's axes."""
    preferred_tile: int = 1024
    """The elements that a portable kernel takes at a time; a power of two."""
    max_tile_elements: int = 2**20
    """The most elements in one block."""
    max_tile_rank: int | None = None
    """The most axes of one block."""
    max_reduce_elements: int | None = None
    """The most lanes that one ``tl.sum`` or ``tl.max`` may reduce."""
    column_sums_up_to: int = 0
    """The longest row for which the backend's own kernel takes a Reduce that has `Reduce.column_sums`."""
    reduce_last_axis_only: bool = False
    """A reduction may only run over a block's last axis."""

    dtypes: frozenset[torch.dtype] = _COMMON_DTYPES
    """What kernels may load and store. An unsigned integer goes with the signed one of its width. By
    default: the signed integers, uint8, float16, bfloat16 and float32."""
    atomics: frozenset[tuple[str, torch.dtype]] = frozenset()
    """Pairs such as ``("add", torch.float32)`` that are correct under contention. The portable kernels use
    ``add``, ``max``, ``min`` and ``cas``; the simulator also knows ``and``, ``or``, ``xor`` and ``xchg``."""
    dot_dtypes: frozenset[torch.dtype] = frozenset()
    """The floats that ``tl.dot`` multiplies without cutting them short. Any other's products take plain
    multiplications."""
    dot_tf32: bool = False
    """``tl.dot`` also takes ``input_precision="tf32"``."""
    options: frozenset[str] = frozenset()
    """The launch options that the compiler accepts, such as ``"num_warps"``."""
    device_assert: bool = False
    """``tl.device_assert`` reliably reports a bad index. Unless this is true and `options` has ``"debug"``,
    gems checks each served call's indices on the host."""
    masks_guard_indirect_loads: bool = True
    """If false, masked lanes of a load that is not a plain run are read too, and must be in bounds."""
    masked_load_fills_other: bool = True
    """If false, masked lanes of a load hold garbage whatever ``other=`` says."""
    tail_masks_only: bool = False
    """If true, a mask may only cut off the end of each axis of a tile, as ``offset < n`` does."""
    exact_int32_division: bool = True
    """If false, a block is divided exactly only in 64 bits, which the portable kernels then use."""
    exact_bfloat16_access: bool = True
    """If false, the compiler's own loads and stores of bfloat16 change some values, and portable scans
    decline it."""
    indirect_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The launch options that a portable kernel needs here, since it computes each lane's address."""

    primitives: Mapping[str, str | Callable[..., Expr] | Decline] = field(default_factory=dict, hash=False)
    """The primitives of `expression` that the compiler spells differently or gets wrong, by name or as in
    ``"tanh.float32"`` and ``"cast.float32.bfloat16"``. Each has Triton's text, such as ``"tl.exp({0})"``; or
    a formula of its operands, which may use the primitive itself, such as one of `formulas`; or a `Decline`,
    which leaves every call that needs it to stock PyTorch."""

    stock_scatter_races: Callable[[Scatter], bool] | None = None
    """Whether stock PyTorch applies a problem's updates in no fixed order here, so that kernels may too.

    Wherever it does not say so, a problem whose order shows in its result is `Scatter.deterministic`."""

    stock_philox_threads: int | None = None
    """Says that stock PyTorch draws random numbers here as ATen's CUDA kernels do, with at most so many
    threads. Without it, gems' numbers are not stock's, and only ``routing="always"`` serves such calls."""

    stock_attention_is_cudas: bool = False
    """Stock's flash, efficient and cuDNN attentions keep their log-sum-exp as in PyTorch's CUDA build. Unless
    that is known, gems serves none of them that has a backward pass, which stock might be left to run."""

    def __post_init__(self) -> None:
        expect_annotated_types(self)
        expect(self, "name", self.name.strip(), "the chip's name")
        for name in _POSITIVE:
            expect(self, name, getattr(self, name) is None or getattr(self, name) > 0, "positive")
        for name in _POWERS_OF_TWO:
            expect(self, name, getattr(self, name).bit_count() == 1, "a power of two")
        named = all(key.partition(".")[0] in SPELLINGS for key in self.primitives)
        primitives = ", ".join(name for name in SPELLINGS if "." not in name)
        expect(self, "primitives", named, f"keyed by the names of primitives ({primitives})")
        known = all(operation in _ATOMICS for operation, _ in self.atomics)
        expect(self, "atomics", known, f"pairs of an operation ({', '.join(_ATOMICS)}) and a dtype")

    def assert_options(self) -> dict[str, bool]:
        """The launch options that keep a kernel's own asserts, without Triton's overflow checks."""
        wanted = {"debug": True, "sanitize_overflow": False} if self.device_assert else {}
        return {name: value for name, value in wanted.items() if name in self.options}
