"""A call whose result's size depends on data runs in two stages, with a value read back between them."""

import pytest
import torch

import gems_core as gems
from gems_core.dispatch import router
from gems_core.planning.planner import Planner


def mask(selected, length=50):
    return torch.randperm(length, generator=torch.Generator().manual_seed(selected)) < selected


def serving(**settings):
    return gems.use(backend="interpreter", ops=["nonzero"], **settings)


def test_both_stages_are_one_verified_call():
    flags = mask(7)
    with serving(verify=1), gems.record() as log:
        found = flags.nonzero()
    assert torch.equal(found, flags.nonzero())
    assert [(call.kernel, call.verified) for call in log.calls] == [
        ("portable.count+portable.compaction", True)
    ]


def test_explain_shows_both_stages_and_prepare_takes_any_count():
    masks = [mask(selected) for selected in (3, 0, 50)]
    with serving(fallback="error"):
        explained, prepared = gems.explain(torch.nonzero, masks[0]), gems.prepare(torch.nonzero, masks[0])
        found = [prepared(flags) for flags in masks]
    assert (explained.kernel, explained.pins) == ("portable.count+portable.compaction", ())
    assert all(torch.equal(result, flags.nonzero()) for result, flags in zip(found, masks, strict=True))


def test_a_new_count_is_not_planned_again(monkeypatch):
    planned, route = [], Planner.route
    monkeypatch.setattr(Planner, "route", lambda self, *args: planned.append(self) or route(self, *args))
    masks = [mask(selected) for selected in range(3, 13)]
    with serving(fallback="error"):
        counts = [len(flags.nonzero()) for flags in masks]
    assert counts == list(range(3, 13))
    assert len(planned) == 4  # The first stage once, and the second twice and then for its template.


def test_an_empty_out_is_resized_to_the_count():
    flags, out = mask(9).view(5, 10), torch.empty(0, dtype=torch.int64)
    with serving(fallback="error"):
        torch.nonzero(flags, out=out)
    assert torch.equal(out, flags.nonzero())
    assert out.stride() == (1, 9)


def test_nothing_is_read_back_while_a_graph_is_captured(monkeypatch):
    monkeypatch.setattr(router, "is_capturing", lambda device: True)
    flags = mask(4)
    with serving(fallback="error"), pytest.raises(gems.FallbackError, match="while a graph is captured"):
        flags.nonzero()


def test_the_gate_keeps_small_calls_and_passes_the_rest_to_python(acme, driver, needs_python):
    acme.set_thresholds({"selection": 1})
    small, large = mask(3, 20), [mask(selected) for selected in (5, 6, 7)]
    with gems.use("acme", ops=["nonzero"]):
        entered = [needs_python(torch.nonzero, flags) for flags in (small, small, *large)]
        result = large[0].nonzero()
    assert entered == [True, False, True, True, True]
    assert torch.equal(result, large[0].nonzero())
    assert acme.launched == ["gems_count_segments", "gems_sum_counts", "gems_compact"] * 4
