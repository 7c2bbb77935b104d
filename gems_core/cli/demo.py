"""`gems demo`: train a small transformer on gems, compare it with stock PyTorch, and show its profile."""

import contextlib
import json
import math
from collections.abc import Callable
from time import monotonic

import typer
from torch import Tensor

import gems_core as gems
from gems_core.backends.target import Target, resolve
from gems_core.bench.demo_model import SMALL, TINY, Training
from gems_core.bench.oracle import WrongResult, check_step
from gems_core.bench.timing import Device
from gems_core.bench.workloads import seeded
from gems_core.cli.options import Backend, Json, Profile, Simulate
from gems_core.profiling.observer import Observer
from gems_core.profiling.report import make_profile
from gems_core.profiling.table import as_text
from gems_core.profiling.windows import Window
from gems_core.startup.summary import summarise

STEPS = 3
_LOSSES = [f"loss of step {number + 1}" for number in range(STEPS)]
# So many warm windows are enough for an estimate. The time limit is for a device that cannot be traced.
WARM_WINDOWS, LONGEST_S = 6, 20.0


def demo(
    backend: Backend = None, simulate: Simulate = None, profile: Profile = None, as_json: Json = False
) -> None:
    """Train a small transformer on the best backend, or else the interpreter, and show what ran."""
    target = resolve(backend, simulate, profile) or resolve("interpreter")
    assert target is not None
    name, hardware = target.backend.name, target.hardware().name
    say: Callable[[str], None] = (lambda text: None) if as_json else typer.echo
    where = "the CPU, through Triton's interpreter" if target.simulated else hardware
    chip = f" as {hardware}" if target.simulated and hardware != name else ""
    say(f"Backend {name}{chip}; its kernels run on {where}.")
    say(f"Training a tiny transformer in plain PyTorch for {STEPS} steps, on gems and on stock PyTorch.")

    windows: list[Window] = []
    observer = Observer(target, windows.append)
    on_stock, on_gems = (seeded(lambda: Training(TINY), target.device_type) for _ in range(2))
    expected = _train(on_stock)
    with _serving(target, routing="always"), gems.record() as log:
        with contextlib.nullcontext() if observer.is_timed else observer.observing():
            found = _train(on_gems)
    deviation, mismatch = None, None
    try:
        deviation = check_step(found, expected)
    except WrongResult as error:
        mismatch = str(error)
    losses, stock_losses = ([float(run[key]) for key in _LOSSES] for run in (found, expected))
    for label, values in (("gems: ", losses), ("stock:", stock_losses)):
        say(f"Loss with {label} {'  '.join(f'{value:.6f}' for value in values)}")
    say(
        f"MISMATCH: {mismatch}."
        if mismatch
        else f"The losses and the first step's gradients match (relative difference {deviation:.0e})."
    )

    if observer.is_timed:
        say(f"\nProfiling a larger one, of {SMALL.layers} layers and width {SMALL.width}, under autocast.")
        _train_steadily(target, observer)
    result = make_profile([windows], progress=lambda text: say(f"Now {text}."))
    say(f"\n{as_text(result)}")
    if as_json:
        run = {"backend": name, "hardware": hardware, "simulated": target.simulated}
        verdict = {"matches": mismatch is None, "mismatch": mismatch, "deviation": deviation}
        last = {"loss": losses[-1] if math.isfinite(losses[-1]) else None, "stock_loss": stock_losses[-1]}
        report = {**summarise(log.calls), **run, **verdict, **last, "profile": result.as_dict()}
        typer.echo(json.dumps(report, indent=1))
    if mismatch:
        raise typer.Exit(1)


def _serving(target: Target, routing: str | None = None) -> contextlib.AbstractContextManager[None]:
    return gems.use(target.backend.name, routing=routing, simulate=target.simulated, profile=target.profile)


def _train(training: Training) -> dict[str, Tensor]:
    """Each loss, and the first gradients. AdamW turns their rounding noise into whole steps."""
    losses = [training.step()]
    grads = {name: weight.grad for name, weight in training.model.named_parameters()}
    losses += [training.step() for _ in range(STEPS - 1)]
    outcome = {f"gradient of {name}": grad for name, grad in grads.items() if grad is not None}
    return outcome | dict(zip(_LOSSES, losses, strict=True))


def _train_steadily(target: Target, observer: Observer) -> None:
    training = seeded(lambda: Training(SMALL, autocast=True), target.device_type)
    with _serving(target):
        training.step()
        deadline = monotonic() + LONGEST_S
        with observer.observing():
            while observer.warm_windows < WARM_WINDOWS and monotonic() < deadline:
                training.step()
                if monotonic() >= observer.due:
                    observer.switch()
    del training
    Device(target.device_type).release_memory()  # For the replay, which is another process.
