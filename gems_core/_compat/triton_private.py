"""Every use of a private Triton name: compiling ahead of a launch, launching directly, interpreting."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from packaging.version import Version
from triton.runtime.jit import JITFunction

from gems_core.errors import BackendError
from gems_core.locks import fork_safe_lock

# The interpreter patches triton.language for the whole process, so compiles wait for it too.
lock = fork_safe_lock()

_LEVEL = Version(triton.__version__).release[:2]
_DIRECT_LAUNCH_LEVELS = ((3, 4), (3, 9))
_OLDEST_INTERPRETER = (3, 5)
_PREFER_NONE = 0
_MOST_PLAIN_SHARED_BYTES = 228 * 2**10

# A larger size would overflow 32 bits when a kernel rounds it up to whole tiles.
_INT32_HEADROOM_FROM = 2**31 - 2**20

_TYPE_NAMES = {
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
}


@dataclass(frozen=True)
class Address:
    """Stands in for a tensor where only its dtype and its address, or alignment, matter."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def python_function(value: object) -> FunctionType | None:
    """The function under ``@triton.jit``, if `value` is one."""
    function = getattr(value, "fn", None) if isinstance(value, triton.KernelInterface) else None
    return function if isinstance(function, FunctionType) else None


def jit(function: FunctionType, unspecialised: Sequence[str] = ()) -> Any:
    """``triton.jit``, whatever ``TRITON_INTERPRET`` says."""
    return JITFunction(function, do_not_specialize=list(unspecialised))


def compile_on_device(
    kernel: Any, grid: tuple[int, ...], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Compile for the current device without launching; pointers in `args` are `Address` values."""
    with lock:
        return _compiled(kernel, grid, args, options)


def _compiled(kernel: Any, grid: tuple[int, ...], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    # `warmup` would replace the pointers with aligned ones, so ask `run` for the same.
    compiled = kernel.run(*args, grid=grid, warmup=True, **tritons_own(options))
    if more := options.get("shared_bytes"):
        # Triton keeps this object, and reads the size from it when it loads the binary and at each launch.
        own = vars(compiled).setdefault("gems_own_shared", -(-compiled.metadata.shared // 16) * 16)
        compiled.metadata = compiled.metadata._replace(shared=own + more)
        backend = triton.compiler.make_backend(compiled.metadata.target)
        compiled.packed_metadata = backend.pack_metadata(compiled.metadata)
    return compiled


def tritons_own(options: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's options without the one that gems carries out itself."""
    return {name: value for name, value in options.items() if name != "shared_bytes"}


def compile_together(
    jobs: Sequence[tuple[Any, tuple[int, ...], Sequence[Any], Mapping[str, Any]]], device: torch.device
) -> None:
    """Compile in threads, on a Triton that does so itself. Failures show again in `compile_on_device`."""

    def load(kernel: Any, grid: tuple[int, ...], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        with torch.get_device_module(device).device(device.index):
            return _compiled(kernel, grid, args, options).run

    def build_launcher(kernel: Any, args: Sequence[Any]) -> None:
        # It depends on the signature alone, and Triton finds it on disk once the kernel is compiled.
        scratch = {
            f"{kind}_scratch_{what}": 0 for kind in ("global", "profile") for what in ("size", "align")
        }
        metadata = SimpleNamespace(launch_cooperative_grid=False, launch_pdl=False, **scratch)
        driver.launcher_cls(kernel_source(kernel, args), metadata)

    if hasattr(triton, "AsyncCompileMode"):
        with lock, ThreadPoolExecutor(2 * len(jobs)) as pool:
            # Hashing Triton and building its driver are slow, so they are done once and not by each thread.
            hashing = pool.submit(getattr(triton.runtime.cache, "triton_key", str))
            driver = triton.runtime.driver.active
            driver.get_current_target()
            for kernel, _, args, _ in jobs if _is_known(driver) else ():
                pool.submit(build_launcher, kernel, args)
            hashing.result()
            for job in jobs:
                pool.submit(load, *job)


def direct_launcher(
    compiled: Any, grid: tuple[int, ...], device: int
) -> Callable[[Sequence[Any]], None] | None:
    """Launches `compiled` on the current stream from raw addresses, skipping Triton's argument binder.

    None where the launcher's convention is not known; ``kernel[grid](...)`` is the way then.
    """
    # Loads the binary, which fails here if the device cannot hold it. Some forks have no `run` until then.
    compiled._init_handles()
    run = compiled.run
    if not _is_known(run):
        return None
    if "gems_own_shared" in vars(compiled):
        # Triton prefers all the shared memory there is, which leaves too little L1 cache for loads in flight.
        ctypes.CDLL("libcuda.so.1").cuFuncSetCacheConfig(ctypes.c_void_p(compiled.function), _PREFER_NONE)
    x, y, z = (*grid, 1, 1)[:3]
    function, metadata = compiled.function, compiled.packed_metadata
    current_stream = triton.runtime.driver.active.get_current_stream

    def launch(args: Sequence[Any]) -> None:
        run(x, y, z, current_stream(device), function, metadata, None, None, None, *args)

    return launch


def _is_known(part: object) -> bool:
    """Whether a launcher or a driver is NVIDIA's, in a Triton whose conventions are known."""
    oldest, newest = _DIRECT_LAUNCH_LEVELS
    return oldest <= _LEVEL <= newest and type(part).__module__ == "triton.backends.nvidia.driver"


@dataclass(frozen=True)
class DriverKernel:
    handles: tuple[int, ...]
    """Addresses of ``cuLaunchKernelEx``, the stream's getter and the kernel; threads; shared bytes; PDL."""
    passed: list[int]
    """The positions of the arguments that are not compiled in."""
    appended: tuple[int, ...] = (0, 0)
    """Triton's own pointers to scratch. The driver reads no more of them than the kernel declares."""


def driver_kernel(compiled: Any) -> DriverKernel | None:
    """None if Triton's launcher would add scratch, or any attribute but that of a dependent launch."""
    run = getattr(compiled, "run", None)
    if not _is_known(run) or not _driver_functions():
        return None
    metadata, types = compiled.metadata, list(compiled.src.signature.values())
    extras = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "gsan_enabled")
    plain = metadata.num_ctas == 1 and metadata.shared <= _MOST_PLAIN_SHARED_BYTES
    if not plain or any(getattr(run, name, 0) for name in extras):
        return None
    if not all(name == "constexpr" or name[0] in "*iu" for name in types):
        return None
    threads, dependent = 32 * metadata.num_warps, int(metadata.launch_pdl)
    handles = (*_driver_functions(), compiled.function, threads, metadata.shared, dependent)
    return DriverKernel(handles, [i for i, name in enumerate(types) if name != "constexpr"])


@functools.cache
def _driver_functions() -> tuple[int, ...]:
    try:
        launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
        stream = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
    except (OSError, AttributeError):
        return ()
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (launch, stream))


def type_name(value: Address | int) -> str:
    """How a kernel's signature spells an argument's type."""
    if isinstance(value, Address):
        return "*" + _TYPE_NAMES[value.dtype]
    if isinstance(value, bool):
        return "i1"
    return "i32" if -(2**31) <= value < _INT32_HEADROOM_FROM else "i64"


def needs_widening(value: object) -> bool:
    """Whether `value` must be declared 64 bits wide, because Triton alone would pass it in 32."""
    return type(value) is int and _INT32_HEADROOM_FROM <= value < 2**31


def variant(kernel: Any, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, ...]:
    """What tells one compiled form of `kernel` from another. Sizes do not."""

    def trait(value: Any) -> Any:
        return type_name(value), isinstance(value, Address) and value.address % 16 == 0

    traits = (
        v if p.is_constexpr or v is None else trait(v) for p, v in zip(kernel.params, args, strict=True)
    )
    return (kernel.fn, *traits, *options.items())


def kernel_source(kernel: Any, args: Sequence[Any]) -> Any:
    """What ``triton.compile`` takes, specialised as a launch with `args` would be."""
    constant = [
        parameter.is_constexpr or value is None for parameter, value in zip(kernel.params, args, strict=True)
    ]
    aligned = [i for i, value in enumerate(args) if isinstance(value, Address) and value.address % 16 == 0]
    keys = kernel.arg_names if _LEVEL >= (3, 2) else range(len(args))
    constants = {key: value for key, value, fixed in zip(keys, args, constant, strict=True) if fixed}
    signature = {
        key: "constexpr" if key in constants else type_name(v) for key, v in zip(keys, args, strict=True)
    }
    if _LEVEL >= (3, 3):
        attributes = {(i,): [["tt.divisibility", 16]] for i in aligned}
        return triton.compiler.ASTSource(kernel, signature, constants, attributes)
    signature = {key: name for key, name in signature.items() if key not in constants}
    if _LEVEL == (3, 2):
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
        gpu = triton.backends.compiler.GPUTarget(*target)
        return triton.compile(kernel_source(kernel, args), target=gpu, options=tritons_own(options))


Hook = Callable[..., Any]
"""Wraps a method of the interpreter's builder: it gets the original method, then its arguments."""


def require_interpreter() -> None:
    """Refuse a Triton whose interpreter lacks the parts that `interpret` patches."""
    if _LEVEL < _OLDEST_INTERPRETER:
        raise BackendError(
            f"simulation needs stock Triton {'.'.join(map(str, _OLDEST_INTERPRETER))} or later, and this is "
            f"Triton {triton.__version__}. A vendor's Triton replaces the stock one, so simulate in another "
            "environment, with gems-core[triton] installed."
        )


def interpret(kernel: Any, grid: tuple[int, ...], args: Sequence[Any], hooks: Mapping[str, Hook]) -> None:
    """Run `kernel` program by program on host memory; pointers in `args` are `Address` values."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    with lock, np.errstate(all="ignore"), contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(_interpreter_patches()))
        wrapped = [
            (builder, name, functools.partial(hook, getattr(builder, name))) for name, hook in hooks.items()
        ]
        stack.enter_context(_replaced(wrapped))
        values = [
            v if p.is_constexpr else _interpreter_value(v) for p, v in zip(kernel.params, args, strict=True)
        ]
        body, extents = _interpreted(kernel.fn), (*grid, 1, 1)[:3]
        builder.set_grid_dim(*extents)
        for program in np.ndindex(*extents):
            builder.set_grid_idx(*program)
            body(*values)


@contextlib.contextmanager
def _replaced(patches: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    absent = object()
    originals = [(owner, name, vars(owner).get(name, absent)) for owner, name, _ in patches]
    try:
        for owner, name, value in patches:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in originals:
            if value is not absent:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)


@functools.cache
def _interpreted(function: FunctionType) -> Callable[..., Any]:
    from triton.runtime import interpreter

    return interpreter.InterpretedFunction(function).rewrite()


@functools.cache
def _interpreter_patches() -> list[tuple[Any, str, Any]]:
    """What Triton's interpreter replaces, recorded once since finding it takes milliseconds."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)
    before = [dict(vars(owner)) for owner in owners]
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patches = [
        (owner, name, value)
        for owner, known in zip(owners, before, strict=True)
        for name, value in vars(owner).items()
        if known.get(name) is not value
    ]
    # Undone here, since Triton before 3.6 keeps no record of what it replaced.
    for owner, name, _ in patches:
        known = before[owners.index(owner)]
        if name in known:
            setattr(owner, name, known[name])
        else:
            delattr(owner, name)
    options = type(builder.options)(sanitize_overflow=False)
    return [
        *patches,
        (JITFunction, "__call__", lambda self, *args, **kwargs: _interpreted(self.fn)(*args, **kwargs)),
        # NumPy 2.4 refuses to turn the interpreter's one-element arrays into loop bounds.
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        # Triton builds its flip from a custom reduction, which the interpreter runs element by element.
        (tl, "flip", _flip),
        (builder, "options", options),
        (builder, "cast_impl", functools.partial(_cast, builder.cast_impl)),
        (builder, "create_dot", functools.partial(_dot, builder.create_dot, builder)),
        (builder, "create_splat", functools.partial(_splat, builder.create_splat)),
        (builder, "create_fp_to_fp", lambda source, dtype, rounding: builder.cast_impl(source, dtype)),
    ]


def _flip(tile: Any, dim: Any = None) -> Any:
    flipped = np.flip(tile.handle.data, -1 if dim is None else operator.index(dim)).copy()
    return tl.tensor(type(tile.handle)(flipped, tile.handle.dtype), tile.type)


def _cast(original: Callable[..., Any], source: Any, dtype: Any) -> Any:
    """Convert to and from bfloat16 through torch, because the interpreter truncates or garbles it."""
    if source.dtype.scalar == tl.bfloat16:
        widened = (source.data.astype(np.uint32) << 16).view(np.float32)
        source = type(source)(widened, tl.float32)
    if dtype.scalar != tl.bfloat16:
        return original(source, dtype)
    rounded = torch.from_numpy(np.array(source.data, dtype=np.float32)).bfloat16()
    return type(source)(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(original: Callable[..., Any], builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    """Widen bfloat16 first, because the interpreter would multiply its bits as integers."""
    left, right = (builder.cast_impl(x, tl.float32) if x.dtype == tl.bfloat16 else x for x in (left, right))
    return original(left, right, *rest)


def _splat(original: Callable[..., Any], block_type: Any, scalar: Any) -> Any:
    """Keep a comparison's result a bool: the interpreter labels it with its operands' dtype."""
    return original(block_type, type(scalar)(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


def _interpreter_value(value: Address | int | None) -> Any:
    from triton.runtime import interpreter

    if value is None:
        return None
    dtype = tl.str_to_ty(type_name(value), None)
    if isinstance(value, Address):
        data = np.array([value.address], dtype=np.uint64)
    else:
        data = np.array([value], dtype=interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


_ATOMICS = {f"atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "xchg", "cas")}


def interpret_watched(kernel: Any, grid: tuple[int, ...], args: Sequence[Any], watcher: Any) -> None:
    """`interpret`, telling `watcher` (the simulator's `Monitor`) of each program, tile and access."""
    from triton.runtime import interpreter

    def placed(kind: str, pointers: Any, mask: Any = None) -> Any:
        live = np.ones(pointers.data.shape, bool) if mask is None else mask.data.astype(bool, copy=False)
        addresses = watcher.access(kind, pointers.data, live, _torch_dtype(pointers.get_element_ty().name))
        return interpreter.TensorHandle(addresses, pointers.dtype)

    def load(original: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        if (other is None or not watcher.fills_other) and not mask.data.all():
            dtype = pointers.get_element_ty()
            garbage = watcher.garbage(pointers.data.shape, interpreter._get_np_dtype(dtype))
            other = interpreter.TensorHandle(garbage, dtype)
        return original(placed("load", pointers, mask), mask, other, *rest)

    def tile(original: Any, *arguments: Any) -> Any:
        result = original(*arguments)
        watcher.tile(result.data.shape)
        return result

    def program(original: Any, *coordinates: int) -> None:
        watcher.next_program()
        original(*coordinates)

    def atomic(self: Any, operation: str, original: Any, pointers: Any, *rest: Any) -> Any:
        watcher.atomic(operation, _torch_dtype(pointers.dtype.scalar.element_ty.name))
        return original(self, pointers, *rest)

    def assembly(original: Any, text: str, constraints: str, operands: Any, *rest: Any) -> Any:
        result = watcher.shared.run(text, [operand.data for operand in operands])
        return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, tl.int32))

    def reduce(self: Any, inputs: Any) -> Any:
        watcher.reduction(inputs[0].handle.data.shape, self.axis)
        return apply_reduction(self, inputs)

    shapers = ("make_range", "splat", "broadcast", "expand_dims", "reshape", "join", "dot")
    hooks: dict[str, Hook] = {
        **{f"create_{name}": tile for name in shapers},
        "set_grid_idx": program,
        "create_inline_asm": assembly,
        "create_barrier": lambda original: watcher.shared.barrier(),
        "create_masked_load": load,
        "create_masked_store": lambda do, to, x, mask, *rest: do(placed("store", to, mask), x, mask, *rest),
        "create_atomic_cas": lambda do, to, *rest: do(placed("atomic", to), *rest),
        "create_atomic_rmw": lambda do, op, to, x, mask, *rest: do(
            op, placed("atomic", to, mask), x, mask, *rest
        ),
    }
    with lock:
        # Atomics are named above the builder, which sees a float maximum as two integer operations.
        semantic, apply_reduction = interpreter.TritonSemantic, interpreter.ReduceOps.apply_impl
        atomics = [
            (semantic, name, functools.partialmethod(atomic, name.removeprefix("atomic_"), method))
            for name, method in vars(semantic).items()
            if name in _ATOMICS
        ]
        with _replaced([*atomics, (interpreter.ReduceOps, "apply_impl", reduce)]):
            interpret(kernel, grid, args, hooks)


@functools.cache
def _torch_dtype(name: str) -> torch.dtype:
    """The dtype that Triton calls `name`; bools and 8-bit floats are bytes in memory."""
    spelled = name.replace("bf", "bfloat").replace("fp", "float")
    return next((dtype for dtype in _TYPE_NAMES if str(dtype) == f"torch.{spelled}"), torch.int8)
