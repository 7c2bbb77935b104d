"""The conformance kit on a backend that compiles its kernels, as a device's does."""

import pytest
from typer.testing import CliRunner

from gems_core.cli.app import app
from gems_core.conformance import conformance_test


def test_a_kernel_that_compiles_passes(acme):
    conformance_test("acme", only="roll/dtype/int8")("roll")
    assert acme.launched


@pytest.mark.parametrize("excuses", [(), "*"])
def test_no_excuse_covers_a_kernel_that_does_not_compile(acme, excuses):
    acme.compiler_error = ValueError("unsupported")
    with pytest.raises(pytest.fail.Exception, match="failed to compile: ValueError: unsupported"):
        conformance_test("acme", only="roll/dtype/int8", may_decline=excuses)("roll")


def test_the_command_fails_on_it_too(acme):
    acme.compiler_error = ValueError("unsupported")
    run = CliRunner().invoke(app, ["check", "--backend", "acme", "--only", "roll/dtype/int8", "--jobs", "0"])
    assert run.exit_code == 1 and "failed to compile" in run.stdout
