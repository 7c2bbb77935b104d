"""`gems check`: run the conformance kit on a backend."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from gems_core.cli.options import Backend, Json, Profile, Simulate
from gems_core.errors import ConfigError
from gems_core.files import write_atomically

if TYPE_CHECKING:
    from collections.abc import Iterable

    from gems_core.conformance.checks import Result
    from gems_core.conformance.report import Report
    from gems_core.conformance.subject import Subject

FAILURES_SHOWN = 25


def check(
    script: Annotated[
        list[str] | None, typer.Argument(help="With --models: your own script, then -- and its arguments.")
    ] = None,
    backend: Backend = None,
    simulate: Simulate = None,
    profile: Profile = None,
    ops: Annotated[list[str] | None, typer.Option(help="Operators or families, with commas between.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A glob over check ids; may be repeated.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A part of every family of checks.")] = False,
    large: Annotated[bool, typer.Option("--large", help="Add tensors of over 2**31 elements.")] = False,
    models: Annotated[
        bool, typer.Option("--models", help="Run whole models instead, and list the calls left to stock.")
    ] = False,
    fuzz: Annotated[
        int | None, typer.Option(min=1, max=10**7, help="Make this many random calls instead.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The fuzzer's seed.")] = 0,
    jobs: Annotated[int, typer.Option(min=0, max=256, help="Worker processes; 0 runs in this one.")] = 1,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds that a worker may spend on a check.")] = 120,
    list_ids: Annotated[bool, typer.Option("--list", help="Print the checks' ids and run nothing.")] = False,
    as_json: Json = False,
    output: Annotated[Path | None, typer.Option(help="A folder for the JSON and Markdown reports.")] = None,
) -> None:
    """Check a backend against stock PyTorch, and show which kernels ran."""
    from gems_core.conformance.catalog import Selection, select
    from gems_core.conformance.render import markdown
    from gems_core.conformance.report import build_report
    from gems_core.conformance.runner import run_here, run_in_workers
    from gems_core.conformance.subject import Subject

    if script and not models:
        raise ConfigError(f"unexpected argument {script[0]!r}; a script goes with --models")
    if models and (ops or quick or large or fuzz or (script and (only or list_ids))):
        raise ConfigError(
            "--models takes no --ops, --quick, --large or --fuzz; a script, no --only or --list"
        )
    subject = Subject.find(backend, simulate, profile)
    if models:
        _check_models(subject, script or [], only or [], list_ids, as_json, output)
        return
    if large and not subject.on_device:
        raise ConfigError("--large needs a device: interpreting 2**31 elements would take hours")
    selection = Selection(tuple(ops or ()), tuple(only or ()), quick, large, fuzz or 0, seed)
    checks = select(subject, selection)
    if not checks:
        raise ConfigError("no check matches these options; --list without --only prints the ids")
    if list_ids:
        ids = [check.id for check in checks]
        typer.echo(json.dumps(ids) if as_json else "\n".join(ids))
        return
    if output is not None:
        _make_folder(output)

    running = run_in_workers(subject, selection, checks, jobs, timeout) if jobs else run_here(subject, checks)
    report = build_report(subject, selection, _with_progress(running, len(checks)))
    if as_json:
        typer.echo(json.dumps(report, indent=1))
    else:
        _print(report)
    if output is not None:
        _save(report, output, "fuzz" if fuzz else "", markdown(report))
    if report["failures"]:
        raise typer.Exit(1)


def _check_models(
    subject: "Subject", script: list[str], only: list[str], list_ids: bool, as_json: bool, output: Path | None
) -> None:
    from gems_core.conformance.models.report import build_report, progress_line, summary
    from gems_core.conformance.models.runner import check_script, check_step, step_names

    names = script[:1] or step_names(only)
    if list_ids:
        typer.echo(json.dumps(names) if as_json else "\n".join(names))
        return
    subject.require_runnable()
    if output is not None:
        output = output.resolve()  # A script may change the working directory.
        _make_folder(output)
    entries = {}
    for name in names:
        entries[name] = check_script(subject, script) if script else check_step(subject, name)
        typer.echo(progress_line(name, entries[name]), err=as_json)
    report = build_report(subject, entries)
    typer.echo(json.dumps(report, indent=1) if as_json else summary(report))
    if output is not None:
        _save(report, output, "script" if script else "models")
    if any(entry["faults"] for entry in entries.values()):
        raise typer.Exit(1)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write reports to {folder}: {error.strerror}") from error


def _with_progress(running: "Iterable[Result]", total: int) -> "list[Result]":
    console = Console(stderr=True, markup=False, highlight=False)
    results, failed = [], 0
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("checking", total=total)
        for result in running:
            results.append(result)
            failed += result.status == "failed"
            progress.update(task, advance=1, description=f"{failed} failed")
            if result.status == "failed" and failed <= FAILURES_SHOWN:
                console.print(f"FAILED {result.id}", soft_wrap=True)
            # A log gets a line for each tenth in place of the bar.
            if not console.is_terminal and len(results) % max(total // 10, 50) == 0:
                console.print(f"{len(results)}/{total} checked, {failed} failed")
    return results


def _print(report: "Report") -> None:
    from gems_core.conformance.render import LEGEND, PINS, dtype_table, headline, kernels_used, totals

    header, *rows = dtype_table(report)
    table = Table(*header, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for row in rows:
        table.add_row(*row)
    # Wide enough that no count is ever cut short.
    Console(markup=False, highlight=False, width=240).print(table)
    kernels = ", ".join(f"{name} ({count:,})" for name, count in sorted(kernels_used(report).items()))
    typer.echo(f"\n{LEGEND}\nKernels that served: {kernels or 'none'}")
    if report["pins"]:
        typer.echo("\n  ".join([f"\n{PINS}", *report["pins"]]))
    for failure in report["failures"][:FAILURES_SHOWN]:
        typer.echo(f"\nFAILED {failure['id']}\n{failure['reason']}\n$ {failure['rerun']}")
    if len(report["failures"]) > FAILURES_SHOWN:
        typer.echo(
            f"\n{len(report['failures']) - FAILURES_SHOWN:,} more failures are listed by --json and --output."
        )
    typer.echo(f"\n{headline(report)}: {totals(report)}")


def _save(report: "Report", folder: Path, kind: str, markdown: str | None = None) -> None:
    texts = {"json": json.dumps(report, indent=1) + "\n"} | ({"md": markdown} if markdown else {})
    words = (report["backend"], report["profile"], report["ran_on"], kind)
    stem = re.sub(r"[^\w-]+", "_", "-".join(dict.fromkeys(filter(None, words))))
    for suffix, text in texts.items():
        path = folder / f"{stem}.{suffix}"
        write_atomically(path, text.encode())
        typer.echo(f"Wrote {path}", err=True)
