"""Recognising an NVIDIA GPU, and reading its constants."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from gems_core.plugin import Card, Hardware, Unavailable
from gems_cuda import nvml, primitives, stock

_OLDEST_TRITON = (3, 4)
# The driver and `kernels.shared_memory` depend on how Triton lays out a kernel's parameters and memory.
_NEWEST_KNOWN_TRITON = (3, 9)
_OPTIONS = frozenset({"num_warps", "num_stages", "maxnreg", "debug", "sanitize_overflow", "enable_fp_fusion"})
# Later cards have dependent launches too, but they have been tried on this one only.
_DEPENDENT_LAUNCH_ARCH = 90
# CUDA 12.3, as the driver numbers it, is the first whose graphs can describe a dependent launch.
_DEPENDENT_LAUNCH_DRIVER = 12_030
# Virtual GPUs, Jetson modules and older cards go by the name of their product line alone.
_NVIDIA_NAME = re.compile(r"NVIDIA|\(nvgpu\)|^(GRID|Tesla|Quadro|GeForce|Orin|Thor)\b", re.IGNORECASE)
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/nvgpu")
_NO_DEVICE = "no NVIDIA GPU is visible; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
_OLDEST_CAPABILITY = (8, 0)
_INTEGERS = (torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ATOMICS = frozenset(
    [(operation, dtype) for operation in ("add", "max", "min", "cas") for dtype in _INTEGERS]
    + [("add", torch.float32), ("add", torch.float64)]
)


def probe() -> Unavailable | None:
    """Never starts CUDA, which would stop a program from forking or from choosing its devices."""
    # Other vendors' devices also call themselves cuda, and one imitates NVIDIA's management library.
    if "torch_xmlir" in sys.modules:
        return Unavailable("torch_xmlir is loaded, so the cuda device is not NVIDIA's")
    if torch.version.cuda is None or torch.version.hip:
        return Unavailable(f"torch {torch.__version__} is not built for CUDA; install a CUDA build of torch")
    if fault := _device_fault():
        return Unavailable(fault)
    if _triton_version() < _OLDEST_TRITON:
        return Unavailable("Triton 3.4 or later is not installed; install the version that torch asks for")
    return None


def _device_fault() -> str | None:
    # Until CUDA runs, even torch's `device_count` starts it whenever NVML's answer is not enough.
    cards = _cards_in_use() if torch.cuda.is_initialized() else nvml.visible_cards()
    if cards is None:
        # Some containers and Jetson systems have the driver without NVML.
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
        return _NO_DEVICE if hidden or not any(map(os.path.exists, _DRIVER_FILES)) else None
    if not cards:
        return _NO_DEVICE
    name, capability, _ = max(cards, key=lambda card: card.capability)
    if not _NVIDIA_NAME.search(name):
        return f"the cuda device is named {name!r}, which is not an NVIDIA GPU that gems knows"
    if capability < _OLDEST_CAPABILITY:
        return f"Triton needs compute capability 8.0 or later, which the {name} lacks"
    return None


def _cards_in_use() -> list[nvml.Card]:
    return [
        nvml.Card(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
        for index in range(torch.cuda.device_count())
    ]


def _driver_version() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _triton_version() -> tuple[int, int]:
    """The installed Triton's major and minor version, read without importing it."""
    # Nightly builds of torch supply it under a name of their own.
    for name in ("triton", "pytorch-triton") if importlib.util.find_spec("triton") else ():
        for distribution in importlib.metadata.distributions(name=name):
            version = Version(distribution.version)
            return version.major, version.minor
    return 0, 0


def is_known_triton() -> bool:
    """Whether it is known what parameters and shared memory the installed Triton gives a kernel."""
    return _triton_version() <= _NEWEST_KNOWN_TRITON


def _options(triton: tuple[int, int], dependent_launch: bool) -> frozenset[str]:
    offered = {
        "shared_bytes": triton <= _NEWEST_KNOWN_TRITON,
        "launch_pdl": dependent_launch,
        "enable_reflect_ftz": triton >= primitives.KEEPS_SUBNORMALS_FROM,
    }
    return _OPTIONS | {name for name, known in offered.items() if known}


class _Chip(NamedTuple):
    """As ``torch.cuda.get_device_properties`` describes it."""

    name: str
    arch: int
    units: int
    threads_in_a_unit: int
    shared_bytes: int
    cache_bytes: int


_KIB, _MIB = 2**10, 2**20
_CARDS = {
    "a100-40gb": _Chip("NVIDIA A100-SXM4-40GB", 80, 108, 2048, 163 * _KIB, 40 * _MIB),
    "a100-80gb": _Chip("NVIDIA A100-SXM4-80GB", 80, 108, 2048, 163 * _KIB, 40 * _MIB),
    "l4": _Chip("NVIDIA L4", 89, 58, 1536, 99 * _KIB, 48 * _MIB),
    "l40s": _Chip("NVIDIA L40S", 89, 142, 1536, 99 * _KIB, 96 * _MIB),
    "h100": _Chip("NVIDIA H100 80GB HBM3", 90, 132, 2048, 227 * _KIB, 50 * _MIB),
    "h100-pcie": _Chip("NVIDIA H100 PCIe", 90, 114, 2048, 227 * _KIB, 50 * _MIB),
    "h200": _Chip("NVIDIA H200", 90, 132, 2048, 227 * _KIB, 60 * _MIB),
}


def _hardware(chip: _Chip, triton: tuple[int, int], dependent_launch: bool) -> Hardware:
    return Hardware(
        name=chip.name,
        compute_units=chip.units,
        arch=str(chip.arch),
        triton_version=triton,
        warp_size=32,
        local_memory_bytes=chip.shared_bytes,
        cache_bytes=chip.cache_bytes,
        max_programs=2**31 - 1,
        dtypes=frozenset({torch.int8, torch.uint8, torch.int16, *_INTEGERS, *_FLOATS}),
        atomics=_ATOMICS,
        dot_dtypes=frozenset(_FLOATS) - {torch.float64},
        # cuBLAS puts this variable above the program's own settings.
        dot_tf32=os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() != "0",
        options=_options(triton, dependent_launch),
        column_sums_up_to=8192,
        device_assert=True,
        primitives=primitives.for_triton(triton),
        stock_scatter_races=stock.races,
        stock_philox_threads=stock.philox_threads(chip.units, chip.threads_in_a_unit),
        stock_attention_is_cudas=True,
    )


@functools.cache
def of_device(index: int) -> Hardware:
    card: Any = torch.cuda.get_device_properties(index)  # Its stub lacks the opt-in limit.
    chip = _Chip(
        card.name,
        card.major * 10 + card.minor,
        card.multi_processor_count,
        card.max_threads_per_multi_processor,
        card.shared_memory_per_block_optin,
        card.L2_cache_size,
    )
    dependent_launch = chip.arch == _DEPENDENT_LAUNCH_ARCH and _driver_version() >= _DEPENDENT_LAUNCH_DRIVER
    return _hardware(chip, _triton_version(), dependent_launch)


def compile_target(arch: int) -> tuple[str, int, int]:
    return "cuda", arch, 32


def cards() -> dict[str, Card]:
    """Each as `of_device` would find it, under a driver that has dependent launches."""
    if not _OLDEST_TRITON <= (triton := _triton_version()) <= _NEWEST_KNOWN_TRITON:
        return {}
    return {
        name: Card(_hardware(chip, triton, chip.arch == _DEPENDENT_LAUNCH_ARCH), compile_target(chip.arch))
        for name, chip in _CARDS.items()
    }


def _simulated_h100(name: str, units: int, cache: int) -> Hardware:
    chip = _CARDS["h100"]._replace(name=name, units=units, cache_bytes=cache)
    hardware = _hardware(chip, primitives.KEEPS_SUBNORMALS_FROM, dependent_launch=True)
    return replace(hardware, stock_philox_threads=units * chip.threads_in_a_unit, dot_tf32=True)


PROFILES = {
    "h100": _simulated_h100("NVIDIA H100 (simulated)", units=132, cache=50 * _MIB),
    # Tensors small enough to simulate fill this chip, and so reach the kernels meant for large ones.
    "one-sm": _simulated_h100("one multiprocessor of an H100", units=1, cache=512 * _KIB),
}
