"""Which scatters must repeat their result, and the rule that holds a simulated plan to it."""

from dataclasses import replace

import pytest
import torch

import gems_core as gems
from gems_core.backends import discovery, interpreter
from gems_core.errors import SimulationError
from gems_core.plugin import Kernel, Scatter, hookimpl
from gems_core.portable import scatters

CALLS = {
    "sum": lambda x, index, source: x.index_add_(0, index, source),
    "prod": lambda x, index, source: x.scatter_reduce_(0, index, source, "prod"),
    "assign": lambda x, index, source: x.index_copy_(0, index, source),
    "amax": lambda x, index, source: x.scatter_reduce_(0, index, source, "amax"),
    "put": lambda x, index, source: x.index_put_((index,), source, accumulate=True),
}
RACING = {"sum": scatters.plan_atomic, "prod": scatters.plan_cas, "assign": scatters.plan_plain}


class Acme:
    """A chip that has every atomic, and says nothing of how its stock PyTorch scatters."""

    GEMS_API = ">=1,<2"

    def __init__(self):
        self.kernels = []

    @hookimpl
    def gems_backend(self):
        chip = replace(interpreter.BACKEND.profiles["atomics"], stock_scatter_races=None, preferred_tile=4)
        return replace(interpreter.BACKEND, name="acme", profiles={"chip": chip})

    @hookimpl
    def gems_kernels(self, backend):
        return self.kernels if backend == "acme" else []


@pytest.fixture
def kernels():
    plugin = Acme()
    discovery.plugins().add(plugin, "acme", "gems-acme", "1.0")
    yield plugin.kernels
    discovery.plugins.cache_clear()


def kernel_of(backend, call, index=(0, 1, 0, 1), dtype=torch.float32):
    x, source = torch.ones(8, dtype=dtype), torch.arange(len(index)).to(dtype)
    with gems.use(backend, simulate=True), gems.record() as log:
        CALLS[call](x, torch.tensor(index), source)
    return log.calls[0].kernel


@pytest.mark.parametrize("call", ["sum", "prod", "assign", "put"])
def test_a_chip_that_says_nothing_gets_a_fixed_order(call, kernels):
    assert kernel_of("acme", call) == "portable.scatter_sorted"


def test_updates_whose_order_cannot_show_keep_their_atomics(kernels):
    assert (
        kernel_of("acme", "amax") == kernel_of("acme", "sum", dtype=torch.int32) == "portable.scatter_atomic"
    )


def test_an_accumulating_index_put_has_a_fixed_order_even_where_stock_races():
    assert kernel_of("interpreter", "sum") == "portable.scatter_atomic"
    assert kernel_of("interpreter", "put") == "portable.scatter_sorted"


@pytest.mark.parametrize("index", [(0, 0, 1, 2), (0, 1, 2, 3, 0, 5, 6, 7)], ids=["lanes", "programs"])
@pytest.mark.parametrize("call", RACING)
def test_a_kernel_that_races_breaks_the_rule(call, index, kernels):
    def plan(problem, *rest):
        return RACING[call](replace(problem, deterministic=False), *rest)

    kernels.append(Kernel("acme.racing", Scatter, plan))
    with pytest.raises(SimulationError, match=r"^acme\.racing \(\w+\) breaks the order rule"):
        kernel_of("acme", call, index)
