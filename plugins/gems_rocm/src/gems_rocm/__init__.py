"""The gems plugin for AMD Instinct accelerators. Importing it loads no Triton and touches no device."""

from pathlib import Path

from gems_core.plugin import Backend, hookimpl

from . import hardware

GEMS_API = ">=1.1,<2"
NAME = "rocm"


@hookimpl
def gems_backend() -> Backend:
    return Backend(
        name=NAME,
        device_type=hardware.DEVICE_TYPE,
        dispatch_key=hardware.DISPATCH_KEY,
        probe=hardware.probe,
        hardware=hardware.of_device,
        profiles=hardware.PROFILES,
        tables=Path(__file__).with_name("tuning"),
    )
