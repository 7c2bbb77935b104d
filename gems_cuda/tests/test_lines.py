"""The kernels that hold a line in shared memory, asked for by name so that small calls reach them."""

import math
import random
from functools import partial

import pytest
import torch

import gems_core as gems
from gems_cuda import stock

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

T = torch.Tensor
KERNELS = ["cuda.scatter_lines", "cuda.scatter_slabs"]

# Each gives a method and its arguments after the lines and the axis. Only assignments need distinct indices.
SCATTERS = {
    "scatter": lambda each, shared, new: (T.scatter_, each, new),
    "scatter a number": lambda each, shared, new: (T.scatter_, each // 2, 3),
    "add a number": lambda each, shared, new: (T.scatter_add_, each // 2, new[..., :1].expand_as(new)),
    "scatter_add": lambda each, shared, new: (T.scatter_add_, (each // 3).int(), new),
    "amax": lambda each, shared, new: (T.scatter_reduce_, each // 3, new, "amax"),
    "index_add": lambda each, shared, new: (partial(T.index_add_, alpha=3), shared // 2, new),
    "index_copy": lambda each, shared, new: (T.index_copy_, shared, new),
    "index_fill": lambda each, shared, new: (T.index_fill_, -1 - shared, 5),
    "amin": lambda each, shared, new: (T.index_reduce_, shared // 2, new, "amin"),
}


@pytest.fixture(autouse=True)
def _few_updates_may_race(monkeypatch):
    monkeypatch.setattr(stock, "_MOST_IN_TURN", 0)


def placed(value, device):
    """A copy with the same strides and offset."""
    if not isinstance(value, torch.Tensor):
        return value
    memory = value.as_strided((value.untyped_storage().nbytes() // value.element_size(),), (1,), 0)
    return memory.to(device, copy=True).as_strided(value.shape, value.stride(), value.storage_offset())


def run(kernel, device, function, *args, **config):
    args = [placed(arg, device) for arg in args]
    with gems.use("cuda", simulate=device == "cpu", ops="indexing"), gems.record() as log:
        result = gems.prepare(function, *args, config={"kernel": kernel, **config})(*args)
    assert [call.kernel for call in log.calls] == [kernel]
    return result.cpu()


def lines(seed, dtype):
    """Whole numbers in lines with gaps between them, distinct places in each, and their updates."""
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    outer, extent = choose([(3,), (2, 3)]), choose([5, 129, 700, 1025])
    count = choose([2, extent // 2, extent])
    x = torch.randint(-9, 9, (*outer, extent + 3)).to(dtype)[..., 1:-2]
    each = torch.rand(*outer, extent).argsort(-1)[..., :count]
    return x, each, torch.randperm(extent)[:count], torch.randint(-3, 4, (*outer, count)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.bfloat16, torch.int32, torch.float32])
@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_scatters_agree_with_stock(kernel, name, dtype, device):
    x, *rest = lines(list(SCATTERS).index(name) * 7 + dtype.itemsize, dtype)
    function, *args = SCATTERS[name](*rest)
    assert torch.equal(run(kernel, device, function, x, -1, *args), function(x.clone(), -1, *args))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32])
@pytest.mark.parametrize("seed", range(3))
def test_gathers_agree_with_stock(seed, dtype, device):
    x, each, shared, _ = lines(seed, dtype)
    assert torch.equal(run("cuda.gather_lines", device, torch.gather, x, -1, each), x.gather(-1, each))
    assert torch.equal(run("cuda.gather_lines", device, torch.index_select, x, -1, shared), x[..., shared])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("how", "own"), [("sum", True), ("amax", True), ("amax", False), ("amin", False)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_special_values(kernel, how, own, dtype, device):
    x = torch.tensor([[-0.0, -0.0, 7.0, 7.0, 7.0, math.nan, math.nan, -0.0]] * 2, dtype=dtype)
    index = torch.tensor([[1, 2, 3, 4, 4, 5]] * 2)
    new = torch.tensor([[-0.0, -math.inf, math.inf, -math.nan, 1.0, 2.0]] * 2, dtype=dtype)
    function = partial(T.scatter_reduce_, reduce=how, include_self=own)
    result, expected = (
        run(kernel, device, function, x, 1, index, new),
        function(x, 1, index, new),
    )
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert result[:, [0, 1, 7]].signbit().all()


def in_any_order(values, choose):
    """The same values with their axes in a random order in memory, and perhaps gaps."""
    order = choose.sample(range(values.dim()), values.dim())
    shape = [values.size(axis) + choose.choice([0, 0, 2]) for axis in order]
    memory = values.new_zeros(shape).permute([order.index(axis) for axis in range(values.dim())])
    return memory[tuple(map(slice, values.shape))].copy_(values)


@pytest.mark.parametrize("seed", range(48))
def test_slabs_of_any_shape_agree_with_stock(seed, device):
    torch.manual_seed(seed)
    choose = random.Random(seed)
    how, own = ("sum", "mean", "amax", "amin")[seed % 4], seed // 4 % 2 == 0
    dtype = (torch.float32, torch.int16, torch.float16)[seed // 8 % 3]
    before, after = choose.choice([((), ()), ((301,), ()), ((), (211,)), ((2, 9), (3,)), ((3,), (2, 37))])
    extent, count, dim = choose.choice([1, 7, 40]), choose.choice([2, 19, 50]), len(before)
    x = in_any_order(torch.randint(-9, 9, (*before, extent, *after)).to(dtype), choose)
    new = in_any_order(torch.randint(-3, 4, (*before, count, *after)).to(dtype), choose)
    index = torch.randint(extent, [choose.choice([1, size, size]) for size in new.shape]).expand_as(new)
    function = partial(T.scatter_reduce_, reduce=how, include_self=own)
    result = run("cuda.scatter_slabs", device, function, x, dim, index, new)
    assert torch.equal(result, function(x, dim, index, new))


@pytest.mark.parametrize("more", [0, 1, 50])
def test_the_lines_of_a_last_wave_are_shared_out(more, device):
    units = torch.cuda.get_device_properties(0).multi_processor_count if device == "cuda" else 132
    x, index = torch.randn(units + more, 9), torch.randint(9, (units + more, 7))
    result = run("cuda.gather_lines", device, torch.gather, x, 1, index, warps=32, unroll=1)
    assert torch.equal(result, x.gather(1, index))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_16_bit_sum_does_not_saturate(kernel, device):
    x, ones = torch.zeros(2, 4, dtype=torch.bfloat16), torch.ones(2, 1024, dtype=torch.bfloat16)
    result = run(kernel, device, T.scatter_add_, x, 1, ones.long(), ones)
    assert result.tolist() == [[0, 1024, 0, 0]] * 2
