"""Running a traced graph that updates its inputs, so that a program sees eager mode's updates."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from gems_core._compat.aot_autograd import set_versions, storage_address, version_of
from gems_core.fusion.captured import inputs_that_keep_their_version
from gems_core.fusion.modes import in_eager_mode


def with_eager_updates(
    traced: Callable[..., Any], module: GraphModule, updated: Collection[int]
) -> Callable[..., Any]:
    """`traced` stands for `module`, and updates the arguments at these positions."""
    unbumped = [position for position in inputs_that_keep_their_version(module) if position in updated]
    eager = in_eager_mode(module)

    def call(*args: Any) -> Any:
        written, kept = [args[n] for n in updated], [args[n] for n in unbumped]
        if any(map(Tensor.is_inference, written)):
            # A trace does not check its updates, and Dynamo has no guard for this.
            if not torch.is_inference_mode_enabled():
                return eager(*args)
            kept = [x for x in kept if not x.is_inference()]
        if _shares_memory(written, args):
            return eager(*args)
        # An earlier call may have saved one for its backward pass, which would take a bump for a change.
        versions = tuple(map(version_of, kept))
        results = traced(*args)
        set_versions(tuple(kept), versions)
        return results

    return call if updated else traced


def _shares_memory(written: list[Tensor], args: tuple[Any, ...]) -> bool:
    """A trace makes its updates last, where another view of the memory would miss them."""
    storages = [storage_address(x) for x in args if isinstance(x, Tensor)]
    return len(set(storages)) < len(storages) and any(storages.count(storage_address(x)) > 1 for x in written)
