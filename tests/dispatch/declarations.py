"""Operators that tests declare, as a plugin would."""

import runpy
from pathlib import Path
from types import SimpleNamespace

from gems_core.plugin import Copy, Decline, Operator

WIDE = SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[1] / "plugin/wide_plugin.py", run_name="wide_plugin")
)


def decline(*args, **kwargs):
    return Decline("no")


def declared(function, lower=decline, problem=Copy, **fields):
    return Operator(function=function, problem=problem, lower=lower, samples=lambda *_: [], **fields)
