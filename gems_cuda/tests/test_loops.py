"""Each way through the loops of Map and Reduce: simulated on one multiprocessor and, scaled up, on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import gems_core as gems
from gems_core.direct.explain import chosen_plans
from gems_core.runtime.offline import variants

aten = torch.ops.aten
bf16, f32, f64 = torch.bfloat16, torch.float32, torch.float64


def layer_norm_backward(grad, x, weight):
    mean, rstd = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, correction=0).add(1e-5).rsqrt()
    saved = (each.float() if x.is_cuda and x.dtype == bf16 else each for each in (mean, rstd))
    return aten.native_layer_norm_backward(grad, x, weight.shape, *saved, weight, weight, [True] * 3)


def pool_backward(x):
    x = x.permute(0, 3, 1, 2)
    y, winners = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return aten.max_pool2d_with_indices_backward(y, x, [3, 3], [2, 2], [1, 1], [1, 1], False, winners)


# The operator, the call, the last kernel or two of its plan, and the operands' shapes. A first size of
# None grows with the chip.
CASES = {
    "vectors": ("add", torch.add, "map_vectors", [(None, 40, 16), (40, 1)]),
    "ragged": ("mul", torch.mul, "map_vectors", [(None, 41, 7), (7,)]),
    "stepped": ("neg", lambda x: -x[:, ::3], "map_vectors", [(None, 96)]),
    "transposed": ("add", lambda x, y: x + y.mT, "map_transposed", [(None, 24, 40), (None, 40, 24)]),
    "transposed_odd": ("add", lambda x, y: x + y.mT, "map_transposed", [(None, 9, 131), (None, 131, 9)]),
    "pool": ("max_pool2d_with_indices_backward", pool_backward, "map_vectors", [(None, 6, 4, 8)]),
    "held": (
        "native_layer_norm",
        lambda x, w: F.layer_norm(x, (96,), w, w),
        "reduce_held",
        [(None, 96), (96,)],
    ),
    "held_odd": ("_softmax", lambda x: x.softmax(-1), "reduce_held", [(None, 197)]),
    "warp_for_a_row": ("argmax", lambda x: x.argmax(-1), "reduce_looping", [(None, 1200)]),
    "two_passes": ("_softmax", lambda x: x.softmax(-1), "reduce_looping", [(None, 8208)]),
    "peeled": ("_log_softmax", lambda x: x.log_softmax(-1), "reduce_looping", [(None, 1027)]),
    "peeled_in_parts": ("min", lambda x: x.min(-1), "reduce_looping reduce_looping", [(2, 40_003)]),
    "peeled_then_mapped": ("_softmax", lambda x: x.softmax(-1), "reduce_looping map_vectors", [(2, 16_001)]),
    "runs": ("var_mean", lambda x: torch.var_mean(x, (0, 2)), "reduce_looping", [(None, 3, 1200)]),
    "shallow": ("sum", lambda x: x.sum(1), "reduce_looping", [(None, 4, 64)]),
    "columns": ("sum", lambda x: x.sum((0, 1)), "reduce_looping reduce_looping", [(None, 40, 136)]),
    "narrow_columns": ("amax", lambda x: x.amax((0, 1)), "reduce_looping reduce_looping", [(None, 50, 5)]),
    "groups": (
        "native_group_norm",
        lambda x, w: F.group_norm(x, 1, w, w),
        "map_vectors",
        [(2, 3, 2800), (3,)],
    ),
    "short_groups": (
        "native_group_norm",
        lambda x, w: F.group_norm(x, 2, w, w),
        "reduce_held",
        [(None, 6, 104), (6,)],
    ),
    **{
        f"column_sums_{n}": (
            "native_layer_norm_backward",
            layer_norm_backward,
            "reduce_with_columns reduce_looping",
            [(None, n), (None, n), (n,)],
        )
        for n in (96, 201, 1040)
    },
}


def check(name, dtype, device, many, **settings):
    op, function, kernels, shapes = CASES[name]
    generator = torch.Generator().manual_seed(0)
    args = [
        torch.randn([n or many for n in shape], generator=generator).to(device, dtype) for shape in shapes
    ]
    with gems.use("cuda", ops=op, routing="always", verify=True, **settings), gems.record() as log:
        first, second = function(*args), function(*args)
    assert [(call.outcome, call.verified) for call in log.calls] == [("served", True)] * 2
    assert all(map(torch.equal, tree_leaves(first), tree_leaves(second)))
    return kernels


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are launched, in order."""
    from gems_core.simulator import execute

    names, flatten = [], execute.flatten
    monkeypatch.setattr(execute, "flatten", lambda step: names.append(step.kernel.__name__) or flatten(step))
    return names


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, (f32, bf16)[n % 2]) for n, name in enumerate(CASES)], ids=str
)
def test_simulated(name, dtype, launched):
    kernels = check(name, dtype, "cpu", 17, simulate=True, profile="one-sm")
    assert " ".join(launched).endswith(kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [f32, bf16, f64], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name, dtype):
    check(name, dtype, "cuda", 16 * torch.cuda.get_device_properties(0).multi_processor_count + 1)


def test_equal_values_keep_their_mean_when_their_parts_are_joined(device):
    values = torch.tensor([0.9453125, -0.734375, 1000.1], device=device)
    with gems.use("cuda", ops="var_mean", routing="always", simulate=device == "cpu"), gems.record() as log:
        found = [torch.var_mean(x.expand(n), 0) for x in values for n in (1168, 1680, 1776)]
    assert {call.outcome for call in log.calls} == {"served"}
    assert [(float(var), float(mean)) for var, mean in found] == [
        (0, x) for x in values.tolist() for _ in range(3)
    ]


def group_norm(n, backward):
    x, weight, saved, sizes = torch.empty(16, 320, n), torch.empty(320), torch.empty(16, 32), (16, 320, n, 32)
    if backward:
        return aten.native_group_norm_backward, x, x, saved, saved, weight, *sizes, [True] * 3
    return aten.native_group_norm, x, weight, weight, *sizes, 1e-5


BY_LENGTH = {
    "argmax_of_few_rows": lambda n: (torch.argmax, torch.empty(32, n), 1),
    "group_norm": lambda n: group_norm(n, backward=False),
    "group_norm_backward": lambda n: group_norm(n, backward=True),
    "softmax": lambda n: (torch.softmax, torch.empty(4096, n), -1),
    "layer_norm": lambda n: (F.layer_norm, torch.empty(4096, n, dtype=bf16), (n,)),
    "sum_of_rows": lambda n: (torch.sum, torch.empty(4096, n), 1),
    "sum_of_columns": lambda n: (torch.sum, torch.empty(n, 4096, dtype=bf16), 0),
    "broadcast": lambda n: (torch.add, torch.empty(4096, n), torch.empty(n)),
    "scalar": lambda n: (torch.mul, torch.empty(64, 64, dtype=bf16), n * 0.37 if n % 2 else n**3),
}


@pytest.mark.parametrize("first", [1, 3601])
@pytest.mark.parametrize("name", BY_LENGTH)
def test_a_thousand_lengths_or_numbers_compile_few_kernels(name, first):
    # Each choice is made at a multiple of 8, or by what divides the length.
    lengths = [
        *range(first, first + 17),
        *(n + more for n in range(first + 31, first + 1000, 64) for more in (0, 1)),
    ]
    with gems.use("cuda", simulate=True, profile="h100"):
        plans = [plan for n in lengths for plan in chosen_plans(gems.explain(*BY_LENGTH[name](n)))]
    assert len(plans) >= len(lengths)
    assert len(list(variants(plans))) <= 12
