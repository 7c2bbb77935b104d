"""Sixteen processes compile one kernel at once, for a GPU that need not be present."""

import multiprocessing
import os
import sys

import torch

import gems_core as gems
from gems_core.conformance.compiling import compile_all
from gems_core.direct.explain import chosen_plans
from gems_core.runtime.cache import with_writable_cache


def compile_flip(dtype, together=None):
    plans = chosen_plans(gems.explain(torch.flip, torch.ones(3, dtype=dtype), [0]))
    usual = os.environ["TRITON_CACHE_DIR"]
    if together:
        together.wait()
    (kernel,) = with_writable_cache(lambda: compile_all(plans, ("cuda", 90, 32)))
    assert "gems_copy" in kernel.asm["ptx"] and os.environ["TRITON_CACHE_DIR"] == usual


gems.enable("interpreter")
os.environ["TRITON_CACHE_DIR"] = sys.argv[1]
compile_flip(torch.int16)  # Loads the compiler once for all.
context = multiprocessing.get_context("fork")
for os.environ["TRITON_CACHE_DIR"] in sys.argv[2:]:
    together = context.Barrier(16)
    workers = [context.Process(target=compile_flip, args=(torch.int32, together)) for _ in range(16)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print(sum(worker.exitcode == 0 for worker in workers))
