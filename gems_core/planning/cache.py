"""The routes and templates that have been planned, in bounded memory. The gate's cache.h keeps the same."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gems_core.planning.calls import Call
from gems_core.planning.kernels import Choices
from gems_core.planning.lowering import watchers
from gems_core.planning.planner import Planner, choices_for
from gems_core.planning.routes import Route
from gems_core.symbolic import Template

MAX_ENTRIES = 4096
MAX_TEMPLATES = 32
"""For one signature."""
# Tracing takes several times as long as planning, which is wasted on a planner that pins every size.
_MISSES_ALWAYS_TRACED, _LATER_TRACING_INTERVAL = 64, 16

recorders: list[Callable[[Call, Choices], None]] = []
"""Each is told of every new layout that is planned."""


class Found(NamedTuple):
    route: Route
    template: Template[Route] | None


@dataclass
class _Family:
    templates: tuple[Template[Route], ...] = ()
    """The one used last comes first."""
    misses: int = 0


class _LeastRecentlyUsed(OrderedDict[Hashable, Any]):
    """It needs no lock: a race can only lose an entry, which is then planned again."""

    def find(self, key: Hashable) -> Any:
        try:
            self.move_to_end(key)
            return self[key]
        except KeyError:
            return None

    def keep(self, key: Hashable, value: Any) -> Any:
        self[key] = value
        with contextlib.suppress(KeyError):
            while len(self) > MAX_ENTRIES:
                self.popitem(last=False)
        return value


class RouteCache:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self.routes, self.families = _LeastRecentlyUsed(), _LeastRecentlyUsed()

    def find(self, call: Call) -> Found:
        """The call's route, planned now if no template gives it."""
        key = (call.signature, *call.inputs)
        return self.routes.find(key) or self.routes.keep(key, self._from_family(call))

    def _from_family(self, call: Call) -> Found:
        family = self.families.find(call.signature) or self.families.keep(call.signature, _Family())
        for template in (known := family.templates):
            if route := template.instantiate(call.inputs):
                family.templates = (template, *(other for other in known if other is not template))
                return Found(route, template)
        planner = Planner(self._choices, call.signature, call.stock)
        route = planner.route(call.inputs, [functools.partial(watcher, call) for watcher in watchers])
        for recorder in recorders:
            recorder(call, choices_for(self._choices, call.signature, call.stock))
        family.misses += 1
        # A program whose shapes never change pays for no tracing.
        due = 1 < family.misses <= _MISSES_ALWAYS_TRACED or family.misses % _LATER_TRACING_INTERVAL == 0
        traced = planner.template(call.inputs, route) if due and not (watchers or recorders) else None
        if traced:
            family.templates = (traced, *family.templates)[:MAX_TEMPLATES]
        return Found(route, traced)
