"""Importing gems beside a script that has modules of its own named like the standard library's."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType

_STANDARD = os.path.dirname(os.__file__)


@contextlib.contextmanager
def standard_library_first() -> Iterator[set[str]]:
    """In the block an import gets the standard module. Before and after, it gets the script's own.

    It gives the names that this applies to.
    """
    shadowed = _shadowed()
    if not shadowed:
        yield shadowed
        return
    own = _unload(shadowed)
    first = [_STANDARD, *(entry for entry in sys.path if str(entry).endswith("lib-dynload"))]
    sys.path[:0] = first
    try:
        yield shadowed
    finally:
        for entry in first:
            sys.path.remove(entry)
        _unload(shadowed)
        sys.modules.update(own)


def _shadowed() -> set[str]:
    """The standard names that mean a module of the script's. One that Python loaded earlier stays its own."""
    found = set()
    for folder in sys.path[: sys.path.index(_STANDARD) if _STANDARD in sys.path else 0]:
        with contextlib.suppress(OSError):
            for name in sys.stdlib_module_names & {n.removesuffix(".py") for n in os.listdir(folder or ".")}:
                files = [os.path.join(folder, name + end) for end in (".py", f"{os.sep}__init__.py")]
                loaded = getattr(sys.modules.get(name), "__file__", None) or ""
                if name in sys.modules:
                    files = [file for file in files if os.path.abspath(file) == os.path.abspath(loaded)]
                if any(map(os.path.isfile, files)):
                    found.add(name)
    return found


def _unload(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
