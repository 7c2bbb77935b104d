"""torch's constants by name, as reproducers and recorded calls store them."""

import torch

TorchConstant = torch.dtype | torch.layout | torch.memory_format | torch.device


def constant_name(constant: TorchConstant) -> str:
    return "device" if isinstance(constant, torch.device) else str(constant).removeprefix("torch.")


def constant_named(name: str) -> TorchConstant:
    """A device comes back as ``meta``, which stands for whichever one the call is made on."""
    constant = torch.device("meta") if name == "device" else vars(torch).get(name)
    if not isinstance(constant, TorchConstant):
        raise ValueError(f"torch has no dtype, layout or memory format {name!r}")
    return constant
