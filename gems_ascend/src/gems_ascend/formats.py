"""How torch_npu lays out tensors, where that differs from other devices."""

from __future__ import annotations

import torch

# NCHW, NHWC, ND and NCDHW, as in torch_npu's `FormatHelper::IsOpInputBaseFormat`.
_BASE_FORMATS = (0, 1, 2, 30)

# op-plugin allocates every result contiguous. Elsewhere these operators follow their inputs' strides.
CONTIGUOUS_RESULTS = frozenset({"flip", "roll", "index", "index_fill", "index_put"})


def refusal(tensor: torch.Tensor) -> str | None:
    """A tensor in an internal format, such as NC1HWC0, has strides that do not describe its memory."""
    import torch_npu

    if torch_npu.get_npu_format(tensor) in _BASE_FORMATS:
        return None
    return "an operand is in one of torch_npu's internal formats"
