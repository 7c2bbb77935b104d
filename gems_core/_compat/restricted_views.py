"""Keeping autograd's rules for the results of ``chunk`` and ``unbind``, and for views made without gradients.

Such a view may not be changed in place. AOTAutograd forgets that, so a change would pass and be missing from
the gradient of each other result with the same memory. It also gives a gradient to a view that had none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

_autograd: Any = torch._C._autograd


def restricted_results(module: GraphModule) -> dict[int, Any]:
    """By position in Dynamo's graph, autograd's reason for the ban."""
    returned: Any = module.graph.output_node().args[0]
    values = (getattr(node, "meta", {}).get("example_value") for node in returned)
    reasons = {
        position: _autograd._get_creation_meta(value)
        for position, value in enumerate(values)
        if isinstance(value, Tensor) and value.requires_grad and value._is_view()
    }
    return {n: reason for n, reason in reasons.items() if reason != _autograd.CreationMeta.DEFAULT}


def with_restrictions(compiled: Callable[..., Any], reasons: dict[int, Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        results = list(compiled(*args))
        for position, reason in reasons.items():
            results[position] = _restricted(results[position], reason)
        return results

    return call if reasons else compiled


def _restricted(result: Tensor, reason: Any) -> Tensor:
    if reason == _autograd.CreationMeta.NO_GRAD_MODE:
        with torch.no_grad():
            view = result[...]
    else:
        view = result if result._is_view() else result[...]
    vars(view).update(vars(result))  # Dynamo's marks of its dynamic sizes.
    _autograd._set_creation_meta(view, reason)
    return view
