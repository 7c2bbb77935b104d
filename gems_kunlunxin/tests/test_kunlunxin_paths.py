"""Each way through the planners, at sizes that the conformance kit's small tensors do not reach."""

import math

import pytest
import torch

import gems_core as gems
from gems_core.backends.discovery import plugins
from gems_core.plugin import Launch
from gems_core.problems import layout
from gems_kunlunxin import scatters
from gems_kunlunxin.chip import P800

NAN, INF = float("nan"), float("inf")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def simulated():
    return gems.use("kunlunxin", simulate=True, ops="indexing", fallback="error")


def values(*shape, dtype=torch.float32):
    return torch.randint(-4, 5, shape).to(dtype)


def picks(extent, *shape):
    return torch.randint(extent, shape)


def chosen(function, *args, **kwargs):
    """The kernel that takes the call's last problem."""
    with simulated():
        return [c for c in gems.explain(function, *args, **kwargs).candidates if c.verdict == "chosen"][-1]


def launches(function, *args, **kwargs):
    return [step for step in chosen(function, *args, **kwargs).plan.steps if isinstance(step, Launch)]


def check(function, *args, config=None, **kwargs):
    """Compare the call with stock's exactly, and name the Triton functions of its last problem."""
    expected = function(*args, **kwargs)
    with simulated(), gems.record() as log:
        actual = gems.prepare(function, *args, config=config, **kwargs)(*args, **kwargs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    (call,) = log.calls
    assert all(name.startswith("kunlunxin.") for name in call.kernel.split("+"))
    assert call.kernel.endswith((config or {}).get("kernel", ""))
    return " ".join(step.kernel.__name__ for step in launches(function, *args, **kwargs))


SHORT, LONG, ACROSS = "truth_short", "truth_long", "truth_across"
BY_ROWS = "number_targets find_runs scatter_rows"
BY_ELEMENTS = "number_targets find_runs scatter_elements"
IN_PARTS = "number_targets find_runs fold_parts scatter_elements"

PATHS = {
    "roll rows": ("copy_rows", lambda: (torch.roll, values(3, 3, 71)[..., :70], (1, 1), (0, 1))),
    "roll within rows": ("copy_rows copy_rows", lambda: (torch.roll, values(2, 2101), (1, 1030), (0, 1))),
    "roll short rows": ("copy_elements", lambda: (torch.roll, values(300, 5), 2, 1)),
    "rotate strided": ("copy_elements", lambda: (torch.roll, values(90, 20).t(), 7)),
    "reverse rows": ("copy_rows", lambda: (torch.flip, values(3, 1100), (0, 1))),
    "broadcast columns": ("copy_rows", lambda: (torch.expand_copy, values(3, 1), (3, 1100))),
    "fill": ("copy_rows", lambda: (torch.masked_fill, values(3, 70), values(70) > 0, -INF)),
    "fill rows": ("copy_rows", lambda: (torch.masked_fill, values(5, 70), values(5, 1) > 0, values())),
    "fill, strided mask": ("copy_rows", lambda: (torch.masked_fill, values(3, 70), values(70, 3).t() > 0, 9)),
    "select rows": ("gather_rows", lambda: (torch.index_select, values(2, 5, 2100), 1, picks(5, 2))),
    "select strided rows": ("gather_rows", lambda: (torch.index_select, values(70, 5).t(), 0, picks(5, 3))),
    "gather in rows": ("gather_rows", lambda: (torch.gather, values(3, 9), 1, picks(9, 3, 1100))),
    "gather across rows": ("gather_rows", lambda: (torch.gather, values(9, 70), 0, picks(9, 3, 70))),
    "gather short rows": ("gather_elements", lambda: (torch.gather, values(400, 9), 1, picks(9, 400, 3))),
    "add rows": (BY_ROWS, lambda: (torch.index_add, values(2, 3, 70), 1, picks(3, 4), values(2, 4, 70))),
    "add long rows": (BY_ROWS, lambda: (torch.index_add, values(2, 1100), 0, picks(2, 3), values(3, 1100))),
    "add strided": (BY_ROWS, lambda: (torch.index_add, values(3, 70), 0, picks(3, 4), values(70, 4).t())),
    "add a few": (BY_ROWS, lambda: (torch.scatter_add, values(2, 2000), 1, picks(2, 2, 3), values(2, 3))),
    "fill by index": (BY_ROWS, lambda: (torch.index_fill, values(4, 70), 0, torch.tensor([-1, 1, 3]), 7)),
    "one update": (
        "number_targets scatter_rows",
        lambda: (torch.index_add, values(3, 70), 0, picks(3, 1), values(1, 70)),
    ),
    "add short rows": (
        BY_ELEMENTS,
        lambda: (torch.index_add, values(400, 3), 0, picks(400, 90), values(90, 3)),
    ),
    "few targets": (IN_PARTS, lambda: (torch.scatter_add, values(2, 3), 0, picks(2, 99, 3), values(99, 3))),
}


@pytest.mark.parametrize("wide", [False, True], ids=["32-bit", "64-bit"])
@pytest.mark.parametrize("name", PATHS)
def test_path(name, wide, monkeypatch):
    if wide:
        monkeypatch.setattr(layout, "_INT32_REACH", 0)
    expected, build = PATHS[name]
    assert check(*build()) == expected


@pytest.mark.parametrize(
    ("function", "args"),
    [(torch.gather, (1, torch.arange(140).view(2, 70) % 3)), (torch.expand_copy, ((2, 2, 3),))],
)
def test_a_strided_window_as_the_output(function, args):
    source = values(2, 3)
    expected = function(source, *args)
    memory = torch.zeros(*expected.shape, 2)
    kernel = chosen(function, source, *args, out=memory[..., 0]).kernel
    assert all(
        step.options["isCloseVectorization"] for step in launches(function, source, *args, out=memory[..., 0])
    )
    with simulated(), gems.record() as log:
        function(source, *args, out=memory[..., 0])
    assert kernel.startswith("kunlunxin.") and log.calls[0].kernel == kernel
    assert torch.equal(memory[..., 0], expected) and not memory[..., 1].any()


TRUTHS = {
    "words and a leftover": (f"{LONG} {LONG} {SHORT}", torch.bool, (8199,), lambda x: x, (0,)),
    "halves and a leftover": (f"{LONG} {LONG} {SHORT}", torch.float16, (8193,), lambda x: x, (0,)),
    "unaligned": (LONG, torch.int8, (1030,), lambda x: x[1:], (0,)),
    "few long rows": (LONG, torch.bfloat16, (2, 5000), lambda x: x, (1,)),
    "64-bit elements": (LONG, torch.int64, (2, 300), lambda x: x, (1,)),
    "stepped rows": (LONG, torch.float32, (300, 2), lambda x: x, (0,)),
    "many short rows": (f"{SHORT} {SHORT}", torch.uint8, (600, 12), lambda x: x, (1,)),
    "wider short rows": (f"{SHORT} {SHORT}", torch.float32, (70, 100), lambda x: x, (1,)),
    "two reduced axes": (f"{SHORT} {SHORT}", torch.float32, (4, 3, 5), lambda x: x, (0, 2)),
    "a leading axis": (ACROSS, torch.float16, (2, 3, 70), lambda x: x, (1,)),
    "a deep leading axis": (f"{ACROSS} {ACROSS}", torch.bool, (129, 64), lambda x: x, (0,)),
    "permuted results": (f"{SHORT} copy_elements", torch.int32, (3, 4, 5), lambda x: x.transpose(0, 1), (2,)),
}


@pytest.mark.parametrize("function", [torch.any, torch.all])
@pytest.mark.parametrize("name", TRUTHS)
def test_one_element_settles_a_truth(name, function, monkeypatch):
    expected, dtype, shape, view, dims = TRUTHS[name]
    background, odd = (-0.0, -2) if function is torch.any else (-2, -0.0)
    for place in (None, 2, -1):
        x = torch.full(shape, float(background)).to(torch.int8 if dtype == torch.uint8 else dtype).to(dtype)
        if place is not None:
            x.view(-1)[place] = abs(odd) if dtype == torch.uint8 else odd
        assert check(function, view(x), dims) == expected
        # The last round takes 64-bit offsets.
        monkeypatch.setattr(layout, "_INT32_REACH", 0 if place else 2**30)


def test_a_full_reduction_reads_words_in_two_stages():
    first, second = launches(torch.any, torch.empty(2**28, dtype=torch.bool))
    assert (first.args["source"].dtype, first.args["BLOCK"], first.grid) == (torch.int32, 8192, (8192,))
    assert (second.args["BLOCK"], second.grid) == (8192, (1,))


SPECIAL = [NAN, -NAN, INF, -INF, 0.0, -0.0, -2.0, 0.5, 2.0**-24]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reduce", ["amax", "amin", "prod"])
def test_every_pair_of_special_floats(reduce, dtype):
    own, update = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 2).t().contiguous()[:, None]
    for kernel in ("kunlunxin.scatter_rows", "kunlunxin.scatter_elements"):
        check(torch.index_reduce, own, 0, picks(1, 1), update, reduce, config={"kernel": kernel})


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("reduce", ["mean", "prod", "amax", "amin"])
@pytest.mark.parametrize("include_self", [True, False])
def test_every_reduction_by_rows_and_in_parts(reduce, dtype, include_self):
    def call(count, config=None):
        source = (picks(2, count, 3) * 2 - 1).to(dtype)
        args = (values(3, 3, dtype=dtype), 0, picks(2, count), source, reduce)
        return check(torch.index_reduce, *args, include_self=include_self, config=config)

    call(4, {"kernel": "kunlunxin.scatter_rows"})
    assert call(50) == (BY_ELEMENTS if (reduce, dtype) == ("prod", torch.float32) else IN_PARTS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("own", "factors"), [(0.0, [2.0**20] * 2), (3.0, [2.0**20, 2.0**-20])])
def test_a_long_product_overflows_only_where_stock_does(own, factors, dtype):
    own, source = torch.tensor([own], dtype=dtype), torch.tensor(factors * 32, dtype=dtype)
    check(torch.index_reduce, own, 0, picks(1, 64), source, "prod")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("include_self", [True, False])
def test_a_sum_in_parts_keeps_the_sign_of_zero(reduce, dtype, include_self):
    own, source = torch.tensor([-0.0, 0.0], dtype=dtype), torch.full((64,), -0.0, dtype=dtype)
    args = (own, 0, torch.arange(64) % 2, source, reduce)
    expected = torch.scatter_reduce(*args, include_self=include_self)
    assert check(torch.scatter_reduce, *args, include_self=include_self) == IN_PARTS
    with simulated(), gems.record() as log:
        actual = torch.scatter_reduce(*args, include_self=include_self)
    assert log.calls[0].kernel.endswith("kunlunxin.scatter_elements")
    assert torch.equal(actual.signbit(), expected.signbit())


def test_bfloat16_sums_round_to_nearest_even_once():
    own, source = torch.randn(2, 200).bfloat16(), torch.randn(3, 200).bfloat16()
    index = torch.tensor([0, 1, 0])
    expected = own.float().index_add(0, index, source.float(), alpha=2).bfloat16()
    with simulated(), gems.record() as log:
        actual = own.index_add(0, index, source, alpha=2)
    assert log.calls[0].kernel.endswith("scatter_rows")
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(("columns", "walk"), [(2, "elements"), (70, "rows")])
def test_unchecked_a_bad_index_reads_index_zero_and_updates_nothing(columns, walk):
    x, index = values(3, columns), torch.tensor([2, 3, -1, 2**32 + 1])
    source = values(4, columns)
    expected = x[[2, 0, 0, 0]], x.index_add(0, index[:1], source[:1])
    with gems.use("kunlunxin", simulate=True, fallback="error", check_indices=False), gems.record() as log:
        actual = x.index_select(0, index), x.index_add(0, index, source)
    last_kernels = [call.kernel.split("+")[-1] for call in log.calls]
    assert last_kernels == [f"kunlunxin.gather_{walk}", f"kunlunxin.scatter_{walk}"]
    torch.testing.assert_close(actual, expected)


def test_the_work_of_a_scatter_is_not_outputs_times_indices():
    def lanes(size):
        plan = launches(torch.index_reduce, torch.empty(size), 0, picks(1, size), torch.empty(size), "amax")
        return sum(step.grid[0] * step.args["BLOCK"] * step.args.get("halvings", 1) for step in plan)

    assert lanes(2**20) < 5 * lanes(2**18)


def test_blocks_grow_to_the_buffers_of_a_cluster_but_leave_no_cluster_idle():
    def sized(elements):
        (step,) = launches(torch.expand_copy, torch.empty(elements), (elements,))
        assert step.options["buffer_size_limit"] == 2048
        return step.args["BLOCK"] * step.args["out"].dtype.itemsize, step.grid[0]

    assert sized(2**22) == (64 * 2048, 128)
    assert sized(2**17) == (64 * 512, 16)
    assert sized(2**14) == (64 * 64, 16)


def test_a_binary_has_one_set_of_options():
    """The vendor's launch cache ignores the options of all but a binary's first launch."""
    options = {}
    for _, build in PATHS.values():
        for step in launches(*build()):
            constants = tuple(item for item in step.args.items() if item[0].isupper())
            assert options.setdefault((step.kernel, constants), step.options) == step.options


GROWING = {
    "copy rows": lambda n: (torch.flip, torch.empty(n, 70), (0,)),
    "copy elements": lambda n: (torch.flip, torch.empty(1024 * n, 2), (1,)),
    "gather rows": lambda n: (torch.index_select, torch.empty(5, 70), 0, picks(5, n)),
    "long truths": lambda n: (torch.any, torch.empty(n, 300), 1),
    "short truths": lambda n: (torch.any, torch.empty(512 * n, 3), 1),
    "scatter rows": lambda n: (torch.index_add, torch.empty(5, 70), 0, picks(5, n), torch.empty(n, 70)),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_hundred_sizes_need_few_grids(name):
    """FlagTree's 3.6 line passes the grid among the options, and the options are in its compile key."""
    grids = {}
    for size in range(2, 102):
        for step in launches(*GROWING[name](size)):
            grids.setdefault(step.kernel, set()).add(step.grid)
    assert 1 < max(map(len, grids.values())) <= 8


SPARE = {
    "copy_rows": lambda: (torch.flip, values(5, 70), (0,)),
    "copy_elements": lambda: (torch.flip, values(2100, 2), (1,)),
    "gather_rows": lambda: (torch.index_select, values(4, 70), 0, picks(4, 5)),
    "gather_elements": lambda: (torch.gather, values(2100, 3), 1, picks(3, 2100, 2)),
    "truth_long": lambda: (torch.all, values(5, 300), 1),
    "truth_short": lambda: (torch.all, values(5 * 512, 3), 1),
    "truth_across": lambda: (torch.all, values(5, 3, 70), 1),
    "scatter_rows": lambda: (torch.index_add, values(5, 70), 0, torch.arange(5) // 2, values(5, 70)),
    "scatter_elements": lambda: (torch.scatter_add, values(4200), 0, picks(4200, 4200), values(4200)),
    "fold_parts": lambda: (torch.index_add, values(140, 3), 0, picks(140, 14_000), values(14_000, 3)),
}


@pytest.mark.parametrize("kernel", SPARE)
def test_spare_programs_change_nothing(kernel):
    """Each call needs five programs of its kernel."""
    call = SPARE[kernel]()
    check(*call)
    assert [step.grid for step in launches(*call) if step.kernel.__name__ == kernel] == [(8,)]


TUNED = ["roll rows", "roll short rows", "select rows", "gather in rows", "add long rows", "few targets"]


@pytest.mark.parametrize(
    "build",
    [
        *(PATHS[name][1] for name in TUNED),
        lambda: (torch.any, values(9000)),
        lambda: (torch.all, values(2, 70), 0),
    ],
    ids=[*TUNED, "long rows", "a leading axis"],
)
def test_both_ends_of_the_tuning_space_are_sound_and_differ(build):
    call = build()
    candidate = chosen(*call)
    kernel = next(k for k in plugins().named("kunlunxin").kernels("kunlunxin") if k.name == candidate.kernel)
    ((name, choices),) = kernel.space(candidate.problem, P800).items()
    ends = [{name: choices[0]}, {name: choices[-1]}]
    assert kernel.plan(candidate.problem, P800, ends[0]) != kernel.plan(candidate.problem, P800, ends[1])
    for config in ends:
        check(*call, config=config)


@pytest.mark.parametrize("vectors", [3, 64, "8", True])
def test_a_choice_outside_the_space_is_refused(vectors):
    with simulated(), pytest.raises(gems.ConfigError, match=r"vectors must be one of \(1, 2, 4, 8, 16, 32\)"):
        gems.prepare(torch.roll, values(9), 1, config={"vectors": vectors})


def test_the_traceable_square_root_is_exact_on_both_sides_of_each_square():
    roots = [*range(2, 13_000), 2**24 - 1]
    numbers = [root**2 + step for root in roots for step in (-1, 0, root)]
    assert list(map(scatters._isqrt, numbers)) == list(map(math.isqrt, numbers))


def test_a_crowded_scatter_is_split_by_a_plan_that_serves_other_sizes():
    args = values(4, 3), 0, picks(4, 400), values(400, 3)
    assert launches(torch.index_add, *args)[-1].args["parts"] == 10
    with simulated():
        assert not gems.explain(torch.index_add, *args).pins
