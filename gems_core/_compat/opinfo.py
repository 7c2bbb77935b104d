"""PyTorch's private descriptions of its operators, with their test samples. Importing them takes seconds."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch


def opinfo_database() -> list[Any]:
    from torch.testing._internal import common_methods_invocations as known

    kinds = ("unary", "binary", "pointwise", "reduce", "other")
    return [*known.op_db, *(info for kind in kinds for info in getattr(known, f"foreach_{kind}_op_db"))]


@contextmanager
def without_stack_traces() -> Iterator[None]:
    """An entry's samples stay the same, but skip the walks of the stack that take most of their time."""
    import numpy as np
    from torch.testing._internal import common_utils
    from torch.testing._internal.opinfo import core

    def seed_the_host(seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)

    with (
        mock.patch.multiple(common_utils, extract_test_fn=lambda: None, set_rng_seed=seed_the_host),
        mock.patch.object(core, "extract_test_fn", lambda: None, create=True),
    ):
        yield
