import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gems_core.bench.report import Report, Result, Row, load
from gems_core.bench.tables import progress_line
from gems_core.errors import ConfigError


def row(name, kind, floor_us=None, **results):
    results = {who: us if isinstance(us, Result) else Result(us) for who, us in results.items()}
    return Row(name, kind, results, floor_us=floor_us)


@pytest.fixture
def report():
    rows = [
        row("roll/flat_f32", "core", 10, stock=80, gems=10, flaggems=40),
        row("roll/volume_f32", "core", 50, stock=200, gems=100, flaggems=50),
        row("any/columns_bool", "core", 5, stock=20, gems=Result(failure="wrong result: 3 of 9")),
        row("roll/tiny", "tiny", stock=10, gems=Result(12, 10), flaggems=Result(100, 20)),
        row("model/gat_train", "models", stock=34_000, gems=Result(17_000, 34_000)),
    ]
    return Report(
        "cuda", "Card [bold]|<b> $x^$", "fastest", "2026-01-02", {"torch": "2.11"}, ["flaggems"], rows
    )


@pytest.fixture
def stored(report, tmp_path):
    path = tmp_path / "bench.json"
    path.write_text(report.to_json())
    return path


def test_json_keeps_everything(report, stored, gems_bench):
    assert load(stored) == report
    assert json.loads(gems_bench("--from", stored, "--json").stdout) == json.loads(stored.read_text())


def test_summary_gives_means_worst_cases_and_failures(stored, gems_bench):
    text = gems_bench("--from", stored).stdout
    for expected in [
        "Card [bold]|<b>",
        "gems: 4.00x stock (geometric mean of 2 out of 3), worst 2.00x (roll/volume_f32), 71% of the floor",
        "fastest of stock and the peers: roll/volume_f32 (0.50x)\n",
        "any/columns_bool: gems failed: wrong result: 3 of 9",
        "gems: 1.20x stock's host time",
        "flaggems: 5.00x stock's host time",
    ]:
        assert expected in text


def test_markdown_and_charts_keep_text_as_text(stored, gems_bench, tmp_path):
    gems_bench("--from", stored, "--markdown", tmp_path / "a.md", "--chart", tmp_path / "a.SVG")
    text = (tmp_path / "a.md").read_text()
    assert r"Card \[bold\]\|\<b\> \$x^\$" in text
    assert "| any/columns_bool | 5.0 | 20.0 |  | wrong |  |" in text
    assert "| roll/tiny | 10.0 | 50.0 | 12.0 | 0.83x |" in text
    assert "| model/gat_train | 34.00 | 17.00 | 2.00x |" in text
    assert ElementTree.parse(tmp_path / "a.SVG").getroot().tag.endswith("svg")
    assert "any/columns_bool (failed)" in (tmp_path / "a.SVG").read_text()


@pytest.mark.parametrize(
    ("character", "shown"),
    [("\x1b", r"\x1b"), ("\x00", r"\x00"), ("\r", r"\r"), ("\x9b", r"\x9b"), ("\ud800", r"\ud800")],
    ids=["escape", "null", "return", "csi", "surrogate"],
)
def test_unprintable_text_is_shown_as_escapes_and_stored_whole(gems_bench, tmp_path, character, shown):
    odd = f"é{character}[2J"
    rows = [
        Row(odd, odd, {"stock": Result(2), "gems": Result(1), odd: Result(failure=odd)}, 8, 1, [odd], [odd])
    ]
    report = Report(odd, odd, odd, odd, {odd: odd}, [odd], rows)
    stored, again, page, chart = (tmp_path / name for name in ("a.json", "b.json", "a.md", "a.svg"))
    stored.write_text(report.to_json())
    printed = gems_bench("--from", stored, "--output", again, "--markdown", page, "--chart", chart).stdout
    stored.write_text(report.to_json().replace('"results": {', '"results": {"x\\u001b": 0,'))
    with pytest.raises(ConfigError, match=r"x\\x1b cannot be 0"):
        load(stored)

    for text in (
        printed,
        page.read_bytes().decode(),
        chart.read_bytes().decode(),
        progress_line(rows[0], odd),
    ):
        assert character not in text and shown in text and "é" in text
    assert ElementTree.parse(chart).getroot().tag.endswith("svg")
    assert load(again) == report


def test_a_report_of_format_version_1_loads_and_renders_whole(gems_bench, tmp_path):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old

    stored, page = Path(__file__).with_name("version_1.json"), tmp_path / "a.md"
    result = gems_bench("--from", stored, "--json", "--markdown", page, "--chart", tmp_path / "a.svg")
    assert holds(json.loads(result.stdout), json.loads(stored.read_text()))
    assert page.read_bytes() == stored.with_suffix(".md").read_bytes()
    assert "model/gpt2_beam_search" in (tmp_path / "a.svg").read_text()


def test_stored_rows_are_chosen_even_if_no_such_workload_exists_here(report, stored, gems_bench):
    report.rows.append(Row("gone/random7_9x9", "random", {"stock": Result(2), "gems": Result(1)}))
    stored.write_text(report.to_json())
    for choice in (["--set", "Random"], ["GONE/*"]):
        (row,) = json.loads(gems_bench("--from", stored, "--json", *choice).stdout)["rows"]
        assert row["name"] == "gone/random7_9x9"


def test_a_stored_report_can_be_filtered(stored, gems_bench, tmp_path):
    text = gems_bench("--from", stored, "--set", "models", "--chart", tmp_path / "a.png").stdout
    assert "gat_train" in text and "roll" not in text
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format is version 2"),
        ('"gems-bench"', '"other"', "format is not 'gems-bench'"),
        ('"us": 80', '"us": "80"', "us cannot be '80'"),
        ('"us": 80', '"us": -1', "us cannot be -1"),
        ('"us": 80', f'"us": {10**400}', "us cannot be 1000"),
        ('"backend"', '"other"', "backend"),
        ("}", "", "Expecting"),
    ],
)
def test_a_damaged_report_is_named_with_its_fault(stored, old, new, message):
    stored.write_text(stored.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=rf"bench\.json: .*{message}"):
        load(stored)


def test_the_stored_report_is_never_overwritten(stored, report, gems_bench):
    with pytest.raises(ConfigError, match="named twice"):
        gems_bench("--from", stored, "--markdown", stored)
    assert load(stored) == report
