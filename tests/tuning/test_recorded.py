import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gems_core as gems
from gems_core.backends.discovery import plugins
from gems_core.backends.target import resolve
from gems_core.errors import ConfigError, GemsWarning
from gems_core.planning.cache import recorders
from gems_core.planning.lowering import watchers
from gems_core.planning.stock import deterministic_mode
from gems_core.tuning import recorded, runner
from gems_core.tuning.recorder import LAYOUTS_PER_KIND, Recorder
from gems_core.tuning.trials import Case, Trial

VERSION_1 = Path(__file__).with_name("calls_version_1.json")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calls.json"


@pytest.fixture
def record(path):
    def run(*functions):
        recorders.append(Recorder(path))
        try:
            ops = [name for name in plugins().operators if not plugins().needs_threshold(name)]
            with gems.use("interpreter", fallback="error", ops=ops):
                for function in functions:
                    function()
        finally:
            recorders.pop()

    return run


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def deterministic_index_add():
    with deterministic_mode("error"):
        ones(3, 4).index_add_(0, zeros(9), ones(9, 4))


CALLS = [
    lambda: ones(50)[3:43].view(5, 8).t().roll(1, 0),
    lambda: ones(3, 4).masked_fill(ones(1, 4, dtype=torch.bool), -torch.inf),
    lambda: ones(3, 4, dtype=torch.float8_e5m2).repeat(2, 1),
    lambda: torch.gather(ones(5, 4), 0, zeros(7, 1).expand(7, 4), out=ones(0)),
    lambda: gems.ops.gather(ones(5, 4), 1, zeros(5, 2) - 1, wrap_negative=True),
    lambda: ones(5, 4)[:, zeros(2, 3).int()],
    lambda: ones(9, 5, dtype=torch.float16).all(1),
    lambda: ones(3, 9).scatter_(1, zeros(3, 8), ones(3, 8)),
    lambda: ones(3, 2).scatter(1, zeros(3, 8), ones(3, 8)),
    lambda: ones(9, 2).index_put_((zeros(3, 2).t(),), ones(2, 3, 2)),
    lambda: ones(3, 4).index_fill_(0, zeros(9), torch.tensor(5.0)),
    lambda: ones(3, 4, dtype=torch.cfloat).index_add_(
        0, zeros(40), ones(40, 4, dtype=torch.cfloat), alpha=-3
    ),
    lambda: torch.index_add(ones(3, 4), 0, zeros(40), ones(40, 4), out=ones(4, 3).t()),
    lambda: ones(2, 3, dtype=torch.bfloat16).index_reduce_(0, zeros(99), ones(99, 3).bfloat16(), "prod"),
    lambda: gems.ops.index_reduce(ones(9, 2), 0, torch.arange(8), ones(8, 2), "amax", unique_indices=True),
    deterministic_index_add,
]


def test_recorded_calls_come_back_as_the_same_problems_and_check_out(record, path, gems_tune):
    problems = []
    watchers.append(
        lambda call, lowered: problems.append([each.problem for each in lowered.lowering.problems])
    )
    try:
        record(*CALLS)
    finally:
        watchers.pop()
    target, calls = resolve("interpreter"), recorded.load(path)
    assert len(calls) == len(CALLS)
    for call in calls:
        bound = Trial(Case.of_record("call", target, call), target).lowering.problems
        assert [each.problem for each in bound] in problems or call.overload.operator.name == "masked_fill"
    outcome = gems_tune("--backend", "interpreter", "--calls", path)
    assert (outcome.failures, outcome.skipped) == ([], [])
    assert len({name for finding in outcome.classes for name in finding["calls"]}) == len(CALLS)


def test_an_update_of_padded_rows_in_place_checks_out(record, path, gems_tune):
    record(lambda: ones(3, 7)[:, :4].index_add_(0, zeros(9), ones(9, 4)))
    outcome = gems_tune("--backend", "interpreter", "--calls", path)
    assert (outcome.failures, outcome.classes[0]["tried"]) == ([], 1)


def test_simulation_skips_a_call_by_its_elements_and_not_by_its_weight_in_routing(
    record, path, gems_tune, monkeypatch
):
    record(lambda: ones(4, 5).roll((1, 1), (0, 1)), lambda: ones(3, 7).flip(0))
    monkeypatch.setattr(runner, "SIMULATED_ELEMENTS", 20)
    outcome = gems_tune("--backend", "interpreter", "--calls", path)
    assert outcome.skipped == ["flip/2: over 20 elements to simulate"]


def test_no_values_are_kept(record, path):
    x = torch.full((3, 4), 31337.0)
    record(lambda: x.masked_fill(x > 0, 31337.5), lambda: x.masked_fill(x > 0, x[0, 0]))
    assert len(recorded.load(path)) == 2 and "31337" not in path.read_text()


def test_a_number_is_kept_only_if_it_chooses_the_kernel(record, path):
    x = ones(3, 4)
    record(lambda: gems.ops.pow(x, 0.5), lambda: gems.ops.pow(x, 0.31337))
    assert [call.args[1] for call in recorded.load(path)] == [0.5, 0.375]


def test_changing_lengths_keep_the_file_small_and_runs_add_to_it(record, path):
    for _ in range(2):
        record(*(lambda n=n: ones(n, 3).flip(0) for n in range(2, 12)))
    record(CALLS[0])
    assert len(recorded.load(path)) == LAYOUTS_PER_KIND + 1


@pytest.mark.parametrize("blank", [b"", b"\r\n"])
def test_an_empty_file_is_filled(record, path, blank):
    path.write_bytes(blank)
    record(CALLS[0])
    assert len(recorded.load(path)) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read_and_added_to(record, path, encoding):
    path.write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    record(lambda: ones(7, 3).flip(0))
    assert recorded.load(path)[:-1] == recorded.load(VERSION_1)


def test_another_file_is_not_replaced(record, path):
    path.write_text("notes")
    with pytest.raises(ConfigError, match="cannot read"):
        record(CALLS[0])
    path.unlink()
    with pytest.warns(GemsWarning, match="no more calls are recorded") as caught:
        record(lambda: path.write_text("notes"), *CALLS[:2])
    assert len(caught) == 1 and path.read_text() == "notes"


@pytest.mark.parametrize(
    ("old", "new"),
    [("float32", "nn"), ('"alignment": 4', '"alignment": -4'), ('"args"', '"other"')],
)
def test_a_damaged_record_names_the_file(record, path, old, new):
    record(CALLS[0])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=path.name):
        recorded.load(path)


def test_a_file_of_version_1_is_read_whole_and_added_to(record, path, gems_tune):
    stored = json.loads(VERSION_1.read_text())["calls"]
    shutil.copy(VERSION_1, path)
    record(lambda: ones(7, 3).flip(0))
    assert json.loads(path.read_text())["calls"][:-1] == stored
    outcome = gems_tune("--backend", "interpreter", "--calls", path)
    assert (outcome.failures, outcome.skipped) == ([], [])
    assert len({name for finding in outcome.classes for name in finding["calls"]}) == len(stored) + 1


def test_calls_of_an_operator_that_is_not_installed_are_named_and_left_out(record, path):
    record(*CALLS[:2])
    path.write_text(path.read_text().replace("aten::roll", "aten::gone"))
    with pytest.warns(GemsWarning, match="not installed: 'aten::gone'"):
        assert [call.overload.operator.name for call in recorded.load(path)] == ["masked_fill"]


def test_an_added_aten_operator_with_a_problem_of_its_own_leaves_a_file_that_loads(
    acme, record, path, gems_tune, tmp_path
):
    source = runpy.run_path(Path(__file__).parents[1] / "plugin/test_growing.py")["TRIL"]
    (module := tmp_path / "tril_plugin.py").write_text(
        f"import torch\nfrom gems_core.plugin import *\n{source}"
    )
    plugins().add(SimpleNamespace(GEMS_API=">=1", **runpy.run_path(module)), "extra", "gems-extra", "1.0")
    with gems.record() as log:
        record(lambda: ones(3, 4).tril())
    assert [call.kernel for call in log.calls] == ["extra.triangle"]
    with pytest.raises(ConfigError, match="holds no call that can be tuned"):
        gems_tune("--calls", path)
    record(lambda: ones(3, 4).tril().flip(0))
    kept = [(call.overload.name, call.tunable) for call in recorded.load(path)]
    assert kept == [("tril", False), ("flip", True)]


def test_a_plugins_operator_is_recorded_and_tuned_if_it_lowers_to_the_cores_problems(
    acme, wide, record, path, gems_tune
):
    def cat():
        return torch.cat([ones(2, 9), ones(3, 9) * 2])

    record(cat, lambda: ones(3, 5).max(1))
    assert [call.overload.name for call in recorded.load(path) if call.tunable] == ["cat"]
    acme.cost = lambda launch: 1000 / launch.unroll
    assert gems_tune("--calls", path).status == 0
    assert acme.settings_of(cat) == ("acme.copy", 1, 2)


def test_from_a_programs_run_to_its_table(acme, gems_tune, path, tmp_path):
    script = tmp_path / "program.py"
    script.write_text("import os, torch\nos.chdir('..')\ntorch.ones(5, 9).flip(1)\nos._exit(0)\n")
    command = ["run", "--backend", "interpreter", "--record-calls", path.name, script]
    subprocess.run([sys.executable, "-m", "gems_core", *command], cwd=tmp_path, check=True)
    acme.cost = lambda launch: 1000 / launch.unroll
    gems_tune("--calls", path)
    assert acme.settings_of(lambda: torch.arange(18.0).view(2, 9).flip(1)) == ("acme.copy", 1, 2)
