"""Choosing the backend, and whether its kernels run on its device or in the simulator."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from gems_core.backends import interpreter, tables
from gems_core.backends.discovery import Plugin, plugins
from gems_core.caller import warn_at_caller
from gems_core.errors import BackendError, ConfigError
from gems_core.operators.registry import Overload, is_built_in
from gems_core.plugin import Backend, Card, Driver, Hardware, Kernel, Operator
from gems_core.plugin.drivers import CompileTarget
from gems_core.plugin.operators import INDEXING
from gems_core.variables import choice, given, one_of, switch

T = TypeVar("T")

_HOW_TO_SIMULATE = "pass --simulate or simulate=True, or set GEMS_SIMULATE=1"
SIMULATION_ADVICE = f" To check its results, though not its speed, on CPU tensors, {_HOW_TO_SIMULATE}."


@dataclass(frozen=True)
class Target:
    backend: Backend
    version: str
    profile: str | None = None
    """The chip that is simulated; None on a real device."""
    trial_table: tables.Table | None = None
    """Stands in for the stored tuning tables."""
    card: Card | None = None
    """Stands in for a device that is not here. Kernels can be compiled for it, and none launched."""

    @property
    def simulated(self) -> bool:
        return self.profile is not None

    @property
    def device_type(self) -> str:
        return "cpu" if self.simulated else self.backend.device_type

    @property
    def first_device(self) -> torch.device:
        """As a tensor on it says."""
        return torch.device("cpu") if self.device_type == "cpu" else torch.device(self.device_type, 0)

    @property
    def dispatch_key(self) -> str:
        return "CPU" if self.simulated else self.backend.dispatch_key

    def hardware(self, index: int = 0) -> Hardware:
        if self.profile is not None:
            return self.backend.profiles[self.profile]
        hardware = self.card.hardware if self.card else self.backend.hardware(index)
        if not isinstance(hardware, Hardware):
            raise BackendError(
                f"Backend.hardware of {self.backend.name!r} must return a Hardware, not {hardware!r:.80}"
            )
        return hardware

    def compile_target(self, index: int = 0) -> CompileTarget | None:
        """None if only Triton's own launcher can compile for the device."""
        if self.driver is None:
            return None
        return self.card.target if self.card else self.driver.target(index)

    def table(self, hardware: Hardware) -> tables.Table:
        return self.trial_table or self._stored_table(hardware.name)

    @functools.cached_property
    def _stored_table(self) -> Callable[[str], tables.Table]:
        return functools.cache(functools.partial(tables.in_force, self.backend))

    @functools.cached_property
    def stock_wins_below(self) -> dict[str, int]:
        """For the first device, which is not asked its name unless there are tables."""
        tuned = self.trial_table or tables.folders(self.backend)
        measured = self.table(self.hardware()).stock_wins_below if tuned else {}
        return {**self.backend.stock_wins_below, **measured}

    def smallest_served(self, operator: str, declared: Operator | None = None) -> int | None:
        """The size under which ``routing="fastest"`` leaves a call to stock; None if it leaves them all.

        A call's own declaration matters where a plugin has taken the name from the core.
        """
        sizes, installed = self.stock_wins_below, plugins()
        family, is_from_core = installed.family_of(operator), operator in installed.built_in
        if declared and is_built_in(declared) and not is_from_core:
            family, is_from_core = declared.family, True
        for key in (operator, family):
            if key in sizes:
                return sizes[key]
        if not is_from_core:
            return 0
        return sizes.get("*", 0) if family == INDEXING else None

    def in_force(self, overload: Overload) -> Overload:
        """A plugin's declaration replaces the core's only where there is a kernel for its problem."""
        problem = overload.operator.problem
        if overload.replaces and not any(issubclass(problem, kernel.problem) for kernel in self.kernels):
            return overload.replaces
        return overload

    def may_have_threshold(self, operator: str) -> bool:
        """Whether it has one on any of the backend's devices. Asking which this is would start it."""
        return not self._measured_anywhere.isdisjoint((operator, plugins().family_of(operator)))

    @functools.cached_property
    def _measured_anywhere(self) -> set[str]:
        tuned = self.trial_table.stock_wins_below if self.trial_table else tables.thresholded(self.backend)
        return {*self.backend.stock_wins_below, *tuned}

    @functools.cached_property
    def driver(self) -> Driver | None:
        """The first that a plugin offers, the backend's own before the others."""
        return next(filter(None, self._from_each_plugin(lambda plugin: plugin.driver(self.backend))), None)

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        """In the order to ask. A plugin whose kernels fail to load is left out, with a warning."""
        from gems_core.portable import KERNELS  # Imports Triton, which enabling alone should not.

        lists = self._from_each_plugin(lambda plugin: plugin.kernels(self.backend.name))
        offered = (kernel for kernels in lists for kernel in kernels)
        portable = (kernel for kernel in KERNELS if kernel.name not in self.backend.excluded_kernels)
        return [*sorted(offered, key=lambda kernel: -kernel.priority), *portable]

    def _from_each_plugin(self, ask: Callable[[Plugin], T]) -> Iterator[T]:
        for plugin in sorted(plugins().found, key=lambda plugin: plugin.name != self.backend.name):
            try:
                yield ask(plugin)
            except BackendError as error:
                message = f"gems runs without {plugin.distribution}, because {error}"
                warn_at_caller(message)


def resolve(
    backend: str | None = None, simulate: bool | None = None, profile: str | None = None
) -> Target | None:
    """The target that the arguments and variables name; None if ``auto`` finds no hardware."""
    installed = [plugin.name for plugin in plugins().found if plugin.backend or plugin.fault]
    name = choice(backend, "backend", dict.fromkeys(["auto", *installed])) or "auto"
    simulated = switch(simulate, "simulate")
    plugin = _detected() if name == "auto" else plugins().named(name)
    if plugin is None:
        if simulated:
            raise ConfigError(f"simulation needs a backend's name; choose from: {', '.join(installed)}")
        _refuse_profile(profile)
        return None
    if plugin.backend is None:
        raise BackendError(f"the backend {name!r} ({plugin.distribution}) cannot be used: {plugin.fault}")
    if simulated or plugin.backend is interpreter.BACKEND:
        if missing := interpreter.triton_missing():
            raise BackendError(f"the backend {name!r} cannot be simulated: {missing.reason}")
        profiles = plugin.backend.profiles
        return Target(
            plugin.backend, plugin.version, choice(profile, "profile", profiles) or next(iter(profiles))
        )
    _refuse_profile(profile)
    if name != "auto" and (reason := plugin.why_unusable()):
        raise BackendError(f"the backend {name!r} cannot run here: {reason}.{SIMULATION_ADVICE}")
    return Target(plugin.backend, plugin.version)


def _refuse_profile(profile: str | None) -> None:
    if profile is not None and given(profile, "profile")[0]:
        raise ConfigError(f"a profile names a chip to simulate; {_HOW_TO_SIMULATE} as well")


def card_targets(backend: str | None = None) -> dict[tuple[str, str], Target]:
    """By backend and card, each that a plugin lists. A backend's name, or its variable, narrows them."""
    usable = {plugin.name: plugin for plugin in plugins().found if plugin.backend}
    name = choice(backend, "backend", ["auto", *usable]) or "auto"
    return {
        (plugin.name, key): Target(plugin.backend, plugin.version, card=card)
        for plugin in usable.values()
        if name in ("auto", plugin.name) and plugin.backend and plugin.backend.cards
        for key, card in plugin.backend.cards().items()
    }


def resolve_card(name: str, backend: str | None = None) -> Target:
    """The target for a card that need not be present, by its short name or by the device's own."""
    if missing := interpreter.triton_missing():
        raise BackendError(f"nothing can be compiled: {missing.reason}")
    if not (targets := card_targets(backend)):
        raise BackendError(
            "no plugin lists a card for this backend and Triton, so its device must be present"
        )
    found = {
        (owner, key): target
        for (owner, key), target in targets.items()
        if _words(name) in (_words(key), _words(target.hardware().name))
    }
    if not found:
        one_of(name, (key for _, key in targets), "card", "--card")
    if len(owners := {owner for owner, _ in found}) > 1:
        raise ConfigError(f"{' and '.join(sorted(owners))} each have a card {name!r}; add --backend")
    return next(iter(found.values()))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _detected() -> Plugin | None:
    candidates = [(plugin.backend.priority, plugin) for plugin in plugins().found[1:] if plugin.backend]
    for _, plugin in sorted(candidates, key=lambda candidate: -candidate[0]):
        if plugin.why_unusable() is None:
            return plugins().named(plugin.name)
    return None
