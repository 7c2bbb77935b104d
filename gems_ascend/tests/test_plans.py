"""What is particular to this plugin: its choice of kernel, its grids, its tiles and its settings."""

import dataclasses

import pytest
import torch

import gems_core as gems
from gems_ascend import chips, gems_kernels
from gems_core.plugin import ConfigError, Sort

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

KERNELS = {kernel.name: kernel for kernel in gems_kernels("ascend")}
SIMT = {"force_simt_only": True, "num_warps": 64, "shared_mem_dynamic_size": 120 * 1024}


@pytest.fixture(autouse=True)
def _simulated():
    with gems.use("ascend", simulate=True, ops="indexing", fallback="error"):
        yield


def chosen(function, *args):
    return [c for c in gems.explain(function, *args).candidates if c.verdict == "chosen"][-1]


def launch_of(profile, config, function, *args):
    candidate = chosen(function, *args)
    return KERNELS[candidate.kernel].plan(candidate.problem, chips.PROFILES[profile], config).steps[-1]


def gather_call(rows=64, columns=5000):
    return torch.gather, torch.empty(rows, columns), 1, torch.empty(rows, columns, dtype=torch.int64)


def matches_stock(function, *args, kernel, config=None):
    with gems.use("ascend", simulate=True, ops="indexing", exclude="indexing"):
        expected = function(*args)
    served = gems.prepare(function, *args, config=config) if config else function
    with gems.record() as log:
        result = served(*args)
    assert [call.kernel for call in log.calls] == [kernel]
    return torch.equal(result, expected)


def test_other_backends_get_no_kernels():
    assert gems_kernels("cuda") is None


@pytest.mark.parametrize(
    ("profile", "cores", "kibibytes"), [("a2", 40, 192), ("a3", 48, 192), ("950", 64, 248)]
)
def test_a_large_call_has_one_program_on_each_vector_core(profile, cores, kibibytes):
    assert chips.PROFILES[profile].local_memory_bytes == kibibytes * 1024
    assert launch_of(profile, {}, *gather_call()).grid == (cores,)


def test_tiles_follow_the_unified_buffer_and_shrink_for_strided_rows():
    dense, strided = (chosen(torch.roll, torch.empty(2**22)[::step], 1).problem for step in (1, 2))
    a2 = chips.PROFILES["a2"]
    doubled = dataclasses.replace(a2, local_memory_bytes=2 * a2.local_memory_bytes)
    plans = (
        KERNELS["ascend.copy"].plan(*case, {}) for case in ((dense, a2), (dense, doubled), (strided, a2))
    )
    assert [plan.steps[0].args["COLUMNS"] for plan in plans] == [8192, 16384, 1024]


@pytest.mark.parametrize("programs", [1, 3, 100])
def test_a_prepared_gather_takes_its_program_count(programs):
    source, index = torch.randn(9, 700), torch.randint(700, (9, 600))
    prepared = gems.prepare("gather", source, 1, index, config={"programs": programs})
    with gems.record() as log:
        result = prepared(source, index)
    assert [call.kernel for call in log.calls] == ["ascend.gather_collapsed"]
    assert result.tolist() == [
        [row[i] for i in picks] for row, picks in zip(source.tolist(), index.tolist(), strict=True)
    ]
    assert launch_of("a2", {"programs": programs}, torch.gather, source, 1, index).grid == (programs,)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"programs": 0}, "programs must be an integer from 1 to 65535, not 0"),
        ({"programs": 65536}, "programs must be an integer from 1 to 65535"),
        ({"programs": True}, "programs must be an integer"),
        ({"block": 48}, "block must be one of"),
        ({"multibuffer": 1}, "multibuffer must be one of"),
        ({"blok": 32}, "no setting 'blok'; choose from programs, block, multibuffer"),
        (SIMT, "Ascend910B4 with this compiler has no setting"),
    ],
)
def test_a_bad_setting_is_refused_by_name(config, message):
    with pytest.raises(ConfigError, match=message):
        gems.prepare(*gather_call(), config=config)


@pytest.mark.parametrize(
    ("arch", "accepted", "offered"),
    [
        ("Ascend910B4", ("multibuffer", *chips.SIMT_OPTIONS), ["multibuffer"]),
        ("Ascend910_9382", ("multibuffer", *chips.SIMT_OPTIONS), ["multibuffer"]),
        ("Ascend910_9589", ("multibuffer", *chips.SIMT_OPTIONS), ["multibuffer", *chips.SIMT_OPTIONS]),
        ("Ascend950PR_9599", ("force_simt_only", "num_warps", "debug"), ["force_simt_only", "num_warps"]),
    ],
)
def test_options_are_offered_only_where_chip_and_compiler_honour_them(arch, accepted, offered):
    space = KERNELS["ascend.gather_collapsed"].space(None, chips.describe(arch, 40, accepted))
    assert list(space) == ["block", *offered]
    assert (min(space["block"]), max(space["block"])) == (32, 2048)


def test_simt_options_reach_only_a_launch_in_simt_mode():
    assert launch_of("950", SIMT, *gather_call()).options == SIMT
    assert launch_of("950", {**SIMT, "force_simt_only": False}, *gather_call()).options == {}
    assert launch_of("950", SIMT, torch.roll, torch.empty(64, 64), 1).options == {}


# Sizes that need several tiles along both axes of a tile, with a ragged last one.
TILED = {
    "roll": (lambda x: x.roll((33, -270), (0, 1)), "ascend.copy"),
    "flip": (lambda x: x.flip(0, 1), "ascend.copy"),
    "flip_stepped": (lambda x: x[:, ::3].flip(1), "ascend.copy"),
    "transposed": (lambda x: torch.expand_copy(x.t(), (2, 600, 70)), "ascend.copy"),
    "broadcast_columns": (lambda x: torch.expand_copy(x[:, :1], (70, 600)), "ascend.copy"),
    "any_of_rows": (lambda x: (x == 7).any(1), "ascend.truth"),
    "any_of_columns": (lambda x: (x == 7).any(0), "ascend.truth"),
    "all_of_stepped_rows": (lambda x: (x != 7)[:, ::2].all(1), "ascend.truth"),
    "all_of_short_stepped_rows": (lambda x: (x != 7).view(-1, 6)[:, ::2].all(1), "ascend.truth"),
    "all_in_parts": (lambda x: (x != 7)[:, 1:].all(), "ascend.truth"),
}


@pytest.mark.parametrize("name", TILED)
def test_many_tiles(name):
    function, kernel = TILED[name]
    values = torch.randint(1000, (70, 600), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    assert matches_stock(function, values, kernel=kernel)


@pytest.mark.parametrize("shift", [1, 4, 5, 19, 20, 27, 59])
def test_a_flat_roll_of_a_strided_tensor_is_cut_into_boxes(shift):
    values = torch.arange(60).reshape(5, 4, 3).permute(2, 1, 0)
    assert matches_stock(torch.roll, values, shift, kernel="ascend.copy")


@pytest.mark.parametrize(("columns", "dims"), [(5, (0,)), (5, (0, 1)), (1, (0,))])
def test_a_flip_of_rows_whose_reversed_stride_is_the_least_int32(columns, dims):
    rows = torch.empty(2**31 + columns, dtype=torch.int8).as_strided((2, columns), (2**31, 1))
    rows.copy_(torch.arange(1, 2 * columns + 1).view(2, columns))
    assert matches_stock(torch.flip, rows, dims, kernel="ascend.copy")


@pytest.mark.parametrize("block", [32, 2048])
def test_every_kernel_is_right_at_the_ends_of_its_block_range(block):
    values, index = torch.arange(5.0 * (block + 50)).reshape(5, -1), torch.tensor([4, 0, 4, 2, 1])
    whole = values.int()
    entries = values.long() * 7 % 5
    calls = {
        "ascend.copy": (torch.roll, values, 40, 1),
        "ascend.truth": (torch.all, values, 1),
        "ascend.gather_rows": (torch.index_select, values, 0, index),
        "ascend.gather_collapsed": (torch.gather, values, 0, entries),
        "ascend.copy+ascend.scatter_rows": (torch.index_add, whole, 0, index, whole),
        "ascend.copy+ascend.scatter_elements": (torch.scatter_add, whole, 0, entries, whole),
        "ascend.copy+ascend.scatter_sorted": (torch.index_reduce, values, 0, index, values, "amin"),
    }
    for kernel, (function, *args) in calls.items():
        assert matches_stock(function, *args, kernel=kernel, config={"block": block}), kernel


@pytest.mark.parametrize(("targets", "key"), [(2**24, torch.float32), (2**24 + 1, torch.int64)])
def test_keys_are_floats_only_while_those_are_exact(targets, key):
    out, index = torch.empty(targets, dtype=torch.int8), torch.tensor([targets - 1, targets - 2, targets - 1])
    args = out, 0, index, torch.tensor([2, 3, 4], dtype=torch.int8)
    out[-2:] = 1
    (sort,) = (step for step in chosen(torch.Tensor.index_add_, *args).plan.steps if isinstance(step, Sort))
    assert sort.keys.dtype == key
    with gems.record() as log:
        torch.Tensor.index_add_(*args)
    assert [call.kernel for call in log.calls] == ["ascend.scatter_sorted"]
    assert out[-2:].tolist() == [4, 7]


BAD = torch.tensor([-1, 1, 3, 2**32 + 1, -(2**40)])


def run_unchecked(function, *tensors):
    with gems.use("ascend", simulate=True, check_indices=False), gems.record() as log:
        function(*tensors)
    (call,) = log.calls
    return call.kernel


@pytest.mark.parametrize(("row", "kernel"), [((), "ascend.gather_collapsed"), ((4,), "ascend.gather_rows")])
def test_a_gather_clamps_an_index_out_of_range(row, kernel):
    source = torch.tensor([10.0, 20, 30]).view(3, *(1 for _ in row)).expand(3, *row).contiguous()
    out = torch.empty(5, *row)
    assert run_unchecked(lambda x, i, o: torch.index_select(x, 0, i, out=o), source, BAD, out) == kernel
    assert out.view(5, -1)[:, -1].tolist() == [10, 20, 30, 30, 10]


@pytest.mark.parametrize(
    ("row", "dtype", "kernel"),
    [
        ((), torch.int32, "ascend.scatter_elements"),
        ((4,), torch.int32, "ascend.scatter_rows"),
        ((), torch.float16, "ascend.scatter_sorted"),
        ((4,), torch.float16, "ascend.scatter_sorted"),
    ],
)
def test_a_scatter_drops_an_index_out_of_range(row, dtype, kernel):
    out, source = torch.zeros(3, *row, dtype=dtype), torch.ones(5, *row, dtype=dtype)
    assert run_unchecked(lambda x, i, s: x.index_add_(0, i, s), out, BAD, source) == kernel
    assert out.view(3, -1)[:, -1].tolist() == [0, 1, 0]
