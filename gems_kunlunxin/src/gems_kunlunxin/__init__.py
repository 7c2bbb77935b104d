"""The gems backend for Kunlunxin's P800."""

from __future__ import annotations

from gems_core.plugin import Backend, Kernel, hookimpl
from gems_kunlunxin import chip, stack

GEMS_API = ">=1.1,<2"

_NAME = "kunlunxin"
# Each reduces inside a loop, or converts bfloat16 with the chip's own instruction.
_EXCLUDED = ("map", "reduce", "scan", "count", "compaction", "matmul", "attention", "attention_backward")


@hookimpl
def gems_backend() -> Backend:
    return Backend(
        name=_NAME,
        device_type="cuda",
        dispatch_key="CUDA",
        probe=stack.probe,
        hardware=stack.hardware,
        profiles={"p800": chip.P800},
        # The card poses as a CUDA device, so this backend is asked before the one for NVIDIA's.
        priority=10,
        excluded_kernels=frozenset(f"portable.{name}" for name in _EXCLUDED),
    )


@hookimpl
def gems_kernels(backend: str) -> list[Kernel] | None:
    if backend != _NAME:
        return None
    from gems_kunlunxin import copies, gathers, maps, masks, products, reductions, scatters, truth

    modules = (copies, gathers, truth, scatters, maps, reductions, masks, products)
    return [kernel for module in modules for kernel in module.KERNELS]
