"""Enabling gems with its variables' settings, and what happens when that fails."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gems_core.errors import ConfigError, GemsWarning, one_line
from gems_core.startup import PROFILE_VARIABLE
from gems_core.startup.notices import plain_warnings, say
from gems_core.startup.shadowing import standard_library_first
from gems_core.startup.waiting import after_import, after_importers
from gems_core.variables import enables_itself, given, report_format, share, switch

if TYPE_CHECKING:
    from gems_core.startup.reporting import Reporter

# `gems run` sets these, and site/sitecustomize.py reads them too.
PID_VARIABLE = "_GEMS_RUN_PID"
REQUIRED_VARIABLE = "_GEMS_RUN_REQUIRED"

_awaits_torch = True
_reporter: Reporter | None = None


def required() -> bool:
    """Whether the settings make no sense without gems."""
    return given(None, "backend")[0] not in (None, "auto") or given(None, "fallback")[0] == "error"


def torch_autoloads() -> bool:
    return os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1"


def warn_if_never_loaded() -> None:
    """For ``gems info``, since no code of gems runs in the program itself."""
    with contextlib.suppress(ConfigError):
        if enables_itself() and not torch_autoloads() and PID_VARIABLE not in os.environ:
            say(
                "gems: warning: GEMS_ENABLE does nothing while TORCH_DEVICE_BACKEND_AUTOLOAD turns "
                "torch's autoloading off; start the program with `gems run`"
            )


def _never_fails(step: Callable[[], None]) -> Callable[[], None]:
    """A fault is one line. Only the program that ``gems run`` started is stopped, if it needs gems."""

    @functools.wraps(step)
    def guarded() -> None:
        try:
            step()
        except Exception as error:
            say(f"gems: not enabled: {one_line(error)}")
            started_by_run = os.environ.get(PID_VARIABLE) == str(os.getpid())
            if started_by_run and (required() or isinstance(error, ConfigError)):
                raise SystemExit(2) from None

    return guarded


@_never_fails
def enable_after_torch() -> None:
    """torch registers overrides of its own last, and gems must find those and the vendor's in place."""
    global _awaits_torch
    if _awaits_torch:
        _awaits_torch = False
        after_import(sys.modules["torch"].__spec__, _torch_has_finished)


@_never_fails
def _torch_has_finished() -> None:
    global _awaits_torch
    if "torch" not in sys.modules:  # The import failed, and the program may try again.
        _awaits_torch = True
    elif enables_itself():
        after_importers(_start)


def _start() -> None:
    _enable()
    if folder := os.environ.get(PROFILE_VARIABLE):  # A program that runs on stock is profiled too.
        try:
            with standard_library_first():
                from gems_core.startup.observing import Observing

                Observing(folder)
        except Exception as error:
            say(f"gems: not profiled: {one_line(error)}")


@_never_fails
def _enable() -> None:
    with standard_library_first() as shadowed, plain_warnings(), _warnings_shown_if_required():
        from pathlib import Path

        import gems_core as gems

        reporter, recorder = _start_reporter(), None
        if calls_file := os.environ.get("GEMS_RECORD_CALLS", "").strip():
            from gems_core.tuning.recorder import Recorder

            recorder = Recorder(Path(calls_file).expanduser().absolute())
        gems.enable()
        if switch(None, "fuse"):
            from gems_core.fusion.everywhere import fuse_each_model

            fuse_each_model()
        if shadowed:
            # Left to the first call, Triton would import the script's statistics.py, and so run it.
            with contextlib.suppress(Exception):
                importlib.import_module("triton")
        if recorder:
            from gems_core.planning.cache import recorders

            recorders.append(recorder)
        if reporter:
            reporter.count_calls()


@contextlib.contextmanager
def _warnings_shown_if_required() -> Iterator[None]:
    """Many scripts begin by ignoring all warnings, which would hide that no hardware was found."""
    # catch_warnings would also undo the filters of the modules that are imported meanwhile.
    shown = [("always", None, GemsWarning, None, 0)] if required() else []
    filters = vars(warnings)["filters"]
    filters[:0] = shown
    try:
        yield
    finally:
        filters[:] = [entry for entry in filters if entry not in shown]


def report_at_exit() -> None:
    """Start before torch is imported. A bad setting is left for `_enable` to name."""
    with contextlib.suppress(ConfigError):
        if enables_itself():
            _start_reporter()


def _start_reporter() -> Reporter | None:
    global _reporter
    form, verifies = report_format(), bool(share(None, "verify"))
    if _reporter is None and (form or verifies):
        from gems_core.startup import reporting

        _reporter = reporting.Reporter(form, verifies)
    return _reporter
