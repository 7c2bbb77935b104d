"""The public API, held to a snapshot. After a deliberate change, run this file as a script.

The operators and their direct calls are held to docs/operators.md instead, by test_operator_table.py.
"""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import typer

from gems_core.cli.app import app
from gems_core.plugin import API_VERSION
from gems_core.plugin.declarations import Hooks

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = (
    "gems_core",
    "gems_core.plugin",
    "gems_core.expression",
    "gems_core.plugin.language",
    "gems_core.conformance",
)


def parameters(function):
    """Without annotations, whose text differs between versions of Python."""
    signature = inspect.signature(getattr(function, "fn", function))
    bare = [
        parameter.replace(annotation=parameter.empty, default=stable(parameter.default))
        for parameter in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))


def stable(value):
    """`value` in a form whose text is the same in every process."""
    if inspect.isfunction(value):
        return value.__name__
    return sorted(map(str, value)) if isinstance(value, frozenset) else value


def default(field):
    if field.default is dataclasses.MISSING:
        return "" if field.default_factory is dataclasses.MISSING else f" = {field.default_factory()!r}"
    return f" = {stable(field.default)!r}"


def members(kind):
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield f"{field.name}: {field.type}{default(field)}{' (keyword)' * field.kw_only}"
    for name, member in vars(kind).items():
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            yield name + ("" if isinstance(member, property) else parameters(member))


def snapshot_lines(name, value):
    if inspect.isclass(value) and value.__module__.startswith("gems_core"):
        yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
        yield from (f"{name}.{member}" for member in members(value))
    else:
        yield name + (parameters(value) if inspect.isfunction(getattr(value, "fn", value)) else "")


def public_api():
    yield f"plugin API {API_VERSION}"
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from snapshot_lines(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"hook {member}" for member in members(Hooks))
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"gems {name}"
        yield from (f"gems {name} {' '.join(each.opts + each.secondary_opts)}" for each in command.params)


def test_the_public_api_is_as_in_the_snapshot():
    assert list(public_api()) == SNAPSHOT.read_text().splitlines(), __doc__


def test_plugins_import_only_the_public_api():
    sources = [*ROOT.glob("gems_*/src/**/*.py"), *ROOT.glob("plugins/**/*.py")]
    imports = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    used = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in imports
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    public = {f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__}
    assert "gems_core.plugin.hookimpl" in used
    assert {name for name in used if name.startswith("gems_core")} - public - set(MODULES) == set()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_api()) + "\n")
