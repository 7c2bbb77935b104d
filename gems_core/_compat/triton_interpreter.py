"""The private Triton names with which a kernel is interpreted, and watched while it runs."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

from gems_core._compat.triton_compile import LEVEL, TYPE_NAMES, Address, libdevice, lock, parameter_types
from gems_core.errors import BackendError

_OLDEST_INTERPRETER = (3, 5)

_NAMED_AS_IN_TORCH = (
    "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor hypot lgamma "
    "log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMED_AS_IN_TORCH.split()},
    **{f"fast_{name}f": getattr(torch, name) for name in ("log", "sin", "cos")},
    "div_rn": torch.div,
    "nearbyint": torch.round,
    "rint": torch.round,
    # torch's own overflows where the quotient does.
    "fmod": lambda x, y: torch.from_numpy(np.fmod(x.numpy(), y.numpy())),
}

Hook = Callable[..., Any]
"""Wraps a method of the interpreter's builder: it gets the original method, then its arguments."""


def require_interpreter() -> None:
    """Refuse a Triton whose interpreter lacks the parts that `interpret` patches."""
    if LEVEL < _OLDEST_INTERPRETER:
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
        values = list(map(_interpreter_value, args, parameter_types(kernel, args)))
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
        (interpreter.ReduceOps, "generic_reduce", _reduce_in_halves),
        # Triton builds its table of dtypes again for each operation.
        (interpreter, "_get_np_dtype", functools.partial(_numpy_dtype, interpreter._get_np_dtype, {})),
        *((libdevice(), name, functools.partial(_in_float64, f)) for name, f in _LIBDEVICE.items()),
        (builder, "options", options),
        (builder, "cast_impl", functools.partial(_cast, builder.cast_impl)),
        (builder, "create_dot", functools.partial(_dot, builder.create_dot, builder)),
        (builder, "create_splat", functools.partial(_splat, builder.create_splat)),
        (builder, "create_fp_to_fp", lambda source, dtype, rounding: builder.cast_impl(source, dtype)),
    ]


def _numpy_dtype(original: Callable[..., Any], known: dict[str, Any], dtype: Any) -> Any:
    if (name := dtype.scalar.name) not in known:
        known[name] = original(dtype)
    return known[name]


def _in_float64(function: Callable[..., torch.Tensor], *operands: Any) -> Any:
    """One of libdevice's functions, which the interpreter lacks."""
    operands = tl.broadcast(*operands) if len(operands) == 2 else operands
    like = operands[0]
    exact = function(*(torch.from_numpy(x.handle.data.astype(np.float64)) for x in operands)).numpy()
    return tl.tensor(type(like.handle)(exact.astype(like.handle.data.dtype), like.handle.dtype), like.type)


def _reduce_in_halves(self: Any, inputs: Any) -> Any:
    """A custom reduction, which the interpreter would run element by element."""
    parts, axis = self.unravel(inputs, self.axis)
    arrays = [part.handle.data for part in parts]
    while arrays[0].shape[axis] > 1:
        evens, odds = (
            [self.to_tensor(np.delete(x, dropped, axis), p.dtype) for x, p in zip(arrays, parts, strict=True)]
            for dropped in (np.s_[1::2], np.s_[::2])
        )
        joined = self.combine_fn(*evens, *odds)
        arrays = [x.handle.data for x in (joined if len(parts) > 1 else [joined])]
    shape = [1] * inputs[0].handle.data.ndim if self.axis is None else arrays[0].shape
    arrays = [x.reshape(shape) if self.keep_dims else x.squeeze(axis) for x in arrays]
    return [self.to_tensor(x, part.dtype) for x, part in zip(arrays, parts, strict=True)]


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


def _interpreter_value(value: Any, type_name: str) -> Any:
    from triton.runtime import interpreter

    if type_name == "constexpr":
        return value
    dtype = tl.str_to_ty(type_name, None)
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
        result = watcher.assembly(text, [operand.data for operand in operands])
        return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, tl.int32))

    def device_assert(self: Any, condition: Any, message: str, mask: Any = None) -> None:
        failed = ~condition.handle.data.astype(bool)
        watcher.assertion(not (failed if mask is None else failed & mask.handle.data).any(), message)

    def reduce(self: Any, inputs: Any) -> Any:
        watcher.reduction(inputs[0].handle.data.shape, self.axis)
        return apply_reduction(self, inputs)

    shapers = ("make_range", "splat", "broadcast", "expand_dims", "reshape", "join", "dot")
    hooks: dict[str, Hook] = {
        **{f"create_{name}": tile for name in shapers},
        "set_grid_idx": program,
        "create_inline_asm": assembly,
        "create_barrier": lambda original: watcher.barrier(),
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
        asserts = (semantic, "device_assert", device_assert)
        with _replaced([*atomics, asserts, (interpreter.ReduceOps, "apply_impl", reduce)]):
            interpret(kernel, grid, args, hooks)


@functools.cache
def _torch_dtype(name: str) -> torch.dtype:
    """The dtype that Triton calls `name`; bools and 8-bit floats are bytes in memory."""
    spelled = name.replace("bf", "bfloat").replace("fp", "float")
    return next((dtype for dtype in TYPE_NAMES if str(dtype) == f"torch.{spelled}"), torch.int8)
