import re

import pytest
import torch

from gems_core.conformance.catalog import Selection, select
from gems_core.conformance.runner import run_here, run_in_workers
from gems_core.conformance.subject import Subject
from gems_core.plugin import output

pytestmark = pytest.mark.usefixtures("faulty")


def run(profile, *only, timeout=None):
    subject, selection = Subject.find("faulty", True, profile), Selection(only=only)
    checks = select(subject, selection)
    if timeout is None:
        return list(run_here(subject, checks))
    return list(run_in_workers(subject, selection, checks, jobs=1, timeout=timeout))


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("max_as_any", "any/case/only_negative_values"),
        ("narrow_offsets", "gather/far/source"),
        ("ignored_strides", "roll/cache/same_shape_other_layouts"),
        ("lost_update", "index_add/contention/float32-sum"),
        ("dropped_nan", "index_reduce/case/nan_propagates"),
        ("unwritten_tail", "gather/shape/2309-dim0"),
    ],
)
def test_a_faulty_kernel_fails_where_a_sound_one_passes(fault, check):
    (sound,), (spoilt,) = run("sound", check), run(fault, check)
    assert (sound.status, spoilt.status) == ("passed", "failed")
    # The simulator may stop the kernel before the judge sees its result.
    assert f"faulty.{fault}" in spoilt.kernels or f"faulty.{fault}" in spoilt.reason


def test_a_wrong_result_dtype_fails(monkeypatch):
    # Kernels only move bytes, so this fault has to be planted where the result is allocated.
    monkeypatch.setattr("gems_core.operators.truths.output", lambda shape, _: output(shape, torch.bool))
    (result,) = run("sound", "any/case/uint8_stays_uint8")
    assert result.status == "failed"
    assert "expected dtype torch.uint8, got torch.bool" in result.reason


@pytest.mark.parametrize(
    ("block", "line"),
    [(None, '"BLOCK": triton.next_power_of_2('), (lambda length: 3, "column = tl.arange(0, BLOCK)")],
    ids=["planner", "kernel"],
)
def test_an_error_in_a_plugin_shows_its_line(block, line, monkeypatch):
    monkeypatch.setattr("triton.next_power_of_2", block)
    (result,) = run("max_as_any", "any/case/only_negative_values")
    assert re.search(rf"\nraised in .*faulty_plugin.*: {re.escape(line)}", result.reason)


def test_a_crash_costs_one_check():
    results = run("crash", "all/dtype/int8", "all/dtype/complex128", timeout=120)
    assert [result.status for result in results] == ["failed", "declined"]
    assert results[0].reason.startswith("the worker process crashed: Abort")


def test_a_hang_is_ended():
    (result,) = run("hang", "any/dtype/int8", timeout=1)
    assert (result.status, result.reason) == ("failed", "the worker process gave no answer in 1 s")


def test_a_plugin_may_expect_a_failure():
    results = run("narrow_offsets", "gather/far/*")
    assert [result.status for result in results] == ["failed", "expected failure"]
    assert results[1].reason == "offsets have 32 bits"


def test_a_decline_carries_its_reason():
    (result,) = run("no_words", "gather/dtype/int32")
    assert (result.status, result.kernels) == ("declined", ())
    assert "portable.gather: the hardware has no torch.int32" in result.reason
