"""The gems plugin for NVIDIA GPUs."""

from collections.abc import Iterable
from pathlib import Path

from gems_core.plugin import Backend, Driver, Kernel, hookimpl
from gems_cuda import hardware

GEMS_API = ">=1.1,<2"

# Under this size, a call is bound by the host, and stock's own launch is the quicker.
# Creation, foreach and the random fills have no entry, since stock is as fast there.
_STOCK_WINS_BELOW = {
    "*": 2**21,
    "order": 2**16,
    "selection": 2**21,
    **dict.fromkeys(("pointwise", "layout", "reduction", "normalization", "native_dropout"), 2**20),
    "matmul": 2**30,  # A product's size is its number of multiplications.
}
_ANY_SIZE = 2**62


@hookimpl
def gems_backend() -> Backend:
    # Without the radix sort, long rows would get the portable one, which stock beats.
    sort_on_stock = {} if hardware.is_known_triton() else {"sort": _ANY_SIZE}
    return Backend(
        name="cuda",
        device_type="cuda",
        dispatch_key="CUDA",
        probe=hardware.probe,
        hardware=hardware.of_device,
        profiles=hardware.PROFILES,
        stock_wins_below=_STOCK_WINS_BELOW | sort_on_stock,
        tables=Path(__file__).parent / "tuning",
        cards=hardware.cards,
    )


@hookimpl
def gems_kernels(backend: str) -> Iterable[Kernel]:
    if backend != "cuda":
        return ()
    from gems_cuda.plans import KERNELS

    return KERNELS


@hookimpl
def gems_driver(backend: Backend) -> Driver | None:
    """Any backend whose tensors are on an NVIDIA card can launch this way."""
    if backend.device_type != "cuda":
        return None
    from gems_cuda.driver import DRIVER

    return DRIVER
