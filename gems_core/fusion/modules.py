"""``gems.fuse``: giving a model's parts a ``forward`` that is traced, and changing nothing else."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, TypeVar

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from gems_core._compat.dynamo import frame_callback, without_own_frame
from gems_core._compat.torch_private import saved_tensor_hooks, under_function_mode
from gems_core.fusion import tracing
from gems_core.fusion.families import family_of
from gems_core.fusion.parts import Role, children, index_attributes, roles
from gems_core.fusion.tracing import may_gain

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model) -> Model:
    """Run the operators of `model`'s layers and of its loss together, in fewer kernels.

    It changes `model` in place and returns it. Each part is traced at its first call.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"gems.fuse takes a torch.nn.Module, not a {type(model).__name__}; "
            'for a function, use torch.compile(function, backend="gems")'
        )
    for module in model.modules():
        _unwrap(vars(module))
    _wrap(roles(model), index_attributes(model))
    return model


def _wrap(parts: Mapping[nn.Module, Role], indices: tuple[str, ...]) -> None:
    for module, role in parts.items():
        split = functools.partial(_wrap_children, indices)
        part = tracing.Part(role, family_of(module, indices), split, *tracing.least_sizes(module, role))
        own = module.forward.__func__ if "forward" in vars(module) else None  # type: ignore[attr-defined]
        added = {"forward": _traced_forward(type(module), own, part), **_COPYING}
        vars(module).update({name: MethodType(function, module) for name, function in added.items()})


def _wrap_children(indices: tuple[str, ...], module: nn.Module) -> None:
    for child in children(module):
        if not any("__getstate__" in vars(each) for each in child.modules()):
            _wrap(roles(child, is_outermost=False), indices)


def _traced_forward(
    kind: type[nn.Module], own: Callable[..., Any] | None, part: tracing.Part
) -> Callable[..., Any]:
    """`own` is what a library has put in the place of the class's ``forward``."""

    @functools.wraps(own or kind.forward)
    @without_own_frame
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        plain = own or type(module).forward
        if is_dynamo_compiling() or frame_callback():
            # A larger part is being traced, or the program's own torch.compile has the model.
            is_plain = not tracing.is_in_a_head()
        else:
            # Each question costs a decoding loop up to 0.5%. Without gradients, a checkpoint saves nothing.
            is_under_hooks = (trains := is_grad_enabled()) and saved_tensor_hooks()
            is_plain = not (is_under_hooks or under_function_mode() or may_gain(part, trains, args, kwargs))
        return plain(module, *args, **kwargs) if is_plain else tracing.run(part, plain, module, args, kwargs)

    vars(forward)["unfused"] = forward, own
    return forward


def _unwrap(state: dict[str, Any]) -> dict[str, Any]:
    """Take what `fuse` added out of a module's attributes."""
    for name, function in _COPYING.items():
        if getattr(state.get(name), "__func__", None) is function:
            del state[name]
    method = state.get("forward")
    # A library that has wrapped it since may have copied its attributes too.
    forward, own = getattr(method, "unfused", (None, None))
    if isinstance(method, MethodType) and method.__func__ is forward:
        del state["forward"]
        state.update({"forward": MethodType(own, method.__self__)} if own else {})
    return state


def _state(module: nn.Module) -> Any:
    """A file must open without gems, and a shallow copy must not call the original."""
    state = type(module).__getstate__(module)
    return _unwrap(dict(state)) if isinstance(state, dict) else state


def _deep_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """It stays fused: ``deepcopy`` binds each method to the copy."""
    kind: Any = type(module)
    if hasattr(kind, "__deepcopy__"):
        return kind.__deepcopy__(module, memo)
    twin = memo[id(module)] = kind.__new__(kind)
    twin.__setstate__(copy.deepcopy(kind.__getstate__(module), memo))
    return twin


def _replica(module: nn.Module) -> nn.Module:
    replica = type(module)._replicate_for_data_parallel(module)
    _unwrap(vars(replica))
    return replica


_COPYING: dict[str, Callable[..., Any]] = {
    "__getstate__": _state,
    "__deepcopy__": _deep_copy,
    "_replicate_for_data_parallel": _replica,
}
