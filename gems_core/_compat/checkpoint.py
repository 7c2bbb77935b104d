"""Every private name of activation checkpointing.

A checkpoint runs its code twice, and gives the first run's nodes the tensors that the second saves, by order.
It compares only their shapes, so a fused graph in one run alone would make wrong gradients.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from torch.utils import checkpoint

from gems_core._compat.torch_private import saved_tensor_hooks

Choice = TypeVar("Choice")

_DIFFERS = (
    "torch.utils.checkpoint recomputed a fused graph in another way than it first ran, which would give "
    "wrong gradients. Something has changed since the forward pass: a dispatch mode such as FlopCounterMode, "
    "forward-mode AD, a hook or an attribute of the module. Keep it the same for both passes, pass "
    "use_reentrant=True, or run this part of the model unfused"
)


class _Frame(checkpoint._CheckpointFrame):
    choices: dict[tuple[int, Hashable], Any]
    graphs: defaultdict[Any, set[tuple[int, Hashable]]]
    """For each run, where each graph began to save, and what."""

    def check_recomputed_tensors_match(self, gid: Any) -> None:
        # A recomputation stops at the last tensor that is saved.
        differing = self.graphs[None] ^ self.graphs.pop(gid, set())
        if any(position < len(self.weak_holders) for position, _ in differing):
            raise checkpoint.CheckpointError(_DIFFERS)
        super().check_recomputed_tensors_match(gid)


class Run(NamedTuple):
    frame: _Frame
    gid: Any
    """None in the first run."""
    position: int
    """How many tensors it has saved."""

    def as_in_the_first_run(self, key: Hashable, choose: Callable[[], Choice]) -> Choice | None:
        """A recomputation gets what the first run chose at this point, or None if that was not asked."""
        if self.gid is None:
            self.frame.choices[self.position, key] = choose()
        return self.frame.choices.get((self.position, key))


def _home(hook: Any) -> str:
    return str(getattr(hook, "__module__", None))


def current_run() -> Run | None:
    hooks = saved_tensor_hooks()
    if hooks is None or _home(hooks[0]) != checkpoint.__name__:
        return None
    pack = inspect.unwrap(hooks[0])
    cells = {
        name: x.cell_contents for name, x in zip(pack.__code__.co_freevars, pack.__closure__, strict=True)
    }
    gid = cells.get("gid")
    frame = cells["frame"] if gid is None else cells["target_frame_ref"]()
    if type(frame) is not _Frame:
        frame.__class__, frame.choices, frame.graphs = _Frame, {}, defaultdict(set)
    return Run(frame, gid, len(frame.weak_holders) if gid is None else frame.recomp_counter[gid])


def current_checkpoint() -> object | None:
    """The one that takes what this thread saves. A reentrant one pairs no tensors, and does not count."""
    run = current_run()
    return run.frame if run else None


def checked_in_both_runs(
    graph: Callable[..., Any], saved: Hashable, unfused: Callable[..., Any]
) -> Callable[..., Any]:
    """Refuse a recomputation that lacks a graph which saves the same values at the same point.

    Another library's hooks may be a checkpoint whose runs cannot be compared, and so get `unfused`.
    """

    def call(*args: Any) -> Any:
        if hooks := saved_tensor_hooks():
            if _home(hooks[0]).partition(".")[0] != "torch":
                return unfused(*args)
            if run := current_run():
                run.frame.graphs[run.gid].add((run.position, saved))
        return graph(*args)

    return call
