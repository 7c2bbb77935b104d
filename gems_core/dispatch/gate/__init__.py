"""A compiled kernel in front of each override, so that small calls and planned ones never enter Python.

It decides nothing: Python tells it each threshold and route. Where it cannot be built, Python does all.
"""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

from gems_core.dispatch.gate import recipes
from gems_core.operators.registry import Overload
from gems_core.planning.routes import Declined, Served
from gems_core.planning.watchers import watchers


class Gate:
    """Made before the override's own kernel is registered, and `register`ed after it."""

    def __init__(self, library: Any, handle: int) -> None:
        self._library, self._handle = library, handle
        # At exit too, before torch removes the kernel behind it.
        self.close = weakref.finalize(self, library.gems_close, handle)

    @classmethod
    def open(cls, library: Any, overload: Overload, key: str) -> Gate | None:
        """None for a plugin's own operator, whose size only Python can measure."""
        name, _, form = overload.qualified_name.partition(".")
        texts = (name, form, key, overload.operator.size.__name__)
        handle = library.gems_open(*map(str.encode, texts), ctypes.addressof(watchers.count))
        return cls(library, handle) if handle else None

    def register(self) -> None:
        self._tell(self._library.gems_register)

    def pass_below(self, size: int) -> None:
        self._tell(self._library.gems_pass_below, min(size, 2**63 - 1))

    def learn(self, route: Served | Declined) -> None:
        """Take `route` for later calls laid out like this thread's, if it is one that needs no Python."""
        if isinstance(route, Declined):
            self._tell(self._library.gems_learn, None)
        elif words := recipes.of(route):
            self._tell(self._library.gems_learn, words.buffer_info()[0])

    def forget(self) -> None:
        self._tell(self._library.gems_forget)

    def _tell(self, function: Any, *args: int | None) -> None:
        if self.close.alive:
            function(self._handle, *args)
