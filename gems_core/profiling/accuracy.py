"""Holding the gain that ``gems profile`` predicts against the one that ``gems bench`` measured.

Run it on the same device, as ``python -m gems_core.profiling.accuracy RESULTS [PATTERN...]``.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from time import monotonic
from typing import Any

from gems_core.backends.target import resolve
from gems_core.bench import workloads
from gems_core.bench.report import GEMS, Report, load
from gems_core.bench.whole_steps import STEP_WORKLOADS, WholeStep
from gems_core.errors import ConfigError, GemsError

TOLERANCE = 0.05
STEPPING_S, REPLAY_S = 15.0, 15.0
_PROGRAM = f"import sys; from {__package__}.accuracy import keep_stepping; keep_stepping(sys.argv[1])"


def keep_stepping(name: str) -> None:
    """The program that is profiled."""
    target = resolve()
    assert target is not None
    step = WholeStep(workloads.build(name, target.device_type))
    step.run()
    deadline = monotonic() + STEPPING_S
    while monotonic() < deadline:
        step.run()


def profile_of(name: str, report: Report) -> dict[str, Any]:
    """Empty if the command gave none. It has then said why."""
    options = [f"--backend={report.backend}", f"--routing={report.routing}", f"--replay-seconds={REPLAY_S}"]
    command = [sys.executable, "-m", "gems_core", "profile", "--json", *options, "-c", _PROGRAM, name]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout or "{}")


def compare(results: Path, patterns: list[str]) -> bool:
    """Print a line for each step, and say whether every prediction is within `TOLERANCE`."""
    report = load(results)
    measured = {
        row.name: gain for row in report.rows if row.name in STEP_WORKLOADS and (gain := row.speedup(GEMS))
    }
    if not measured:
        raise ConfigError(f"{results} has no whole step; run `gems bench 'whole/*' --output {results}` first")
    names, misses = workloads.matching(list(measured), workloads.split_names(patterns), str(results)), 0
    for name in names:
        profile = profile_of(name, report)
        gain = None if profile.get("status") else profile.get("gain")
        is_near = gain is not None and abs(gain - measured[name]) <= TOLERANCE
        misses += not is_near
        found = f"{gain:.3f}x, device busy {profile['busy']:.0%}" if gain else "nothing"
        print(f"{name:<22} measured {measured[name]:.3f}x, predicted {found}{'' if is_near else '  MISS'}")
        print(*(f"  {note}\n" for note in profile.get("notes", ())), sep="", end="", flush=True)
    print(f"{len(names) - misses} of {len(names)} predictions are within {TOLERANCE}.")
    return not misses


if __name__ == "__main__":
    try:
        sys.exit(not compare(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else __doc__)
    except GemsError as error:
        sys.exit(f"gems: {error}")
