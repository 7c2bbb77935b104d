"""PyTorch's own samples and error inputs for each of its operators."""

import functools
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gems_core._compat.opinfo import opinfo_database, without_stack_traces
from gems_core.backends.discovery import plugins
from gems_core.conformance.checks import DEVICE, Check, CheckCall, dtype_name, map_leaves
from gems_core.conformance.drawing import (
    drawn_declarations,
    is_indexing,
    is_random,
    reductions_of,
)
from gems_core.conformance.observe import operators_reached
from gems_core.conformance.suites.gradients import backward
from gems_core.errors import ConfigError
from gems_core.plugin.schemas import schema_of
from gems_core.samples.draw import samples_of

# What sets an ATen operator's name apart from that of the function that calls it.
_AFFIXES = re.compile(
    r"^(torch\.ops\.aten\.|nn\.functional\.|special\.)|\b_?(native|fused)_"
    r"|_(backward_data|backward|forward|with_indices|kernel)|\.default$"
)
# For the operators whose samples PyTorch lists under a name that is altogether another.
OPINFO_NAMES = {
    "index": ("__getitem__",),
    "embedding_dense_backward": ("nn.functional.embedding",),
    "_to_copy": ("to", "half"),
    "threshold_backward": ("threshold", "relu"),
    "nll_loss2d_forward": ("nll_loss",),
    "nll_loss2d_backward": ("nll_loss",),
    "_scaled_dot_product_flash_attention_for_cpu": ("scaled_dot_product_attention",),
    "elu_backward": ("elu", "selu", "celu"),
}
_OTHER_OPERATOR_ON_A_GPU = ("nn.functional.batch_norm", "nn.functional.scaled_dot_product_attention")
# Each device has its own order for equal elements here, so integers are replaced by their ranks.
_FREE_TIES = ("sort", "topk")
# Each tensor of a list is a launch, and PyTorch's lists differ in ways that only its own kernels see.
_LIST_LENGTH, _MOST_LISTS = 3, 8
# A few entries multiply out their options, to over a thousand samples.
_MOST_SAMPLES = 64


def opinfo_checks(op: str) -> Iterator[Check]:
    schema = schema_of(drawn_declarations(op)[0].functions[0])
    infos = _infos(op) if schema.namespace == "aten" else []
    several = len({info.name for info in infos}) > 1
    for info in infos:
        words = (info.name.replace("nn.functional", "f") if several else "", info.variant_test_name, "{}")
        stem = f"{op}/opinfo/{'-'.join(filter(None, words))}".lower()
        for dtype in (torch.float32, torch.int64):
            for number, sample in _samples(op, info, dtype):
                first = number % 4 == 0 if is_indexing(op) else number == 0
                # Samples of subscripts include slices, masks and several index tensors.
                kernel = not schema.takes_a_subscript or _has_one_index(sample)
                # A plugin may have declared only some of the overloads that the samples reach.
                kernel &= op in plugins().built_in
                kernel &= info.name not in _OTHER_OPERATOR_ON_A_GPU
                name, build = f"{stem.format(dtype_name(dtype))}-{number}", partial(_call, op, info, sample)
                yield Check(
                    name, build, dtype, "kernel" if kernel else "either", first and dtype.itemsize == 4
                )
        has_errors = info.error_inputs_func and not _is_backward_of(op, info)
        for number, invalid in enumerate(_inputs(info.error_inputs, "cpu") if has_errors else ()):
            name, build = f"{stem.format('error')}-{number}", partial(_call, op, info, invalid.sample_input)
            yield Check(name, build, served_by="either", quick=True)


def _infos(op: str) -> list[Any]:
    """The entries that may reach `op`."""
    try:
        database = _by_stem()
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"PyTorch's samples need {error.name}: install gems-core with its extra [check]"
        ) from error
    names = OPINFO_NAMES.get(op, (op,))
    infos = [info for name in names for info in database.get(_stem(name), ())]
    return [info for info in infos if info.name in names or not is_indexing(op)]


@functools.cache
def _by_stem() -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for info in opinfo_database():
        for stem in {_stem(info.name), _stem(info.aten_name)}:
            found.setdefault(stem, []).append(info)
    return found


def _stem(name: str) -> str:
    return _AFFIXES.sub("", name).replace(".", "_").strip("_")


def _is_backward_of(op: str, info: Any) -> bool:
    return "_backward" in op and "_backward" not in info.name


def _inputs(source: Callable[..., Any], *args: Any) -> list[Any]:
    with without_stack_traces():
        return samples_of(source, *args)


def _samples(op: str, info: Any, dtype: torch.dtype) -> list[tuple[int, Any]]:
    """Those that reach `op`, each after its number among all."""
    if is_indexing(op):
        return list(enumerate(_inputs(info.sample_inputs, "cpu", dtype)))
    if dtype not in info.supported_dtypes("cpu") or (_is_backward_of(op, info) and dtype != torch.float32):
        return []
    takes_lists = info.name.startswith("_foreach_")
    source = partial(info.sample_inputs, **{"num_input_tensors": [_LIST_LENGTH]} if takes_lists else {})
    samples = list(enumerate(_inputs(source, "cpu", dtype)))
    if len(samples) > (most := _MOST_LISTS if takes_lists else _MOST_SAMPLES):
        samples = [samples[number] for number in sorted(random.Random(op).sample(range(len(samples)), most))]
    return [(number, each) for number, each in samples if op in operators_reached(_call(op, info, each))]


def _has_one_index(sample: Any) -> bool:
    subscript = sample.args[0] if isinstance(sample.args[0], tuple | list) else sample.args
    match [x for x in subscript if isinstance(x, torch.Tensor | list)]:
        case [torch.Tensor(dtype=torch.int64) as index]:
            return index.dim() > 0
    return False


def _call(op: str, info: Any, sample: Any) -> CheckCall:
    reductions = reductions_of(op)
    # Samples may write one place twice, and only the deterministic flag says which write wins.
    deterministic = "assign" in reductions
    rounds = bool(set(reductions) - {"assign"}) or any(each.tolerance for each in drawn_declarations(op))
    args, kwargs = map_leaves(
        lambda value: DEVICE if isinstance(value, str) and value == "cpu" else value,
        ((sample.input, *sample.args), dict(sample.kwargs)),
    )
    kwargs.pop("disable_fastpath", None)
    if info.is_factory_function:
        kwargs.setdefault("device", DEVICE)
    if op in _FREE_TIES and not args[0].is_floating_point():
        args = (args[0].flatten().argsort().argsort().view_as(args[0]), *args[1:])
    call = CheckCall(
        info.op or info.method_variant, args, kwargs, rounds, deterministic, seeded=is_random(op)
    )
    return replace(call, function=_gradient_of(call.function)) if _is_backward_of(op, info) else call


def _gradient_of(function: Any) -> Any:
    def gradient(first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return backward(lambda x: function(x, *args, **kwargs), [first.requires_grad_()])

    return gradient
