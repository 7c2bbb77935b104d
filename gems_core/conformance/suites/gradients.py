"""First and second derivatives. Backward passes reach other operators, and their in-place forms."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from gems_core.checking.judge import DEFAULT_TOLERANCE
from gems_core.conformance.checks import Call, Check, leaves, map_leaves
from gems_core.conformance.drawing import draw_call, reductions_of
from gems_core.conformance.observe import observe
from gems_core.samples.draw import Draw

Function = Callable[..., torch.Tensor]


def gradient_checks(op: str) -> Iterator[Check]:
    for reduction in reductions_of(op) or (None,):
        if observe(_build(f"{op}/gradient", backward, torch.float32, reduction), "cpu").error:
            continue  # PyTorch has no such derivative.
        for method, dtype in (
            (backward, torch.float32),
            (gradcheck, torch.float64),
            (gradgradcheck, torch.float64),
        ):
            name = f"{op}/gradient/{method.__name__}" + (f"-{reduction}" if reduction else "")
            yield Check(
                name, partial(_build, name, method, dtype, reduction), dtype, quick=method is backward
            )


def backward(function: Function, inputs: list[torch.Tensor]) -> Any:
    result = next(x for _, x in leaves(function(*inputs)) if _is_float(x))
    weights = torch.arange(result.numel(), dtype=result.dtype).view(result.shape).to(result.device)
    return torch.autograd.grad(result, inputs, weights)


def gradcheck(function: Function, inputs: list[torch.Tensor]) -> bool:
    return torch.autograd.gradcheck(function, tuple(inputs), **_GRADCHECK)


def gradgradcheck(function: Function, inputs: list[torch.Tensor]) -> bool:
    return torch.autograd.gradgradcheck(function, tuple(inputs), **_GRADCHECK)


_GRADCHECK: dict[str, Any] = {"fast_mode": True, "nondet_tol": 1e-9, "check_undefined_grad": False}


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _build(name: str, method: Callable[..., Any], dtype: torch.dtype, reduction: str | None) -> Call:
    op = name.partition("/")[0]
    draw = Draw.seeded(name, dtype, (3, 4), layout="contiguous", reduction=reduction, differentiable=True)
    call = draw_call(op, draw)

    def smooth(value: Any) -> Any:
        """Finite, non-zero and without ties, where every reduction is differentiable."""
        if _is_float(value):
            return (torch.rand(value.shape, generator=draw.data, dtype=dtype) + 0.5).requires_grad_()
        return 2.0 if isinstance(value, float) else value

    args = map_leaves(smooth, call.args)

    def differentiate(*operands: Any) -> Any:
        def function(*inputs: torch.Tensor) -> torch.Tensor:
            supply = iter(inputs)
            return call.function(
                *map_leaves(lambda x: next(supply) if _is_float(x) else x, operands), **call.kwargs
            )

        return method(function, [x for _, x in leaves(operands) if _is_float(x)])

    differentiate.__name__ = f"{method.__name__} of {op}"
    return Call(differentiate, args, rounds=True, tolerance=max(call.tolerance, DEFAULT_TOLERANCE))
