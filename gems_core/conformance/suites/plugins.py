"""Operators that plugins define, against their own reference on their own samples."""

from collections.abc import Iterator
from functools import partial

import torch

from gems_core.conformance.checks import Call, Check, dtype_name
from gems_core.conformance.suites.sweeps import DTYPES, QUICK_DTYPES
from gems_core.plugin import Operator
from gems_core.samples.draw import samples_of


def plugin_checks(name: str, operator: Operator) -> Iterator[Check]:
    for dtype in DTYPES:
        for number, args in enumerate(samples_of(operator.samples, "cpu", dtype)):
            build = partial(Call, operator.function, tuple(args), rounds=True, reference=operator.reference)
            quick = dtype in (torch.float32, *QUICK_DTYPES)
            yield Check(f"{name}/sample/{dtype_name(dtype)}-{number}", build, dtype, quick=quick)
