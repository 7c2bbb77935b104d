"""Compiling and launching happen on the tensors' device, whichever is current."""

import contextlib

import torch

import gems_core as gems
from gems_core._compat import triton_compile
from gems_core.planning import planner, routes


class TwoDevices:
    """Stands in for a module such as `torch.cuda`."""

    current = 0

    def device_count(self):
        return 2

    def current_device(self):
        return self.current

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before


def test_the_tensors_device_is_current_for_the_compile_and_each_launch(acme, monkeypatch, log):
    devices, seen, lower = TwoDevices(), [], planner.lower

    def compile_and_load(*job):
        seen.append(("load", devices.current))
        launch = acme.compile(*job)
        return lambda *args: (seen.append(("launch", devices.current)), launch(*args))

    def on_the_second(target, signature, call):
        return lower(target, signature._replace(device=torch.device("cpu", 1)), call)

    monkeypatch.setattr(torch, "get_device_module", lambda device: devices)
    monkeypatch.setattr(routes, "_switchable", routes._switchable.__wrapped__)
    monkeypatch.setattr(planner, "lower", on_the_second)
    monkeypatch.setattr(triton_compile, "compile_on_device", compile_and_load)
    x = torch.arange(12.0)
    with gems.use("acme", routing="always"):
        results = [x.roll(1), x.roll(1)]

    assert [result.tolist() for result in results] == [x.roll(1).tolist()] * 2
    assert [call.kernel for call in log.calls] == ["portable.copy"] * 2
    assert seen == [("load", 1), ("launch", 1), ("launch", 1)]
    assert devices.current == 0
