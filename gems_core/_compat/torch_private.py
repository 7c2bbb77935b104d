"""The private torch names that concern tensors, schemas and dispatch modes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

Function = TypeVar("Function", bound=Callable[..., Any])

has_names: Callable[[torch.Tensor], bool] = getattr(torch.Tensor, "has_names", lambda tensor: False)


def overload_name(function: Any) -> str:
    """The name of an operator overload that a dispatch mode was given, as in ``aten::any.dim``."""
    return str(function.name())


def after_loader_signal_handlers(then: Callable[[], None]) -> None:
    """Call `then` in each DataLoader worker, once torch has set its own handlers there."""
    from torch.utils.data._utils import signal_handling

    usual = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        usual()
        then()

    vars(signal_handling)["_set_worker_signal_handlers"] = set_handlers


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is dense memory, with no dispatch of its own still to come."""
    return (
        tensor.layout == torch.strided
        and not (
            tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
        )
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not tensor._is_zerotensor()
    )


def hide_from_dynamo(function: Function) -> Function:
    """Stop torch.compile from tracing `function` and what it calls.

    The public way imports the whole compiler, which takes seconds, and adds a wrapper to each call.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(function)
    return function


def dynamo_graph_count() -> int:
    """How many graphs Dynamo has compiled in this process. The first call imports it, which takes seconds."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def running_backward_node() -> str | None:
    """The name of the autograd node that this thread is evaluating."""
    node = torch._C._current_autograd_node()
    return node.name() if node else None


class LocalDispatchMode(TorchDispatchMode):
    """A mode that touches only its thread's stack.

    The base class also saves and restores flags of the whole process, which threads that overlap
    leave set, and torch.compile then compiles nothing.
    """

    def __enter__(self) -> LocalDispatchMode:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # It sees a compiled function's fused calls, where Dynamo would else not compile at all.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The base class would import the whole compiler to do what `hide_from_dynamo` does.


def under_dispatch_mode() -> bool:
    """Whether a tracer, fake tensors or a user's mode must see this thread's operators."""
    return torch._C._len_torch_dispatch_stack() > 0


under_function_mode = torch._C._is_torch_function_mode_enabled
"""Whether a ``TorchFunctionMode`` must see this thread's calls."""


def under_tracing_mode() -> bool:
    """Whether one of those modes is PyTorch's own for proxies, fake tensors or functionalization."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))


def fused_attention_choice(*args: Any, **kwargs: Any) -> SDPBackend:
    """The kernel that ``scaled_dot_product_attention`` takes for these arguments."""
    return SDPBackend(torch._fused_sdp_choice(*args, **kwargs))


def under_function_transform() -> bool:
    """Whether this thread is inside ``vmap``, ``grad`` or another transform of ``torch.func``."""
    return torch._C._are_functorch_transforms_active()


saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
"""The innermost pair that packs and unpacks what this thread saves for a backward pass, or None."""


def may_be_recomputed() -> bool:
    """Whether this thread may be in either run of code that activation checkpointing runs twice.

    The first is under saved-tensor hooks, or in the ``forward`` of an ``autograd.Function``, which turns
    forward-mode gradients off. The second is in a backward pass, or under such hooks.
    """
    return (
        not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        or torch._C._current_graph_task_id() != -1
        or saved_tensor_hooks() is not None
    )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a subclass that holds other tensors, as DTensor does."""
    return is_traceable_wrapper_subclass(tensor)


def below_autograd() -> Any:
    """A context in which operators skip their autograd kernels."""
    return torch._C._AutoDispatchBelowAutograd()


def is_overload(value: object) -> bool:
    """Whether `value` is one overload of an operator, such as ``torch.ops.aten.any.dim``."""
    return isinstance(value, torch._ops.OpOverload)


def has_kernel(function: Any, key: str) -> bool:
    """Whether an operator overload has a kernel registered at exactly this dispatch key."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), key))


def is_dispatched(function: Any) -> bool:
    """False for an overload that only TorchScript has."""
    return bool(torch._C._dispatch_has_kernel(function.name()))


def reaches_composite(function: Any, tensors: list[torch.Tensor]) -> bool:
    """Whether ATen builds `function` out of other operators for these tensors, beneath autograd."""
    if not (
        tensors and function.namespace == "aten" and is_dispatched(function) and all(map(is_plain, tensors))
    ):
        return False
    device_key = torch._C._dispatch_key_for_device(tensors[0].device.type)
    return has_kernel(function, "CompositeExplicitAutograd") and not has_kernel(function, device_key)


def composite_key(function: Any, device_type: str) -> str | None:
    """The key of the kernel that builds `function` out of other operators on a device, if one does."""
    if not is_dispatched(function) or has_kernel(function, torch._C._dispatch_key_for_device(device_type)):
        return None
    keys = (
        "CompositeExplicitAutogradNonFunctional",
        "CompositeExplicitAutograd",
        "CompositeImplicitAutograd",
    )
    return next((key for key in keys if has_kernel(function, key)), None)


def call_at_key(function: Any, key: str, args: Any, kwargs: Any) -> Any:
    return function._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)


class Parameter(NamedTuple):
    """An argument or a result in a schema."""

    name: str
    kind: str
    """As in ``Tensor``, ``List[int]`` or ``Optional[ScalarType]``."""
    default: Any
    keyword_only: bool
    is_out: bool
    is_written: bool
    has_alias: bool
    aliases: frozenset[str]


# A schema gives these defaults by number, though a call gives the objects.
_ENUMERATED: dict[str, dict[int, Any]] = {
    "MemoryFormat": {0: torch.contiguous_format},
    "Layout": {0: torch.strided},
    "ScalarType": {4: torch.int64, 6: torch.float32},
}


def parameters_and_returns(function: Any) -> tuple[tuple[Parameter, ...], tuple[Parameter, ...]]:
    def read(argument: Any) -> Parameter:
        kind, alias, default = str(argument.real_type), argument.alias_info, argument.default_value
        if type(default) is int:
            default = _ENUMERATED.get(kind.removeprefix("Optional[").removesuffix("]"), {}).get(
                default, default
            )
        written, aliases = bool(alias and alias.is_write), frozenset(alias.before_set if alias else ())
        return Parameter(
            argument.name, kind, default, argument.kwarg_only, argument.is_out, written, bool(alias), aliases
        )

    return tuple(map(read, function._schema.arguments)), tuple(map(read, function._schema.returns))


def schema_text(function: Any) -> str:
    """As in ``aten::flip(Tensor self, int[] dims) -> Tensor``."""
    return str(function._schema)


def allows_tf32() -> bool:
    """For products. The older ``allow_tf32`` raises once a program has used the newer setting."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32" and not _tf32_guard()()


@functools.cache
def _tf32_guard() -> Callable[[], bool]:
    """Tells whether ``at::NoTF32Guard`` is held, as in ``matrix_exp``. Python has no binding for it."""
    try:
        is_held = ctypes.PyDLL(torch._C.__file__)["_ZN2at11NoTF32Guard19should_disable_tf32Ev"]
    except AttributeError:
        return lambda: True  # Full precision is never wrong.
    is_held.restype = ctypes.c_bool
    return is_held


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether `tensor` has names, or values that are not simply those in its memory."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor() or has_names(tensor)


def _address_for_reading(tensor: torch.Tensor) -> int:
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()  # type: ignore[attr-defined]


const_data_ptr: Callable[[torch.Tensor], int] = getattr(torch.Tensor, "const_data_ptr", _address_for_reading)
"""Unlike ``data_ptr``, it does not copy a tensor whose storage is shared until written."""

without_torch_function = torch._C.DisableTorchFunction
with_torch_function = torch._C._EnableTorchFunction
without_autocast = torch._C._DisableAutocast


def with_python_warnings(operator: Any) -> Callable[..., Any]:
    """`operator` under a binding, without which ``torch.ops`` prints C++ warnings past any filter."""

    # The binding cannot give a warning while a Python error is passing through it.
    def outcome(*args: Any, **kwargs: Any) -> tuple[Any, Exception | None]:
        try:
            return operator(*args, **kwargs), None
        except Exception as error:
            return None, error

    def call(*args: Any, **kwargs: Any) -> Any:
        result, error = torch._C._disabled_torch_function_impl(outcome, (), args, kwargs)
        if error:
            raise error
        return result

    call.__name__ = operator.__name__
    return call


def generator_address(generator: Any) -> int:
    """Of its ``GeneratorImpl``."""
    return generator._cdata
