"""The calls that an operator's declaration lists as its `samples`."""

from collections.abc import Iterator
from functools import partial

import torch

from gems_core._compat.torch_private import with_python_warnings
from gems_core.backends.discovery import plugins
from gems_core.conformance.checks import Check, dtype_name
from gems_core.conformance.drawing import call_of
from gems_core.conformance.suites.sweeps import DTYPES, QUICK_DTYPES
from gems_core.plugin.schemas import schema_of
from gems_core.samples.draw import samples_of


def sample_checks(op: str) -> Iterator[Check]:
    for dtype in DTYPES:
        samples = (
            (operator, args)
            for operator in plugins().operators[op]
            for args in (samples_of(operator.samples, "cpu", dtype) if operator.samples else ())
        )
        for number, (operator, args) in enumerate(samples):
            first, *others = operator.functions
            build = partial(
                call_of,
                operator,
                with_python_warnings(schema_of(first).packet) if others else first,
                args,
                {},
                True,
            )
            quick = dtype in (torch.float32, *QUICK_DTYPES)
            yield Check(f"{op}/sample/{dtype_name(dtype)}-{number}", build, dtype, quick=quick, runs=2)
