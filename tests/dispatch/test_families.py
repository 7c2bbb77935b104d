"""Families, through an operator that stands in for one of the core's."""

import json

import pytest
import torch
from typer.testing import CliRunner

import gems_core as gems
from gems_core.backends import tables
from gems_core.backends.discovery import plugins
from gems_core.backends.target import resolve
from gems_core.cli.app import app
from gems_core.dispatch import overrides
from gems_core.dispatch.settings import read_policy
from gems_core.tuning import runner


@pytest.fixture
def thresholds(acme, removable, monkeypatch):
    """Moves flip and roll to the family layout, and gives a function that sets the backend's thresholds."""
    installed = plugins()
    family_of = installed.family_of
    monkeypatch.setattr(
        installed, "family_of", lambda name: "layout" if name in ("flip", "roll") else family_of(name)
    )
    monkeypatch.setitem(installed.families, "layout", ["flip", "roll"])
    return lambda **sizes: acme.set_thresholds({"*": 8} | sizes)


def is_overridden(name):
    override = overrides._overrides.get((f"aten::{name}", "CPU"))
    return bool(override and override.router)


def test_the_indexing_family_has_eighteen_operators():
    assert len(read_policy("indexing").operators) == 18


def test_a_family_stands_for_its_operators(thresholds):
    assert read_policy("Layout, gather", exclude=["roll"]).operators == {"flip", "gather"}
    assert "flip" not in read_policy(exclude="layout").operators


def test_an_unknown_name_gets_suggestions_and_no_list():
    with pytest.raises(gems.ConfigError, match="did you mean 'pointwise'") as raised:
        read_policy("pointwize")
    assert "index_select" not in str(raised.value)


def test_a_threshold_is_the_operators_or_else_the_familys(thresholds):
    target = resolve("acme")
    assert (target.smallest_served("flip"), target.smallest_served("gather")) == (None, 8)
    thresholds(layout=16, roll=32, indexing=64)
    assert [resolve("acme").smallest_served(name) for name in ("flip", "roll", "gather")] == [16, 32, 64]


def test_a_family_with_no_threshold_is_not_overridden(thresholds, x, outcomes):
    with gems.use("acme"):
        assert not is_overridden("flip") and is_overridden("gather")
        assert "no threshold" in gems.explain(torch.flip, x, [0]).reason
    with gems.use("acme", ops="layout", routing="always"):
        x.flip(0)
    assert outcomes() == [("flip", "served")]


def test_a_family_with_a_threshold_needs_the_gate(thresholds, x):
    thresholds(layout=16)
    with gems.use("acme"):
        assert not is_overridden("flip")
        assert "without the gate" in gems.explain(torch.flip, x, [0]).reason


def test_a_table_turns_a_family_on_for_its_own_device(thresholds, built, x, outcomes, monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "user_folder", lambda backend: tmp_path)
    for device in ("another", "interpreter"):
        tables.add(tmp_path / f"{device}.json", device, tables.Table(stock_wins_below={"layout": 16}))
        with gems.use("acme", ops="layout"):
            x.flip(0), x[0].flip(0)
    assert [outcome for _, outcome in outcomes()] == ["slower", "slower", "served", "slower"]


def test_info_says_which_families_stay_on_stock(thresholds):
    report = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)
    assert all("layout" in report["on_stock"][cause] for cause in ("not_measured", "no_gate"))
    thresholds(layout=16)
    report = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)
    assert "layout" not in report["on_stock"].get("not_measured", ())
    assert "install a C++ compiler" in CliRunner().invoke(app, ["info"], env={"COLUMNS": "200"}).stdout


def test_the_tuner_measures_a_family_once(thresholds):
    chosen = runner.choose_thresholds(())
    assert {"layout", "gather"} <= set(chosen) and not {"flip", "roll"} & set(chosen)
    assert runner.choose_thresholds(["layout,roll"]) == ["layout", "roll"]
