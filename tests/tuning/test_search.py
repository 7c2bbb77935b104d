import itertools
import pickle
from types import SimpleNamespace

import pytest
import torch

import gems_core as gems
from gems_core.backends import tables
from gems_core.backends.discovery import plugins
from gems_core.backends.target import resolve
from gems_core.errors import BackendError, ConfigError
from gems_core.plugin import Copy, Operator, hookimpl
from gems_core.tuning import groups, runner, samples, search, trials, warming

X = torch.arange(45.0).view(5, 9)


def roll():
    """In the class of the workloads, at a size that none of them has."""
    return X.roll(2, 0)


def test_the_fastest_settings_are_stored_and_used(acme, gems_tune, own_table):
    acme.cost = lambda launch: 8000 / launch.warps / launch.unroll
    outcome = gems_tune(" ROLL ")
    (finding,) = outcome.classes
    assert (outcome.status, outcome.table, outcome.thresholds) == (0, str(own_table), [])
    assert finding["calls"] == ["roll/short", "roll/long"]
    assert finding["speedup"] == pytest.approx(8, rel=0.01)
    assert finding["tried"] < 12
    assert acme.settings_of(roll) == ("acme.copy", 4, 2)


@pytest.mark.parametrize(
    "cost",
    [
        pytest.param(lambda launch: 980 if launch.warps == 2 else 1000, id="within noise"),
        pytest.param(
            lambda launch: {27: 100, 63: 1100}[launch.elements] if launch.warps == 2 else 1000, id="one loses"
        ),
        pytest.param(lambda launch: 900 if "shy" in launch.kernel else 1000, id="no clear margin"),
    ],
)
def test_a_doubtful_gain_is_not_kept(acme, gems_tune, cost):
    acme.cost = cost
    assert gems_tune("roll").classes[0]["config"] == {}
    assert acme.settings_of(roll) == ("acme.copy", 1, 1)


def test_a_lucky_time_is_not_kept(acme, gems_tune):
    costs = itertools.chain([500] * 4, itertools.repeat(1000))
    acme.cost = lambda launch: next(costs) if launch.warps == 2 else 1000
    assert gems_tune("roll/short").classes[0]["config"] == {}


def test_a_clearly_faster_kernel_takes_over(acme, gems_tune):
    acme.cost = lambda launch: 1000 / launch.unroll if "shy" in launch.kernel else 1000
    gems_tune("roll")
    assert acme.settings_of(roll) == ("acme.shy_copy", 1, 2)


@pytest.mark.parametrize(("skewed_us", "config"), [(500, {"kernel": "acme.shy_scatter"}), (5000, {})])
def test_another_kernel_must_bear_skewed_indices(acme, gems_tune, monkeypatch, skewed_us, config):
    shy_us, usual = [500], trials.Trial.with_skewed_indices
    monkeypatch.setattr(
        trials.Trial, "with_skewed_indices", lambda self: shy_us.append(skewed_us) or usual(self)
    )
    acme.cost = lambda launch: shy_us[-1] if "shy" in launch.kernel else 1000
    assert gems_tune("index_add").classes[0]["config"] == config


def test_wrong_results_and_compile_failures_are_rejected(acme, gems_tune):
    acme.cost = lambda launch: 8000 / launch.warps / launch.unroll
    acme.skips, acme.refuses = (lambda launch: launch.warps == 4), (lambda launch: launch.unroll == 2)
    reasons = " ".join(rejection["reason"] for rejection in gems_tune("roll").classes[0]["rejected"])
    assert "wrong result" in reasons and "out of registers" in reasons
    assert acme.settings_of(roll) == ("acme.copy", 2, 1)


def test_wrong_defaults_fail_the_run_and_store_nothing(acme, gems_tune, own_table):
    acme.skips = lambda launch: True
    outcome = gems_tune("roll")
    assert outcome.status == 1 and "wrong result" in outcome.failures[0]
    assert not own_table.exists()


def test_a_lost_device_names_the_config_and_keeps_earlier_entries(acme, gems_tune, own_table):
    def skips(launch):
        acme.clock.lost |= launch.kernel == "acme.scatter" and launch.warps == 2
        return acme.clock.lost

    acme.skips = skips
    with pytest.raises(BackendError, match=r"acme.scatter with \{'warps': 2\} left the device unusable"):
        gems_tune("--set", "core")
    assert [list(entries) for entries in tables.read(own_table, "Acme 100").configs.values()] == [
        ["acme.copy"]
    ]


def test_stock_keeps_a_class_that_it_wins_for_the_operator_measured(acme, gems_tune):
    acme.stock_us = 500
    gems_tune("roll")
    assert acme.settings_of(roll) is None
    assert acme.settings_of(lambda: X.flip(0)) == ("acme.copy", 1, 1)
    acme.stock_us = 5000
    gems_tune("roll")
    assert acme.settings_of(roll) == ("acme.copy", 1, 1)


def test_the_budget_ends_the_search(acme, gems_tune, monkeypatch):
    for module in (runner, search):
        monkeypatch.setattr(module, "monotonic", lambda: len(acme.launched))
    outcome = gems_tune("--no-thresholds", "--set", "core", "--budget", 2)
    assert [(finding["tried"], finding["finished"]) for finding in outcome.classes] == [(1, False)]
    assert "out of time" in outcome.skipped[0]


def test_output_takes_a_file_or_a_folder(acme, gems_tune, own_table, tmp_path):
    acme.cost = lambda launch: 1000 / launch.unroll
    gems_tune("roll/short", "--output", tmp_path / "table.json")
    assert acme.settings_of(roll) == ("acme.copy", 1, 1)
    gems_tune("roll/short", "--output", acme.shipped)
    assert acme.settings_of(roll) == ("acme.copy", 1, 2)
    assert (tmp_path / "table.json").read_text() == (acme.shipped / own_table.name).read_text()
    assert not own_table.exists()


def test_check_runs_every_config_and_stores_nothing(acme, gems_tune, own_table):
    acme.skips = lambda launch: (launch.kernel, launch.warps, launch.unroll) == ("acme.shy_copy", 4, 2)
    outcome = gems_tune("--check", "roll/short")
    (finding,) = outcome.classes
    assert (outcome.status, finding["tried"], finding["default_us"]) == (1, 12, [])
    assert [r["config"] for r in finding["rejected"]] == [
        {"kernel": "acme.shy_copy", "warps": 4, "unroll": 2}
    ]
    assert not own_table.parent.exists()


def test_a_kernel_of_gems_is_not_taken_for_stocks_when_samples_are_chosen():
    with gems.use("interpreter"):
        names = {case.name.partition("/")[0] for case in samples.small_cases("cpu")}
    assert "roll" in names and "_scaled_dot_product_efficient_attention" not in names


def test_a_simulator_only_checks(gems_tune, tmp_path):
    outcome = gems_tune("--backend", "interpreter")
    assert (outcome.status, outcome.table, list(tmp_path.iterdir())) == (0, None, []), str(outcome)
    assert {name for finding in outcome.classes for name in finding["calls"]} == {
        case.name
        for case in samples.small_cases("cpu")
        # Their problem has no size class, and so no entry to tune.
        if not case.name.startswith(("nonzero/", "masked_select/"))
    }
    checked = {name.partition("/")[0] for finding in outcome.classes for name in finding["calls"]}
    assert checked >= {*plugins().families["indexing"], "sum", "_softmax", "_foreach_add"}
    assert all(finding["tried"] and finding["speedup"] is None for finding in outcome.classes)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--backend interpreter --thresholds", "say nothing about speed"),
        ("--backend interpreter --output x.json", "say nothing about speed"),
        ("--budget 0", "positive number"),
        ("--budget nan", "positive number"),
        ("--set models", "choose from core"),
        ("nothing", "no workload matches"),
        ("--thresholds --set core", "takes no --set"),
        ("--output missing/table.json", "no folder missing"),
        ("--calls missing.json", "cannot read missing.json"),
    ],
)
def test_bad_options_are_refused_before_any_launch(acme, gems_tune, args, cause):
    with pytest.raises(ConfigError, match=cause):
        gems_tune(*args.split())
    assert not acme.launched


def test_workers_compile_each_first_round_variant_once(acme):
    target, found, compiled = resolve("acme"), {}, []
    for case in runner.choose_cases(target, (), ["roll/short"], None) * 2:
        groups.add_to_groups(found, trials.Trial(case, target), target)
    acme.refuses = lambda launch: compiled.append((launch.kernel, launch.warps, launch.unroll))
    jobs = pickle.loads(pickle.dumps(warming.jobs_for(found.values())))
    warming._target.cache_clear()
    assert set(map(warming.compile_job, jobs)) == {None} and not acme.launched
    steps = [(1, 1), (2, 1), (4, 1), (1, 2)]
    assert compiled == [(kernel, *step) for kernel in ("acme.copy", "acme.shy_copy") for step in steps]


def test_a_trial_never_hands_a_kernel_memory_with_an_earlier_result(acme, monkeypatch):
    target = resolve("acme")
    (case,) = runner.choose_cases(target, (), ["roll/short"], None)
    trial, results = trials.Trial(case, target), []
    monkeypatch.setattr(trial.oracle, "check", results.append)
    trial.checked(tables.Table())()
    acme.skips = lambda launch: True
    trial.checked(tables.Table())
    assert results[1].view(torch.uint8).unique().tolist() == [trials.POISON]


def cat():
    return torch.cat([torch.arange(256.0).view(2, 128), torch.ones(3, 128)])


def test_a_plugins_operator_is_tuned_from_its_draw(acme, wide, gems_tune, monkeypatch):
    monkeypatch.setattr(samples, "TUNED_SIZES", (256,))
    acme.cost = lambda launch: 1000 / launch.unroll
    outcome = gems_tune("cat/*dim0")
    assert (outcome.status, {name for f in outcome.classes for name in f["calls"]}) == (0, {"cat/2x128_dim0"})
    assert acme.settings_of(cat) == ("acme.copy", 1, 2)


def test_an_operator_with_only_samples_is_tuned_on_those_that_it_takes(acme, wide_plugin, gems_tune):
    def listed(device, dtype):
        return [([torch.ones(2, 128), torch.ones(1, 128)],), ([torch.ones(2, 3), torch.ones(2)],)]

    lower = wide_plugin.lower_cat
    declared = Operator(function=torch.ops.aten.cat.default, problem=Copy, lower=lower, samples=listed)
    plugin = SimpleNamespace(GEMS_API=">=1.1", gems_operators=hookimpl(lambda: [declared]))
    plugins().add(plugin, "listed", "gems-listed", "1.0")
    acme.cost = lambda launch: 1000 / launch.unroll
    outcome = gems_tune("cat")
    assert (outcome.status, outcome.skipped) == (0, ["cat/sample1: the ranks differ"])
    assert acme.settings_of(cat) == ("acme.copy", 1, 2)
