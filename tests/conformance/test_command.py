import json
import shlex

import pytest
from typer.testing import CliRunner

from gems_core.cli.app import app
from gems_core.conformance import conformance_test, support_table
from gems_core.conformance.render import markdown
from gems_core.errors import ConfigError

pytestmark = pytest.mark.usefixtures("faulty")

FAULTY = "--backend faulty --simulate --profile"


def gems_check(options):
    return CliRunner().invoke(app, ["check", *shlex.split(options), "--jobs", "0"], catch_exceptions=False)


def report_text(profile="sound"):
    """The JSON report of one check."""
    return gems_check(f"{FAULTY} {profile} --only roll/dtype/int32 --json").stdout


def test_a_sound_backend_exits_with_zero_and_shows_its_kernels():
    run = gems_check("--backend interpreter --ops ' Roll, flip' --only '*/DTYPE/int8'")
    assert run.exit_code == 0
    assert "portable.copy (2)" in run.stdout
    assert "in the simulator (atomics): 2 passed" in run.stdout


@pytest.mark.parametrize("options", ["--only 'roll/cache/*'", "--ops flip --fuzz 8"])
def test_a_failure_exits_with_one_and_its_command_repeats_it(options):
    run = gems_check(f"{FAULTY} ignored_strides {options} --json")
    failure = json.loads(run.stdout)["failures"][0]
    rerun = gems_check(failure["rerun"].removeprefix("gems check"))
    assert (run.exit_code, rerun.exit_code) == (1, 1)
    assert f"FAILED {failure['id']}" in rerun.stdout
    assert rerun.stdout.endswith(": 1 failed\n")


def test_no_random_calls_is_not_taken_for_the_fixed_checks():
    run = gems_check("--backend interpreter --ops roll --fuzz 0 --list")
    assert (run.exit_code, run.stdout) == (2, "")
    assert "fuzz" in run.stderr


def test_reports_are_written_and_make_a_support_table(tmp_path):
    for profile in ("sound", "no_words", "ignored_strides"):
        gems_check(f"{FAULTY} {profile} --only 'roll/cache/*' --output {tmp_path / 'reports'}")
    paths = sorted((tmp_path / "reports").glob("*.json"))
    report = json.loads(paths[2].read_text())
    assert (report["version"], report["ran_on"], report["totals"]) == (1, "simulator", {"passed": 1})
    assert "| roll | portable.copy |" in paths[2].with_suffix(".md").read_text()
    header, _, row, _, *notes = support_table(paths).splitlines()
    assert header.endswith("| faulty: sound (simulator) |")
    assert row == "| indexing | 0 of 1 | 0 of 1 | 1 of 1 |"
    assert notes == ["- faulty fails checks of roll.", "- faulty has no kernel for roll."]


def test_a_report_that_names_no_families_still_makes_a_table(tmp_path):
    report = json.loads(report_text())
    del report["operators"]["roll"]["family"]
    report["operators"]["uninstalled"] = report["operators"]["roll"]
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert support_table([tmp_path / "report.json"]).endswith(
        "| indexing | 1 of 1 |\n| uninstalled | 1 of 1 |\n"
    )


def test_a_report_may_be_saved_with_a_byte_order_mark_but_not_damaged(tmp_path):
    path, text = tmp_path / "report.json", report_text()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding)
        assert support_table([path]).endswith("| indexing | 1 of 1 |\n")
    path.write_text(json.dumps({**json.loads(text), "operators": None}))
    with pytest.raises(ConfigError, match=r"report\.json: it is damaged"):
        support_table([path])


def test_a_plugins_words_stay_text_in_markdown():
    report = json.loads(report_text("no_words"))
    report["operators"]["roll"]["reasons"] = {"declined": {"a | b\n<i>": 1}}
    assert r"| roll | declined | 1 | a \| b \<i\> |" in markdown(report)
    report["operators"]["roll"]["reasons"] = {"declined": {"__lshift__ of ~~x_y~~": 1}}
    assert r"| \_\_lshift\_\_ of \~\~x_y\~\~ |" in markdown(report)


def test_unprintable_text_in_a_report_is_shown_as_escapes(tmp_path):
    report = json.loads(report_text())
    report["backend"] = odd = "a\x1b\ud800"
    report["failures"] = [{"id": odd, "reason": odd, "rerun": odd}]
    (tmp_path / "report.json").write_text(json.dumps(report))
    for text in (markdown(report), support_table([tmp_path / "report.json"])):
        assert text.replace("\n", "").isprintable() and "x1b" in text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("\n \n", "it is empty"),
        ("{", "not valid JSON"),
        ("[]", "its format is not 'gems-check'"),
        ('{"format": "gems-check"}', "it has no 'version'"),
        ('{"format": "gems-check", "version": 9}', "version 9"),
        ('{"format": "gems-check", "version": "1"}', "version '1'"),
        ('{"format": "gems-check", "version": 1}', "it has no 'backend'"),
    ],
)
def test_a_file_that_is_no_report_is_refused(tmp_path, text, cause):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        support_table([tmp_path / "report.json"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--ops gater", "unknown operator 'gater'.*gather"),
        ("--only roll/none", "no check matches"),
        ("--large", "needs a device"),
        (f"--only roll/dtype/int8 --output {__file__}", "cannot write reports"),
    ],
)
def test_bad_options_are_refused_with_the_cause(options, cause):
    with pytest.raises(ConfigError, match=cause):
        gems_check(f"--backend interpreter {options}")


def test_list_prints_ids():
    assert gems_check("--backend interpreter --only 'gather/far/*' --list").stdout.split() == [
        "gather/far/source",
        "gather/far/out",
    ]


@pytest.mark.parametrize(
    ("profile", "demands", "complaint"),
    [
        ("ignored_strides", {}, "gems check --backend faulty"),
        ("sound", {"kernels": "faulty."}, "served by portable.copy"),
        ("no_words", {"kernels": "portable."}, "declined: "),
        ("no_words", {}, "no kernel ran in any check: .*the hardware has no"),
    ],
)
def test_the_pytest_api_fails_on_what_it_is_asked_to(profile, demands, complaint):
    options = {"simulate": True, "only": "roll/layout/permuted-functional"}
    with pytest.raises(pytest.fail.Exception, match=complaint):
        conformance_test("faulty", profile=profile, **options, **demands)("roll")
    excused = {"kernels": "portable.", "may_decline": ["*the hardware has no*"]}
    conformance_test("faulty", profile="no_words", **options, **excused)("roll")


def test_the_command_fails_if_no_kernel_ran():
    run = gems_check(f"{FAULTY} no_words --only roll/dtype/int32")
    assert run.exit_code == 1 and "no kernel ran in any check" in run.stdout
    assert gems_check(f"{FAULTY} no_words --only 'roll/dtype/int*'").exit_code == 0


def test_a_complex_call_is_excused_only_if_the_core_declined_it():
    options = {"simulate": True, "kernels": "portable."}
    conformance_test("faulty", only="scatter_reduce/dtype/complex64-mean", **options)("scatter_reduce")
    with pytest.raises(pytest.fail.Exception, match=r"declined: .*the hardware has no"):
        conformance_test("faulty", profile="no_words", only="roll/dtype/complex64", **options)("roll")
