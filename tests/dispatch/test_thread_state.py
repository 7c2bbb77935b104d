"""What a thread has set for itself, and no route's key holds: autocast, and the suspension of TF32."""

import contextlib
import ctypes
from dataclasses import replace

import pytest
import torch

import gems_core as gems
from gems_core.plugin import Decline, Matmul

aten = torch.ops.aten


@pytest.fixture
def rules_of_cuda():
    """CUDA's autocast runs these in float32, and the CPU's does not."""

    def widened(function):
        def rule(x, *args, **kwargs):
            with torch.autocast("cpu", enabled=False):
                return function(x.float(), *args, **kwargs)

        return rule

    library = torch.library.Library("aten", "IMPL")
    for function in (aten.softmax.int, aten.exp.default, aten.linalg_vector_norm.default):
        library.impl(function, widened(function), "AutocastCPU")
    yield
    library._destroy()


COMPOSITES = {
    "_safe_softmax": lambda function, x: function(x, 1),
    "_foreach_exp": lambda function, x: function([x])[0],
    "_foreach_norm": lambda function, x: function([x], 3)[0],
}


@pytest.mark.parametrize("op", COMPOSITES)
@pytest.mark.parametrize("home", [torch, gems.ops], ids=["override", "direct"])
def test_autocast_reaches_what_stock_builds_a_call_from(op, home, driver, acme, rules_of_cuda, x):
    call, half = COMPOSITES[op], x.bfloat16()
    with torch.autocast("cpu"):
        expected = call(getattr(torch, op), half)
    with gems.use("acme", routing="always", ops=op):
        outside = [call(getattr(home, op), half) for _ in range(2)]
        launches = len(acme.launched)
        with torch.autocast("cpu"):
            inside = call(getattr(home, op), half)
            assert len(acme.launched) == launches > 0
            call(getattr(home, op), x)
            assert len(acme.launched) > launches
    assert [y.dtype for y in (*outside, inside)] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert torch.equal(inside, expected)


def test_autocast_reaches_what_stock_builds_a_prepared_call_from(acme, rules_of_cuda, x):
    half = x.bfloat16().requires_grad_()
    with gems.use("acme", ops=[]):
        prepared = gems.prepare("_safe_softmax", half, 1)
        with torch.autocast("cpu"):
            torch.testing.assert_close(prepared(half), torch._safe_softmax(half, 1), rtol=0, atol=0)


@contextlib.contextmanager
def no_tf32_guard():
    """``at::NoTF32Guard``, as ``matrix_exp`` and the derivatives of ``linalg`` hold it."""
    aten_library, guard = ctypes.PyDLL(torch._C.__file__), ctypes.create_string_buffer(8)
    aten_library["_ZN2at11NoTF32GuardC1Ev"](guard)
    try:
        yield
    finally:
        aten_library["_ZN2at11NoTF32GuardD1Ev"](guard)


def test_pytorchs_linear_algebra_suspends_tf32(either_runner, acme):
    asked, square = [], torch.eye(3)
    acme.hardware = replace(acme.hardware, dot_tf32=True)
    acme.add(Matmul, lambda problem, *_: asked.append(problem.tf32) or Decline("it only looks"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        with gems.use("acme", routing="always", ops="mm"):
            square @ square, square @ square
            allowed, asked[:] = set(asked), []
            with no_tf32_guard():
                square @ square
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert (allowed, set(asked)) == ({True}, {False})
