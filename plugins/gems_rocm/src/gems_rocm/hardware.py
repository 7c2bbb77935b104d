"""How to recognise an AMD Instinct accelerator, and what it can do."""

import functools
import importlib.util

import torch

from gems_core.plugin import Hardware, Scatter, Unavailable

# PyTorch's ROCm build poses as CUDA.
DEVICE_TYPE = "cuda"
DISPATCH_KEY = "CUDA"

_ARCHITECTURES = ("gfx90a", "gfx942", "gfx950")
_WAVEFRONT = 64
_INTEGERS = (torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Triton 3.6 fails to compile the portable compare-and-swap loop for gfx942, so products go through a sort.
_ATOMICS = frozenset(
    [(operation, dtype) for operation in ("add", "max", "min") for dtype in _INTEGERS]
    + [("add", torch.float32), ("add", torch.float64)]
)


def _stock_races(problem: Scatter) -> bool:
    """ATen's scatters race, except that one thread combines up to 16 updates to a column in turn."""
    return problem.reduce == "assign" or problem.count > 16


def _chip(name: str, arch: str, compute_units: int) -> Hardware:
    return Hardware(
        name=name,
        arch=arch,
        compute_units=compute_units,
        warp_size=_WAVEFRONT,
        # HIP counts a grid's threads in 32 bits, and a program has up to 1,024.
        max_programs=2**22 - 1,
        dtypes=frozenset({torch.int8, torch.uint8, torch.int16, *_INTEGERS, *_FLOATS}),
        atomics=_ATOMICS,
        options=frozenset({"num_warps", "num_stages"}),
        stock_scatter_races=_stock_races,
    )


PROFILES = {"mi300x": _chip("AMD Instinct MI300X", "gfx942", 304)}


def probe() -> Unavailable | None:
    if not torch.version.hip:
        return Unavailable(f"torch {torch.__version__} is not built for ROCm; install a ROCm build of torch")
    if not torch.cuda.is_available():
        return Unavailable("torch finds no AMD GPU; check the driver and HIP_VISIBLE_DEVICES")
    if (arch := of_device(0).arch) not in _ARCHITECTURES:
        return Unavailable(f"the GPU is a {arch}, and gems-rocm is for {', '.join(_ARCHITECTURES)}")
    if importlib.util.find_spec("triton") is None:
        return Unavailable("Triton is not installed; install the one that torch's ROCm build asks for")
    return None


@functools.cache
def of_device(index: int) -> Hardware:
    card = torch.cuda.get_device_properties(index)
    # Features follow the name, as in gfx942:sramecc+:xnack-.
    return _chip(card.name, card.gcnArchName.partition(":")[0], card.multi_processor_count)
