"""Running the steps, or a user's script, on the backend under test."""

from __future__ import annotations

import contextlib
import importlib.util
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gems_core as gems
from gems_core.bench.model_steps import STEPS, build
from gems_core.conformance.catalog import Selection
from gems_core.conformance.models import outcomes
from gems_core.conformance.models.census import Census
from gems_core.conformance.subject import Subject
from gems_core.errors import ConfigError, GemsError
from gems_core.interrupts import raise_if_interrupt
from gems_core.planning.recording import split_kernels

Entry = dict[str, Any]
"""One program's part of the report."""

FUSED = "fused/"


def step_names(only: Sequence[str] = ()) -> list[str]:
    known = [*STEPS, *(FUSED + name for name in STEPS)]
    names = list(filter(Selection(only=tuple(only)).matches, known))
    if not names:
        raise ConfigError(f"no model matches --only; choose from: {', '.join(known)}")
    return names


def check_step(subject: Subject, name: str) -> Entry:
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError("the models come from transformers: pip install transformers, or name a script")
    fuses, name = name.startswith(FUSED), name.removeprefix(FUSED)
    census, step = Census(), build(name)
    try:
        step = outcomes.moved(step, subject.device)
        if fuses:
            gems.fuse(step.model)
        with _serving(subject, verify=False), census.counting(subject.device), gems.record() as log:
            found = outcomes.run(step)
    except Exception as error:  # A vendor's stack may raise anything, and the calls so far still count.
        raise_if_interrupt(error)
        return _entry(census, [_described(error)])
    faults = list(outcomes.faults(found, build(name), build(name)))
    if fuses and not any(call.op == "fused" and call.backend for call in log.calls):
        reasons = (call.reason for call in log.calls if call.op in ("fuse", "fused"))
        faults.append(f"no fused call ran on the backend's kernels: {next(reasons, 'nothing was traced')}")
    return _entry(census, faults)


def check_script(subject: Subject, command: Sequence[str]) -> Entry:
    """gems cannot know what a script's results are, so each served call is compared with stock's."""
    if not Path(command[0]).is_file():
        raise ConfigError(f"there is no script {command[0]!r}")
    census, faults = Census(), []
    try:
        with _as_main(command), _serving(subject, verify=True), census.counting(subject.device):
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as ending:
        faults = [f"the script exited with {ending.code!r}"] if ending.code else []
    except Exception as error:
        raise_if_interrupt(error)
        traceback.print_exc()
        faults = [_described(error)]
    if not (faults or census.calls):
        faults = [f"the script computed nothing on the device {subject.device!r}"]
    return _entry(census, faults)


def _serving(subject: Subject, verify: bool) -> contextlib.AbstractContextManager[None]:
    where = {"simulate": subject.simulated, "profile": subject.profile}
    return gems.use(subject.backend, routing="always", fallback="allow", verify=verify, **where)


@contextlib.contextmanager
def _as_main(command: Sequence[str]) -> Iterator[None]:
    """What the script prints goes to stderr, since stdout is the report's."""
    argv, path = sys.argv, sys.path[:]
    sys.argv = list(command)
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.argv, sys.path[:] = argv, path


def _described(error: Exception) -> str:
    # The dispatcher's errors go on to list every key.
    text = str(error) if isinstance(error, GemsError) else str(error).partition("\n")[0][:300]
    return f"{type(error).__name__}: {text}"


def _entry(census: Census, faults: list[str]) -> Entry:
    return {
        "calls": census.calls,
        "served": census.served.total(),
        "kernels": split_kernels(census.served),
        "left": [{**left._asdict(), "calls": calls} for left, calls in census.left.most_common()],
        "faults": faults,
    }
