"""Running a share of the served calls against the reference, and reporting those that differ."""

from __future__ import annotations

import hashlib
import itertools
import os
import random
import shlex
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from gems_core.backends.target import Target
from gems_core.caller import location
from gems_core.checking.reference import HeldCall, fault
from gems_core.checking.reproducer import Reproducer, encode
from gems_core.checking.snapshot import Snapshot
from gems_core.errors import ConfigError, VerificationError
from gems_core.files import write_atomically
from gems_core.operators.registry import Overload
from gems_core.planning.arguments import Args, Kwargs, map_tensors
from gems_core.planning.routes import Served
from gems_core.planning.stock import unobserved
from gems_core.plugin import Config

MAX_REPRODUCERS = 16


class Verifier:
    def __init__(self, target: Target, share: float, config: Config) -> None:
        self._target, self._share, self._config = target, share, config
        self._random = random.Random()  # The program's own generator must not advance.
        self._saved = itertools.count()
        self.saves = True

    def picks(self) -> bool:
        return self._random.random() < self._share

    def before(
        self, route: Served, overload: Overload, args: Args, kwargs: Kwargs
    ) -> Callable[[list[Tensor], Tensor], None]:
        """Note the operands. What this returns takes the route's tensors and result, and judges them."""
        with unobserved():
            held = map_tensors(lambda tensor: Snapshot.of(tensor, route.device), args, kwargs)
        call = HeldCall(overload, *held, torch.are_deterministic_algorithms_enabled())

        def after(tensors: list[Tensor], result: Tensor) -> None:
            with unobserved():
                if wrong := fault(call, route.last_task, tensors, result):
                    raise VerificationError(self._report(call, str(route.call.kernel), wrong))

        return after

    def _report(self, call: HeldCall, kernel: str, wrong: str) -> str:
        arguments = [*map(repr, call.args), *(f"{name}={value!r}" for name, value in call.kwargs.items())]
        report = (
            f"{call.overload.operator.name} gave a wrong result: {wrong}\n"
            f"  kernel: {kernel}, on {self._target.backend.name} {self._target.version}\n"
            f"  call: {call.overload.name}({', '.join(arguments)})\n"
            f"  called from {location()}"
        )
        return f"{report}\n  {self._save(call, report)}" if self.saves else report

    def _save(self, call: HeldCall, report: str) -> str:
        if next(self._saved) >= MAX_REPRODUCERS:
            return f"no reproducer was saved: the limit of {MAX_REPRODUCERS} is reached"
        target, notes = self._target, f"{report}\n  with torch {torch.__version__}"
        folder = Path(os.environ.get("GEMS_VERIFY_DIR", "").strip()).expanduser().absolute()
        try:
            content = encode(Reproducer(call, target.backend.name, target.profile, dict(self._config), notes))
            path = folder / f"{call.overload.operator.name}-{hashlib.sha256(content).hexdigest()[:8]}.gems"
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        except (ConfigError, OSError) as error:
            return f"no reproducer was saved: {error}"
        return f"to run it again: gems replay {shlex.quote(str(path))}"
