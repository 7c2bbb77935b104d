"""Recognising an NVIDIA GPU, and reading its constants."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import sys
from typing import Any

import torch
from packaging.version import Version

from gems_core.plugin import Hardware, Unavailable
from gems_cuda import nvml, stock

_OLDEST_TRITON = (3, 4)
# `kernels.shared_memory` leans on how Triton lays out and names its own.
_NEWEST_KNOWN_TRITON = (3, 9)
_OPTIONS = frozenset({"num_warps", "num_stages", "debug", "sanitize_overflow", "enable_fp_fusion"})
# Later cards have dependent launches too, but they have been tried on this one only.
_CHAINING_ARCH = 90
_OLDEST_CAPABILITY = (8, 0)
_INTEGERS = (torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ATOMICS = frozenset(
    [(operation, dtype) for operation in ("add", "max", "min", "cas") for dtype in _INTEGERS]
    + [("add", torch.float32), ("add", torch.float64)]
)


def probe() -> Unavailable | None:
    # Other vendors' devices also call themselves cuda, and one imitates NVIDIA's management library.
    if "torch_xmlir" in sys.modules:
        return Unavailable("torch_xmlir is loaded, so the cuda device is not NVIDIA's")
    if torch.version.cuda is None or torch.version.hip:
        return Unavailable(f"torch {torch.__version__} is not built for CUDA; install a CUDA build of torch")
    if not torch.cuda.device_count():
        return Unavailable("torch finds no CUDA device; check the driver and CUDA_VISIBLE_DEVICES")
    name, capability = max(_cards(), key=lambda card: card[1])
    if "NVIDIA" not in name.upper():
        return Unavailable(f"the cuda device is named {name!r}, which is not an NVIDIA GPU that gems knows")
    if capability < _OLDEST_CAPABILITY:
        return Unavailable(f"Triton needs compute capability 8.0 or later, which the {name} lacks")
    if _triton_level() < _OLDEST_TRITON:
        return Unavailable("Triton 3.4 or later is not installed; install the version that torch asks for")
    return None


def _cards() -> list[nvml.Card]:
    """Starting CUDA would stop a program from forking or from choosing its devices, so ask NVML first."""
    listed = [] if torch.cuda.is_initialized() else nvml.cards()
    return listed or [(torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0))]


def _triton_level() -> tuple[int, int]:
    """The installed Triton's major and minor version, read without importing it."""
    # Nightly builds of torch supply it under a name of their own.
    for name in ("triton", "pytorch-triton") if importlib.util.find_spec("triton") else ():
        for distribution in importlib.metadata.distributions(name=name):
            version = Version(distribution.version)
            return version.major, version.minor
    return 0, 0


def _options(arch: int, triton: tuple[int, int]) -> frozenset[str]:
    offered = {"shared_bytes": triton <= _NEWEST_KNOWN_TRITON, "launch_pdl": arch == _CHAINING_ARCH}
    return _OPTIONS | {name for name, known in offered.items() if known}


def _described(
    name: str, arch: int, units: int, shared: int, cache: int, triton: tuple[int, int]
) -> Hardware:
    return Hardware(
        name=name,
        compute_units=units,
        arch=str(arch),
        triton_version=triton,
        warp_size=32,
        local_memory_bytes=shared,
        cache_bytes=cache,
        max_programs=2**31 - 1,
        dtypes=frozenset({torch.int8, torch.uint8, torch.int16, *_INTEGERS, *_FLOATS}),
        atomics=_ATOMICS,
        options=_options(arch, triton),
        device_assert=True,
        stock_scatter_races=stock.races,
    )


@functools.cache
def of_device(index: int) -> Hardware:
    card: Any = torch.cuda.get_device_properties(index)  # Its stub lacks the opt-in limit.
    arch, shared = card.major * 10 + card.minor, card.shared_memory_per_block_optin
    return _described(
        card.name, arch, card.multi_processor_count, shared, card.L2_cache_size, _triton_level()
    )


PROFILES = {
    "h100": _described("NVIDIA H100 (simulated)", 90, 132, 227 * 2**10, 50 * 2**20, _OLDEST_TRITON),
    # Tensors small enough to simulate fill this chip, and so reach the kernels meant for large ones.
    "one-sm": _described("one multiprocessor of an H100", 90, 1, 227 * 2**10, 2**19, _OLDEST_TRITON),
}
