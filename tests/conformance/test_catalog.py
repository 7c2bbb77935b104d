import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

import gems_core as gems
from gems_core.conformance import FORMULA_FAMILIES, case_calls
from gems_core.conformance.cases import CASES, LARGE
from gems_core.conformance.catalog import Selection, select
from gems_core.conformance.checks import describe, leaves
from gems_core.conformance.judge import OUT_OF_RANGE
from gems_core.conformance.observe import observe, operators_reached
from gems_core.operators.registry import built_in

INDEXING = {operator.name for operator in built_in() if operator.family == "indexing"}
RARE_DTYPES = (torch.bool, torch.complex64, torch.complex128)
INVALID = {
    "any/case/dims_out_of_range",
    "any/case/repeated_dim",
    "expand_copy/case/minus_one_on_new_axis",
    "gather/case/index_wider_than_input",
    "gather/case/rank_mismatch",
    "index_reduce/case/sum_is_not_offered",
    "masked_fill/scalar/number_overflows",
    "repeat/case/too_few_counts",
    "roll/case/lengths_differ",
    "scatter/case/source_is_self",
}


@pytest.fixture(scope="module")
def checks(subject):
    return select(subject, Selection(ops=("indexing",)))


def test_layouts_are_swept_once_for_each_problem_and_dtypes_for_each_operator(checks):
    problems = {operator.name: operator.problem for operator in built_in() if operator.name in INDEXING}
    parts = [check.id.split("/") for check in checks if check.op in problems]
    turns = Counter((problems[op], detail) for op, family, detail in parts if family in ("layout", "shape"))
    assert set(turns.values()) <= {1, 2, 3}
    assert {problem for problem, detail in turns if detail == "stepped-out"} == set(problems.values())
    assert {op for op, family, detail in parts if family == "dtype" and "int8" in detail} == set(problems)


def test_an_operator_gets_the_suites_that_its_calls_need(checks):
    def ops_with(family):
        return {check.op for check in checks if f"/{family}/" in check.id}

    updates = {"index_add", "index_put", "index_reduce", "scatter", "scatter_add", "scatter_reduce"}
    assert ops_with("contention") == ops_with("accuracy") == updates
    assert ops_with("deterministic") == ops_with("repeatability") == updates | {"index_copy"}
    assert ops_with("bounds") == updates | {"index_copy", "index_fill", "gather", "index", "index_select"}
    assert ops_with("gradient") == INDEXING - {"any", "all"}
    assert ops_with("template") == ops_with("opinfo") == INDEXING


def test_the_formulas_share_their_sweeps_and_each_family_has_a_turn(subject):
    swept = select(subject, Selection(FORMULA_FAMILIES, ("*/layout/*", "*/shape/*")))
    declared = {operator.name: operator for operator in reversed(built_in())}
    turns = Counter((declared[check.op].problem, check.id.split("/", 1)[1]) for check in swept)
    assert max(turns.values()) == 3
    assert {declared[check.op].family for check in swept} == set(FORMULA_FAMILIES)


@pytest.mark.parametrize(
    "op", ["_softmax", "gelu_backward", "native_layer_norm", "nll_loss_forward", "_to_copy", "_foreach_add"]
)
def test_opinfo_is_found_under_another_name_and_its_samples_reach_the_operator(op, subject):
    samples = select(subject, Selection((op,), ("*/opinfo/*float32*",)))
    assert samples and all(op in operators_reached(check.build()) for check in samples)


def test_a_gradient_check_serves_the_backward_operator(subject):
    checks = select(subject, Selection(("gelu",), ("*/gradient/*",)))
    assert checks and all("gelu_backward" in check.build().also for check in checks)


def test_no_case_is_lost_to_a_misspelt_operator():
    assert {op for check in (*CASES, *LARGE) for op in (check.op, *check.proves)} <= {
        each.name for each in built_in()
    }


def test_on_a_device_random_calls_have_many_sizes_and_few_kinds(subject):
    checks = select(replace(subject, device="cpu:0"), Selection(("exp",), fuzz=400))
    operands = [check.build().args[0] for check in checks if check.served_by == "kernel"]
    assert len({(x.dtype, tuple(size % 16 for size in x.shape)) for x in operands}) <= 10
    assert len({x.shape for x in operands}) > 20


def test_ids_are_distinct_and_as_people_type_them(checks):
    assert [name for name, count in Counter(check.id for check in checks).items() if count > 1] == []
    assert all(check.id == check.id.lower() and check.id.count("/") == 2 for check in checks)


def test_only_the_checks_meant_to_be_invalid_are(checks):
    # A check that stock rejects by accident would pass without running a kernel.
    rejected = set()
    for check in checks:
        error = observe(check.build(), "cpu").error
        if check.out_of_range:
            assert OUT_OF_RANGE.search(str(error)), check.id
        # A scalar takes no subscript.
        elif (
            error
            and not re.search("/opinfo/error|^index(_put)?/shape/scalar", check.id)
            and check.dtype not in RARE_DTYPES
        ):
            rejected.add(check.id)
    assert rejected == INVALID


def test_large_checks_are_added_on_request(subject):
    only = ("flip/large/*",)
    assert select(subject, Selection(only=only)) == []
    assert [check.id for check in select(subject, Selection(only=only, large=True))] == [
        "flip/large/past_int32"
    ]


def test_a_random_call_depends_only_on_its_id(subject):
    among_rolls = select(subject, Selection(ops=("roll",), fuzz=200, seed=7))[-1]
    number = int(among_rolls.id.rsplit("-", 1)[1])
    (alone,) = select(
        subject, Selection(("indexing",), (among_rolls.id,), fuzz=(number + 1) * len(INDEXING), seed=7)
    )
    first, second = among_rolls.build(), alone.build()
    assert describe(first) == describe(second)
    torch.testing.assert_close(first.args[0], second.args[0], rtol=0, atol=0, equal_nan=True)


def test_the_fuzzer_covers_layouts_special_values_and_invalid_calls(subject):
    calls = [check.build() for check in select(subject, Selection(("indexing",), fuzz=300))]
    tensors = [x for call in calls for _, x in leaves(call.args) if isinstance(x, torch.Tensor)]
    assert any(0 in x.stride() for x in tensors) and any(x.storage_offset() % 2 for x in tensors)
    assert any(x.isnan().any() for x in tensors) and any(not x.numel() for x in tensors)
    assert 10 < sum(observe(call, "cpu").error is not None for call in calls) < 60


def test_case_calls_can_be_explained():
    calls = list(case_calls(["Roll"], sweeps=True))
    assert {"roll/case/shifts_wrap", "roll/dtype/int8"} <= {call.id for call in calls}
    with gems.use("interpreter"):
        explained = [gems.explain(call.function, *call.args, **call.kwargs) for call in calls]
    assert "portable.copy" in str(explained[0])


def test_the_fuzzer_draws_sums_that_are_hard_to_get_right(subject):
    calls = [check.build() for check in select(subject, Selection(ops=("index_add",), fuzz=150))]
    floats = [
        (c.args[2], c.args[3]) for c in calls if c.args[3].is_floating_point() and c.args[3].numel() > 9
    ]
    sizes = [(x.abs().double().median(), x.abs().double().max(), torch.finfo(x.dtype)) for _, x in floats]
    assert any(0 < typical < limits.tiny for typical, _, limits in sizes)
    assert any(limits.max / 4 < largest < limits.max for _, largest, limits in sizes)
    assert any(index.numel() > 24 * len(index.unique()) for index, _ in floats)


def test_on_a_device_the_numerical_suites_reach_the_size_that_routing_asks_for(subject):
    device = replace(subject, device="cpu:0", stock_wins_below={"index_add": 2**23 + 100})
    checks = select(device, Selection(ops=("index_add",), only=("index_add/accuracy/sum-bfloat16-*",)))
    assert checks and all(check.build().args[3].numel() >= 2**23 + 100 for check in checks)
