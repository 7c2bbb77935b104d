"""One fused call: how many kernels it takes, and what it refuses."""

import gc
import weakref

import pytest
import torch

import gems_core as gems
from gems_core.expression import constant
from gems_core.fusion import joining, loops
from gems_core.fusion.plugin import AS_WRITTEN, fused
from gems_core.fusion.programs import MAX_LENGTH, parse

RMS_NORM = (
    "y0=add.Tensor(x0,x1);y1=_to_copy(y0,dtype=float32);y2=pow.Tensor_Scalar(y1,2);y3=mean.dim(y2,[-1],True);"
    "y4=add.Tensor(y3,1e-06);y5=rsqrt(y4);y6=mul.Tensor(y1,y5);y7=_to_copy(y6,dtype=bfloat16);y0,y5,y7"
)
ROTARY = (
    "y0=slice.Tensor(x0,-1,n0);y1=slice.Tensor(x0,-1,0,n0);y2=neg(y0);y3=cat([y2,y1],-1);"
    "y4=mul.Tensor(y3,x1);y5=add.Tensor(y4,x0);y5"
)
LOSS = (
    "y0=_to_copy(x0,dtype=float32);y1=_log_softmax(y0,1,False);y2,y3=nll_loss_forward(y1,x1,None,1,-100);y2"
)
TWO_TOTALS = "y0=mean.dim(x0,[1],True);y1=sub.Tensor(x0,y0);y2=abs(y1);y3=amax(y2,[1]);y3"


def floats(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def on_stock(tensors, numbers, program):
    return parse(program).run(lambda f, args, kwargs: f(*args, **kwargs), tensors, numbers, AS_WRITTEN)


def kernels(tensors, numbers, program, calls):
    results = fused(tensors, numbers, program, AS_WRITTEN)
    (record,) = (call for call in calls if call.op == "fused")
    assert record.outcome == "served", record.reason
    with gems.use("interpreter", ops=[]):
        torch.testing.assert_close(results, on_stock(tensors, numbers, program), check_stride=True)
    explanation = gems.explain(fused, tensors, numbers, program, AS_WRITTEN)
    return [each.kernel for each in explanation.candidates if each.verdict == "chosen"]


@pytest.mark.parametrize(
    ("tensors", "numbers", "program", "expected"),
    [
        ([floats(5, 24), floats(24)], [], RMS_NORM, ["portable.reduce"]),
        ([floats(3, 5, 8), floats(5, 8)], [4], ROTARY, ["portable.map"]),
        ([floats(6, 70), torch.tensor([0, 69, -100, 3, 3, 9])], [], LOSS, ["portable.reduce"] * 2),
        ([floats(5, 24)], [], TWO_TOTALS, ["portable.reduce"] * 2),
    ],
    ids=["norm", "rotary", "loss", "a total that needs another"],
)
def test_a_run_takes_few_kernels(tensors, numbers, program, expected, calls):
    assert kernels(tensors, numbers, program, calls) == expected


def test_each_part_of_a_cat_has_totals_of_its_own(calls):
    x = floats(6, 8, dtype=torch.float32)
    program = (
        "y0=slice.Tensor(x0,1,4);y1=neg(y0);y2=slice.Tensor(x0,1,0,4);y3=cat([y1,y2],1);y4=mul.Tensor(y3,x0);"
        "y5=sum.dim_IntList(y4,[0]);y5"
    )
    assert kernels([x], [], program, calls) == ["portable.reduce"]


def test_a_loss_stores_nothing_of_the_size_of_its_scores(calls):
    arguments = [floats(6, 70), torch.arange(6)], [], LOSS, AS_WRITTEN
    problems = [
        each.problem for each in gems.explain(fused, *arguments).candidates if each.verdict == "chosen"
    ]
    assert problems and not any(problem.outputs for problem in problems)


def test_arithmetic_has_eager_modes_bits(calls):
    tensors, program = (
        [floats(300), floats(301)[1:]],
        "y0=mul.Tensor(x0,x1);y1=div.Tensor(y0,3);y2=add.Tensor(y1,x0);y2",
    )
    (result,) = fused(tensors, [], program, AS_WRITTEN)
    assert calls[-1].kernel == "portable.map"
    assert torch.equal(result, tensors[0] * tensors[1] / 3 + tensors[0])


def test_a_run_with_too_many_operands_is_split(calls):
    count = 2 * loops.MOST_OPERANDS
    sums = ";".join(f"y{n}=add.Tensor({f'y{n - 1}' if n > 1 else 'x0'},x{n})" for n in range(1, count))
    tensors = [floats(7 + n, dtype=torch.float32)[:7] for n in range(count)]
    assert kernels(tensors, [], f"{sums};y{count - 1}", calls) == ["portable.map"] * 3


def test_a_class_out_of_range_is_an_error(calls):
    with pytest.raises(IndexError, match="70"):
        fused([floats(2, 70), torch.tensor([0, 70])], [], LOSS, AS_WRITTEN)


def test_a_call_that_no_kernel_takes_runs_operator_by_operator_and_leaves_no_cycle(calls):
    gc.disable()
    try:
        (result,) = fused([torch.tensor([1 + 2j, 3j])], [], "y0=clone(x0);y1=neg(y0);y1", AS_WRITTEN)
        assert result.tolist() == [-1 - 2j, -3j]
        held = weakref.ref(result)
        del result
        assert held() is None
    finally:
        gc.enable()
    assert [(call.op, call.outcome) for call in calls] == [
        ("clone", "served"),
        ("neg", "cannot"),
        ("fused", "cannot"),
    ]


def test_verification_finds_a_wrong_merge(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMS_VERIFY_DIR", str(tmp_path))
    arguments = [floats(5, 24), floats(24)], [], RMS_NORM, AS_WRITTEN
    with gems.use("interpreter", verify=True), gems.record() as log:
        fused(*arguments)
    assert log.calls[-1].verified
    monkeypatch.setattr(joining, "as_read", lambda write, dtype: constant(1, dtype))
    with (
        gems.use("interpreter", verify=True),
        pytest.raises(gems.VerificationError, match="fused gave a wrong"),
    ):
        fused(*arguments)
    assert len(list(tmp_path.glob("fused-*.gems"))) == 1


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("y0=neg(x0", "cannot be read"),
        ("y0=neg(x0)", "does not end with its results"),
        ("y0=neg(x7);y0", "uses x7"),
        ("y0=from_file('a');y0", "in the place of a fusible operator"),
        ("y0=neg_(x0);y0", "in the place of a fusible operator"),
        ("y0=add.Tensor(x0,print(1));y0", "in the place of an argument"),
        ("import os;x0", "in the place of a step"),
        ("x0," * MAX_LENGTH, "may have"),
    ],
    ids=lambda text: text[:30],
)
def test_a_text_that_is_no_program_is_refused(program, cause, calls):
    with pytest.raises(ValueError, match=cause):
        fused([floats(3)], [], program, AS_WRITTEN)
