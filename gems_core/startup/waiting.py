"""Finding the moment when ``import torch`` has really finished, with a vendor's extension of it."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import FrameType

_GROUPS = ("torch.backends", "gems.backends")


def after_import(spec: ModuleSpec | None, then: Callable[[], None]) -> None:
    """Call `then` when the module's code has run, or has failed; at once if it is not being imported."""
    if not _importing(spec):
        return then()
    assert spec is not None
    usual = type(spec)

    # Python has no hook for the end of an import that has begun, but importlib clears this flag there.
    def notice(self: ModuleSpec, name: str, value: object) -> None:
        try:
            if name == "_initializing" and not value:
                self.__class__ = usual
                then()  # Other threads that import the module are still held back.
        finally:
            usual.__setattr__(self, name, value)

    spec.__class__ = type(usual.__name__, (usual,), {"__setattr__": notice})


def after_importers(then: Callable[[], None]) -> None:
    """Call `then` once whatever imported torch has finished, if that is part of gems or of a vendor's stack.

    A program's own modules are not waited for, since they may call operators while they are imported.
    """
    specs = [frame.f_globals.get("__spec__") for frame in _frames() if frame.f_code.co_name == "<module>"]
    unfinished = [spec for spec in specs if spec and _importing(spec)]
    packages = _extension_packages() if unfinished else set()
    awaited = [spec for spec in unfinished if spec.name.partition(".")[0] in packages]
    after_import(awaited[-1] if awaited else None, lambda: _after_import_hook(then))


def _after_import_hook(then: Callable[[], None]) -> None:
    """A vendor may replace ``__import__`` with a function that imports torch, and then its own kernels."""
    hook, outermost = getattr(builtins.__import__, "__globals__", None), None
    for frame in _frames():
        if frame.f_globals is hook:
            outermost = frame
        elif not str(frame.f_globals.get("__name__")).startswith((__package__, "importlib", "_frozen_")):
            break
    if outermost is None or sys.getprofile():
        return then()

    def notice(frame: FrameType, event: str, result: object) -> None:
        if frame is outermost and event == "return":
            sys.setprofile(None)
            then()

    sys.setprofile(notice)


def _importing(spec: object) -> bool:
    return getattr(spec, "_initializing", False)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _extension_packages() -> set[str]:
    from importlib.metadata import entry_points

    entries = [entry for group in _GROUPS for entry in entry_points(group=group)]
    return {"gems_core", *(entry.module.partition(".")[0] for entry in entries)}
