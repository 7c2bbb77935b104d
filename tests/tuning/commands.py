import json
from types import SimpleNamespace

from typer.testing import CliRunner

from gems_core.cli.app import app


def run_command(name, *args):
    """Runs the command and gives its JSON, with its exit status. The errors that it prints are raised."""
    result = CliRunner().invoke(app, [name, "--json", "--workers=1", *map(str, args)], catch_exceptions=False)
    return SimpleNamespace(**json.loads(result.stdout), status=result.exit_code)
