"""An override is no more visible than stock's kernel: to other overrides, to tensors, and in memory."""

import gc
import os
import sys
import tracemalloc

import pytest
import torch

import gems_core as gems
from gems_core._compat import torch_dispatcher
from gems_core.dispatch import overrides
from gems_core.dispatch.session import paused

pytestmark = [
    pytest.mark.usefixtures("removable"),
    pytest.mark.filterwarnings("ignore:(?s).*Overriding", "ignore:Named tensors"),
]
INDEX = torch.tensor([[1] * 6, [1] * 6])


def override(library, seen):
    """Registers a kernel over `flip` that falls back on the one that it found there."""
    beneath = torch.library.get_kernel("aten::flip", "CPU").call_boxed
    library.impl(
        "flip", lambda *call: seen.append(1) or beneath(*call), "CPU", with_keyset=True, allow_override=True
    )


def test_calls_go_on_when_the_kernel_beneath_is_taken_out(either_runner, acme, x):
    seen, small = [], x[0, :2]
    with torch.library._scoped_library("aten", "IMPL") as theirs:
        override(theirs, seen)
        gems.enable("acme")
        assert [small.flip(0).tolist() for _ in range(2)] == [[1, 0]] * 2
    assert [small.flip(0).tolist() for _ in range(2)] == [[1, 0]] * 2
    assert x.flip(0)[0, 0] == 18 and acme.launched and len(seen) == 2


def test_a_kernel_that_someone_put_over_ours_keeps_its_fallback(either_runner, acme, x):
    seen, expected = [], x.flip(0)
    with torch.library._scoped_library("aten", "IMPL") as theirs:
        with gems.use("acme"):
            override(theirs, seen)
            assert torch.equal(x.flip(0), expected)
        assert torch.equal(x.flip(0), expected)
        assert (len(seen), len(acme.launched)) == (2, 1)
        with gems.use("acme"):
            assert torch.equal(x.flip(0), expected)
        assert (len(seen), len(acme.launched)) == (2, 2)
    assert torch.equal(x.flip(0), expected)
    overrides._covered.pop()._unregister()


@pytest.fixture
def native():
    """torch's own registry of Python overrides, with one of `scatter_add` that takes no call."""
    registry = pytest.importorskip("torch._native.registry")
    entry = "scatter_add", "CPU"
    registry.register_op_override("gems_test", "aten", *entry, lambda *a, **k: False, lambda *a, **k: None)
    registry.reenable_op_overrides(enable_dsl_names="gems_test")
    yield registry
    gems.disable()
    registry.deregister_op_overrides(disable_dsl_names="gems_test")
    del registry._graphs[entry]


@pytest.mark.parametrize("toggles", ["-", "-+", "-.+", "-+.-", "+"])
def test_torchs_own_override_can_be_toggled_at_any_time(toggles, native, either_runner, acme, x):
    small = torch.zeros(2, 1), 0, INDEX[:, :1], x[:2, :1] + 1

    def check():
        for _ in range(2):
            assert torch.scatter_add(*small).tolist() == [[0], [8]]
            assert torch.zeros(2, 6).scatter_add(0, INDEX, x[:2])[1, 5] == 16

    gems.enable("acme")
    check()
    for toggle in toggles:
        if toggle == "-":
            native.deregister_op_overrides(disable_dsl_names="gems_test")
        elif toggle == "+":
            native.reenable_op_overrides(enable_dsl_names="gems_test")
        else:
            check()
    check()
    gems.disable()
    check()
    assert acme.launched and "gems" not in torch._C._dispatch_dump("aten::scatter_add").replace(
        os.getcwd(), ""
    )


def test_changing_settings_while_a_thread_runs_stacks_up_no_kernels(driver, x, monkeypatch):
    monkeypatch.setattr(overrides, "_other_threads_busy", lambda: True)
    depths, expected = [], x.flip(0)
    for simulate in (False, True) * 3:
        with gems.use("acme", simulate=simulate):
            assert all(torch.equal(x.flip(0), expected) for _ in range(2))
        depths.append(len(torch_dispatcher.registrations("aten::flip", "CPU")))
    assert len(set(depths)) == 1 and driver.launches == 3


@pytest.mark.parametrize("start", [0, 1])
def test_a_tensor_whose_storage_was_freed_gets_stocks_error(start, either_runner, acme):
    whole, freed = (torch.ones(5, 8)[start : start + 4] for _ in range(2))
    freed.untyped_storage().resize_(0)
    with gems.use("acme"):
        whole.roll(1, 0)
        with pytest.raises(RuntimeError, match="storage"):
            freed.roll(1, 0)
        whole.roll(1, 0)
    assert acme.launched


def test_a_subclass_sees_one_call_as_it_does_without_gems(either_runner, acme, x):
    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    seen, counting = [], x.as_subclass(Counting)
    with gems.use("acme"):
        results = [counting.flip(0) for _ in range(2)]
    assert seen == [torch.Tensor.flip] * 2
    assert acme.launched and all(type(result) is Counting for result in results)


def test_a_tensor_that_shares_its_storage_until_written_is_copied_only_then(either_runner, acme, x):
    with gems.use("acme"):
        for _ in range(2):
            read, written = torch._lazy_clone(x), torch._lazy_clone(x)
            assert read.flip(0)[0, 0] == 18
            written.index_add_(0, INDEX[0, :4], read)
            assert torch._C._is_cow_tensor(read) and not torch._C._is_cow_tensor(written)
            assert written[1, 0] == 42 and x[1, 0] == 6
    assert acme.launched


@pytest.mark.skipif(not hasattr(torch.Tensor, "refine_names"), reason="this torch has no named tensors")
def test_a_named_tensor_gets_stocks_result(backend, device):
    x = torch.ones(2**12, 2**12 if backend == "cuda" else 4, device=device)
    with gems.use(backend), gems.record():
        result = x.refine_names("a", "b").masked_fill(x > 0, 2)
    assert result.names == ("a", "b") and torch.equal(result.rename(None), x * 2)


def test_entering_and_leaving_a_block_leaks_nothing(either_runner, monkeypatch):
    def blocks(count):
        for _ in range(count):
            with gems.use("acme"):
                pass
        gc.collect()
        sys._clear_type_cache()  # It keeps the names that C++ code has looked up.
        return tracemalloc.get_traced_memory()[0]

    blocks(2)
    # torch keeps a little of its own for each of these, where tracemalloc cannot see it.
    monkeypatch.setattr(torch._C, "_dispatch_library", None)
    monkeypatch.setattr(torch.library, "get_kernel", None)
    tracemalloc.start()
    try:
        before = blocks(5)
        assert blocks(20) - before < 20 * 200
    finally:
        tracemalloc.stop()


def test_a_pause_gives_stock_every_call_and_keeps_the_gates_routes(driver, x, python_entries):
    with gems.use("acme", ops="flip"):
        x.flip(0), x.flip(0)
        launches = driver.launches
        with paused(), gems.record() as log:
            stock = x.flip(0)
        assert not log.calls and driver.launches == launches
        with python_entries() as entries:
            served = x.flip(0)
    assert not entries and driver.launches == launches + 1 and torch.equal(served, stock)


def test_a_pause_while_a_thread_runs_leaves_the_overrides_idle_and_then_serving(driver, x, monkeypatch):
    monkeypatch.setattr(overrides, "_other_threads_busy", lambda: True)
    with gems.use("acme", ops="flip"), gems.record() as log:
        with paused():
            x.flip(0)
        assert not log.calls
        x.flip(0)
    assert [call.outcome for call in log.calls] == ["served"]
