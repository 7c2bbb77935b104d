"""Probing and registration, with stand-ins for the vendor's software."""

import dataclasses
import os
import subprocess
import sys
import textwrap
import types

import pytest
import torch

from gems_kunlunxin import gems_backend
from gems_kunlunxin.chip import P800

TORCH_XMLIR = """
    import types
    import torch

    torch.cuda.is_available = lambda: True
    card = types.SimpleNamespace(name="KL3", multi_processor_count=6)
    xpu = types.SimpleNamespace(get_device_properties=lambda index: card)
"""
# What is left of the fork's backend once stock Triton has replaced the compiled library under it.
ORPHANED_BACKEND = "from triton._C.libtriton import xpu"

REFUSAL = """
    import gems_core as gems
    try:
        gems.enable("kunlunxin")
    except gems.BackendError as error:
        print(error)
"""


def fork(*options, compiler=None):
    declared = f"import dataclasses\nXPUOptions = dataclasses.make_dataclass('XPUOptions', {options!r})"
    return {
        "triton/__init__.py": "__version__ = '3.6.0+xpu'",
        "triton/_C/libtriton.py": "",
        "triton/backends/xpu/compiler.py": compiler or declared,
    }


FORK = fork("arch", *P800.options)


@pytest.fixture
def python(tmp_path):
    """Runs a script with `files` importable. If `hooked`, torch_xmlir loads as the vendor's hook has it."""

    def run(script, files, hooked=True):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GEMS_")}
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, "-c", "import torch_xmlir\n" * hooked + textwrap.dedent(script)],
            env={**inherited, "PYTHONPATH": path, "GEMS_GATE": "0"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_without_the_stack_the_plugin_is_inert_and_says_why(python):
    output = python(REFUSAL + "    import sys; assert 'triton' not in sys.modules", {}, hooked=False)
    assert "torch_xmlir is not installed" in output
    assert "GEMS_SIMULATE=1" in output


def test_a_stack_that_torch_did_not_load_is_left_unloaded(python):
    files = {"torch_xmlir.py": "raise SystemExit(1)", **FORK}
    assert "unset DISABLE_XPYTORCH" in python(REFUSAL, files, hooked=False)


@pytest.mark.parametrize("files", [{}, fork(compiler=ORPHANED_BACKEND)], ids=["wholly", "in part"])
def test_a_fork_overwritten_by_stock_triton_is_reported_as_such(python, files):
    assert "overwritten by stock Triton" in python(REFUSAL, {"torch_xmlir.py": TORCH_XMLIR, **files})


@pytest.mark.parametrize(
    ("card", "options", "unmasked", "reason"),
    [
        (False, P800.options, "", "finds no Kunlunxin card"),
        (True, ["threads_per_warp"], "", "Intel's has the same name"),
        (True, P800.options - {"isCloseMemoryAsync"}, "", "lacks the options isCloseMemoryAsync;"),
        (True, P800.options, "0", "TRITONXPU_STORE_MASK_SIM set to any value"),
    ],
    ids=["no card", "Intel", "early build", "masks turned off"],
)
def test_other_faults_of_the_stack_are_named(monkeypatch, card, options, unmasked, reason):
    compiler = types.SimpleNamespace(XPUOptions=dataclasses.make_dataclass("XPUOptions", options))
    monkeypatch.setitem(sys.modules, "torch_xmlir", types.ModuleType("torch_xmlir"))
    monkeypatch.setitem(sys.modules, "triton.backends.xpu.compiler", compiler)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: card)
    monkeypatch.setenv("TRITONXPU_STORE_MASK_SIM", unmasked)
    assert reason in gems_backend().probe().reason


def test_auto_prefers_it_to_a_cuda_plugin_and_overrides_the_cuda_key(python):
    rival = {
        "a_gpu-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: a-gpu\nVersion: 1",
        "a_gpu-1.dist-info/entry_points.txt": "[gems.backends]\na_gpu = a_gpu",
        "a_gpu.py": """
            from gems_core.plugin import Backend, Hardware, hookimpl

            GEMS_API = ">=1"

            @hookimpl
            def gems_backend():
                chip = Hardware(name="chip", compute_units=1)
                return Backend(
                    name="a_gpu", device_type="cuda", dispatch_key="CUDA", probe=lambda: None,
                    hardware=lambda index: chip, profiles={"chip": chip},
                )
        """,
    }
    script = """
        import torch
        import gems_core as gems
        from gems_core.backends.discovery import plugins
        from gems_core.dispatch.session import active

        assert plugins().named("a_gpu").why_unusable() is None

        vendor = torch.library.Library("aten", "IMPL")
        vendor.impl("roll", lambda *args: None, "CUDA", allow_override=True)
        before = torch._C._dispatch_dump("aten::roll").splitlines()
        with gems.use(ops="roll"):
            added = set(torch._C._dispatch_dump("aten::roll").splitlines()) - set(before)
            target = active().target
        assert torch._C._dispatch_dump("aten::roll").splitlines() == before
        assert added and all(line.startswith("CUDA") for line in added), added
        card = target.hardware(0)
        print(target.backend.name, target.simulated, card.name, card.compute_units, card.triton_version)
    """
    output = python(script, {"torch_xmlir.py": TORCH_XMLIR, **FORK, **rival})
    assert output.strip() == "kunlunxin False KL3 6 (3, 6)"
