"""Build up an Ascend software stack in a folder, a fault at a time, and print each probe's verdict."""

import base64
import hashlib
import importlib
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import gems_core as gems
from gems_core.backends.discovery import plugins

SITE, HERE = Path(sys.argv[1]), Path(__file__).parent
FORK_JIT = b"# triton-ascend\n"
FORK_INIT = """
import os
from types import SimpleNamespace as Names

driver = Names(
    get_current_target=lambda: Names(arch=os.environ["CHIP"]),
    utils=Names(get_device_properties=lambda index: {"num_vectorcore": 56}),
)
runtime = Names(driver=Names(active=driver))
backend = Names(parse_options=lambda given: Names(multibuffer=True, force_simt_only=False, num_warps=4))
compiler = Names(make_backend=lambda target: backend)
"""
verdicts = {}


def put(path, content):
    (SITE / path).parent.mkdir(parents=True, exist_ok=True)
    (SITE / path).write_bytes(content)


def probe(stage):
    importlib.invalidate_caches()
    verdicts[stage] = plugin.why_unusable()


# The stand-in beside this script must not be found until it is installed.
sys.path[0], sys.dont_write_bytecode = str(SITE), True
plugin = plugins().named("ascend")
verdicts["loading imports triton"] = "triton" in sys.modules
probe("nothing")
try:
    gems.enable("ascend")
except gems.BackendError as error:
    verdicts["named"] = str(error)

put("torch_npu.py", b"raise OSError('libhccl.so: cannot open shared object file')")
probe("no CANN")
shutil.copy(HERE / "torch_npu.py", SITE)
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = ""
probe("no device")
del os.environ["ASCEND_RT_VISIBLE_DEVICES"]
probe("stock Triton")
with mock.patch.dict(sys.modules, triton=None):
    probe("no Triton")

digest = base64.urlsafe_b64encode(hashlib.sha256(FORK_JIT).digest()).rstrip(b"=")
put("triton_ascend-3.2.0.dist-info/METADATA", b"Metadata-Version: 2.1\nName: triton-ascend\nVersion: 3.2.0\n")
put("triton_ascend-3.2.0.dist-info/RECORD", b"triton/runtime/jit.py,sha256=%s,16\n" % digest)
with mock.patch.dict(sys.modules, triton=None):
    probe("gutted")
put("triton/backends/ascend/compiler.py", b"")
put("triton/__init__.py", b"raise ImportError('no backend named amd')")
put("triton/runtime/jit.py", b"# stock Triton\n")
probe("overwritten")
put("triton/runtime/jit.py", FORK_JIT)
probe("mixed")

put("triton/__init__.py", FORK_INIT.encode())
os.environ["CHIP"] = "Ascend310P3"
probe("another chip")
plugin.backend.hardware.cache_clear()
os.environ["CHIP"] = "Ascend950PR_9599"
probe("whole")
chip = plugin.backend.hardware(0)
verdicts["chip"] = [chip.name, chip.compute_units, chip.local_memory_bytes, sorted(chip.options)]
print(json.dumps(verdicts))
