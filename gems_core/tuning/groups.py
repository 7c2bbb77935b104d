"""Sorting the problems of many calls by the table entry that they would share."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gems_core.backends.tables import SETTING_TYPES, Table
from gems_core.backends.target import Target
from gems_core.planning.kernels import default_kernel
from gems_core.plugin import Config, Hardware, Kernel, Operand, Plan
from gems_core.problems.size_classes import size_class
from gems_core.tuning.trials import Case, Trial


@dataclass(frozen=True)
class Member:
    case: Case
    problem: Hashable
    operands: Mapping[str, Operand]
    is_last: bool
    """It is the call's last problem."""


@dataclass
class Group:
    """The problems of one size class for which the planners choose one kernel."""

    target: Target
    hardware: Hardware
    size_class: str
    default: Kernel
    members: list[Member] = field(default_factory=list)

    def table(self, config: Config) -> Table:
        return Table({self.size_class: {self.default.name: dict(config)}})

    def initial_config(self, kernel: Kernel) -> dict[str, Any]:
        """The config that gives `kernel` with its own defaults."""
        return {} if kernel is self.default else {"kernel": kernel.name}

    def kernels(self) -> list[Kernel]:
        """The default kernel, then the plugin's others that can solve the problems."""
        from gems_core.portable import KERNELS  # Imports Triton.

        problem = self.members[0].problem
        others = (k for k in self.target.kernels if k is not self.default and k not in KERNELS)
        fitting = (k for k in others if isinstance(problem, k.problem))
        return [self.default, *(k for k in fitting if self.plans(k, self.initial_config(k)))]

    def space(self, kernel: Kernel) -> dict[str, list[Any]]:
        """The values that `kernel` offers for every problem here, and that a table can hold."""
        first, *rest = (kernel.space(m.problem, self.hardware) if kernel.space else {} for m in self.members)
        shared = {
            name: [v for v in values if type(v) in SETTING_TYPES and all(v in s.get(name, ()) for s in rest)]
            for name, values in first.items()
        }
        return {name: values for name, values in shared.items() if values}

    def plans(self, kernel: Kernel, config: Config) -> list[Plan]:
        """One for each member, or none if the kernel declines any."""
        answers = [kernel.plan(member.problem, self.hardware, config) for member in self.members]
        plans = [answer for answer in answers if isinstance(answer, Plan)]
        return plans if len(plans) == len(answers) else []


def add_to_groups(groups: dict[tuple[str, str], Group], trial: Trial, target: Target) -> None:
    hardware, problems = trial.lowering.hardware, trial.lowering.problems
    for bound in problems:
        kind, default = size_class(bound.problem), default_kernel(target, bound.problem, hardware)
        if kind and default:
            group = groups.setdefault((kind, default.name), Group(target, hardware, kind, default))
            group.members.append(Member(trial.case, bound.problem, bound.operands, bound is problems[-1]))


def neighbours(start: Config, space: Mapping[str, Sequence[Any]]) -> Iterator[Config]:
    """`start`, and each config that differs from it in one name."""
    yield start
    yield from ({**start, name: value} for name, values in space.items() for value in values)
