"""Sizes and strides at which 32-bit arithmetic on a kernel's scalars would overflow."""

import pytest
import torch

import gems_core as gems
from gems_core.conformance.compiling import compile_all
from gems_core.direct.explain import chosen_plans
from gems_core.runtime import offline

CALLS = {
    "roll": lambda x: x.roll(3),
    "roll_rows": lambda x: x[: x.numel() // 999 * 999].view(-1, 999).roll((1, 500), (0, 1)),
    "flip": lambda x: x.flip(0),
    "any": lambda x: x[1:].any(),
    "any_columns": lambda x: x[-(x.numel() // 999 * 999) :].view(-1, 999).any(0),
    "rows": lambda x: x[-(x.numel() // 999 * 999) :].view(-1, 999)[torch.arange(-2000, 0, device=x.device)],
}


def test_a_vector_of_far_apart_elements_is_read_with_64_bit_offsets():
    step = 2**27 + 2**24
    x = torch.empty(16 * step, dtype=torch.int8)[::step].copy_(torch.arange(16))
    with gems.use("cuda", simulate=True, ops="indexing"), gems.record() as log:
        result = torch.expand_copy(x, (2, 16))
    assert result.tolist() == [list(range(16))] * 2
    assert [call.kernel for call in log.calls] == ["cuda.copy"]


def test_terms_that_wrap_in_32_bits_still_sum_to_the_right_offset():
    memory = torch.empty(2**30, dtype=torch.int8)
    x = memory.as_strided((3, 50, 5), (1, 7, 2**27 + 1)).copy_(torch.randint(99, (3, 50, 5)))
    with gems.use("cuda", simulate=True, ops="indexing"), gems.record() as log:
        results = torch.expand_copy(x, x.shape), x.any(0)
    assert torch.equal(results[0], x) and torch.equal(results[1], x.any(0))
    assert [call.kernel for call in log.calls] == ["cuda.copy", "cuda.truth"]


def test_a_size_just_under_two_to_the_31_is_compiled_as_64_bits():
    with gems.use("cuda", simulate=True):
        explanation = gems.explain(torch.any, torch.empty(2**31 - 1, dtype=torch.bool))
    kernel, _, _ = list(offline.variants(chosen_plans(explanation)))[-1]
    assert "length: tl.int64" in kernel.src
    assert "%length: i64" in compile_all(chosen_plans(explanation), ("cuda", 90, 32))[-1].asm["ttir"]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2**31 - 1, 2**31 + 2**16])
@pytest.mark.parametrize("name", CALLS)
def test_around_two_to_the_31_on_the_gpu(name, size):
    x = torch.zeros(size, dtype=torch.int8, device="cuda")
    x[-3] = 7
    with gems.use("cuda", routing="always", ops="indexing"), gems.record() as log:
        result = CALLS[name](x)
    assert torch.equal(result, CALLS[name](x))
    assert [call.kernel.split(".")[0] for call in log.calls] == ["cuda"]


def added_to_itself(x, picks):
    return x.index_add(1, picks[: x.size(1)] % x.size(1), x)


PAST_THE_LIMIT = {
    "narrow rows": ("cuda.truth", lambda x, picks: x.view(-1, 3).any(1)),
    "odd columns": ("cuda.truth", lambda x, picks: x.all(0)),
    "pixels": ("cuda.copy", lambda x, picks: x.view(-1, 4369, 3).flip(1)),
    "picks along lines": ("cuda.gather_lines", lambda x, picks: x.index_select(1, picks)),
    "writes along lines": ("cuda.copy+cuda.scatter_lines", lambda x, picks: x.index_fill(1, picks, 7)),
    "short lines": ("cuda.copy+cuda.scatter_slabs", lambda x, picks: added_to_itself(x.view(-1, 255), picks)),
    "narrow slabs": (
        "cuda.copy+cuda.scatter_slabs",
        lambda x, picks: added_to_itself(x.view(-1, 51, 5), picks),
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2**15 - 2**8, 2**15 + 8])
@pytest.mark.parametrize("name", PAST_THE_LIMIT)
def test_odd_widths_on_either_side_of_the_limit(name, rows):
    kernel, call = PAST_THE_LIMIT[name]
    x = torch.randint(
        1 if name == "odd columns" else -1, 3, (rows, 2**16 - 1), dtype=torch.int8, device="cuda"
    )
    x[-1, ::5] = x[-20, ::7] = 0
    picks = torch.randperm(2**16 - 1, device="cuda")[:40_000]
    with gems.use("cuda", routing="always", ops="indexing"), gems.record() as log:
        result = call(x, picks)
    assert [made.kernel for made in log.calls] == [kernel]
    assert torch.equal(result, call(x, picks))
