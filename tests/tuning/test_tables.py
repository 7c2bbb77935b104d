import json
import multiprocessing
import shutil
import stat
import warnings
from pathlib import Path

import pytest
import torch

import gems_core as gems
from gems_core.backends import tables
from gems_core.backends.tables import Table
from gems_core.errors import ConfigError, GemsWarning
from gems_core.problems.size_classes import size_class

VERSION_1 = Path(__file__).with_name("version_1.json")
DEVICE = "Acme 100"
TURNED = "copy 4B small along long-rows aligned turned"
DEFAULTS = ("acme.copy", 1, 1)
X = torch.arange(36.0).view(4, 9)
LONG = torch.arange(512.0)


def roll():
    return LONG.roll(1)


@pytest.fixture
def shipped(acme):
    return Path(shutil.copy(VERSION_1, acme.shipped / "acme-100.json"))


@pytest.fixture
def store(own_table):
    own_table.parent.mkdir(parents=True)
    return lambda *fields, **named: tables.add(own_table, DEVICE, Table(*fields, **named))


def test_a_device_without_a_table_gets_the_defaults(acme):
    shutil.copy(VERSION_1, acme.shipped / "acme-200.json")
    assert acme.settings_of(roll) == DEFAULTS


def test_a_table_of_version_1_is_followed(acme, shipped):
    assert acme.settings_of(roll) == ("acme.copy", 4, 2)
    assert acme.settings_of(lambda: X.flip(1)) == ("acme.shy_copy", 2, 1)
    assert acme.settings_of(lambda: X.roll(1, 0)) == DEFAULTS


def test_each_problem_of_a_call_has_its_own_entry(acme, shipped):
    acme.settings_of(lambda: torch.ones(5, 4).index_add(0, torch.arange(30) % 5, torch.ones(30, 4)))
    assert {(x.kernel, x.warps) for x in acme.launched} == {("acme.copy", 1), ("acme.scatter", 2)}


def test_only_the_fastest_routing_leaves_calls_to_stock(acme, shipped):
    for function in (lambda: X[:2].flip(0), lambda: X[:1].repeat(4, 1), lambda: X[0, :7].roll(1)):
        assert acme.settings_of(function, fallback="error") is None
        assert acme.settings_of(function, routing="always") == DEFAULTS
    assert acme.settings_of(lambda: torch.expand_copy(X[:1], (4, 9))) == DEFAULTS


def test_explain_agrees_with_the_table(acme, shipped):
    with gems.use("acme"):
        assert gems.explain(torch.flip, X, (1,)).kernel == "acme.shy_copy"
        assert "measured faster" in gems.explain(torch.Tensor.repeat, X[:1], (4, 1)).reason


def test_the_users_entries_outrank_the_plugins_one_by_one(acme, shipped, store):
    store({TURNED: {"acme.copy": {}}}, stock_wins_below={"roll": 0})
    assert acme.settings_of(roll) == DEFAULTS
    assert acme.settings_of(lambda: X[0, :7].roll(1)) == DEFAULTS
    assert acme.settings_of(lambda: X.flip(1)) == ("acme.shy_copy", 2, 1)
    assert acme.settings_of(lambda: X[:2].flip(0)) is None


def test_a_prepared_config_outranks_the_table(acme, shipped):
    with gems.use("acme"):
        gems.prepare("roll", LONG, 1, config={"warps": 2})(LONG)
    assert [(x.warps, x.unroll) for x in acme.launched] == [(2, 1)]


@pytest.mark.parametrize(
    "config",
    [{"warps": 3}, {"warps": 2.5}, {"warps": 2, "stages": 1}, {"kernel": "gone"}, {"kernel": "acme.scatter"}],
)
def test_an_entry_outside_the_space_is_ignored(acme, store, config):
    store({TURNED: {"acme.copy": config}})
    assert acme.settings_of(roll) == DEFAULTS


def test_a_whole_setting_may_be_written_as_a_float(acme, store):
    store({TURNED: {"acme.copy": {"warps": 2.0}}})
    assert repr(acme.settings_of(roll)) == "('acme.copy', 2, 1)"


@pytest.mark.filterwarnings("error")
def test_a_star_stands_for_the_cores_operators_that_have_no_threshold(acme, store):
    store(stock_wins_below={"*": 100})
    assert acme.settings_of(lambda: X.repeat(2, 1)) is None
    assert acme.settings_of(lambda: X.repeat(3, 1)) == acme.settings_of(lambda: X.flip(0)) == DEFAULTS


def test_an_entry_that_does_not_compile_gives_way_to_the_defaults(acme, shipped):
    acme.refuses = lambda launch: launch.warps == 4
    assert acme.settings_of(roll, fallback="error") == DEFAULTS


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"version": 1\n}', '"vers', "line"),
        ("gems-tuning", "other", "format"),
        ("Acme 100", "Acme 200", "Acme 200"),
        ('"flip": 20', '"flip": "20"', "'flip' cannot be"),
        ('"flip": 20', '"flip": 20.5', "not a whole number"),
        ('"flip": 20', '"flip": Infinity', "not a whole number"),
        ('{"warps": 2}', "[2]", "'acme.scatter' cannot be"),
        ('"stock_wins":', '"other":', "no 'stock_wins'"),
    ],
)
def test_a_bad_table_warns_once_and_is_left_alone(
    acme, shipped, own_table, store, gems_tune, old, new, cause
):
    own_table.write_text(content := VERSION_1.read_text().replace(old, new))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GemsWarning)
        assert acme.settings_of(roll) == acme.settings_of(roll) == ("acme.copy", 4, 2)
    (message,) = (str(warning.message) for warning in caught)
    assert str(own_table) in message and cause in message
    for write in (store, gems_tune):
        with pytest.raises(ConfigError, match=own_table.name):
            write()
    assert own_table.read_text() == content


@pytest.mark.parametrize("size", ["65536.0", "6.5536e4"])
def test_a_whole_number_may_be_written_as_a_float(acme, shipped, size):
    shipped.write_text(shipped.read_text().replace('"flip": 20', f'"flip": {size}'))
    assert repr(tables.read(shipped, DEVICE).stock_wins_below["flip"]) == "65536"
    assert acme.settings_of(lambda: X.flip(1)) is None


def test_rewriting_a_table_keeps_its_symlink_its_mode_and_keys_that_gems_does_not_know(
    own_table, store, tmp_path
):
    kept = tmp_path / "kept.json"
    kept.write_text(json.dumps({**json.loads(VERSION_1.read_text()), "notes": {"by": "me"}}))
    kept.chmod(0o600)
    own_table.symlink_to(kept)
    store(stock_wins_below={"any": 7})
    assert own_table.is_symlink() and stat.S_IMODE(kept.stat().st_mode) == 0o600
    assert json.loads(kept.read_text())["notes"] == {"by": "me"}
    assert tables.read(kept, DEVICE) == tables.read(VERSION_1, DEVICE) | Table(stock_wins_below={"any": 7})


def test_operators_in_a_table_ignore_case_and_spaces(acme, shipped):
    shipped.write_text(shipped.read_text().replace('"flip"', '" Flip "').replace('"repeat"', '"REPEAT"'))
    assert acme.settings_of(lambda: X[:2].flip(0)) is None
    assert acme.settings_of(lambda: X[:1].repeat(4, 1)) is None


def test_unknown_operators_are_named_and_kept_and_the_rest_is_used(acme, own_table, store):
    store(stock_wins={TURNED: {"rol": True}}, stock_wins_below={"rotary": 9, "flip": 20})
    with pytest.warns(GemsWarning, match=r"'rol' \(did you mean 'roll'\?\), 'rotary';") as caught:
        assert acme.settings_of(lambda: X[:2].flip(0)) is None
        assert acme.settings_of(roll) == DEFAULTS
    assert len(caught) == 1
    store()
    assert tables.read(own_table, DEVICE).stock_wins_below["rotary"] == 9


def test_a_plugins_table_may_cover_operators_that_are_not_installed(acme, shipped):
    shipped.write_text(shipped.read_text().replace('"flip": 20', '"rotary": 9, "filp": 20'))
    with pytest.warns(GemsWarning, match=r"installed: 'filp' \(did you mean 'flip'\?\);"):
        assert acme.settings_of(roll) == ("acme.copy", 4, 2)


def _add_many(path, writer):
    for entry in range(10):
        tables.add(path, DEVICE, Table(stock_wins_below={f"{writer}.{entry}": entry}))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_many_writers_lose_no_entry(tmp_path):
    path, context = tmp_path / "table.json", multiprocessing.get_context("fork")
    (link := tmp_path / "link.json").symlink_to(path)
    writers = [context.Process(target=_add_many, args=((path, link)[n % 2], n)) for n in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(tables.read(path, DEVICE).stock_wins_below) == 40


def class_of(function, *args):
    with gems.use("interpreter"):
        return size_class(gems.explain(function, *args).candidates[-1].problem)


def test_classes_are_coarse_in_size():
    lengths = range(300, 1300, 37)
    assert len({class_of(torch.flip, torch.empty(n % 7 + 2, n), (0,)) for n in lengths}) == 2


def test_classes_part_the_problems_that_want_different_kernels():
    x, rows = torch.zeros(64, 64), torch.zeros(64, dtype=torch.int64)
    classes = [
        class_of(torch.flip, x, (0,)),
        class_of(torch.flip, x, (1,)),
        class_of(torch.flip, x.half(), (0,)),
        class_of(torch.flip, x.view(-1, 4), (0,)),
        class_of(torch.flip, torch.empty(2**13, 64), (0,)),
        class_of(torch.expand_copy, x.t(), (64, 64)),
        class_of(torch.index_select, x, 0, rows),
        class_of(torch.index_select, x, 1, rows),
        class_of(torch.any, x, 0),
        class_of(torch.any, x, 1),
        class_of(torch.index_add, x, 0, rows, x),
        class_of(torch.index_add, x, 1, rows, x),
        class_of(torch.index_add, x[:2], 0, rows, x),
        class_of(torch.index_copy, x, 0, rows, x),
    ]
    assert len(set(classes)) == len(classes)
