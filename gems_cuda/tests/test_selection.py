"""The kernels for masks and for small tables, at sizes past their tiles."""

import pytest
import torch

import gems_core as gems
from gems_core.conformance.compiling import compile_all
from gems_core.direct.explain import chosen_plans
from gems_core.operators.selection import compacting

backward = torch.ops.aten.embedding_dense_backward


def served(device, name, function, *args, **config):
    with gems.use("cuda", simulate=device == "cpu", ops=["flip"]), gems.record() as log:
        result = gems.prepare(function, *args, config=config)(*args)
    assert name in log.calls[-1].kernel
    return result


def uniform(device, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("rate", [0.02, 0.5, 1])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x.flatten()[3:]])
def test_segments_of_several_tiles(device, rate, view, monkeypatch):
    monkeypatch.setattr(compacting, "_MOST_SEGMENTS", 2)
    x = uniform(device, 131, 101 if device == "cpu" else 3001)
    values, mask, floats = view(x), view(x < rate), view(x * (x < rate))
    kernels = "cuda.count+cuda.compaction"
    assert torch.equal(served(device, kernels, torch.masked_select, values, mask), values[mask])
    assert torch.equal(served(device, kernels, torch.nonzero, floats), floats.nonzero())


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(2, 136, torch.bfloat16), (32, 8, torch.float32), (5, 21, torch.float16), (1, 1, torch.float32)],
)
def test_a_small_table_keeps_an_infinity_to_its_own_row(device, rows, columns, dtype):
    count = 150 if device == "cpu" else 50_001
    tokens, gradient = (uniform(device, count) ** 2 * rows).long(), uniform(device, count, columns) - 0.5
    gradient = gradient.to(dtype)
    gradient[7, 0] = torch.inf
    args, name = (gradient, tokens, rows, 1, False), "cuda.scatter_table"
    result = served(device, name, backward, *args, kernel=name)
    expected = backward(gradient.double(), *args[1:]).to(dtype)
    torch.testing.assert_close(result, expected, rtol=torch.finfo(dtype).eps * 2, atol=1e-4)
    assert device == "cpu" or torch.equal(result, served(device, name, backward, *args, kernel=name))


def test_the_kernels_compile():
    gradient, tokens = torch.empty(2**18, 8), torch.empty(2**18, dtype=torch.int64)
    with gems.use("cuda", simulate=True, profile="h100", ops=["selection"]):
        calls = gems.explain(torch.nonzero, gradient), gems.explain(backward, gradient, tokens, 4, -1, False)
    assert [call.kernel for call in calls] == ["cuda.count+cuda.compaction", "cuda.map+cuda.scatter_table"]
    plans = [plan for call in calls for plan in chosen_plans(call)]
    assert all(binary.asm["cubin"] for binary in compile_all(plans, ("cuda", 90, 32)))
