"""Products are exact on small integers in every layout, through each way that a planner can take."""

import random
from functools import partial

import pytest
import torch

import gems_core as gems
from gems_core.conformance.compiling import compile_all
from gems_core.direct.explain import chosen_plans
from gems_core.runtime.offline import variants

from .backends import DEVICES, chip_without_dot, cuda_kernels

serving = partial(cuda_kernels, ops="matmul")


def integers(device, *shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-1, 2, shape, generator=generator).to(device, dtype)


def launches(function, *args):
    return [step for plan, _ in chosen_plans(gems.explain(function, *args)) for step in plan.steps]


def assert_served_exactly(kernels, function, *args):
    expected = function(*args)
    with kernels, gems.record() as log:
        actual = function(*args)
    assert [call.outcome for call in log.calls] == ["served"], log.calls
    assert actual.stride() == expected.stride() and torch.equal(actual, expected)


PADDED = {
    "left along the depth": lambda d: (integers(d, 300, 75), integers(d, 75, 136)),
    "left along the rows": lambda d: (integers(d, 72, 299).t(), integers(d, 72, 136)),
    "right": lambda d: (integers(d, 136, 72), integers(d, 72, 299)),
    "both": lambda d: (integers(d, 299, 67), integers(d, 133, 134)[:, ::2].t()),
    "a batch": lambda d: (integers(d, 17, 131, 5), integers(d, 17, 5, 8).repeat(1, 1, 17)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PADDED)
def test_a_factor_without_whole_vectors_is_copied_in_slices(name, device, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("gems_cuda.plans.matmul"), "_SLICE_BYTES", 1)
    a, b = PADDED[name](device)
    addend, function = integers(device, b.size(-1)), torch.addmm if a.dim() == 2 else torch.baddbmm
    with serving(device):
        copies = [step for step in launches(function, addend, a, b) if step.kernel.__name__ == "pad"]
    assert len(copies) > (device == "cpu")
    assert len({step.args["out"].base for step in copies}) == 1 + (name == "both")
    assert_served_exactly(serving(device), function, addend, a, b)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_few_tiles_split_their_sums(dtype, device):
    operands = [integers(device, *shape, dtype=dtype) for shape in ((5, 24), (5, 2104), (2104, 24))]
    with serving(device, "h100"):
        assert [step.kernel.__name__ for step in launches(torch.addmm, *operands)] == [
            "multiply",
            "add_parts",
        ]
    assert_served_exactly(serving(device, "h100"), torch.addmm, *operands)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(3))
def test_groups_of_rows_may_end_anywhere(seed, device):
    chance = random.Random(seed)
    ends = sorted(chance.choice((0, 64, chance.randrange(150))) for _ in range(chance.choice((1, 4, 7))))
    tokens, experts = integers(device, 150, 16), integers(device, len(ends), 16, 8)
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    expected = tokens.new_zeros(150, 8)
    for expert, start, end in zip(experts, [0, *ends], ends, strict=False):
        expected[start:end] = tokens[start:end] @ expert
    with serving(device), gems.record() as log:
        assert torch.equal(torch._grouped_mm(tokens, experts, offsets), expected)
    assert [call.kernel for call in log.calls] == ["cuda.matmul"]


@pytest.mark.parametrize("rank", [2, 3])
def test_ends_outside_the_axis_are_clamped_to_it(rank):
    a, b = integers("cpu", 24, 24), integers("cpu", *(3, 24, 24)[-rank:])
    outside, clamped = (torch.tensor(x, dtype=torch.int32) for x in ([-5, 8, 2**31 - 1], [0, 8, 24]))
    expected = torch._grouped_mm(a, b, clamped)
    with gems.use("interpreter", ops="matmul", fallback="error"):
        assert torch.equal(torch._grouped_mm(a, b, outside), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("beta", "bits"), [(1, [-0.0, 3.0]), (2, [-0.0, 6.0]), (0, [0.0, 0.0])])
def test_an_empty_sum_leaves_the_addend_whatever_alpha_is(beta, bits, device):
    x, empty = torch.tensor([[-0.0, 3.0]], device=device), torch.empty(0, 2, device=device)
    with serving(device), gems.record() as log:
        result = torch.addmm(x, empty.T[:1], empty, beta=beta, alpha=float("inf"))
    assert str(result.tolist()) == str([bits]) and [call.outcome for call in log.calls] == ["served"]


def test_a_chip_without_tl_dot_multiplies_plainly(monkeypatch):
    kernels = partial(gems.use, **chip_without_dot(monkeypatch), ops="matmul")
    a, b = integers("cpu", 20, 9), integers("cpu", 9, 70)
    with kernels():
        assert [step.args["METHOD"] for step in launches(torch.mm, a, b)] == ["plain"]
    assert_served_exactly(kernels(), torch.mm, a, b)


def test_tf32_is_used_only_while_the_program_allows_it():
    x, methods = torch.empty(64, 64), []
    with serving("cpu"):
        try:
            for precision in ("none", "tf32", "ieee"):
                torch.backends.cuda.matmul.fp32_precision = precision
                methods += [step.args["METHOD"] for step in launches(torch.mm, x, x)]
        finally:
            torch.backends.cuda.matmul.fp32_precision = "none"
    assert methods == ["ieee", "tf32", "ieee"]


def test_lengths_up_to_thousands_compile_few_variants():
    weight, tokens = (
        torch.empty(1024, 1024, dtype=torch.bfloat16),
        torch.empty(8000, 1024, dtype=torch.bfloat16),
    )
    with serving("cpu", "h100"):
        lengths = sorted({int(1.25**power) + 1 for power in range(40)})
        plans = [each for n in lengths for each in chosen_plans(gems.explain(torch.mm, tokens[:n], weight))]
    assert len(plans) == len(lengths) and len(list(variants(plans))) <= 12


def test_aligned_factors_arrive_by_asynchronous_copies():
    x = torch.empty(1000, 1000, dtype=torch.bfloat16)
    with serving("cpu", "h100"):
        (compiled,) = compile_all(chosen_plans(gems.explain(torch.mm, x.t(), x.t())), ("cuda", 90, 32))
    assert "wgmma" in compiled.asm["ptx"] and "ld.global" not in compiled.asm["ptx"]


def test_the_portable_product_compiles_for_gfx942():
    pytest.importorskip("gems_rocm")
    x = torch.empty(2048, 2048, dtype=torch.bfloat16)
    with gems.use("rocm", simulate=True, ops="matmul"):
        (compiled,) = compile_all(chosen_plans(gems.explain(torch.addmm, x[0], x, x)), ("hip", "gfx942", 64))
    assert "v_mfma" in compiled.asm["amdgcn"]


@pytest.mark.parametrize(
    ("sizes", "dtype", "is_served"),
    [
        ((4096, 768, 50257), torch.bfloat16, True),
        ((4096, 50257, 768), torch.float16, True),
        ((4096, 768, 50264), torch.bfloat16, False),
        ((4096, 768, 50257), torch.float32, False),
        ((8192, 10850, 64), torch.bfloat16, False),
        ((64, 768, 1001), torch.bfloat16, False),
    ],
    ids=str,
)
def test_the_fastest_routing_takes_only_large_ragged_halves_from_cublas(sizes, dtype, is_served):
    a, b = torch.empty(sizes[:2], dtype=dtype), torch.empty(sizes[1:], dtype=dtype)
    with serving("cpu", "h100", routing="fastest"):
        assert bool(launches(torch.mm, a, b)) == is_served
