"""PyTorch's own samples and error inputs for each of its operators."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from gems_core._compat.torch_private import opinfo_database
from gems_core.conformance.cases.tools import OPINFO_NAMES
from gems_core.conformance.checks import Call, Check, dtype_name
from gems_core.conformance.drawing import drawn_declarations, reductions_of
from gems_core.errors import ConfigError
from gems_core.operators.registry import built_in_names
from gems_core.plugin.schemas import schema_of
from gems_core.samples.draw import samples_of


def opinfo_checks(op: str) -> Iterator[Check]:
    schema = schema_of(drawn_declarations(op)[0].functions[0])
    if schema.namespace != "aten":
        return
    try:
        database = opinfo_database()
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"PyTorch's samples need {error.name}: install gems-core with its extra [check]"
        ) from error
    for info in database:
        if info.name != OPINFO_NAMES.get(op, op):
            continue
        stem = "-".join(filter(None, (info.variant_test_name, "{}")))
        for dtype in (torch.float32, torch.int64):
            for number, sample in enumerate(samples_of(info.sample_inputs, "cpu", dtype)):
                name = f"{op}/opinfo/{stem.format(dtype_name(dtype))}-{number}"
                quick = dtype == torch.float32 and number % 4 == 0
                # Samples of subscripts include slices, masks and several index tensors.
                kernel = not schema.takes_a_subscript or _has_one_index(sample)
                # A plugin may have declared only some of the overloads that the samples reach.
                kernel &= op in built_in_names()
                build = partial(_call, op, info, sample)
                yield Check(name, build, dtype, "kernel" if kernel else "either", quick)
        for number, invalid in enumerate(
            samples_of(info.error_inputs, "cpu") if info.error_inputs_func else ()
        ):
            build = partial(_call, op, info, invalid.sample_input)
            yield Check(f"{op}/opinfo/{stem.format('error')}-{number}", build, served_by="either", quick=True)


def _has_one_index(sample: Any) -> bool:
    subscript = sample.args[0] if isinstance(sample.args[0], tuple | list) else sample.args
    match [x for x in subscript if isinstance(x, torch.Tensor | list)]:
        case [torch.Tensor(dtype=torch.int64) as index]:
            return index.dim() > 0
    return False


def _call(op: str, info: Any, sample: Any) -> Call:
    reductions, tolerance = reductions_of(op), max(each.tolerance for each in drawn_declarations(op))
    # Samples may write one place twice, and only the deterministic flag says which write wins.
    deterministic = "assign" in reductions
    rounds = bool(set(reductions) - {"assign"} or tolerance)
    args = (sample.input, *sample.args)
    return Call(info.op, args, dict(sample.kwargs), rounds, deterministic, tolerance=tolerance)
