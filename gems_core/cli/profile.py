"""``gems profile``: run a program as ``gems run`` does, and say where its time goes and what gems saves."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gems_core.bench.chart import chart_format
from gems_core.cli.run import warn_if_gems_may_not_load, with_run_options
from gems_core.cli.supervisor import ChildExit, exit_with, stop_all, supervise
from gems_core.errors import ConfigError
from gems_core.files import require_writable, write_atomically
from gems_core.profiling import chart as charts
from gems_core.profiling.report import REPLAY_SECONDS, make_profile
from gems_core.profiling.table import as_text
from gems_core.profiling.windows import read_windows, running_writers
from gems_core.startup import PROFILE_VARIABLE
from gems_core.startup.notices import say
from gems_core.variables import forget_enabling, report_format, share

# The signals after which a process still writes its last window.
_HANDLED = (signal.SIGINT, signal.SIGTERM)


@with_run_options
def profile(
    command: list[str],
    seconds: Annotated[
        float | None, typer.Option(help="Stop the program this long after its start, and report on it.")
    ] = None,
    replay_seconds: Annotated[
        float, typer.Option(help="How long to time its layouts on stock PyTorch and on gems.")
    ] = REPLAY_SECONDS,
    chart: Annotated[Path | None, typer.Option(help="Draw the table in this .png or .svg file.")] = None,
    *,
    as_json: bool,
) -> None:
    """Run a program, and show each operator's device time, what gems saves, and the gain to expect."""
    for option, value in (("--seconds", seconds), ("--replay-seconds", replay_seconds)):
        if value is not None and not 0 < value < math.inf:
            raise ConfigError(f"{option} takes a number above 0, not {value:g}")
    if chart:
        chart = chart.expanduser()
        image_format = chart_format(chart)
        require_writable(chart)
    warn_if_gems_may_not_load(command)

    with tempfile.TemporaryDirectory(prefix="gems-profile-", ignore_cleanup_errors=True) as name:
        folder, os.environ[PROFILE_VARIABLE] = Path(name), name
        ending = supervise(command, seconds, stdout=sys.stderr.fileno() if as_json else None)
        if ending.was_stopped:
            stop_all(lambda: running_writers(folder))
        processes = read_windows(folder)

    # The replay's worker enables gems itself. SIGTERM cuts it short as Ctrl-C does, and the table follows.
    forget_enabling()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = make_profile(processes, replay_seconds, lambda text: say(f"gems: {text}"))
    result.notes[:0] = _notes(ending, seconds, bool(processes), result.gain is not None)
    status = 0 if ending.was_stopped else ending.status
    with contextlib.suppress(BrokenPipeError):
        typer.echo(result.to_json(status=status) if as_json else f"\n{as_text(result)}")
    if chart:
        try:
            write_atomically(chart, charts.draw(result, image_format))
        except ConfigError as error:
            say(f"gems: {error}")
            status = status or 2
    exit_with(status)


def _notes(ending: ChildExit, seconds: float | None, was_watched: bool, has_gain: bool) -> list[str]:
    notes = []
    if ending.was_stopped:
        notes.append(f"The program was stopped after {seconds:g} s.")
    elif ending.status > 0:
        notes.append(f"The program exited with status {ending.status}.")
    elif ending.status < 0:
        lost = "" if -ending.status in _HANDLED else ", so its last moments are missing"
        notes.append(
            f"The program was ended by signal {-ending.status} ({signal.strsignal(-ending.status)}){lost}."
        )
    if not was_watched:
        notes.append("No Python process of the program imported torch with gems enabled.")
    if has_gain and (report_format() or share(None, "verify")):
        notes.append("--report and --verify slow the host, so the gain is higher without them.")
    return notes
