"""Runs a script with the CPU in place of an H200. Kernels are compiled, and stock gives the results.

It prints how many calls were served, how many kernels Triton compiled and how many it found on disk.
"""

import json
import runpy
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import triton

import gems_core as gems
from gems_core.backends.discovery import plugins
from gems_core.backends.target import Target
from gems_core.dispatch.router import Router
from gems_core.planning.cache import recorders
from gems_core.planning.stock import call_stock
from gems_core.plugin import NativeKernel
from gems_core.tuning.recorder import Recorder
from gems_cuda import hardware
from gems_cuda.driver import DRIVER

counts = Counter(served=0, compiled=0, found=0)


def run_stock(router, call, route, verifier):
    counts["served"] += 1
    return call_stock(call.overload, call.args, call.kwargs, call.stock)


card, cuda = hardware.cards()["h200"], plugins().named("cuda")
on_host = {"device_type": "cpu", "dispatch_key": "CPU", "probe": lambda: None}
stand_in = replace(cuda, backend=replace(cuda.backend, hardware=lambda _: card.hardware, **on_host))
plugins().found = [stand_in if plugin is cuda else plugin for plugin in plugins().found]
Target.driver = replace(DRIVER, target=lambda _: card.target, load=lambda *_: NativeKernel(None, ()))
Router._run = run_stock
triton.knobs.compilation.listener = lambda cache_hit, **_: counts.update(
    ["found" if cache_hit else "compiled"]
)

script, *calls = sys.argv[1:]
recorders += [Recorder(Path(path)) for path in calls]
with gems.use("cuda", routing="always"):
    runpy.run_path(script)
print(json.dumps(counts))
