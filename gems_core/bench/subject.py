"""The backend and the routing that a benchmark measures."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass

import gems_core as gems


@dataclass(frozen=True)
class BenchSubject:
    backend: str
    device_type: str
    routing: str

    def scope(self, routing: str | None = None) -> AbstractContextManager[object]:
        return gems.use(self.backend, routing=routing or self.routing, fallback="allow")
