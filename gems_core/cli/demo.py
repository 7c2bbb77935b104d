"""`gems demo`: a training step of a small model, on gems and on stock PyTorch."""

import json
import math
import warnings

import typer

import gems_core as gems
from gems_core.backends.target import resolve
from gems_core.bench.demo_model import demo_step
from gems_core.bench.oracle import WrongResult, check_step
from gems_core.bench.workloads import seeded
from gems_core.cli.options import Backend, Json, Profile, Simulate
from gems_core.startup.summary import as_table, summarise


def demo(
    backend: Backend = None, simulate: Simulate = None, profile: Profile = None, as_json: Json = False
) -> None:
    """Train a small model for a step on the best backend, or else the interpreter, and compare with stock."""
    target = resolve(backend, simulate, profile) or resolve("interpreter")
    assert target is not None
    name, hardware = target.backend.name, target.hardware().name
    if not as_json:
        where = "the CPU, through Triton's interpreter" if target.simulated else hardware
        chip = f" as {hardware}" if target.simulated and hardware != name else ""
        typer.echo(f"Backend {name}{chip}; its kernels run on {where}.")
        typer.echo("A small language model in plain PyTorch, forward and backward:\n")

    step = seeded(demo_step, target.device_type)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")
        expected = step.outcome()
        with (
            gems.use(name, routing="always", simulate=target.simulated, profile=target.profile),
            gems.record() as log,
        ):
            outcome = step.outcome()
    deviation, mismatch = None, None
    try:
        deviation = check_step(outcome, expected)
    except WrongResult as error:
        mismatch = str(error)

    loss, stock_loss = float(outcome["output"]), float(expected["output"])
    if as_json:
        run = {"backend": name, "hardware": hardware, "simulated": target.simulated}
        verdict = {"matches": mismatch is None, "mismatch": mismatch, "deviation": deviation}
        losses = {"loss": loss if math.isfinite(loss) else None, "stock_loss": stock_loss}
        typer.echo(json.dumps({**summarise(log.calls), **run, **verdict, **losses}, indent=1))
    else:
        typer.echo(as_table(summarise(log.calls)))
        typer.echo(f"\nLoss: {loss:.6f} with gems, {stock_loss:.6f} with stock PyTorch.")
        typer.echo(
            f"MISMATCH: {mismatch}."
            if mismatch
            else f"The loss and all {len(step.leaves)} gradients match (relative difference {deviation:.0e})."
        )
    if mismatch:
        raise typer.Exit(1)
