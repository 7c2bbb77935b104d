import sys
import textwrap

import pytest

from gems_core.backends.discovery import plugins
from gems_core.dispatch import overrides

PRELUDE = """
from dataclasses import replace

import torch

from gems_core.plugin import *

CHIP = Hardware(name="chip", compute_units=2)


def backend(name, **changes):
    fields = dict(device_type="cpu", dispatch_key="CPU", probe=lambda: Unavailable("no chip"))
    fields.update(hardware=lambda index: CHIP, profiles={"chip": CHIP})
    return Backend(name=name, **{**fields, **changes})
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution whose plugin has the given source, and perhaps declares a backend."""
    modules = []
    # An override that stayed for the sake of pytest-xdist's thread would outlive its plugin.
    monkeypatch.setattr(overrides, "_other_threads_busy", lambda: False)

    def install(name, source="", *, backend=None, api=">=1,<2"):
        module = f"{name}_plugin"
        hook = f"@hookimpl\ndef gems_backend():\n    return {backend}\n" if backend else ""
        parts = [PRELUDE, f"GEMS_API = {api!r}", hook, textwrap.dedent(source)]
        (tmp_path / f"{module}.py").write_text("\n".join(parts))
        metadata = tmp_path / f"gems_{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: gems-{name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[gems.backends]\n{name} = {module}\n")
        modules.append(module)
        monkeypatch.syspath_prepend(tmp_path)
        plugins.cache_clear()

    yield install
    plugins.cache_clear()
    for module in modules:
        sys.modules.pop(module, None)
