"""The private Triton names with which a kernel is compiled ahead of its launch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
import triton
from packaging.version import Version
from triton.runtime.jit import JITFunction

from gems_core._compat.compiler_crashes import retry_after_crash
from gems_core.interrupts import raise_if_interrupt
from gems_core.locks import fork_safe_lock
from gems_core.workers import usable_cores

# The interpreter patches triton.language for the whole process, so compiles wait for it too.
lock = fork_safe_lock()

LEVEL = Version(triton.__version__).release[:2]

# A larger size would overflow 32 bits when a kernel rounds it up to whole tiles.
_INT32_HEADROOM_FROM = 2**31 - 2**20

TYPE_NAMES = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.uint16: "u16",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.uint64: "u64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
}


@dataclass(frozen=True)
class Address:
    """Stands in for a tensor where only its dtype and its address, or alignment, matter."""

    dtype: torch.dtype
    address: int
    is_within_2_gib: bool = False

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        """AMD's backend compiles other loads for a pointer whose offsets fit in 31 bits."""
        return 0 if self.is_within_2_gib else 2**31

    @property
    def traits(self) -> tuple[bool, bool]:
        """What a compiler may specialise on."""
        return self.address % 16 == 0, self.is_within_2_gib


def python_function(value: object) -> FunctionType | None:
    """The function under ``@triton.jit``, if `value` is one."""
    function = getattr(value, "fn", None) if isinstance(value, triton.KernelInterface) else None
    return function if isinstance(function, FunctionType) else None


def libdevice() -> Any:
    """The module that each backend's compiler replaces with its own mathematical functions."""
    return importlib.import_module("triton.language.extra.libdevice")


def jit(function: FunctionType, unspecialised: Sequence[str] = ()) -> Any:
    """``triton.jit``, whatever ``TRITON_INTERPRET`` says."""
    return JITFunction(function, do_not_specialize=list(unspecialised))


def parameter_types(kernel: Any, args: Sequence[Any]) -> list[str]:
    """How the kernel's signature spells each argument's type; ``constexpr`` for one that is compiled in."""
    return [_type_name(parameter, value) for parameter, value in zip(kernel.params, args, strict=True)]


def _type_name(parameter: Any, value: Any) -> str:
    if parameter.is_constexpr or value is None:
        return "constexpr"
    if isinstance(value, Address):
        return "*" + TYPE_NAMES[value.dtype]
    if parameter.annotation_type:
        return str(parameter.annotation_type)
    if isinstance(value, bool | float):
        return "i1" if isinstance(value, bool) else "fp32"
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value <= 2**63 - 1 else "u64"


def needs_widening(value: object) -> bool:
    """Whether `value` must be declared 64 bits wide, because Triton alone would pass it in 32."""
    return isinstance(value, int) and _INT32_HEADROOM_FROM <= value < 2**31


def kernel_source(kernel: Any, args: Sequence[Any]) -> Any:
    """What ``triton.compile`` takes, specialised as a launch with `args` would be."""
    aligned = [i for i, value in enumerate(args) if isinstance(value, Address) and value.address % 16 == 0]
    keys = kernel.arg_names if LEVEL >= (3, 2) else range(len(args))
    signature = dict(zip(keys, parameter_types(kernel, args), strict=True))
    constants = {key: value for key, value in zip(keys, args, strict=True) if signature[key] == "constexpr"}
    if LEVEL >= (3, 3):
        attributes = {(i,): [["tt.divisibility", 16]] for i in aligned}
        return triton.compiler.ASTSource(kernel, signature, constants, attributes)
    signature = {key: name for key, name in signature.items() if key not in constants}
    if LEVEL == (3, 2):
        hints = {"tt.divisibility": aligned, "tt.equal_to": []}
        descriptor = triton.backends.compiler.AttrsDescriptor.from_dict(
            {"arg_properties": hints, "cls": "AttrsDescriptor"}
        )
    else:
        descriptor = triton.compiler.AttrsDescriptor(tuple(aligned), ())
    return triton.compiler.ASTSource(kernel, signature, constants, descriptor)


def compile_offline(
    kernel: Any, args: Sequence[Any], options: Mapping[str, Any], target: tuple[str, Any, int]
) -> Any:
    """Compile for `target`, a backend, an architecture and a warp size, with no device present."""
    with lock:
        hash_source(kernel)
        return retry_after_crash(lambda: _compile(kernel, args, options, target))


def cache_folder() -> Path:
    """Where Triton keeps compiled kernels."""
    if hasattr(triton, "knobs"):
        return Path(triton.knobs.cache.dir)
    return Path(os.environ.get("TRITON_CACHE_DIR", "").strip() or triton.runtime.cache.default_cache_dir())


def hash_source(function: object, callers: tuple[object, ...] = ()) -> None:
    """Have Triton hash a ``@triton.jit`` function, after each one that it calls.

    Triton 3.6 counts a callee's constants in its caller's hash only if it has hashed that callee before. A
    kernel's key in the disk cache would so depend on what the process had compiled earlier.
    """
    if not isinstance(function, JITFunction) or any(function is caller for caller in callers):
        return
    with lock:
        if function.hash is not None:
            return
        names, known = function.fn.__code__.co_names, function.fn.__globals__
        named = [known[name] for name in names if name in known]
        modules = [x for x in named if isinstance(x, ModuleType) and x is not triton.language]
        for value in (*named, *(vars(module).get(name) for module in modules for name in names)):
            hash_source(value, (*callers, function))
        try:
            function.cache_key  # noqa: B018
        except BaseException:
            function.hash = None  # Triton leaves a placeholder, which all functions of this name would share.
            raise


def _compile(
    kernel: Any, args: Sequence[Any], options: Mapping[str, Any], target: tuple[str, Any, int]
) -> Any:
    gpu = triton.backends.compiler.GPUTarget(*target)
    return triton.compile(kernel_source(kernel, args), target=gpu, options=_with_defaults(options))


def _with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """Triton 3.9 warns unless ``enable_fp_fusion`` is given, and a program may make warnings errors."""
    language = getattr(getattr(triton, "knobs", None), "language", None)
    if language is None or not hasattr(language, "fp_fusion_enabled"):
        return dict(options)
    return {"enable_fp_fusion": language.default_fp_fusion, **options}


def fill_disk_cache(
    jobs: Sequence[tuple[Any, Sequence[Any], Mapping[str, Any]]], target: tuple[str, Any, int]
) -> None:
    """Compile in threads, on a Triton that does so itself. Failures show again in `compile_offline`."""
    threads = min(len(jobs), usable_cores())
    if threads < 2 or not hasattr(triton, "AsyncCompileMode"):
        return
    with lock:
        pool = ThreadPoolExecutor(threads)
        try:
            # Hashing Triton is slow, so it is done once and not by each thread.
            triton.runtime.cache.triton_key()
            for kernel, _, _ in jobs:
                hash_source(kernel)
            wait([pool.submit(_compile, *job, target) for job in jobs])
        except Exception as error:  # No thread starts at exit, or past a container's limit.
            raise_if_interrupt(error)
        finally:
            pool.shutdown(cancel_futures=True)


def compile_on_device(
    kernel: Any, grid: tuple[int, ...], args: Sequence[Any], options: Mapping[str, Any]
) -> Callable[[tuple[int, ...], Sequence[Any]], None]:
    """Compile for the current device as a launch would, and give what launches it on real tensors."""
    options = _with_defaults(options)
    # Some forks honour `warmup` only when their cache misses, and would otherwise launch on the placeholders.
    own = JITFunction(kernel.fn, do_not_specialize=kernel.do_not_specialize)
    with lock:
        # `own.warmup` would replace the pointers with aligned ones.
        compiled = retry_after_crash(lambda: own.run(*args, grid=grid, warmup=True, **options))
        compiled._init_handles()  # Loads the binary, which fails here if the device cannot hold it.
    return lambda grid, values: own[grid](*values, **options)
