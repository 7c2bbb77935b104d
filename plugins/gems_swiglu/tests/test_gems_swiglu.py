import pytest
import torch

import gems_core as gems
from gems_core.conformance import compile_cases, conformance_test
from gems_swiglu import swiglu

LOOP = "portable.map"

test_simulated = conformance_test(
    "interpreter", ops=["swiglu"], kernels=LOOP, may_decline=["*float64*", "*complex*"]
)


@pytest.fixture
def operands():
    return torch.linspace(-4, 4, 48).view(4, 12).chunk(2, dim=-1)


def test_a_call_reaches_the_kernel_only_while_gems_serves_the_operator(operands):
    expected = torch.nn.functional.silu(operands[0]) * operands[1]
    with gems.record() as log:
        results = [swiglu(*operands)]
        for settings in ({"exclude": "swiglu,pointwise"}, {"ops": " SwiGLU "}):
            with gems.use("interpreter", **settings):
                results.append(swiglu(*operands))
    assert [(call.op, call.kernel) for call in log.calls] == [("swiglu", LOOP)]
    torch.testing.assert_close(results, [expected] * 3)


def test_a_declined_call_follows_the_fallback_policy(operands):
    doubles = [operand.double() for operand in operands]
    with (
        gems.use("interpreter", fallback="warn"),
        pytest.warns(gems.GemsWarning, match="does not take this dtype"),
    ):
        result = swiglu(*doubles)
    assert torch.equal(result, swiglu(*doubles))
    with gems.use("interpreter", fallback="error"):
        with pytest.raises(gems.FallbackError, match="cannot serve swiglu"):
            swiglu(*doubles)
        with pytest.raises(ValueError, match="gate has the shape"):
            swiglu(operands[0], operands[1][0])


def test_explain_and_prepare_take_the_operator(operands):
    with gems.use("interpreter"), gems.record() as log:
        explanation = gems.explain(swiglu, *operands)
        assert (explanation.kernel, explanation.pins) == (LOOP, ())
        assert not log.calls
        result = gems.prepare(swiglu, *operands)(*operands)
    assert [call.kernel for call in log.calls] == [LOOP]
    torch.testing.assert_close(result, swiglu(*operands))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verification_allows_for_rounding(operands, dtype):
    with gems.use("interpreter", ops="swiglu", verify=True), gems.record() as log:
        swiglu(*(operand.to(dtype) for operand in operands))
    assert [call.verified for call in log.calls] == [True]


def test_a_compiled_graph_reaches_the_kernel(operands):
    compiled = torch.compile(lambda gate, up: swiglu(gate, up) + 1, backend="aot_eager", fullgraph=True)
    with gems.use("interpreter", ops="swiglu"), gems.record() as log:
        result = compiled(*operands)
    assert [call.kernel for call in log.calls] == [LOOP]
    torch.testing.assert_close(result, swiglu(*operands) + 1)


def test_the_kernel_compiles():
    compiled = compile_cases("interpreter", ("cuda", 90, 32), ops=["swiglu"])
    assert {(c.kernel, ".target sm_90" in c.asm["ptx"]) for c in compiled} == {(LOOP, True)}
