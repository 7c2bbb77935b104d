"""Operators that tests declare, as a plugin would."""

import runpy
from pathlib import Path
from types import SimpleNamespace

from gems_core.backends import discovery
from gems_core.operators.registry import Overload
from gems_core.plugin import Copy, Decline, Operator, hookimpl

WIDE = SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[1] / "plugin/wide_plugin.py", run_name="wide_plugin")
)


def decline(*args, **kwargs):
    return Decline("no")


def declared(function, lower=decline, problem=Copy, **fields):
    return Operator(function=function, problem=problem, lower=lower, samples=lambda *_: [], **fields)


def plugin_of(*operators):
    return SimpleNamespace(GEMS_API=">=1,<2", gems_operators=hookimpl(lambda: operators))


def patch_in(monkeypatch, operator):
    """Puts a declaration in place of any that the core has, and gives its overload."""
    overload = Overload(operator, operator.function)
    monkeypatch.setitem(discovery.plugins().overloads, overload.qualified_name, overload)
    monkeypatch.setitem(discovery.plugins().operators, operator.name, [operator])
    return overload
