"""Which values a config may hold."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import gems_core as gems
from gems_core.plugin import ConfigError
from gems_cuda.hardware import PROFILES
from gems_cuda.plans import KERNELS, settings


@pytest.mark.parametrize("value", [-1, 0, 2.0, "4", True])
def test_a_setting_that_is_no_count_is_refused_by_name(value):
    with gems.use("cuda", simulate=True, ops="any"), pytest.raises(ConfigError) as raised:
        gems.prepare(torch.any, torch.ones(64, 640), 1, config={"unroll": value})
    assert str(raised.value) == f"unroll must be an integer of at least 1, not {value!r}"


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel.space], ids=lambda x: x.name)
def test_every_value_that_the_tuner_may_store_reaches_the_planner(kernel):
    problem = SimpleNamespace(dtype=torch.bfloat16, index=SimpleNamespace(strides=(1, 0)))
    space, reached = kernel.space(problem, PROFILES["h100"]), []
    configs = [{name: value} for name, values in space.items() for value in values]
    checked = settings.checked(replace(kernel, plan=lambda *given: reached.append(given[-1])))
    for config in configs:
        checked.plan(problem, PROFILES["h100"], config)
    assert reached == configs != []
