"""``gems run``: put the options in their variables, and become the program. ``gems profile`` shares them."""

from __future__ import annotations

import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from gems_core import startup
from gems_core.cli.options import Backend, Command, Json, Profile, Simulate
from gems_core.cli.preflight import check_settings
from gems_core.cli.program import command_for, python_flags, take_flags
from gems_core.errors import ConfigError
from gems_core.startup.enabling import PID_VARIABLE, REQUIRED_VARIABLE, required, torch_autoloads
from gems_core.startup.notices import say
from gems_core.startup.reporting import LOG_VARIABLE
from gems_core.variables import report_format, share, switch

_SITE = str(Path(startup.__file__).with_name("site"))


class RunCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Long options are gems' own, and short ones Python's. From the program on, all is the program's."""
        valued = {name for each in self.params if not getattr(each, "is_flag", True) for name in each.opts}
        own: list[str] = []
        flags, rest = take_flags(args)
        while rest and rest[0].startswith("--") and rest[0] != "--":
            length = 2 if rest[0] in valued else 1
            if len(rest) < length:
                return super().parse_args(ctx, rest)
            own += rest[:length]
            more, rest = take_flags(rest[length:])
            flags += more
        if rest[:1] == ["--"]:
            rest = rest[1:]
        return super().parse_args(ctx, [*own, "--", *flags, *rest])


def _prepare(
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="PROGRAM [ARGS]",
            help="What python takes (flags, then SCRIPT, -m MODULE, -c CODE or -), or a command.",
            show_default=False,
        ),
    ],
    backend: Backend = None,
    ops: Annotated[
        list[str] | None, typer.Option(help="Only these operators or families, comma-separated (GEMS_OPS).")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(help="Operators or families to leave to PyTorch (GEMS_EXCLUDE).")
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
    fuse: Annotated[
        bool | None, typer.Option(help="Fuse each model's operators, as gems.fuse does (GEMS_FUSE).")
    ] = None,
    report: Annotated[
        bool, typer.Option("--report", help="At exit, print the calls to standard error (GEMS_REPORT).")
    ] = False,
    record_calls: Annotated[
        Path | None,
        typer.Option(help="Add the calls' layouts, never their data, to this file (GEMS_RECORD_CALLS)."),
    ] = None,
    as_json: Json = False,
) -> list[str]:
    """Check the options and put them in their variables. The result is the command line to execute."""
    command = command_for(program)
    settings: dict[str, Any] = {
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
    calls = os.environ.get("GEMS_RECORD_CALLS", "").strip() if record_calls is None else record_calls
    calls_file = Path(os.path.expanduser(calls)).absolute() if calls else None
    if report:
        os.environ["GEMS_REPORT"] = "json" if as_json else "1"
    switch(fuse, "fuse")
    check_settings(settings, calls_file, runs_here=command[0] == sys.executable)
    _export({**settings, "record_calls": calls_file, "fuse": fuse, "enable": 1})
    return command


def with_run_options(start: Callable[..., None]) -> Callable[..., None]:
    """A command with the options of `_prepare` and of `start`, which is first given the command line.

    A keyword-only parameter of `start` is one of the former that it needs as well.
    """
    shared = inspect.signature(_prepare, eval_str=True).parameters
    _, *named = inspect.signature(start, eval_str=True).parameters.values()
    parameters = [*shared.values(), *(each for each in named if each.kind != each.KEYWORD_ONLY)]

    @functools.wraps(start, assigned=("__name__", "__doc__"))
    def command(**given: Any) -> None:
        line = _prepare(**{name: given[name] for name in shared})
        start(line, **{each.name: given[each.name] for each in named})

    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


@with_run_options
def run(command: list[str], *, as_json: bool) -> None:
    """Run a program unchanged, with gems enabled in it and in every Python process that it starts."""
    if as_json:
        os.environ["GEMS_REPORT"] = "json"
    warn_if_gems_may_not_load(command)
    _exec(command)


def _export(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if value is not None:
            os.environ[f"GEMS_{name.upper()}"] = str(value)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
    os.environ[PID_VARIABLE] = str(os.getpid())
    os.environ[REQUIRED_VARIABLE] = "1" if required() else ""
    os.environ.pop(LOG_VARIABLE, None)


def warn_if_gems_may_not_load(command: list[str]) -> None:
    """Warn now, since later only a Python that reads PYTHONPATH can report that gems was never enabled."""
    flags = python_flags(command)
    isolating = next((flag for flag in flags or () if flag in ("-I", "-E", "-S")), None)
    if isolating and (isolating == "-S" or command[0] != sys.executable or not torch_autoloads()):
        say(
            f"gems: warning: under {isolating}, gems is enabled only if that Python finds it "
            "and TORCH_DEVICE_BACKEND_AUTOLOAD is not 0"
        )
    if (isolating or flags is None) and (report_format() or share(None, "verify")):
        say("gems: if this command imports torch in no Python process, nothing is served or reported")


def _exec(command: list[str]) -> None:
    # Python ignores these as it starts, and a program of another kind would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from error
