"""What each process of a run prints as it ends.

A process that made calls reports them. The first process also speaks for the whole run, if none did or if
nothing was verified. It learns that from a temporary file, to which the others add a word each.
"""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

from gems_core.startup.exits import at_every_exit, in_loader_worker
from gems_core.startup.notices import say
from gems_core.startup.summary import as_table, summarise

if TYPE_CHECKING:
    from gems_core.planning.recording import CallRecord

LOG_VARIABLE = "_GEMS_RUN_LOG"
"""The first process's id and the file, with a colon between. site/sitecustomize.py reads it too."""


class Reporter:
    def __init__(self, form: str | None, verifies: bool) -> None:
        self._form, self._verifies = form, verifies
        self._counts: Counter[CallRecord] = Counter()
        self._counting = contextlib.ExitStack()
        self._enabled = False
        if not os.environ.get(LOG_VARIABLE):
            os.environ[LOG_VARIABLE] = f"{os.getpid()}:{_new_log()}"
        self._first_pid, _, self._log = os.environ[LOG_VARIABLE].partition(":")
        self._begin()
        # This must run before the fork handler of `at_every_exit`, which unblocks SIGTERM in the child.
        os.register_at_fork(after_in_child=self._begin)
        at_every_exit(self._finish)

    def count_calls(self) -> None:
        from gems_core._compat.torch_private import after_loader_signal_handlers
        from gems_core.planning.recording import tally

        after_loader_signal_handlers(lambda: in_loader_worker(self._finish))
        self._counts, self._enabled = self._counting.enter_context(tally()), True
        _append(self._log, {"torch", "enabled"})

    def _begin(self) -> None:
        self._counts.clear()
        self._lock = _thread.RLock()  # A signal may interrupt `_finish` and call it again.
        self._finished = False

    def _finish(self) -> None:
        with self._lock:
            if self._finished:
                return
            report = summarise(self._counts.copy())
            facts = {"torch": "torch" in sys.modules, "enabled": self._enabled, **report}
            words = {word for word in ("torch", "enabled", "calls", "served", "verified") if facts[word]}
            first = self._first_pid == str(os.getpid())
            lines = [self._render(report, first)] if self._form and report["calls"] else []
            if first:
                lines += self._verdicts(report, words | _read(self._log))
            else:
                _append(self._log, words)
            self._finished = True
            if lines:
                say("\n".join(lines))
            if first:
                with contextlib.suppress(OSError):
                    os.unlink(self._log)

    def _verdicts(self, report: dict[str, Any], words: set[str]) -> list[str]:
        lines, cause = [], _cause(words)
        if self._form and "calls" not in words:
            lines.append(self._render(report, first=True, note=cause))
        if self._verifies and "verified" not in words:
            lines.append(f"gems: warning: no call was verified, because {cause}")
        return lines

    def _render(self, report: dict[str, Any], first: bool, note: str | None = None) -> str:
        origin = {"rank": _rank(), "process": _worker_name()}
        if self._form == "json":
            return json.dumps({**report, **origin, "pid": os.getpid(), "note": note})
        labels = [f"{name} {value}" for name, value in origin.items() if value is not None]
        title = ", ".join(["gems", *(labels or ([] if first else [f"pid {os.getpid()}"]))])
        return as_table(report, title) + (f", because {note}" if note else "")


def _cause(words: set[str]) -> str:
    """The first thing that no process of the run did."""
    causes = {
        "torch": "the program never imported torch",
        "enabled": "gems was not enabled",
        "calls": "no process reported a call of an operator that gems serves",
        "served": "no call was served",
    }
    missed = (cause for word, cause in causes.items() if word not in words)
    return next(missed, "none of the served calls was picked for it")


def _rank() -> int | None:
    """Lightning gives the processes that it starts only a local rank."""
    ranks = (os.environ.get(name, "").strip() for name in ("RANK", "LOCAL_RANK"))
    return next((int(rank) for rank in ranks if rank.isdecimal()), None)


def _worker_name() -> str | None:
    module = sys.modules.get("multiprocessing.process")
    return module.current_process().name if module and module.parent_process() else None


def _new_log() -> str:
    """Without one, the first process can only speak for itself."""
    for folder in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/dev/shm")):
        path = os.path.abspath(os.path.join(folder, f"gems-run-{os.urandom(8).hex()}"))
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            return path
    return ""


def _read(log: str) -> set[str]:
    with contextlib.suppress(OSError), open(log, "rb") as file:
        return set(file.read().decode().split())
    return set()


def _append(log: str, words: set[str]) -> None:
    """The file is gone if the first process has ended, or runs on another machine."""
    with contextlib.suppress(OSError), open(os.open(log, os.O_RDWR | os.O_APPEND), "wb") as file:
        file.write("".join(f"{word}\n" for word in words - _read(log)).encode())
