import pytest
import torch

from gems_core.backends.discovery import plugins
from gems_core.backends.target import resolve
from gems_core.planning.calls import tensors_of
from gems_core.planning.lowering import describe_call, size_of
from gems_core.planning.stock import thread
from gems_core.tuning import samples, thresholds, warming


@pytest.fixture
def timed(acme, monkeypatch):
    """Stock takes 1 us an element, and the rows of each call that gems gets are listed."""
    rows, runner = [], thresholds._runner

    def costed(calls):
        def run():
            for call in calls:
                runner([call])()
                first = tensors_of(call.args, call.kwargs)[0]
                acme.clock.launch(first.numel()) if thread.in_gems else rows.append(len(first))

        return run

    few = {"SIZES": (64, 256, 1024), "WARM_UP_CALLS": 1, "ROUNDS": 1, "ROUND_CALLS": 2, "_runner": costed}
    for name, value in few.items():
        monkeypatch.setattr(thresholds, name, value)
    monkeypatch.setattr(samples, "ROW", 4)
    monkeypatch.setattr(samples, "AXES", (0,))
    return rows


@pytest.mark.parametrize(
    ("host_us", "cost", "expected"),
    [
        pytest.param(10, lambda n: 1, 64, id="never below what was measured"),
        pytest.param(260, lambda n: 1, 256, id="the host's time counts"),
        pytest.param(0, lambda n: 900 if 256 <= n < 512 else 1, 512, id="a loss at a middle size"),
        pytest.param(10**5, lambda n: 1, None, id="never level"),
    ],
)
def test_the_threshold_lies_above_the_last_loss(acme, timed, gems_tune, host_us, cost, expected):
    acme.cost, acme.host_us = (lambda launch: cost(launch.elements)), host_us
    outcome = gems_tune("--thresholds", "Roll")
    assert (outcome.status, outcome.classes, outcome.thresholds[0]["stock_wins_below"]) == (0, [], expected)
    assert resolve("acme").stock_wins_below == {"roll": expected or 8, "flip": 8}


def test_no_shape_is_timed_twice(acme, timed, gems_tune):
    acme.cost = lambda launch: 1
    gems_tune("--thresholds", "flip")
    assert len(timed) == len(set(timed)) == 9


def test_a_plugins_operator_gets_a_threshold(acme, wide, timed, gems_tune):
    acme.cost = lambda launch: 1
    assert gems_tune("--thresholds", "cat", "--output", acme.shipped).status == 0
    # Its measure counts all three tensors of the list.
    assert resolve("acme").smallest_served("cat") == (16 + 1 + 18) * 4


@pytest.mark.parametrize(("fault", "cause"), [("skips", "wrong result"), ("refuses", "out of registers")])
def test_a_faulty_kernel_gets_no_threshold(acme, timed, gems_tune, own_table, fault, cause):
    setattr(acme, fault, lambda launch: True)
    outcome = gems_tune("--thresholds", "roll")
    assert outcome.status == 1 and cause in outcome.failures[0] and not own_table.exists()


def test_only_the_planners_defaults_are_compiled_ahead(acme, timed, gems_tune, monkeypatch):
    jobs = []
    monkeypatch.setattr(warming, "warm", lambda given, workers, deadline: jobs.extend(given))
    assert gems_tune("--thresholds", "roll", "--workers=2").status == 0
    assert jobs and all((job.kernel, job.config) == ("acme.copy", {}) for job in jobs)


@pytest.mark.parametrize("axis", samples.AXES)
def test_each_operators_sample_has_the_size_asked_for_on_the_default_device(axis):
    for name in plugins().families["indexing"]:
        with torch.device("meta"):
            call = samples.sample_by_size(name, axis, 8).read("meta")
        assert (call.overload.operator.name, size_of(call.overload, describe_call(call))) == (
            name,
            8 * samples.ROW,
        )
        assert all(tensor.is_meta for tensor in tensors_of(call.args, call.kwargs))


def test_a_familys_threshold_is_where_all_its_representatives_keep_up(acme, timed, gems_tune, monkeypatch):
    monkeypatch.setitem(plugins().families, "layout", ["flip", "roll", "repeat"])
    monkeypatch.setitem(samples.REPRESENTATIVES, "layout", ("flip", "roll"))
    acme.cost, acme.host_us = (lambda launch: 1), 260
    (found,) = gems_tune("--thresholds", "layout").thresholds
    assert {timing["operator"] for timing in found["timings"]} == {"flip", "roll"}
    assert resolve("acme").stock_wins_below["layout"] == 256
