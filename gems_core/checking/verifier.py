"""Running a share of the served calls against the reference, and reporting those that differ."""

from __future__ import annotations

import hashlib
import itertools
import os
import random
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gems_core.backends.target import Target
from gems_core.caller import location
from gems_core.checking.randomness import random_fault, rewound
from gems_core.checking.reference import HeldCall, fault, results_of
from gems_core.checking.reproducer import Reproducer, encode
from gems_core.checking.snapshot import Snapshot
from gems_core.errors import ConfigError, NoKernelError, VerificationError
from gems_core.files import write_atomically
from gems_core.planning.calls import Call, map_tensors, tensors_of
from gems_core.planning.generators import generator_of
from gems_core.planning.lowering import describe_call, lower
from gems_core.planning.routes import Served
from gems_core.plugin import Config

MAX_REPRODUCERS = 16


class Verifier:
    def __init__(self, target: Target, share: float, config: Config) -> None:
        self._target, self._share, self._config = target, share, config
        self._random = random.Random()  # The program's own generator must not advance.
        self._saved = itertools.count()
        self.saves = True
        """Whether a mismatch saves a reproducer."""

    def picks(self) -> bool:
        return self._random.random() < self._share

    def before(self, call: Call, route: Served) -> Callable[[list[Tensor], Any], None]:
        """Note the operands. What this returns takes the route's tensors and result, and judges them."""
        snapshots = map_tensors(lambda tensor: Snapshot.of(tensor, route.device), call.args, call.kwargs)
        held = HeldCall(call.overload, *snapshots, call.signature.deterministic)
        lowering = lower(self._target, call.signature, describe_call(call)).lowering
        generator = generator_of(call, route.device) if route.random_offset else None
        problems, state = lowering.problems, generator.get_state() if generator else None
        own = tensors_of(call.args, call.kwargs)

        def after(slots: list[Tensor], returned: Any) -> None:
            seen = set(map(id, tensors_of([returned], {})))
            written = [_position(slot, slots, own) for slot in route.written if id(slots[slot]) not in seen]
            results = results_of(returned, own, written)
            try:
                if generator is None or state is None:
                    wrong = fault(held, results, written, problems[-1] if problems else None, slots)
                else:
                    with rewound(generator, state):
                        stock = held.on_stock(route.device, written, None)
                    wrong = random_fault(stock, results, lowering.has_stock_stream)
            except NoKernelError:
                return  # Only the device's own kernel could judge this call, and it has none.
            if wrong:
                raise VerificationError(self._report(held, str(route.record.kernel), wrong))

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


def _position(slot: int, slots: list[Tensor], own: list[Tensor]) -> int:
    """Where a slot's tensor is among `own`, which has host scalars too. A tensor may be passed twice."""
    earlier = sum(tensor is slots[slot] for tensor in slots[:slot])
    return [position for position, tensor in enumerate(own) if tensor is slots[slot]][earlier]
