"""A call's way through Triton's own AMD backend, from CPU tensors to a stand-in for its driver."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import gems_core as gems
from gems_core.backends.discovery import plugins
from gems_core.runtime import compiler
from gems_rocm import NAME, hardware


@pytest.fixture
def events(monkeypatch):
    """Each compile and launch. A binary is near if it takes its source to lie within 2 GiB."""
    seen = []

    def launcher(source, metadata):
        traits = source.attrs.get((source.fn.arg_names.index("source"),), [])
        return lambda *args: seen.append(
            "launch near" if ["tt.pointer_range", 32] in traits else "launch far"
        )

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("hip", "gfx942", 64),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
            load_binary=lambda name, *_: (None, name, 0, 0, 1024),
        ),
    )
    plugin, chip = plugins().named(NAME), hardware.PROFILES["mi300x"]
    on_host = {"device_type": "cpu", "dispatch_key": "CPU", "probe": lambda: None, "hardware": lambda _: chip}
    stand_in = replace(plugin, backend=replace(plugin.backend, **on_host))
    monkeypatch.setattr(plugins(), "found", [stand_in if p is plugin else p for p in plugins().found])
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: seen.append("compile"))
    monkeypatch.setattr(compiler, "_loaded", {})
    monkeypatch.setenv("GEMS_GATE", "0")
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "1")
    return seen


@pytest.mark.skipif(
    not hasattr(triton.runtime.jit.MockTensor, "ptr_range"), reason="this Triton has no pointer ranges"
)
def test_the_kernel_that_is_compiled_ahead_is_the_one_launched_on_either_side_of_2_gib(events, monkeypatch):
    ahead = compiler._load

    def load(*args):
        kernel = ahead(*args)
        events.append("ready")
        return kernel

    monkeypatch.setattr(compiler, "_load", load)
    # Memory that is never written costs nothing. Offsets into it fit in 32 bits as elements, not as bytes.
    memory = torch.empty(2**29 + 8)
    near, window, far = torch.ones(3, 5), memory[-28:].view(4, 7), memory.as_strided((3, 5), (2**28, 1))
    with gems.use(NAME), gems.record() as log:
        for source in (near, far, window, far[:2], far):
            source.flip(0)
    assert [call.kernel for call in log.calls] == ["portable.copy"] * 5
    assert events == [
        *("compile", "ready", "launch near"),
        *("compile", "ready", "launch far"),
        *("launch near", "launch near", "launch far"),
    ]
