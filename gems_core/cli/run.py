"""``gems run``: a script or module as ``python`` would run it, with gems enabled."""

from __future__ import annotations

import atexit
import contextlib
import json
import multiprocessing
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import gems_core as gems
from gems_core.cli.notices import plain_warnings
from gems_core.cli.options import Backend, Json, Profile, Simulate
from gems_core.cli.program import execute, require_script
from gems_core.cli.report import print_calls, summarise
from gems_core.planning.kernels import watchers
from gems_core.planning.recording import Call, tally
from gems_core.tuning.recorded import Recorder

# Everything from the name of the program on belongs to the program.
CONTEXT = {"allow_interspersed_args": False}


def run(
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT | -m MODULE [ARGS]...", show_default=False)],
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    backend: Backend = None,
    ops: Annotated[
        list[str] | None, typer.Option(help="Only these operators, with commas between (GEMS_OPS).")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(help="Operators to leave to PyTorch (GEMS_EXCLUDE).")
    ] = None,
    fallback: Annotated[str | None, typer.Option(help="allow, warn or error (GEMS_FALLBACK).")] = None,
    routing: Annotated[str | None, typer.Option(help="fastest or always (GEMS_ROUTING).")] = None,
    simulate: Simulate = None,
    profile: Profile = None,
    verify: Annotated[
        bool | None, typer.Option(help="Compare every served call with a reference (GEMS_VERIFY).")
    ] = None,
    verify_share: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Compare only a sample of them, such as 0.01.")
    ] = None,
    check_indices: Annotated[
        bool | None, typer.Option(help="Check indices on the host before each call (GEMS_CHECK_INDICES).")
    ] = None,
    report: Annotated[
        bool, typer.Option("--report", help="At exit, print the calls to standard error.")
    ] = False,
    record_calls: Annotated[
        Path | None,
        typer.Option(help="Add the calls' layouts, never their data, to this file for gems tune."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a Python program unchanged, with its operators served by gems. Keeps its exit status."""
    if not module:
        require_script(program[0])
    settings = {
        "backend": backend,
        "ops": ",".join(ops) if ops else None,
        "exclude": ",".join(exclude) if exclude else None,
        "fallback": fallback,
        "routing": routing,
        "simulate": simulate,
        "profile": profile,
        "verify": verify if verify_share is None or verify is False else verify_share,
        "check_indices": check_indices,
    }
    setup = _Setup(settings, report or as_json, as_json, record_calls and record_calls.absolute())
    setup.apply(worker=False)
    # Every multiprocessing.Process carries a copy of this, so a spawned worker unpickles the setup.
    vars(multiprocessing.current_process())["_config"]["gems"] = setup
    execute(program, module)


@dataclass
class _Setup:
    """What the command does to a process before the program runs in it."""

    settings: dict[str, Any]
    report: bool
    as_json: bool
    record_calls: Path | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.apply(worker=True)

    def apply(self, worker: bool) -> None:
        with plain_warnings():
            gems.enable(**self.settings)
        if self.record_calls:
            watchers.append(Recorder(self.record_calls))
        if self.report:
            # At exit, after the program's threads and its own exit handlers.
            stack = contextlib.ExitStack()
            stack.callback(self._print, stack.enter_context(tally()), os.getpid(), worker)
            atexit.register(stack.close)

    def _print(self, counts: Counter[Call], owner: int, worker: bool) -> None:
        if os.getpid() != owner or (worker and not counts):
            return
        rank = os.environ.get("RANK", "").strip()
        origin = {
            "rank": int(rank) if rank.isdecimal() else None,
            "process": multiprocessing.current_process().name if worker else None,
        }
        if self.as_json:
            sys.stderr.write(json.dumps({**summarise(counts.copy()), **origin}) + "\n")
        else:
            labels = (f"{name} {value}" for name, value in origin.items() if value is not None)
            print_calls(counts.copy(), title=", ".join(["gems", *labels]), stderr=True)
