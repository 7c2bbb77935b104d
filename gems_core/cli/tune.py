"""`gems tune`: search a plugin's tuning space, and store what is faster on this device."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gems_core.backends.target import resolve
from gems_core.cli.options import Backend, Json, Profile, Simulate
from gems_core.errors import BackendError, ConfigError
from gems_core.tuning import runner, warming

Workers = Annotated[
    int | None, typer.Option(min=1, help=f"Processes that compile. One a core, up to {warming.MOST_WORKERS}.")
]


def tune(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(help="Workloads, or with --thresholds operators, by glob, substring or family."),
    ] = None,
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", help=f"Sets to tune on, comma-separated. By default {', '.join(runner.SETS)}."),
    ] = None,
    calls: Annotated[
        Path | None, typer.Option(help="Tune on the calls that `gems run --record-calls` kept in this file.")
    ] = None,
    thresholds: Annotated[
        bool | None,
        typer.Option(
            "--thresholds/--no-thresholds",
            help="Only measure the sizes below which stock wins, or leave them out. "
            "By default they are measured when no workloads or calls are named.",
        ),
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Check every configuration's results; time and store nothing."),
    ] = False,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="Start nothing new after this long.")
    ] = math.inf,
    workers: Workers = None,
    output: Annotated[
        Path | None, typer.Option(help="Add to this table, or the device's in this folder, not your own.")
    ] = None,
    backend: Backend = None,
    simulate: Simulate = None,
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Find the fastest settings for this device's kernels, and the calls that stock PyTorch does sooner."""
    if not budget > 0:
        raise ConfigError(f"--budget must be a positive number of seconds, not {budget}")
    if thresholds and (sets or calls):
        raise ConfigError("--thresholds has calls of its own, so it takes no --set or --calls")
    target = resolve(backend, simulate, profile)
    if target is None:
        raise BackendError("no plugin found its hardware here, so there is nothing to tune; see `gems info`")
    check = check or target.simulated
    if check and (output or thresholds):
        cause = "a simulator's times say nothing about speed" if target.simulated else "--check times nothing"
        raise ConfigError(f"{cause}, so there is no table for --output or --thresholds")

    cases, operators = [], []
    if thresholds:
        operators = runner.choose_thresholds(patterns or ())
    else:
        cases = runner.choose_cases(target, sets or (), patterns or (), calls)
        if thresholds is None and not (check or patterns or sets or calls):
            operators = runner.choose_thresholds(())
    path = None if check else runner.destination(target, output)
    tuner = runner.Tuner(target, path, budget, lambda line: typer.echo(line, err=True))
    workers = workers or warming.usual_workers()
    if operators:
        tuner.measure_thresholds(operators, workers)
    if cases:
        tuner.search(cases, workers)

    typer.echo(json.dumps(asdict(tuner.outcome), indent=1) if as_json else _text(tuner.outcome))
    if tuner.outcome.failures:
        raise typer.Exit(1)


def _text(outcome: runner.Outcome) -> str:
    lines = [
        f"rejected: {finding.kernel} with {rejection.config} on {rejection.reason}"
        for finding in outcome.classes
        for rejection in finding.rejected
    ]
    lines += [f"skipped: {text}" for text in outcome.skipped]
    lines += [f"failed: {text}" for text in outcome.failures]
    tried, classes = sum(finding.tried for finding in outcome.classes), outcome.classes
    total = f"{outcome.backend} on {outcome.device}: {tried} configurations in {len(classes)} classes"
    if unfinished := sum(not finding.finished for finding in classes):
        total += f" ({unfinished} cut short by --budget)"
    if outcome.table is None:
        return "\n".join([*lines, f"{total} checked; nothing was timed or stored"])
    faster = sum(bool(finding.config) for finding in classes)
    total += f", {faster} made faster; {len(outcome.thresholds)} thresholds measured"
    return "\n".join([*lines, total, f"table: {outcome.table}"])
