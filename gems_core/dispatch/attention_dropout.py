"""Under ``routing="always"``, sending fused attention with dropout to gems' own pair of operators.

That choice decides the backward pass too, so it is made above autograd, where stock makes its own.
"""

from __future__ import annotations

import atexit
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from gems_core._compat import torch_dispatcher as dispatcher
from gems_core._compat import torch_private
from gems_core.backends.discovery import plugins
from gems_core.dispatch.overrides import may_remove_kernels
from gems_core.dispatch.router import Router
from gems_core.operators.attention.dropout import BACKWARD, FORWARD
from gems_core.planning.calls import Call
from gems_core.planning.routes import Served
from gems_core.planning.stock import thread, unobserved
from gems_core.plugin.schemas import schema_of

_PAIR = frozenset(schema_of(function).base_name for function in (FORWARD, BACKWARD))
_COMPOSITE = torch.ops.aten.scaled_dot_product_attention.default
_CHOICE = "aten::_fused_sdp_choice"
# Math keeps its second derivative, and gems serves its parts.
_NOT_FUSED = (SDPBackend.MATH, SDPBackend.ERROR)


class _Interception:
    """The kernel at one device's autograd key. Without a router it passes every call through."""

    def __init__(self, key: str) -> None:
        self.router: Router | None = None
        self._name, self._device_key, self._key = _COMPOSITE.name(), key, f"Autograd{key}"
        self._registrar = dispatcher.new_registrar("aten", 0)
        self._composite: Any = None
        self._is_registered = False

    def register(self) -> None:
        """Not on a device whose stock has no fused attention, nor over a vendor's or a program's own."""
        if self._is_registered or not dispatcher.has_computed_kernel(_CHOICE, self._device_key):
            return
        if any(torch_private.has_kernel(_COMPOSITE, k) for k in (self._device_key, self._key, "Autograd")):
            return
        self._composite, self._keys = (
            torch.library.get_kernel(self._name, self._key),
            dispatcher.key_set(self._key),
        )
        self._registrar.impl(
            schema_of(_COMPOSITE).name, dispatcher.parsed_key(self._key), self._kernel, False
        )
        self._changed(is_registered=True)

    def can_go(self) -> bool:
        """It must stay while a call may be in it, or a kernel that someone registered over it may call it."""
        return (
            self._is_registered
            and may_remove_kernels()
            and len(dispatcher.registrations(self._name, self._key)) == 1
        )

    def unregister(self) -> None:
        self._registrar.reset()
        self._changed(is_registered=False)

    def _changed(self, is_registered: bool) -> None:
        self._is_registered = is_registered
        dispatcher.forget_resolved_keys(_COMPOSITE)

    @torch_private.hide_from_dynamo
    def _kernel(self, *args: Any, **kwargs: Any) -> Any:
        router = self.router
        out = _through_the_pair(router, *args, **kwargs) if router else None
        return self._composite.call_boxed(self._keys, *args, **kwargs) if out is None else out


def _through_the_pair(
    router: Router, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, rate: float = 0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor | None:  # fmt: skip
    """None leaves the call to the composite, with the generator untouched."""
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if not 0 < rate < 1 or not _is_eager(tensors):
        return None
    # gems may be off by the second run, which must drop the same weights.
    if torch_private.may_be_recomputed():
        return None
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        return None
    if not all(x.dim() == 4 and x.dtype == query.dtype and x.numel() for x in tensors[:3]):
        return None
    with unobserved():
        choice = torch_private.fused_attention_choice(
            query, key, value, mask, rate, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if choice in _NOT_FUSED:
        return None
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_full(mask.shape, -math.inf).masked_fill_(mask, 0)
    seed = query.new_empty(2, dtype=torch.int32)
    args = query, key, value, mask, seed, rate, is_causal, scale
    if not _would_be_served(router, args):
        return None
    # Kernels serve this draw, and not one of integers. The two floats have 48 random bits or more.
    seed.view(torch.float32).uniform_()
    out = FORWARD(*args)[0]
    # A program may view the result as stock's kernel lays it out.
    return (
        out.transpose(1, 2).contiguous().transpose(1, 2) if choice == SDPBackend.EFFICIENT_ATTENTION else out
    )


def _is_eager(tensors: tuple[Tensor, ...]) -> bool:
    """Whether it is the program's own call on one device's memory, and no tracer's or transform's."""
    return not (
        thread.in_gems or torch_private.under_tracing_mode() or torch_private.under_function_transform()
    ) and all(torch_private.is_plain(x) and x.device == tensors[0].device for x in tensors)


def _would_be_served(router: Router, args: tuple[Any, ...]) -> bool:
    """Otherwise plain PyTorch would store the scores, where stock's kernel does not."""
    with unobserved():
        call = Call(plugins().overloads[FORWARD.name()], FORWARD, args, {}).read(router.target.device_type)
        return isinstance(router.cache.find(call).route, Served) and not router.refusal(call)


_interceptions: dict[str, _Interception] = {}


def install(router: Router | None, operators: Collection[str]) -> None:
    """Intercept for `router` alone, if its settings ask for it. The caller holds the lock of the settings."""
    is_wanted = router and router.choices.routing == "always" and _PAIR.issubset(operators)
    wanted = router.target.dispatch_key if router and is_wanted else None
    if wanted and wanted not in _interceptions:
        _interceptions[wanted] = _Interception(wanted)
    for key, interception in _interceptions.items():
        interception.router = router if key == wanted else None
        if key == wanted:
            interception.register()
        elif interception.can_go():
            interception.unregister()


@atexit.register
def _uninstall_at_exit() -> None:
    """A Python kernel must not outlive the interpreter."""
    for interception in _interceptions.values():
        interception.unregister()
