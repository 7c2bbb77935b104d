"""PyTorch's private descriptions of its operators, with their test samples. Importing them takes seconds."""

from __future__ import annotations

import random
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch


def opinfo_database() -> list[Any]:
    from torch.testing._internal import common_methods_invocations as known

    kinds = ("unary", "binary", "pointwise", "reduce", "other")
    return [*known.op_db, *(info for kind in kinds for info in getattr(known, f"foreach_{kind}_op_db"))]


def without_stack_traces() -> AbstractContextManager[Any]:
    """An entry's samples stay the same, but skip the walks of the stack that take most of their time."""
    import numpy as np
    from torch.testing._internal import common_utils

    def seed_the_host(seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)

    return mock.patch.multiple(common_utils, extract_test_fn=lambda: None, set_rng_seed=seed_the_host)
