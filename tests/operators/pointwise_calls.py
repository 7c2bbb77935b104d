"""What the tests of the pointwise operators share. Each runs on the CPU, and on a GPU if there is one."""

import collections
import dataclasses

import pytest
import torch

import gems_core as gems
from gems_core.checking.judge import Judge
from gems_core.checking.reference import last_problem, lowering_of, results_of
from gems_core.operators.registry import Overload, built_in
from gems_core.planning.calls import Call, map_tensors, tensors_of
from gems_core.plugin import Map
from gems_core.plugin.pointwise_operators import Pointwise

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS)
OVERLOADS = [
    Overload(operator, function)
    for operator in built_in()
    if isinstance(operator.lower, Pointwise)
    for function in operator.functions
]
_OTHERS = {"approximate": ("none", "tanh"), "rounding_mode": ("floor", "trunc", None), "decimals": (1, -1)}


def serving(device, ops):
    return gems.use("interpreter" if device == "cpu" else device, routing="always", ops=ops)


def options(parameter):
    """The values to try for a parameter that is neither a tensor nor a number."""
    return (False, True) if parameter.kind == "bool" else _OTHERS.get(parameter.name)


def arguments(overload, values):
    pairs = list(zip(overload.schema.parameters, values, strict=True))
    return [x for p, x in pairs if not p.keyword_only], {p.name: x for p, x in pairs if p.keyword_only}


def lowered(overload, args, kwargs):
    return lowering_of(Call(overload, None, args, kwargs))


def layout_fault(overload, values):
    """How stock's result differs from the one that gems would give; None if gems declines the call."""
    args, kwargs = arguments(overload, values)
    lowering = lowered(overload, args, kwargs)
    if lowering is None:
        return None
    planned = lowering.resized or lowering.allocations
    try:
        results = results_of(overload.function(*args, **kwargs)).values()
    except (RuntimeError, TypeError) as error:
        return (
            ""
            if "ZeroDivision" in str(error) and lowering.value_checks
            else f"stock raises: {str(error)[:70]}"
        )
    if overload.schema.destinations and not lowering.resized:
        return ""
    ours, stocks = [(x.dtype, x.shape, x.strides) for x in planned], [_layout(x) for x in results]
    return "" if ours == stocks else f"{ours}, and stock gives {stocks}"


def _layout(x):
    return x.dtype, tuple(x.shape), x.stride()


def value_fault(overload, args, kwargs, device):
    """How a kernel's result is wrong; None if gems declines the call."""
    lowering = lowered(overload, args, kwargs)
    if lowering is None:
        return None

    def run(change):
        changed = map_tensors(lambda x: change.tensor(x, False) if change else x.clone(), args, kwargs)
        returned = overload.function(*changed[0], **changed[1])
        return results_of(tensors_of(changed[0][:1], {}) if returned is None else returned)

    with serving(device, overload.operator.name), gems.record() as log:
        results = run(None)
    if [call.outcome for call in log.calls if call.overload == overload.name] != ["served"]:
        return f"not served: {[call.reason for call in log.calls]}"
    problem, tolerance = last_problem(lowering), overload.operator.tolerance
    if device != "cpu" and isinstance(problem, Map):
        # A GPU's fma is stock's, and so is its sqrt or a power that is only a product.
        tolerance = 0 if problem.exact and overload.operator.name in ("sqrt", "pow") else tolerance
        problem = dataclasses.replace(problem, exact=True)
    return Judge(run, problem=problem, tolerance=tolerance).fault(results) or ""


class Faults:
    """Every failing case of a sweep, with a count and the first few for each overload."""

    def __init__(self):
        self.served, self._cases = collections.Counter(), collections.defaultdict(list)

    def add(self, overload, values, fault):
        self.served[overload.name] += fault is not None
        if fault:
            self._cases[overload.name].append(f"({', '.join(map(_brief, values))}): {fault}")

    @property
    def never_served(self):
        return [name for name, count in self.served.items() if not count]

    def check(self):
        lines = [
            f"{name}, {len(all_)} cases:\n  " + "\n  ".join(all_[:4]) for name, all_ in self._cases.items()
        ]
        if lines:
            pytest.fail("\n".join(lines).replace("torch.", ""), pytrace=False)


def _brief(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value[:2]))}]"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    on_host = "@cpu" if value.is_cpu and not value.dim() else ""
    return f"{value.dtype}{list(value.shape)}/{list(value.stride())}{on_host}"
