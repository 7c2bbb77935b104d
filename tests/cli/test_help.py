import importlib.metadata
import re

import pytest
import typer
from typer.testing import CliRunner

import gems_core as gems
from gems_core.cli.app import app


def test_the_version_is_the_installed_one():
    assert gems.__version__ == importlib.metadata.version("gems-core")
    assert CliRunner().invoke(app, ["--version"]).stdout == f"gems {gems.__version__}\n"


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help_shows_no_value_after_a_flag(command):
    shown = CliRunner().invoke(app, [*command.split(), "--help"], env={"COLUMNS": "200"}).stdout
    assert "Show this message" in shown and not re.search("<bool>|BOOLEAN", shown)
