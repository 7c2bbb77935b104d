"""The plugin's kernels lower through the vendor's compiler, and none falls into one of its traps."""

import plans
import pytest
import torch
import triton
import triton.language as tl
import vendor

import gems_core as gems
from gems_ascend import chips
from gems_ascend.kernels import gathers, scatters
from gems_core._compat.triton_compile import Address, compile_offline
from gems_core.conformance.calls import CaseCall
from gems_core.plugin import Pointer

PER_ELEMENT = "per-element access"
PROFILES = ("a2", "950")
# Most of the 950's kernels are the A2's, so only --everything lowers them all for both.
STEP = {"a2": 1, "950": 4}


def lower(kernel, args, profile, **options):
    arch = chips.PROFILES[profile].arch
    return compile_offline(kernel, args, vendor.chip_options(arch) | options, ("npu", arch, 0))


def unavoidable(launch):
    """An index with an entry for each element of a row forces an access for each. So does a table.

    A portable kernel computes each lane's address.
    """
    indirect = launch.kernel in (gathers.gather_collapsed, scatters.scatter_elements)
    has_table = any(isinstance(scalar, Pointer) for scalar in launch.args.get("scalars", ()))
    is_portable = launch.kernel.fn.__module__.startswith("gems_core.portable.")
    return {PER_ELEMENT} if indirect or has_table or is_portable else set()


def pytest_generate_tests(metafunc):
    if "planned" in metafunc.fixturenames:
        everything = metafunc.config.getoption("everything")
        variants = [
            pytest.param(profile, planned, id=f"{profile}-{planned.launch.kernel.__name__}-{planned.origin}")
            for profile in PROFILES
            for planned in (
                *plans.variants_for(profile, plans.calls(everything))[:: 1 if everything else STEP[profile]],
                *plans.loop_variants(profile),
            )
        ]
        metafunc.parametrize(("profile", "planned"), variants)


def test_plan(profile, planned):
    compiled = lower(planned.kernel, planned.args, profile, **planned.launch.options)
    assert vendor.hazards(compiled) <= unavoidable(planned.launch)


@pytest.mark.parametrize("profile", PROFILES)
def test_each_fused_call_of_a_llama_has_a_plan(profile):
    fused = [call for call in plans.calls(False) if call.id.startswith("fused/")]
    with gems.use("ascend", simulate=True, profile=profile):
        assert {gems.explain(call.function, *call.args).reason for call in fused} == {None}


def test_only_workloads_with_an_index_entry_for_each_element_access_elements():
    indirect = {
        call.id
        for call in plans.workloads("core", "family")
        for planned in plans.variants_for("a2", [call])
        if unavoidable(planned.launch)
    }
    assert indirect == {
        "gather/sorted_logits_f32",
        "gather/relative_position_bf16",
        "gather/middle_dim_f16",
        "gather/narrowed_f32",
        "index_select/columns_f16",
    }


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_a_mean_of_long_rows_of_bytes_fits(dtype, step):
    rows = torch.zeros(3, 5000, dtype=dtype)[:, ::step]
    operands = (rows, 0, torch.arange(3), rows.clone(), "mean")
    *_, planned = plans.variants_for("a2", [CaseCall("mean", torch.Tensor.index_reduce_, operands, {})])
    assert planned.launch.args["REDUCE"] == "mean"
    assert not vendor.hazards(lower(planned.kernel, planned.args, "a2"))


def tuned_gather(profile, config):
    operands = (torch.empty(64, 5000), 1, torch.empty(64, 5000, dtype=torch.int64))
    (planned,) = plans.variants_for(profile, [CaseCall("gather", torch.gather, operands, {})], config)
    return planned, lower(planned.kernel, planned.args, profile, **planned.launch.options)


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("multibuffer", [True, False])
@pytest.mark.parametrize("block", [32, 2048])
def test_the_ends_of_the_tuning_space_fit(profile, multibuffer, block):
    planned, compiled = tuned_gather(profile, {"block": block, "multibuffer": multibuffer})
    assert (planned.launch.args["COLUMNS"], compiled.metadata.multibuffer) == (block, multibuffer)
    assert vendor.hazards(compiled) == {PER_ELEMENT}


@pytest.mark.parametrize("warps", [8, 64])
def test_the_collapsed_gather_lowers_in_simt_mode(warps):
    _, compiled = tuned_gather("950", {"force_simt_only": True, "num_warps": warps})
    assert (compiled.metadata.force_simt_only, compiled.metadata.num_warps) == (True, warps)
    assert b"gather_collapsed" in compiled.asm["npubin"]


@triton.jit
def faulty(out, source, size, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    values = tl.load(source + lane)
    if FAULT == "per-element access":
        tl.store(out + lane, tl.load(source + (lane + 1) % size))
    elif FAULT == "lock":
        tl.atomic_or(out + lane, values)
    elif FAULT == "integer division in fp32":
        tl.store(out + lane, values // size)
    elif FAULT == "unasked read":
        tl.store(out + lane, values, mask=values > 0)
    else:
        tl.store(out + lane, values)


POINTERS = (Address(torch.int32, 16), Address(torch.int32, 16))


@pytest.mark.parametrize(
    "fault",
    [PER_ELEMENT, "lock", "integer division in fp32", "unasked read"],
)
def test_the_check_sees_a_planted_hazard(fault):
    assert fault in vendor.hazards(lower(faulty, [*POINTERS, 7, fault, 256], "a2"))


@pytest.mark.parametrize("profile", PROFILES)
def test_the_check_sees_an_overflow(profile):
    with pytest.raises(Exception, match="overflow"):
        lower(faulty, [*POINTERS, 7, "none", 2**17], profile)
