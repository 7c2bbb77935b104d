"""The path that calls take on a card, with CPU tensors and a stand-in for the launcher of the 3.0 fork."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.jit import JITFunction

import gems_core as gems
from gems_core._compat import triton_interpreter
from gems_core._compat.triton_compile import Address, parameter_types
from gems_core.backends.discovery import plugins
from gems_core.runtime import compiler
from gems_kunlunxin.chip import P800

OUTSIDE = [-1.0] * 4


@pytest.fixture(autouse=True)
def events(monkeypatch):
    """Each compile and launch. As in the fork's `JITFunction.run`, a cached kernel ignores `warmup`."""
    seen = []

    def run(self, *args, grid, warmup, **options):
        placeholders = any(isinstance(arg, Address) for arg in args)
        args = [Address(arg.dtype, arg.data_ptr()) if torch.is_tensor(arg) else arg for arg in args]
        key = tuple(
            arg if name == "constexpr" else (name, isinstance(arg, Address) and arg.address % 16 == 0)
            for name, arg in zip(parameter_types(self, args), args, strict=True)
        )
        cache = vars(self).setdefault("kernel_cache", {})
        is_cached = key in cache
        if not is_cached:
            seen.append("compile")
            cache[key] = SimpleNamespace(hash=str(key), _init_handles=lambda: None)
        if is_cached or not warmup:
            seen.append("launch on placeholders" if placeholders else "launch")
            if not placeholders:
                triton_interpreter.interpret(self, grid, args, {})
        return cache[key]

    plugin = plugins().named("kunlunxin")
    on_host = {"device_type": "cpu", "dispatch_key": "CPU", "probe": lambda: None, "hardware": lambda _: P800}
    stand_in = replace(plugin, backend=replace(plugin.backend, **on_host))
    monkeypatch.setattr(plugins(), "found", [stand_in if p is plugin else p for p in plugins().found])
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(compiler, "_loaded", {})
    monkeypatch.setenv("GEMS_GATE", "0")
    return seen


def test_a_variants_second_shape_is_launched_on_its_own_tensors_only(events):
    tensors = [torch.arange(float(size)).view(-1, 5) for size in (40, 3000, 40)]
    with gems.use("kunlunxin"), gems.record() as log:
        results = [x.roll(2, 1) for x in tensors]
    assert events == ["compile", "launch", "launch", "launch"]
    assert [call.kernel for call in log.calls] == ["kunlunxin.copy_elements"] * 3
    assert all(torch.equal(result, x.roll(2, 1)) for result, x in zip(results, tensors, strict=True))


def test_two_variants_that_the_fork_takes_for_one_are_each_compiled(events):
    """gems tells a pointer into 2 GiB or more from another, and the fork does not."""
    near = torch.arange(15, dtype=torch.int32).view(3, 5)
    far = torch.empty(2**29 + 5, dtype=torch.int32).as_strided((3, 5), (2**28, 1)).copy_(near)
    with gems.use("kunlunxin"):
        results = [near.flip(0), far.flip(0)]
    assert events == ["compile", "launch"] * 2
    assert all(torch.equal(result, near.flip(0)) for result in results)


@pytest.fixture
def memory():
    """Four values, and what lies on either side of them."""
    return torch.tensor([*OUTSIDE, 10, 20, 30, 40, *OUTSIDE])


def test_a_bad_index_raises_by_default_before_any_launch(memory, events):
    with gems.use("kunlunxin"):
        with pytest.raises(gems.IndexRangeError, match="index 7 is out of bounds for an axis of size 4"):
            memory[4:8][torch.tensor([1, 7])]
        with pytest.raises(gems.IndexRangeError, match="index 4 is out of bounds for an axis of size 4"):
            memory[4:8].index_add_(0, torch.tensor([1, 4]), torch.ones(2))
    assert "launch" not in events
    assert memory[4:8].tolist() == [10, 20, 30, 40]


def test_unchecked_a_kernel_keeps_a_bad_index_inside_the_tensor(memory):
    with gems.use("kunlunxin", check_indices=False), gems.record() as log:
        picked = memory[4:8][torch.tensor([1, 7])]
        memory[4:8].index_add_(0, torch.tensor([1, 4]), torch.ones(2))
    assert [call.kernel for call in log.calls] == ["kunlunxin.gather_rows", "kunlunxin.scatter_elements"]
    assert picked.tolist() == [20, 10]
    assert memory.tolist() == [*OUTSIDE, 10, 21, 30, 40, *OUTSIDE]
