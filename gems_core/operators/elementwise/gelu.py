"""GELU in both its forms, and their gradients.

For a 16-bit result, erf and tanh would take longer than the memory traffic. One exponential serves instead,
and keeps its relative accuracy in the negative tail, where ``1 + erf`` has none.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from gems_core import expression as ex
from gems_core.expression import Expr
from gems_core.expression.nodes import HALVES
from gems_core.operators.elementwise.conventions import moderate
from gems_core.operators.registry import INEXACT, pointwise
from gems_core.plugin import PointwiseBuilder, Promotion, require

aten = torch.ops.aten

_FORMS = {"approximate": ("none", "tanh")}
_BETA, _KAPPA = math.sqrt(2 / math.pi), 0.044715

# Minimax fits in t = |x|, highest power first, from 0 to where the result underflows. Past that each falls
# to -inf, so t needs no clamp. The errors, which are relative ones of the result, stand beside them.
_LOG_TAIL = {  # Of log(cdf(-t)).
    torch.float16: (  # 3e-6
        -1.27197029e-06, 4.2699703e-05, -0.000645010616, 0.00589728402, -0.0374023691, -0.317783237,
        -0.797986448, -0.693143904,
    ),
    torch.bfloat16: (  # 3e-5
        -1.16070376e-09, 8.74116495e-08, -2.88691467e-06, 5.53080208e-05, -0.000687679159, 0.00591997383,
        -0.0371851139, -0.318274021, -0.797674358, -0.693177223,
    ),
}  # fmt: skip
_LOWEST = 0.7517915246935643
"""GELU has its minimum at minus this, so its slope there is zero."""
_LOG_SLOPE = {  # Of log(slope(-t) / (_LOWEST - t)).
    torch.float16: (  # 1.4e-5
        -2.68433331e-11, 2.27651409e-09, -8.54657429e-08, 1.87570379e-06, -2.68084459e-05, 0.000263755588,
        -0.00184872583, 0.0094870897, -0.0366770588, -0.389676422, -0.265305668, -0.407865047,
    ),
    torch.bfloat16: (  # 1.3e-4
        -2.51739651e-09, 1.75331962e-07, -5.2523319e-06, 8.88829236e-05, -0.000941180857, 0.00656306883,
        -0.0312077347, -0.39489153, -0.263381243, -0.407981306,
    ),
}  # fmt: skip


def _exp_of_polynomial(coefficients: Sequence[float], t: Expr) -> Expr:
    highest = ex.constant(coefficients[0], t.dtype)
    return ex.fast_exp(functools.reduce(lambda total, c: ex.fma(total, t, c), coefficients[1:], highest))


def _one_over_gate(x: Expr) -> Expr:
    """The tanh form's ``2 / (1 + tanh(u))``, as ``1 + exp(-2 * u)``."""
    return 1 + ex.fast_exp(x * ex.fma(x * x, -2 * _BETA * _KAPPA, -2 * _BETA))


def _tanh(x: Expr) -> Expr:
    return ex.tanh(_BETA * ex.fma(_KAPPA, x * x * x, x))


def _is_tanh_form(approximate: str) -> bool:
    require(approximate in _FORMS["approximate"], "approximate is not none or tanh")
    return approximate == "tanh"


@pointwise(aten.gelu, promotion=Promotion.SAME_DTYPE, tolerance=INEXACT, examples=_FORMS)
def gelu(x: Expr, approximate: str, *, loop: PointwiseBuilder) -> Expr:
    if _is_tanh_form(approximate):
        return ex.fast_divide(x, _one_over_gate(x)) if loop.dtype in HALVES else 0.5 * x * (1 + _tanh(x))
    if loop.dtype not in HALVES:
        return x * 0.5 * (1 + ex.erf(x * math.sqrt(0.5)))
    tail = _exp_of_polynomial(_LOG_TAIL[loop.dtype], ex.abs(x))
    return x * ex.where(x < 0, tail, 1 - tail)


@pointwise(
    aten.gelu_backward,
    promotion=Promotion.SAME_DTYPE,
    tolerance=INEXACT,
    examples={**_FORMS, "grad_output": moderate},
    broadcasts=False,
)
def gelu_backward(grad: Expr, x: Expr, approximate: str, *, loop: PointwiseBuilder) -> Expr:
    if _is_tanh_form(approximate):
        if loop.dtype in HALVES:
            gate = ex.fast_divide(1, _one_over_gate(x))
            inner_slope = ex.fma(x * x, 6 * _BETA * _KAPPA, 2 * _BETA)
            return grad * ex.fma(x * ex.fma(-gate, gate, gate), inner_slope, gate)
        # In the tails, ``1 - tanh(u) ** 2`` would be little but the error of the chip's tanh.
        small = ex.exp(-2 * _BETA * ex.abs(ex.fma(_KAPPA, x * x * x, x)))
        upper = 1 / (1 + small)
        lower, inner_slope = small * upper, ex.fma(x * x, 6 * _BETA * _KAPPA, 2 * _BETA)
        return grad * ex.fma(x * (lower * upper), inner_slope, ex.where(x < 0, lower, upper))
    if loop.dtype not in HALVES:
        density = ex.exp(-0.5 * x * x) * (_BETA / 2)
        return grad * ex.fma(x, density, 0.5 * (1 + ex.erf(x * math.sqrt(0.5))))
    slope = (_LOWEST - ex.abs(x)) * _exp_of_polynomial(_LOG_SLOPE[loop.dtype], ex.abs(x))
    return grad * ex.where(x < 0, slope, 1 - slope)
