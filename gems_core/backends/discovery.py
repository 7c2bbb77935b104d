"""Finding plugins by entry point. Each loads on its own, so a broken one stops nothing else."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import importlib_metadata
import pluggy
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from gems_core.backends import interpreter
from gems_core.backends.added import as_row
from gems_core.errors import BackendError
from gems_core.operators import registry
from gems_core.plugin import API_VERSION, Backend, Kernel, Operator, Unavailable
from gems_core.plugin.declarations import PROJECT, Hooks

T = TypeVar("T")

ENTRY_POINT_GROUP = "gems.backends"

# A vendor's stack can raise anything, and some exit when they find no driver.
PLUGIN_ERRORS = (Exception, SystemExit)


@dataclass(frozen=True)
class Plugin:
    name: str
    distribution: str
    version: str
    backend: Backend | None = None
    fault: str | None = None
    """Why the plugin was skipped, if it was."""
    operators: tuple[str, ...] = ()
    hooks: Any = field(default=None, repr=False, compare=False)

    def why_unusable(self) -> str | None:
        """Runs the backend's probe, if there is one."""
        if self.backend is None:
            return self.fault
        try:
            verdict = self.backend.probe()
        except PLUGIN_ERRORS as error:
            return f"its probe raised {describe(error)}"
        if isinstance(verdict, Unavailable):
            return verdict.reason
        return None if verdict is None else f"its probe returned {verdict!r}, not None or an Unavailable"

    def kernels(self, backend: str) -> list[Kernel]:
        """What this plugin offers `backend`, or `BackendError`. This imports its Triton code."""
        if self.hooks is None:
            return []
        try:
            kernels = _declared(self.hooks.gems_kernels(backend=backend), Kernel, "gems_kernels")
        except PLUGIN_ERRORS as error:
            raise BackendError(f"its kernels for {backend} failed to load: {describe(error)}") from error
        names = [kernel.name for kernel in kernels]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise BackendError(f"two of its kernels for {backend} have the Kernel.name {repeated!r}")
        return kernels


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, BackendError) else f"{type(error).__name__}: {error}"


class Plugins:
    """The installed plugins, and the built-in backend."""

    def __init__(self) -> None:
        self.found = [
            Plugin("interpreter", "gems-core", importlib_metadata.version("gems-core"), interpreter.BACKEND)
        ]
        self.operators = dict(registry.operators())
        """The core's operators, and then those that plugins add."""
        self.overloads = {overload.qualified_name: overload for overload in registry.overloads()}
        self.added: dict[str, Operator] = {}
        """The declarations of the operators that plugins add."""
        for entry in sorted(
            importlib_metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name
        ):
            distribution, version = entry.value, "unknown"
            try:
                distribution, version = _distribution_of(entry)
                self.add(entry.load(), entry.name, distribution, version)
            except PLUGIN_ERRORS as error:
                fault = ("" if isinstance(error, BackendError) else "it failed to load: ") + describe(error)
                self.found.append(Plugin(entry.name.lower(), distribution, version, fault=fault))

    def add(self, module: Any, name: str, distribution: str, version: str) -> None:
        """Take all of a plugin's declarations, or raise and take none."""
        _require_api(getattr(module, "GEMS_API", None))
        hooks = _hooks_of(module, name)
        backend = next(iter(hooks.gems_backend()), None)
        if not isinstance(backend, Backend | None):
            raise BackendError(f"gems_backend must return a Backend or None, not {backend!r:.80}")
        declarations = _declared(hooks.gems_operators(), Operator, "gems_operators")
        rows = [as_row(declared) for declared in declarations]
        names = tuple(row.name for row in rows)
        for taken in (name for name in names if name in self.operators or names.count(name) > 1):
            owners = (plugin.distribution for plugin in self.found if taken in plugin.operators)
            first = next(owners, "gems-core") if taken in self.operators else distribution
            raise BackendError(f"the operator {taken!r} is declared by {first}, and again by {distribution}")
        for row, declared in zip(rows, declarations, strict=True):
            overload = registry.Overload(row, *row.overloads)
            self.operators[row.name], self.added[row.name] = row, declared
            self.overloads[overload.qualified_name] = overload
        known_as = backend.name if backend else name.lower()
        self.found.append(Plugin(known_as, distribution, version, backend, None, names, hooks))

    def named(self, name: str) -> Plugin:
        first, *others = (plugin for plugin in self.found if plugin.name == name)
        if others:
            owners = " and ".join(plugin.distribution for plugin in (first, *others))
            raise BackendError(f"the name {name!r} is claimed by {owners}; uninstall one of them")
        return first


def _distribution_of(entry: importlib_metadata.EntryPoint) -> tuple[str, str]:
    """The name and version of what installed `entry`."""
    # What missing metadata gives, an error or None, depends on the version of importlib-metadata.
    with contextlib.suppress(*PLUGIN_ERRORS):
        if entry.dist and entry.dist.metadata.get("Name") and entry.dist.metadata.get("Version"):
            return entry.dist.name, entry.dist.version
    raise BackendError("its dist-info has no METADATA with a name and a version; reinstall it")


def _require_api(supported: object) -> None:
    versions = None
    with contextlib.suppress(InvalidSpecifier):
        versions = SpecifierSet(supported) if isinstance(supported, str) else None
    if not versions:
        raise BackendError(
            f'GEMS_API must be the range of plugin API that it supports, such as ">=1,<2", not {supported!r}'
        )
    if API_VERSION not in versions:
        raise BackendError(f"it supports plugin API {supported}, and this gems-core has {API_VERSION}")


def _hooks_of(module: Any, name: str) -> Any:
    """The module's hooks. Each plugin has a manager of its own, so that a fault has one owner."""
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(Hooks)
    manager.register(module, name)
    manager.check_pending()
    marked = {hook: bool(caller.get_hookimpls()) for hook, caller in vars(manager.hook).items()}
    for hook in marked:
        if hasattr(module, hook) and not marked[hook]:
            raise BackendError(f"its function {hook} lacks the decorator @hookimpl")
    if not any(marked.values()):
        raise BackendError(f"it implements none of the hooks {', '.join(marked)}")
    return manager.hook


def _declared(results: list[Any], kind: type[T], hook: str) -> list[T]:
    """The declarations in a hook's result, which pluggy wraps in a list unless it is None."""
    result = results[0] if results else ()
    items = list(result) if isinstance(result, Iterable) else None
    if items is None or not all(isinstance(item, kind) for item in items):
        raise BackendError(f"{hook} must return a list of {kind.__name__} or None, not {result!r:.80}")
    return items


@functools.cache
def plugins() -> Plugins:
    return Plugins()
