"""Thresholds through the compiled gate, with the interpreter behind NVIDIA's driver."""

import runpy
from pathlib import Path

from gems_core.planning.stock import thread
from gems_core.tuning import samples, thresholds

_fixtures = runpy.run_path(Path(__file__).parents[1] / "dispatch/conftest.py")
acme, built, driver = map(_fixtures.get, ("acme", "built", "driver"))
python_entries, removable = map(_fixtures.get, ("python_entries", "removable"))


def test_timed_calls_never_enter_python(driver, python_entries, gems_tune, monkeypatch, tmp_path):
    entered, launches, time_round = [], [], thresholds._round

    def watched(run, device, stock_first):
        def counted():
            before = driver.launches
            run()
            launches.append((thread.in_gems, driver.launches - before))

        with python_entries() as entries:
            times = time_round(counted, device, stock_first)
        entered.extend(entries)
        return times

    for name, value in {"SIZES": (128,), "ROUNDS": 2, "ROUND_CALLS": 2, "_round": watched}.items():
        monkeypatch.setattr(thresholds, name, value)
    monkeypatch.setattr(samples, "ROW", 4)
    outcome = gems_tune("--thresholds", "flip", "--output", tmp_path)
    assert (outcome.status, entered, set(launches)) == (0, [], {(True, 0), (False, 2)})
