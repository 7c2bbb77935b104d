"""Counting the reasons for every call to come to Python: a listener, or a thread that wants stock."""

import ctypes

from gems_core.locks import fork_safe_lock


class _Watchers:
    def __init__(self) -> None:
        self.count = ctypes.c_int64()
        """The gate reads it by address."""
        self._lock = fork_safe_lock()

    def __enter__(self) -> None:
        with self._lock:
            self.count.value += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self.count.value -= 1


watchers = _Watchers()
