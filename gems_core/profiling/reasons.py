"""Which calls count as work, and why one that gems never heard of was stock's."""

from __future__ import annotations

from typing import Any

import torch

from gems_core._compat.torch_private import composite_key, parameters_and_returns
from gems_core.operators.registry import Overload
from gems_core.planning.planner import TRANSFER

NO_OPERATOR = "gems has no such operator"
NOT_REACHED = "the call did not reach gems"

# They allocate, or tell the host about a tensor. Views are known by their schemas.
_NO_ARITHMETIC = frozenset(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_ set_ "
    "_unsafe_view _local_scalar_dense _pin_memory is_pinned is_same_size is_set_to record_stream "
    "_has_compatible_shallow_copy_type _fused_sdp_choice".split()
)


def is_allocation_or_view(function: Any) -> bool:
    """Or a question about a tensor. None of these counts as work."""
    # A tracer's fake tensor is asked for its device through ``prim``.
    if function.namespace in ("profiler", "prim") or function.overloadpacket.__name__ in _NO_ARITHMETIC:
        return True
    if torch.Tag.inplace_view in function.tags:
        return True
    # Under `inference_mode`, ``to`` and ``reshape`` arrive whole, and may copy.
    is_view = any(x.has_alias and not x.is_written for x in parameters_and_returns(function)[1])
    return is_view and composite_key(function, "cpu") != "CompositeImplicitAutograd"


def why_not_recorded(overload: Overload) -> str:
    """For a call of one of gems' operators that no listener was told of."""
    return TRANSFER if overload.operator.transfers else NOT_REACHED
