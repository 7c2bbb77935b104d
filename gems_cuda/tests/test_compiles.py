"""The plans compile for sm_90 with no GPU, since the simulator accepts code that the compiler rejects."""

import re

import pytest
import torch

import gems_core as gems
from gems_core._compat.triton_compile import Address, compile_offline
from gems_core.bench.workloads import build, select
from gems_core.conformance import compile_cases
from gems_core.conformance.compiling import compile_all
from gems_core.direct.explain import chosen_plans
from gems_core.fusion.plugin import AS_WRITTEN, fused
from gems_core.plugin import Copy, Gather, Scatter, Truth
from gems_core.problems import layout
from gems_core.runtime.offline import variants
from gems_cuda.driver import DRIVER
from gems_cuda.plans import KERNELS, stored

SM_90 = ("cuda", 90, 32)
WORKLOADS = select(["core", "family", "odd"]) + select(["random"], ["index_reduce"])
ALIGNED_COPIES = [
    "expand_copy/kv_heads_bf16",
    "expand_copy/mask_bool",
    "expand_copy/transposed_f16",
    "roll/swin_stage1_bf16",
    "roll/swin_stage3_f32",
    "roll/kv_window_bf16",
    "flip/sequence_bf16",
    "repeat/batch_f16",
]


def untouched(like):
    """A CPU tensor laid out as `like`. Memory that is never written costs nothing."""
    storage = torch.empty(like.untyped_storage().nbytes() // like.element_size(), dtype=like.dtype)
    return storage.as_strided(like.shape, like.stride(), like.storage_offset())


def explain(name):
    call = build(name, "meta")
    with gems.use("cuda", simulate=True, profile="h100"):
        return gems.explain(call.fn, *map(untouched, call.args))


def test_the_kits_cases_compile():
    compiled = compile_cases("cuda", SM_90)
    assert all(each.asm["cubin"] and each.kernel.startswith("cuda.") for each in compiled)
    assert "cuda.scatter_store" in {each.kernel for each in compiled}


def test_the_workloads_compile_and_reach_the_kernels():
    explanations = [explain(name) for name in WORKLOADS]
    chosen = {kernel for explanation in explanations for kernel in explanation.kernel.split("+")}
    # No workload stores whole rows; the kit's cases do.
    indexing = {kernel.name for kernel in KERNELS if kernel.problem in (Copy, Gather, Scatter, Truth)}
    # Embedding gradients alone have a small table, and the tests of selections compile them.
    assert chosen == indexing - {"cuda.scatter_store", "cuda.scatter_table"}
    plans = [plan for explanation in explanations for plan in chosen_plans(explanation)]
    # One variant for each function and its dtypes, since the kit's cases compile many more.
    kinds = {
        (step.kernel, *(x.dtype for x in args if isinstance(x, Address))): (kernel, args, step.options)
        for kernel, args, step in variants(plans, DRIVER)
    }
    assert all(compile_offline(*job, SM_90).asm["cubin"] for job in kinds.values())


def test_each_kernel_compiles_with_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(layout, "_INT32_REACH", 0)
    plans = [plan for name in WORKLOADS for plan in chosen_plans(explain(name))]
    wide = {
        step.kernel: (kernel, args, step) for kernel, args, step in variants(plans) if "WIDE" in step.args
    }
    assert wide
    for kernel, args, step in wide.values():
        assert step.args["WIDE"]
        assert compile_offline(kernel, args, step.options, SM_90).asm["cubin"]


@pytest.mark.parametrize(
    ("name", "chained"),
    [
        ("index_add/graph_f32", True),
        ("index_reduce/narrow_mean_f32", True),
        ("any/columns_bool", True),
        ("roll/flat_f32", False),
    ],
)
def test_a_kernel_that_may_start_early_waits_before_it_touches_memory(name, chained):
    binaries = compile_all(chosen_plans(explain(name)), SM_90, DRIVER)
    assert binaries
    for binary in binaries:
        first = re.search(r"griddepcontrol\.wait|\b(ld|st|atom|red)\.global", binary.asm["ptx"])[0]
        assert binary.metadata.launch_pdl == (first == "griddepcontrol.wait") == chained


@pytest.mark.parametrize("name", ALIGNED_COPIES)
def test_an_aligned_copy_moves_128_bits_at_a_time(name):
    (binary,) = compile_all(chosen_plans(explain(name)), SM_90)
    accesses = re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", binary.asm["ptx"])
    assert {(kind, int(lanes or 1) * int(bits)) for kind, lanes, bits in accesses} == {
        ("ld", 128),
        ("st", 128),
    }


@pytest.mark.parametrize("name", ["layer_norm/hidden_f32", "var_mean/channels_f32"])
def test_a_row_is_only_totalled_in_the_layout_that_it_is_loaded_in(name):
    """In Triton's default one, a single thread holds the whole row."""
    binary, *_ = compile_all(chosen_plans(explain(name)), SM_90, DRIVER)
    loaded = re.findall(r"tt\.load .*(#blocked\d*)>", binary.asm["ttgir"])
    totalled = re.findall(r"\}\) : \(tensor<\w+, (#blocked\d*)>\)", binary.asm["ttgir"])
    assert totalled and set(totalled) == set(loaded)


def fused_binaries(program, tensors=None):
    tensors = tensors or [torch.empty(512, size, dtype=torch.float16) for size in (256, 1)]
    with gems.use("cuda", simulate=True, profile="h100"):
        explanation = gems.explain(fused, tensors, [], program, AS_WRITTEN)
    return [binary.asm["cubin"] for binary in compile_all(chosen_plans(explanation), SM_90)]


@pytest.mark.parametrize(
    "program",
    [
        "y0=sum.dim_IntList(x0,[1],True);y1=add.Tensor(y0,x1);y2=sin(y1);y3=add.Tensor(y2,y0);y1,y2,y3",
        "y0=mul.Tensor(x0,x0);y1=div.Tensor(x1,y0);y2=mul.Tensor(y1,x1);y3=rsqrt(y2);y4=add.Tensor(y3,1);"
        "y5=sin(y4);y6=mul.Tensor(y5,x1);y7=add.Tensor(y6,1);y3,y5,y6,y7",
    ],
    ids=["reduce", "map"],
)
def test_outputs_that_are_made_from_each_other_compile(program):
    """Triton 3.6 fails on these unless they are stored through copies."""
    assert fused_binaries(program)


def test_outputs_that_are_a_rows_values_and_made_from_each_other_compile():
    x, y, sign = (torch.empty(1, size, dtype=torch.float16) for size in (16, 16, 1))
    program = (
        "y0=gt.Scalar(x1,0);y1=where.self(y0,x3,x0);y2=where.self(x2,y1,x3);y3=mean.dim(y1,[0],True);"
        "y4=add.Tensor(y2,1);y5=div.Tensor(y3,y4);y2,y4,y5"
    )
    assert fused_binaries(program, [x, sign[0], x[0].bool(), y])


def test_storing_through_a_copy_takes_no_instruction(monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    program = "y0=mul.Tensor(x0,x0);y1=add.Tensor(y0,x0);y0,y1"
    with_copies = fused_binaries(program)
    monkeypatch.setattr(stored, "through_copies", lambda body, *_: body)
    assert with_copies == fused_binaries(program) != []
