import importlib
from pathlib import Path

import pytest
import torch
from torch.fx.experimental import _config as fx_config

from gems_core.backends.discovery import plugins
from gems_core.bench import workloads
from gems_core.bench.oracle import Oracle
from gems_core.bench.workloads import SETS, build, select
from gems_core.errors import ConfigError


def test_names_are_unique_in_any_case():
    names = select(["all"])
    assert len({name.lower() for name in names}) == len(names) == sum(map(len, SETS.values()))
    assert [len(SETS[key]) for key in workloads.DEFAULT_SETS] == [33, 20, 20, 5]


def test_selection_takes_globs_substrings_and_any_case():
    assert select([" Core, TINY "], ["ROLL/*F32", " any/tiny "]) == [
        "roll/swin_stage3_f32",
        "roll/volume_f32",
        "roll/flat_f32",
        "any/tiny",
    ]
    assert select(patterns=["GAT_"]) == ["model/gat_train", "step/gat_50k"]
    assert select([""], [" "]) == select(workloads.DEFAULT_SETS)


@pytest.mark.parametrize(
    ("sets", "patterns", "message"),
    [(["cor"], [], "unknown set 'cor'; choose from .*core"), (["core"], ["roll", "gat_"], "matches 'gat_'")],
)
def test_a_name_that_selects_nothing_is_an_error(sets, patterns, message):
    with pytest.raises(ConfigError, match=message):
        select(sets, patterns)


@pytest.mark.parametrize("name", select(["core", "family", "odd"]))
def test_every_call_is_valid_and_far_larger_than_a_cache(name):
    call = build(name, "meta")
    assert (call.run() is call.args[0]) == (call.initial is not None)
    assert 50e6 < call.floor_bytes < 800e6


@pytest.mark.parametrize("name", select(["map", "reduce", "rows", "order"]))
def test_every_call_of_a_models_step_is_valid_and_larger_than_a_cache(name):
    assert 30e6 < build(name, "meta").floor_bytes < 2e9


@pytest.mark.parametrize("name", select(["index"]))
def test_every_selection_is_valid_and_larger_than_a_cache(name):
    # A meta tensor's mask has no count, so this takes it to be true throughout.
    with fx_config.patch(meta_nonzero_assume_all_nonzero=True):
        assert 30e6 < build(name, "meta").floor_bytes < 2e9


def test_a_family_selects_the_workloads_of_its_operators():
    chosen = select(["core", "map"], ["pointwise"])
    assert "add/bias_bf16" in chosen and not set(chosen) & set(SETS["core"])


def on_meta(names):
    """Without those that need values, and one that PyTorch builds from others on that device."""
    unfit = ("bincount/", "repeat_interleave/", "nonzero/", "masked_select/", "mish_backward/")
    return [name for name in names if not name.startswith(unfit)]


def test_every_random_call_is_valid_and_the_same_each_time():
    for name in on_meta(SETS["random"]):
        call, again = build(name, "meta"), build(name, "meta")
        assert (call.run() is next(iter(call.args), None)) == (call.initial is not None), name
        assert all(x.is_meta for x in call.args), name
        assert 4e6 < call.floor_bytes < 2e9, name
        assert [(x.shape, x.stride()) for x in call.args] == [(x.shape, x.stride()) for x in again.args]


def test_an_added_operator_gets_random_calls_and_changes_no_others(monkeypatch):
    def layouts():
        return {
            name: [(x.shape, x.stride()) for x in build(name, "meta").args]
            for name in on_meta(select([], ["/random3_"]))
        }

    before = layouts()
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "plugin")
    try:
        plugins().add(importlib.import_module("wide_plugin"), "wide", "gems-wide", "1.0")
        after = layouts()
    finally:
        plugins.cache_clear()
    changed = {name for name in after.keys() | before.keys() if after.get(name) != before.get(name)}
    assert {name.partition("/")[0] for name in changed} == {"cat", "max", "native_layer_norm"}


@pytest.mark.parametrize("name", SETS["large"])
def test_a_large_call_is_ten_times_its_base(name):
    base, large = (build(name, "meta", scale).floor_bytes for scale in (1, 10))
    assert large == pytest.approx(10 * base, rel=1e-4)
    # Some begin with more rows than their namesakes.
    assert base >= 0.99 * build(name.removesuffix("_x10"), "meta").floor_bytes


@pytest.mark.parametrize("name", SETS["variants"])
def test_a_sweep_is_seeded_and_follows_its_length(name):
    short, call, again = (build(name, "cpu", length) for length in (1, 37, 37))
    assert call.floor_bytes > short.floor_bytes
    assert all(map(torch.equal, call.args, again.args))
    Oracle(call).check(again.run())


@pytest.mark.parametrize("name", select(["odd"], ["unaligned"]))
def test_unaligned_calls_are_unaligned(name):
    assert all(x.storage_offset() % 2 for x in build(name, "meta").args)
