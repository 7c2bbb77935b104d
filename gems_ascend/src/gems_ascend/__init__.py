"""The gems backend for Huawei Ascend NPUs."""

from __future__ import annotations

from gems_ascend import chips, formats, stack
from gems_core.plugin import (
    Attention,
    AttentionBackward,
    Backend,
    Copy,
    Gather,
    Kernel,
    Map,
    Matmul,
    Reduce,
    Scatter,
    Truth,
    hookimpl,
)

GEMS_API = ">=1.1,<2"
_NAME = "ascend"
# The first two divide vectors of integers, which here takes a scalar loop. The rest would take the products
# that the cube cores are known to refuse.
_EXCLUDED = frozenset(
    f"portable.{name}" for name in ("map", "reduce", "matmul", "attention", "attention_backward")
)


@hookimpl
def gems_backend() -> Backend:
    return Backend(
        name=_NAME,
        device_type="npu",
        dispatch_key="PrivateUse1",
        probe=stack.probe,
        hardware=stack.hardware,
        profiles=chips.PROFILES,
        refuses=formats.refusal,
        contiguous_results=formats.CONTIGUOUS_RESULTS,
        excluded_kernels=_EXCLUDED,
    )


@hookimpl
def gems_kernels(backend: str) -> list[Kernel] | None:
    if backend != _NAME:
        return None
    from gems_ascend import copies, gathers, loops, products, scatters, truths, tuning

    return [
        Kernel("ascend.copy", Copy, copies.plan, space=tuning.block_space),
        Kernel("ascend.gather_rows", Gather, gathers.plan_rows, space=tuning.block_space),
        Kernel("ascend.gather_collapsed", Gather, gathers.plan_collapsed, space=tuning.indirect_space),
        Kernel("ascend.truth", Truth, truths.plan, space=tuning.block_space),
        Kernel("ascend.scatter_rows", Scatter, scatters.plan_rows, space=tuning.block_space),
        Kernel("ascend.scatter_elements", Scatter, scatters.plan_elements, space=tuning.indirect_space),
        Kernel("ascend.scatter_sorted", Scatter, scatters.plan_sorted, space=tuning.block_space),
        Kernel("ascend.map", Map, loops.plan_map, space=tuning.block_space),
        Kernel("ascend.reduce", Reduce, loops.plan_reduce, space=tuning.block_space),
        Kernel("ascend.matmul", Matmul, products.plan_matmul),
        Kernel("ascend.attention", Attention, products.plan_attention),
        Kernel("ascend.attention_backward", AttentionBackward, products.plan_attention_backward),
    ]
