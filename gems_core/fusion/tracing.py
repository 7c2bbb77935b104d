"""Running one part of a fused model: under Dynamo where that is safe, and else as it was, with the reason."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.overrides import TorchFunctionMode

from gems_core._compat import dynamo
from gems_core._compat.checkpoint import current_checkpoint, current_run
from gems_core._compat.dynamo_patches import on_refused_checkpoint
from gems_core._compat.torch_private import hide_from_dynamo, under_function_mode
from gems_core.direct.intercept import current_session
from gems_core.dispatch.session import Session, in_force
from gems_core.fusion.backend import Function
from gems_core.fusion.families import Family
from gems_core.fusion.parts import Role, shapes_of
from gems_core.fusion.stateful import kept_out_of_traces, stateful_among
from gems_core.planning.calls import Args, Kwargs
from gems_core.planning.recording import listeners

HAS_HOOKS = "a module inside it has a hook, which must see each value as it was"
LEFT_OUT = "the settings ops and exclude leave the operator fused out"
TOO_SMALL = "its input is so small that a trace would cost the host more than it saves the device"

# In elements of a part's first input. Dynamo's checks cost the host up to 0.3 ms for each call of a block,
# which only a busy device hides. A backward pass has no such checks, and spares many more launches.
_LEAST_IN_INFERENCE, _LEAST_IN_TRAINING = 2**24, 2**19
# The row that those sizes assume. An integer input is taken for tokens, each of which becomes such a row.
_USUAL_WIDTH = 1024


@dataclass(frozen=True, slots=True)
class Part:
    role: Role
    family: Family
    split: Callable[[nn.Module], None]
    """Makes parts of its children, for when it cannot be traced whole."""
    least_in_inference: int | None
    least_in_training: int | None
    """The size of input from which a trace gains, or None if it never does."""


def least_sizes(module: nn.Module, role: Role) -> tuple[int | None, int | None]:
    """For inference and for training."""
    if role is not Role.WHOLE:
        # Without gradients there is seldom a loss, and so nothing in a head to fuse.
        return None, None if role is Role.APART else _LEAST_IN_TRAINING
    # A block's products grow with the square of its width, so a wider one keeps a device busy with less.
    widths = [min(shape) for shape in shapes_of(module) if len(shape) == 2]
    return _LEAST_IN_INFERENCE * _USUAL_WIDTH // max([_USUAL_WIDTH, *widths]), _LEAST_IN_TRAINING


class _Thread(threading.local):
    watched: Part | None = None
    """The part whose code is running under Dynamo."""
    module: nn.Module | None = None
    """Its module. A part cannot hold that, since a deep copy shares its original's parts."""


_thread = _Thread()
_failures = dynamo.TraceFailures()


@torch.compiler.assume_constant_result
@hide_from_dynamo
def is_in_a_head() -> bool:
    return _thread.watched is not None and _thread.watched.role is Role.HEAD


def may_gain(part: Part, trains: bool, args: Args, kwargs: Kwargs) -> bool:
    """It is asked at each call of a decoding loop, and so must be quick."""
    least = part.least_in_training if trains else part.least_in_inference
    if least is None:
        return False
    if not in_force.is_fastest:
        router = current_session().router
        if router is None or router.choices.routing == "always":
            return router is not None
    first = args[0] if args and type(args[0]) is Tensor else _first_tensor((*args, *kwargs.values()))
    if first is None or (size := first.numel()) >= least:
        return True
    if size * _USUAL_WIDTH >= least and not first.is_floating_point():
        return True
    if listeners:
        part.family.report(TOO_SMALL, outcome="slower")
    return False


def _first_tensor(arguments: Args) -> Tensor | None:
    for x in arguments:
        if isinstance(x, Tensor):
            return x
    return None


@dynamo.untraced
def run(part: Part, plain: Function, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """The host often bounds a fused step, so the usual way to the trace enters no context manager."""
    outer, outer_module, _thread.module = _watch(None), _thread.module, module
    try:
        if not under_function_mode():
            return _run(part, plain, module, args, kwargs)
        with dynamo.without_mode(_Losses):
            return _run(part, plain, module, args, kwargs)
    finally:
        _thread.module = outer_module
        _watch(outer)


def _run(part: Part, plain: Function, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    if (checkpoint := current_run()) is None:
        operators = _operators_to_fuse(part, module, args, kwargs)
    else:
        operators = checkpoint.as_in_the_first_run(
            part.family, lambda: _operators_to_fuse(part, module, args, kwargs)
        )
        operators = None if dynamo.is_being_transformed() else operators
    if operators is None:
        return plain(module, *args, **kwargs)
    if part.role is Role.LOOP:
        with _Losses(part, operators):
            return plain(module, *args, **kwargs)
    given = (*args, *kwargs.values())
    traced = part.family.traced(plain, operators, any_size=not _takes_images(given))
    if not (stateful := stateful_among(given)):
        return _under_dynamo(part, traced, (module, *args), kwargs)
    with kept_out_of_traces(stateful):
        return _under_dynamo(part, traced, (module, *args), kwargs)


def _operators_to_fuse(part: Part, module: nn.Module, args: Args, kwargs: Kwargs) -> frozenset[str] | None:
    """None if this call runs unfused."""
    if not may_gain(part, is_grad_enabled(), args, kwargs) or dynamo.is_being_transformed():
        return None
    session = current_session()
    if reason := _why_not_traced(session, part, module, (*args, *kwargs.values())):
        part.family.report(reason)
        if reason == HAS_HOOKS:
            part.split(module)
        return None
    if part.family.has_untraced_checkpoint:
        part.split(module)
    return session.policy.operators


def _split_at_a_checkpoint() -> None:
    """Only parts of their own can be fused inside it. They are made at once, so that each call runs alike."""
    if (part := _thread.watched) and part.role is Role.WHOLE and _thread.module is not None:
        part.family.has_untraced_checkpoint = True
        part.split(_thread.module)


on_refused_checkpoint(_split_at_a_checkpoint)


def _why_not_traced(session: Session, part: Part, module: nn.Module, arguments: Args) -> str | None:
    devices = {x.device.type for x in arguments if isinstance(x, Tensor)}
    if session.target and devices and session.target.device_type not in devices:
        return f"its inputs are not on a {session.target.device_type} device"
    if "fused" not in session.policy.operators:
        return LEFT_OUT
    return HAS_HOOKS if part.role is Role.WHOLE and _has_hooks_inside(module) else None


def _has_hooks_inside(module: nn.Module) -> bool:
    """Its own hooks run around ``forward``, and so outside the trace."""
    pending = list(module._modules.values())
    for x in pending:
        if x is not None:
            if x._forward_hooks or x._forward_pre_hooks or x._backward_hooks or x._backward_pre_hooks:
                return True
            pending += x._modules.values()
    return bool(pending and nn.modules.module._has_any_global_hook())


def _takes_images(arguments: Args) -> bool:
    """A height and a width seldom change, and cutting unknown ones into windows takes minutes to trace."""
    sides = [x for x in arguments if type(x) in (tuple, list) and len(x) > 1 and type(x[0]) is int]
    return bool(sides) or ((first := _first_tensor(arguments)) is not None and first.dim() > 3)


def _under_dynamo(part: Part, function: Function, args: Args, kwargs: Kwargs) -> Any:
    _watch(part)
    try:
        return function(*args, **kwargs)
    finally:
        _watch(None)
        if reasons := part.family.reasons:
            part.family.report(*reasons)


def _watch(part: Part | None) -> Part | None:
    """Switch to `part`, and return the one before it, which gets Dynamo's failures up to now."""
    before, _thread.watched = _thread.watched, part
    if (reasons := _failures.new_reasons()) and before:
        before.family.reasons.update(dict.fromkeys(reasons))
    return before


class _Losses(TorchFunctionMode):
    """Dynamo gives up on a function whose loop it has to leave, so a loss after the loop is caught here."""

    def __init__(self, part: Part, operators: frozenset[str]) -> None:
        self._part, self._operators, self._checkpoint = part, operators, current_checkpoint()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint that began inside this mode is recomputed outside it.
        if func is nn.functional.cross_entropy and current_checkpoint() is self._checkpoint:
            traced = self._part.family.traced(func, self._operators, any_size=True)
            return _under_dynamo(self._part, traced, args, kwargs or {})
        return func(*args, **kwargs or {})
