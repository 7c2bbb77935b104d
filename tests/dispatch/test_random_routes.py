"""A route holds no random state, and ``fastest`` serves no call whose numbers would not be stock's."""

import ctypes
import itertools

import pytest
import torch

import gems_core as gems
from gems_core.backends.target import resolve
from gems_core.bench.drawn import bench_call
from gems_core.bench.oracle import Oracle, WrongResult
from gems_core.direct import intercept
from gems_core.direct.intercept import capture
from gems_core.dispatch import gate, router
from gems_core.planning import generators
from gems_core.plugin.lowering import Lowering


@pytest.fixture(autouse=True)
def measured(acme):
    acme.set_thresholds({"random": 8, "layout": 8})


def test_a_cached_route_draws_anew_and_compiles_nothing(either_runner, acme):
    def draws():
        torch.manual_seed(3)
        return torch.stack([torch.rand(64) for _ in range(4)]).tolist()

    with gems.use("acme", ops="random", routing="always"):
        first, again = draws(), draws()
    assert first == again and len(set(map(tuple, first))) == 4
    assert (len(acme.compiled), len(acme.launched)) == (1, 8)


def test_a_cached_route_is_not_followed_while_a_graph_is_captured(either_runner, acme, monkeypatch):
    with gems.use("acme", ops="random", routing="always"):
        torch.rand(64), torch.rand(64)
        monkeypatch.setattr(router, "is_capturing", lambda device: True)
        torch.rand(64)
    assert len(acme.launched) == 2


def test_fastest_leaves_stock_a_stream_that_is_not_known(driver, acme, needs_python):
    torch.manual_seed(0)
    expected = torch.rand(64)
    torch.manual_seed(0)
    with gems.use("acme", ops="random"):
        assert torch.equal(torch.rand(64), expected)
        assert not needs_python(torch.rand, 64)
        assert "other random numbers" in gems.explain(torch.Tensor.uniform_, expected).reason
    assert not acme.compiled


def test_a_lowering_can_prefer_stock_under_fastest_alone(driver, x, outcomes):
    for routing in ("fastest", "always"):
        with gems.use("acme", ops="cat", routing=routing):
            torch.cat((x, x))
    assert outcomes() == [("cat", "slower"), ("cat", "served")]


class DeviceGenerator:
    device = torch.device("cuda")


def test_a_generator_with_an_offset_is_moved_on_and_not_drawn_from():
    offsets = itertools.count(8, 12)
    taken = [
        generators._take(DeviceGenerator(), 12, lambda generator, count: (5, next(offsets))) for _ in range(2)
    ]
    assert taken == [(5, 8), (5, 20)]


@pytest.fixture
def offsets(driver, monkeypatch):
    """Gives the CPU's generator a seed and an offset, by way of the driver, and stock's stream.

    The list's last item is the next offset, and None there makes the driver refuse.
    """
    offsets, word = [], ctypes.POINTER(ctypes.c_uint64)

    @ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_uint64, word, word)
    def take_state(generator, count, seed, offset):
        if offsets[-1] is None:
            return False
        seed[0], offset[0] = 0xFEDCBA9876543210, offsets[-1]
        offsets.append(offsets[-1] + count)
        return True

    address = ctypes.cast(take_state, ctypes.c_void_p).value
    libraries = gate.libraries_for(resolve("acme"))._replace(take_state=address)
    monkeypatch.setattr(gate, "_libraries_or_reason", lambda target: libraries)
    for module in (router, generators):
        monkeypatch.setattr(module, "may_keep_an_offset", lambda generator: True)
    monkeypatch.setattr(Lowering, "has_stock_stream", True)
    return offsets


@pytest.mark.parametrize("draw", [torch.rand, lambda n: torch.native_dropout(torch.ones(n), 0.5, True)[0]])
def test_the_gate_draws_what_python_does(draw, offsets, python_entries):
    def draws():
        offsets[:] = [4 * (2**32 - 2)]  # The counter's low word overflows.
        return [draw(n).tolist() for n in (96, 96, 104, 112)], list(offsets)

    with gems.use("acme", ops="random", routing="always"):
        with gems.record():
            expected = draws()
        draw(96), draw(120)  # The second size makes a template.
        with python_entries() as entries:
            assert draws() == expected
    assert not entries and expected[0][0] != expected[0][1]


def test_the_gate_leaves_python_a_draw_for_which_it_gets_no_state(offsets, needs_python):
    offsets.append(0)
    with gems.use("acme", ops="random", routing="always"):
        assert [needs_python(torch.rand, 96) for _ in range(2)] == [True, False]
        assert all(needs_python(torch.rand, 96, generator=torch.Generator()) for _ in range(2))
        offsets.append(None)
        assert needs_python(torch.rand, 96)


def test_python_sees_each_draw_that_checkpointing_could_not_repeat_on_stock(
    offsets, needs_python, monkeypatch
):
    offsets.append(0)
    monkeypatch.setattr(Lowering, "has_stock_stream", False)
    with gems.use("acme", ops="random", routing="always"):
        assert all(needs_python(torch.rand, 96) for _ in range(2))


def test_the_gate_leaves_a_generator_without_an_offset_as_it_was(driver):
    generator = torch.Generator().manual_seed(1)
    before = generator.get_state()
    assert gate.libraries_for(resolve("acme")).take_random(generator, 4) is None
    assert torch.equal(generator.get_state(), before)


@pytest.mark.parametrize("home", [torch.Tensor, gems.ops], ids=["override", "direct"])
@pytest.mark.parametrize(("op", "args"), [("uniform_", ()), ("multinomial", (1,))])
def test_without_the_gate_stock_keeps_a_draw_from_a_devices_generator(op, args, home, acme, monkeypatch, log):
    draw = getattr(home, op)
    monkeypatch.setattr(router, "generator_of", lambda *_: DeviceGenerator())
    expected = getattr(torch.Tensor, op)(torch.ones(4, 64), *args)
    torch.manual_seed(0)
    with gems.use("acme", ops="random,multinomial", routing="always"):
        assert torch.equal(draw(torch.ones(4, 64), *args), expected)
        assert gems.explain(draw, torch.ones(4, 64), *args).reason == router.CANNOT_LOCK
        with pytest.raises(gems.FallbackError, match="without the gate"):
            gems.prepare(draw, torch.ones(4, 64), *args)
    assert [(call.outcome, call.reason) for call in log.calls] == [("cannot", router.CANNOT_LOCK)]
    assert not acme.launched


def test_a_direct_call_takes_the_gates_lock_though_gems_was_never_enabled(driver, acme, monkeypatch):
    taken = []
    monkeypatch.setenv("GEMS_BACKEND", "acme")
    monkeypatch.setattr(router, "generator_of", lambda *_: DeviceGenerator())
    monkeypatch.setattr(
        gate.Libraries, "take_random", lambda _, generator, count: taken.append(count) or (5, 0)
    )
    gems.ops.uniform_(torch.empty(64))
    assert (taken, len(acme.launched)) == ([4], 1)


def test_without_the_gate_or_a_stock_kernel_each_draw_has_a_seed_of_its_own(acme, monkeypatch):
    monkeypatch.setenv("GEMS_BACKEND", "acme")
    monkeypatch.setattr(router, "may_keep_an_offset", lambda generator: True)
    monkeypatch.setattr(intercept, "has_stock_kernel", lambda overload, key: False)
    first, second = (gems.ops.uniform_(torch.empty(64)) for _ in range(2))
    assert len(acme.launched) == 2 and not torch.equal(first, second)


def test_a_small_call_with_a_generator_stays_in_the_gate(driver, needs_python):
    given, own = (torch.Generator().manual_seed(1) for _ in range(2))
    expected = [torch.rand(4, generator=own) for _ in range(2)]
    with gems.use("acme", ops="random"):
        first, second = torch.rand(4, generator=given), torch.empty(4)
        assert not needs_python(second.uniform_, generator=given)
    assert torch.equal(first, expected[0]) and torch.equal(second, expected[1])


def test_the_benchmarks_judge_another_stream_by_its_distribution(acme):
    x = torch.zeros(4096)
    call = bench_call(capture(torch.Tensor.uniform_, (x,), {}))
    oracle = Oracle(call)
    with gems.use("acme", ops="random", routing="always"):
        oracle.check(call.run())
    assert acme.launched
    with pytest.raises(WrongResult, match="not distributed"):
        oracle.check(x * 2)
