"""Replaying a layout on made-up data, with real kernels and a stand-in for the clock alone."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch

import gems_core as gems
from gems_core.profiling import replay
from gems_core.profiling.marks import Marker


def layouts_of(op, *calls):
    marker = Marker(is_timed=True)
    with gems.use("interpreter", ops=op), marker.marking():
        for call in calls:
            call()
    return [pickle.dumps(layout) for layout in marker.layouts.values()]


@pytest.fixture
def replayed(monkeypatch):
    """Gives the answer, and stock's arguments with a copy from before its call. `times` has stock's first."""

    def replayed(layout, seen_us, *times):
        remaining, given, usual = iter(times), [], replay.call_stock

        def time(run, reset, repeats):
            run()
            reset()
            return next(remaining)

        def call_stock(overload, args, kwargs):
            given.append((args, copy.deepcopy(args)))
            return usual(overload, args, kwargs)

        monkeypatch.setattr(replay, "call_stock", call_stock)
        monkeypatch.setattr(
            replay, "Device", lambda kind: SimpleNamespace(type=kind, time=time, is_lost=bool)
        )
        return replay.make_handler()(replay.Job(layout, seen_us))[0], given

    return replayed


def test_a_call_keeps_its_strides_and_an_update_in_place_is_undone(replayed):
    x, y = torch.ones(6, 4).t(), torch.ones(6, dtype=torch.float16)
    (layout,) = layouts_of("mul", lambda: x.mul_(y))
    saved, [((first, second), (before, _))] = replayed(layout, 100, 130, 100)
    assert saved == 30 and (first.stride(), second.dtype) == (x.stride(), y.dtype)
    assert not torch.equal(before, x)
    assert torch.equal(first, before) and not torch.equal(first * second, before)


def test_numbers_that_change_at_each_step_share_a_layout_but_special_ones_do_not():
    x = torch.ones(4)
    assert len(layouts_of("pow", *(lambda n=n: x.pow(n) for n in (0.31, 0.32, 0.33, 2.0, -0.5)))) == 3


def test_an_indexed_call_takes_the_indices_under_which_it_ran_as_in_the_program(replayed):
    x, index = torch.ones(4, 2), torch.arange(4)
    (layout,) = layouts_of("index_add", lambda: x.index_add(0, index, x))
    uniform, skewed = (150, 100), (900, 200)
    assert [replayed(layout, seen, *uniform, *skewed)[0] for seen in (110, 190)] == [50, 700]


@pytest.mark.parametrize("gems_us", [20, 500])
def test_a_replay_that_is_unlike_the_programs_call_is_not_believed(replayed, gems_us):
    (layout,) = layouts_of("flip", lambda: torch.ones(4).flip(0))
    assert replayed(layout, 100, 1000, gems_us)[0].startswith(f"it takes {gems_us} us on made-up data")


def test_a_worker_is_given_the_layout_and_says_why_it_could_not_time_it():
    (layout,) = layouts_of("flip", lambda: torch.ones(4).flip(0))
    ((key, answer),) = replay.replay({"flip": replay.Job(layout, 1.0)}, seconds=1)
    assert key == "flip" and "Event" in answer  # The CPU's have no clock.
