"""Loading and launching kernels through NVIDIA's driver. launch.cpp makes the same launch for the gate."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from gems_core.plugin import Driver, NativeKernel
from gems_cuda import hardware

# A dependent launch may start before earlier work has ended. Triton 3.4's own `gdc_wait` does not compile.
_AWAIT_EARLIER_WORK = (
    'tl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)'
)
# Triton's own launcher gives a kernel these, and nothing here does.
_NEEDS_TRITON = (
    "global_scratch_size",
    "profile_scratch_size",
    "launch_cooperative_grid",
    "instrumentation_mode",
)
# Each kernel ends with pointers to that scratch. The driver reads no more of them than the kernel declares.
_NO_SCRATCH = (0, 0)
_SHARED_WITHOUT_OPTING_IN = 48 * 2**10

# Numbers from cuda.h.
_STATIC_SHARED_BYTES, _MOST_DYNAMIC_SHARED_BYTES = 1, 8
_PREFER_SHARED = 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_INVALID_CONTEXT = 201

_POINTER = ctypes.c_void_p


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("pad", ctypes.c_int), ("value", ctypes.c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", _POINTER),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


_DEPENDENT = ctypes.pointer(_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))


@functools.cache
def _libraries() -> tuple[Any, Any]:
    """The driver, and torch's function that gives a device's current stream."""
    return ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _libraries()[0].cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA driver error {status}: {(text.value or b'unknown').decode()}")


def _enter_context(device: int) -> None:
    """A thread has no context until it has used the device in some way other than a cached allocation."""
    cuda, context = _libraries()[0], _POINTER()
    _check(cuda.cuCtxGetCurrent(ctypes.byref(context)))
    if not context:
        _check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
        _check(cuda.cuCtxSetCurrent(context))


@functools.cache
def _target(device: int) -> tuple[str, int, int] | None:
    """None for another vendor's device that calls itself cuda, or for a Triton that is not known."""
    if hardware.probe() is not None or not hardware.is_known_triton():
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return hardware.compile_target(major * 10 + minor)


def _load(compiled: Any, options: Mapping[str, Any], device: int) -> NativeKernel | None:
    metadata, (cuda, current_stream) = compiled.metadata, _libraries()
    if metadata.num_ctas != 1 or any(getattr(metadata, name, None) for name in _NEEDS_TRITON):
        return None
    added = options.get("shared_bytes", 0)
    shared = -(-metadata.shared // 16) * 16 + added if added else metadata.shared
    function = _function(compiled.asm["cubin"], metadata.name, shared, device)
    # Loads in flight need L1 cache, so a kernel with a block of its own takes no more than that block.
    if shared > _SHARED_WITHOUT_OPTING_IN and not added:
        _check(cuda.cuFuncSetCacheConfig(function, _PREFER_SHARED))
    threads, dependent = 32 * metadata.num_warps, int(bool(options.get("launch_pdl")))

    def launch(grid: Sequence[int], words: Sequence[int]) -> None:
        count, stream = len(words) + len(_NO_SCRATCH), _POINTER()
        values = (ctypes.c_int64 * count)(*words, *_NO_SCRATCH)
        first = ctypes.addressof(values)
        places = (_POINTER * count)(*range(first, first + 8 * count, 8))
        if current_stream(device, ctypes.byref(stream)):
            raise RuntimeError(f"torch gives no current stream for the device {device}")
        config = ctypes.byref(
            _LaunchConfig(tuple(grid), (threads, 1, 1), shared, stream, _DEPENDENT, dependent)
        )
        if (status := cuda.cuLaunchKernelEx(config, function, places, None)) == _INVALID_CONTEXT:
            _enter_context(device)
            status = cuda.cuLaunchKernelEx(config, function, places, None)
        _check(status)

    addresses = (
        ctypes.cast(each, _POINTER).value or 0 for each in (cuda.cuLaunchKernelEx, current_stream, function)
    )
    return NativeKernel(launch, (*addresses, threads, shared, dependent))


def _function(cubin: bytes, name: str, shared: int, device: int) -> ctypes.c_void_p:
    cuda, module, function, static = _libraries()[0], _POINTER(), _POINTER(), ctypes.c_int()
    _enter_context(device)
    _check(cuda.cuModuleLoadData(ctypes.byref(module), cubin))
    _check(cuda.cuModuleGetFunction(ctypes.byref(function), module, name.encode()))
    # The limit counts the kernel's static shared memory too, so 1 KiB is left for that.
    if shared > _SHARED_WITHOUT_OPTING_IN - 2**10:
        _check(cuda.cuFuncGetAttribute(ctypes.byref(static), _STATIC_SHARED_BYTES, function))
        most = (hardware.of_device(device).local_memory_bytes or 0) - static.value
        if shared > most:
            raise RuntimeError(f"it needs {shared} bytes of shared memory, and the device has {most}")
        _check(cuda.cuFuncSetAttribute(function, _MOST_DYNAMIC_SHARED_BYTES, most))
    return function


def _assembly(options: Mapping[str, Any]) -> Any:
    from gems_cuda.simulated_shared_memory import SharedMemory

    return SharedMemory(options.get("shared_bytes", 0))


DRIVER = Driver(
    target=_target,
    load=_load,
    source=Path(__file__).with_name("launch.cpp"),
    prologue=lambda options: _AWAIT_EARLIER_WORK if options.get("launch_pdl") else "",
    assembly=_assembly,
)
