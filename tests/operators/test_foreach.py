"""The ``_foreach_`` operators, on the CPU and on a GPU if there is one."""

import copy

import pytest
import torch

import gems_core as gems
from gems_core.operators.registry import Overload, built_in
from gems_core.planning.calls import map_tensors
from gems_core.plugin import Operand
from gems_core.samples.draw import Draw

from .backends import DEVICES
from .pointwise_calls import DTYPES, Faults, arguments, layout_fault, serving, value_fault

OVERLOADS = [Overload(each, f) for each in built_in() if each.family == "foreach" for f in each.functions]


def values_for(overload, dtype, device, layout):
    d = Draw.seeded(overload.name, dtype, (5, 1, 7), typical=True, layout=layout)
    makers = {
        "List[Tensor]": lambda: [d.lay_out(d.values(shape)) for shape in ((5, 1, 7), (), (2, 3))],
        "List[number]": lambda: [0.3, 3, 1] if dtype.is_floating_point else [2, 3, 1],
        "Tensor": lambda: d.values(()),
        "number": lambda: 0.3 if dtype.is_floating_point else 3,
    }
    values = [makers[p.kind]() if p.kind in makers else p.default for p in overload.schema.parameters]
    return map_tensors(lambda x: x.to(device), values, {})[0]


@pytest.mark.parametrize("device", DEVICES)
def test_every_overload(device):
    faults = Faults()
    for overload in OVERLOADS:
        for dtype in (torch.float32, torch.int32, torch.bool) if device == "cpu" else DTYPES:
            for layout in ("permuted",) if device == "cpu" else ("contiguous", "permuted", "stepped"):
                values = values_for(overload, dtype, device, layout)
                faults.add(overload, values, layout_fault(overload, copy.deepcopy(values)))
                is_cheap = dtype == torch.float32 and overload.schema.in_place
                if device != "cpu" or is_cheap:
                    faults.add(overload, values, value_fault(overload, *arguments(overload, values), device))
    faults.check()
    assert not faults.never_served


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        (torch.optim.AdamW, {"amsgrad": True, "maximize": True}),
        (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (torch.optim.Adagrad, {}),
    ],
)
def test_an_optimizer_and_clipping_never_fall_back(device, optimizer, options):
    def train():
        torch.manual_seed(0)
        weights = [torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 5), (4,))]
        stepper = optimizer(weights, lr=0.1, foreach=True, **options)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            stepper.step()
        return weights

    with serving(device, "foreach"), gems.record() as log:
        weights = train()
    assert {call.outcome for call in log.calls} == {"served"}
    torch.testing.assert_close(weights, train())


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_bumps_each_version_once(device):
    tensors, others = ([torch.ones(size, device=device) for size in (3, 0, 2)] for _ in range(2))
    with serving(device, "foreach"):
        with gems.record() as log:
            torch._foreach_add_(tensors, others)
        for _ in range(2):  # On a GPU, the gate takes the last.
            torch._foreach_add_(tensors, others)
    assert [call.outcome for call in log.calls] == ["served"]
    assert [x._version for x in tensors + others] == [3, 3, 3, 0, 0, 0]


def test_an_inference_tensor_is_updated_only_in_inference_mode():
    with serving("cpu", "foreach"), gems.record() as log:
        with torch.inference_mode():
            tensors = [torch.ones(2)]
            torch._foreach_neg_(tensors)
        with pytest.raises(RuntimeError, match="inference tensor"):
            torch._foreach_neg_(tensors)
    assert [call.outcome for call in log.calls] == ["served", "invalid"]


@pytest.mark.parametrize("shared", [slice(0, 4), slice(3, 7)])
def test_tensors_that_share_memory_go_to_stock(shared):
    def update():
        memory = torch.arange(8.0)
        torch._foreach_mul_([memory[:4], torch.ones(2), memory[shared]], 2)
        return memory

    with serving("cpu", "foreach"), gems.record() as log:
        memory = update()
    assert [call.outcome for call in log.calls] == ["invalid"]
    assert torch.equal(memory, update())


def test_a_list_is_small_if_its_tensors_are():
    (size,) = {each.operator.size for each in OVERLOADS}
    tensor = Operand((100,), (1,), torch.float32)
    assert [size({"self": (tensor,) * count}) for count in (0, 1, 500)] == [0, 100, 100]
