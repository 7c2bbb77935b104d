"""Programs run with gems and without it, on the interpreter and on a GPU."""

import contextlib
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gems_core as gems

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Tester:
    """Collects each program's fault, so that one run reports them all."""

    def __init__(self, device):
        self.device, self.faults = device, []

    def noise(self, *shape, dtype=torch.float32, seed=0):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))
        return values.to(self.device, dtype)

    @contextlib.contextmanager
    def serving(self, ops=("reduction", "normalization"), **settings):
        backend = "cuda" if self.device == "cuda" else "interpreter"
        with gems.use(backend, ops=ops, routing="always", **settings), gems.record() as log:
            yield log

    def agrees(self, name, program, ops, precision=None, expected=None):
        """Kernels serve every call of `ops`, and the results are stock's to within `precision`'s rounding."""
        try:
            expected = program() if expected is None else expected
            with self.serving(ops) as log:
                actual = program()
            reasons = {call.reason for call in log.calls if call.outcome != "served"}
            assert log.calls and not reasons, f"not served: {reasons}"
            self.compare(actual, expected, precision)
        except Exception as error:
            self.faults.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")

    def leaves_to_stock(self, name, program, op):
        """No kernel serves `op`, and the error or the warnings are stock's."""
        expected = _outcome(program)
        with self.serving(op) as log:
            actual = _outcome(program)
        if actual != expected or {call.outcome for call in log.calls} - {"cannot", "invalid"}:
            self.faults.append(f"{name}: {actual}, not {expected}, after {[c.outcome for c in log.calls]}")

    def compare(self, actual, expected, precision=None):
        for number, (mine, stock) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
            assert _facts(mine) == _facts(stock), f"result {number} is {_facts(mine)}, not {_facts(stock)}"
            if isinstance(stock, torch.Tensor) and stock.numel():
                tolerance = TOLERANCES.get(precision or stock.dtype, 0) * stock.is_floating_point()
                typical = float(stock.detach().double().nan_to_num(0, 0, 0).abs().max())
                torch.testing.assert_close(
                    mine,
                    stock,
                    rtol=tolerance,
                    atol=tolerance * typical,
                    equal_nan=True,
                    msg=f"result {number}: {{}}".format,
                )


def _facts(value):
    if not isinstance(value, torch.Tensor):
        return value
    strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
    return value.dtype, tuple(value.shape), strides if value.numel() else []


def _outcome(program):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            program()
        except Exception as error:
            return type(error), str(error)[:80]
    return len(caught)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tester(request):
    return Tester(request.param)
