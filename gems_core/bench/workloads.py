"""Choosing workloads by set and name, and building them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from gems_core.backends.discovery import plugins
from gems_core.bench import sets, step_sets
from gems_core.bench.changing import CHANGING
from gems_core.bench.models import MODELS
from gems_core.bench.random_calls import RandomCalls
from gems_core.bench.whole_steps import LOSS_WORKLOADS, STEP_WORKLOADS
from gems_core.errors import ConfigError

T = TypeVar("T")

SETS: dict[str, Mapping[str, Callable[..., Any]]] = {
    "core": sets.CORE,
    "family": sets.FAMILY,
    "odd": sets.ODD,
    "map": step_sets.MAP,
    "reduce": step_sets.REDUCE,
    "rows": step_sets.ROWS,
    "order": step_sets.ORDER,
    "index": step_sets.INDEX,
    "matmul": step_sets.MATMUL,
    "random": RandomCalls(),
    "tiny": sets.TINY,
    "large": sets.LARGE,
    "models": {**STEP_WORKLOADS, **MODELS},
    "losses": LOSS_WORKLOADS,
    "changing": CHANGING,
    "variants": sets.SWEEPS,
}
DEFAULT_SETS = ("core", "family", "odd", "tiny")


def split_names(typed: Iterable[str]) -> list[str]:
    """The lower-case names in repeated or comma-separated arguments."""
    return [name for text in typed for part in text.split(",") if (name := part.strip().lower())]


def require_known(kind: str, names: Iterable[str], valid: Collection[str]) -> None:
    for name in names:
        if name not in valid:
            raise ConfigError(f"unknown {kind} {name!r}; choose from {', '.join(valid)}")


def select(set_names: Sequence[str] = (), patterns: Sequence[str] = ()) -> list[str]:
    """The workloads in these sets whose names match any pattern, as a glob or a substring.

    Patterns with no sets search every set.
    """
    patterns = split_names(patterns)
    chosen = split_names(set_names) or (["all"] if patterns else list(DEFAULT_SETS))
    names = [name for key in sets_named(chosen) for name in SETS[key]]
    return matching(names, patterns, f"{', '.join(chosen)}; `gems bench --list --set all` names them")


def sets_named(names: Sequence[str]) -> list[str]:
    require_known("set", names, [*SETS, "all"])
    return [key for key in SETS if key in names or "all" in names]


def matches(name: str, pattern: str) -> bool:
    """A family matches the workloads that are named for one of its operators."""
    operator = name.partition("/")[0]
    is_in_family = not {operator, f"_{operator}"}.isdisjoint(plugins().families.get(pattern, ()))
    return is_in_family or pattern in name or fnmatchcase(name, pattern)


def matching(names: Sequence[str], patterns: Sequence[str], where: str) -> list[str]:
    """The names that match any pattern, or all of them if there is none. Each pattern must match."""
    matched: set[str] = set()
    for pattern in patterns:
        hits = [name for name in names if matches(name, pattern)]
        if not hits:
            raise ConfigError(f"no workload matches {pattern!r} in {where}")
        matched.update(hits)
    return [name for name in names if name in matched or not patterns]


def set_of(name: str) -> str:
    for key, members in SETS.items():
        if name in members:
            return key
    raise ConfigError(f"unknown workload {name!r}; `gems bench --list --set all` names them")


def seeded(make: Callable[[], T], device: str) -> T:
    """What `make` returns, with its tensors on `device` and the same values every time."""
    torch.manual_seed(0)
    with torch.device(device):
        return make()


def build(name: str, device: str, *size: int) -> Any:
    """A workload, such as a `BenchCall` or a `Step`. A large one takes its scale, a sweep its length."""
    make = SETS[set_of(name)][name]
    return seeded(lambda: make(*size), device)
