"""The kernels that only a problem large enough to fill the chip reaches, over many layouts.

Each case runs simulated on a chip of one multiprocessor and, scaled up, on a GPU. Values are
small integers, so that every order of summation gives the same result.
"""

import contextlib
import math
import zlib

import pytest
import torch

import gems_core as gems
from gems_core.dispatch import router
from gems_core.plugin import Hardware

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
i8, i16, i32, i64 = torch.int8, torch.int16, torch.int32, torch.int64
CASES = {}


class Inputs:
    """Seeded tensors on one device. `many(n)` is a size that grows with the chip."""

    def __init__(self, device, scale, seed):
        self.device, self.scale = device, scale
        self.generator = torch.Generator().manual_seed(seed)

    def many(self, size):
        return size * self.scale

    def placed(self, tensor, offset):
        buffer = torch.zeros(tensor.numel() + offset, dtype=tensor.dtype, device=self.device)
        return buffer[offset:].view(tensor.shape).copy_(tensor)

    def index(self, high, *shape, low=0, dtype=i64, offset=0):
        return self.placed(torch.randint(low, high, shape, generator=self.generator).to(dtype), offset)

    def values(self, dtype, *shape, offset=0):
        return self.index(2 if dtype == torch.bool else 100, *shape, dtype=dtype, offset=offset)

    def rare(self, dtype, rate, *shape, offset=0):
        hits = torch.rand(shape, generator=self.generator) < rate
        return self.placed((hits * -2.0).to(dtype) if dtype.is_signed else hits.to(dtype), offset)

    def skewed(self, high, count):
        return self.placed((torch.rand(count, generator=self.generator) ** 6 * high).long(), 0)


def case(name, kernel, function, make, deterministic=False, **config):
    assert name not in CASES
    CASES[name] = (kernel, function, make, deterministic, config)


def add_copies(dtype, offset):
    def copy(name, function, *shape, view=lambda x: x, kernel="cuda.copy"):
        def make(t):
            return (view(t.values(dtype, t.many(shape[0]), *shape[1:], offset=offset)),)

        case(f"{name}-{dtype}-{offset}", kernel, function, make)

    copy("roll_rows", lambda x: x.roll((3, -2), (1, 2)), 5, 7, 9, 32)
    copy("roll_within_rows", lambda x: x.roll((1, 5), (0, 1)), 35, 256)
    copy("roll_odd", lambda x: x.roll((2, 4), (1, 2)), 3, 37, 86)
    copy("roll_ragged", lambda x: x.roll((2, 21), (1, 2)), 3, 37, 87)
    copy("roll_flat_strided", lambda x: x.roll(48), 70, 160, view=lambda x: x[:, :128])
    copy("flip_last", lambda x: x.flip(0, 2), 6, 25, 64)
    copy("flip_last_odd", lambda x: x.flip(1), 70, 124)
    copy("flip_pixels", lambda x: x.flip(1), 9, 311, 3)
    copy("roll_short_stretches", lambda x: x.roll((1, 3), (0, 1)), 1201, 7)
    copy("expand_last", lambda x: torch.expand_copy(x, (-1, 96)), 90, 1)
    copy("repeat", lambda x: x.repeat(2, 3), 30, 48)
    for sizes in ((48, 80), (35, 150), (80, 144), (21, 230), (230, 21)):
        swap = {"view": lambda x: x.transpose(1, 2), "kernel": "cuda.transpose"}
        copy(f"transpose{sizes}", lambda x: torch.expand_copy(x, (2, -1, -1, -1)), 2, *sizes, **swap)
    channels = {"view": lambda x: x.permute(0, 4, 1, 2, 3)[:, :, 0], "kernel": "cuda.transpose"}
    copy("channels_last", lambda x: torch.expand_copy(x, (-1,) * 4), 5, 2, 8, 7, 32, **channels)
    for mask_shape in ((1, 10, 64), (4, 10, 1)):
        case(
            f"masked_fill{mask_shape}-{dtype}-{offset}",
            "cuda.copy",
            lambda x, mask: x.masked_fill(mask, -3),
            lambda t, s=mask_shape: (
                t.values(dtype, t.many(4), 4, 10, 64),
                t.values(torch.bool, *s, offset=offset),
            ),
        )


def add_gathers(dtype, offset):
    def gather(name, kernel, dim, source, index, stored=None):
        def make(t):
            shapes = [(t.many(shape[0]), *shape[1:]) for shape in (source, index)]
            picks = t.index(
                shapes[0][dim], *(stored or shapes[1]), dtype=i32 if offset else i64, offset=offset
            )
            return t.values(dtype, *shapes[0], offset=offset), dim, picks.expand(shapes[1])

        case(f"gather_{name}-{dtype}-{offset}", kernel, torch.gather, make)

    gather("along", "cuda.gather_staged", 1, (40, 208), (39, 240))
    gather("along_odd", "cuda.gather_staged", 1, (3, 1001), (3, 5003))
    gather("along_shared", "cuda.gather_staged", 2, (11, 30, 64), (11, 29, 48), stored=(1, 29, 48))
    gather("across", "cuda.gather_staged", 1, (3, 50, 160), (2, 70, 144))
    gather("across_odd", "cuda.gather_staged", 1, (2, 33, 77), (2, 60, 75))
    if dtype.itemsize < 8:
        gather("long_lines", "cuda.gather_lines", 1, (1, 70_003 // dtype.itemsize), (1, 36_001))
    gather("narrow_rows", "cuda.gather", 1, (6, 9, 3), (6, 501, 3), stored=(1, 501, 1))
    gather("sparse", "cuda.gather", 1, (130, 400), (130, 64))
    gather("rows", "cuda.gather", 1, (6, 9, 48), (6, 31, 48), stored=(1, 31, 1))
    gather("odd_rows", "cuda.gather", 1, (6, 9, 51), (6, 31, 51), stored=(1, 31, 1))
    gather(
        "long_rows",
        "cuda.gather",
        1,
        (1, 2, 2**16 // dtype.itemsize),
        (1, 3, 2**16 // dtype.itemsize),
        stored=(1, 3, 1),
    )


def add_truths(dtype, offset):
    shapes = {
        "whole": ((3, 12000), None),
        "rows": ((9, 1000), 1),
        "short_rows": ((1100, 8), 1),
        "narrow_rows": ((1700, 5), 1),
        "triples": ((3500, 3), 1),
        "sevens": ((3100, 7), 1),
        "seventeens": ((2100, 17), 1),
        "odd_matrix_columns": ((277, 99), 0),
        "wide_odd_columns": ((259, 523), 0),
        "three_columns": ((2777, 3), 0),
        "few_odd_columns": ((531, 17), 0),
        "few_columns": ((1100, 8), 0),
        "twelves": ((700, 12), 1),
        "shallow": ((2, 3, 1408), 1),
        "shallow_pairs": ((33, 2, 132), 1),
        "middling": ((22, 17, 24), 1),
        "odd_rows": ((90, 101), 1),
        "few_long_rows": ((1, 3, 9001), (0, 2)),
        "columns": ((40, 2080), 0),
        "tall_columns": ((150, 64), 0),
        "odd_columns": ((3, 30, 99), 1),
        "split": ((7, 5, 256), (0, 2)),
    }
    for name, (shape, dim) in shapes.items():
        for every in (False, True):

            def make(t, shape=shape, dim=dim, every=every):
                shape = (t.many(shape[0]), *shape[1:])
                length = math.prod(shape) // torch.empty(shape, device="meta").sum(dim).numel()
                x = t.rare(dtype, 0.7 / length, *shape, offset=offset)
                x = t.placed((x == 0).to(dtype), offset) if every else x
                if dtype.is_floating_point:
                    x.masked_fill_((x == 0) & t.values(torch.bool, *shape), -0.0)
                return x, dim

            case(
                f"truth_{name}-{every}-{dtype}-{offset}",
                "cuda.truth",
                torch.all if every else torch.any,
                make,
            )


def add_rows(kernel, dtype, how, own, width, order, deterministic=False, **config):
    def make(t):
        count, extent = t.many(9000 // width), t.many(40)
        index = t.skewed(extent, count) * (order != "one")
        index = index.sort().values if order == "sorted" else index
        source = t.index(3, count, width, low=-2, dtype=dtype)
        if how == "prod":
            source = source.sign() + (source == 0)
        if dtype.is_floating_point and how != "sum":
            source[count // 2, -1] = -math.nan
        return t.index(9, extent, width, low=-9, dtype=dtype), index[:, None].expand(count, width), source

    def function(x, index, source):
        if how == "assign":
            return x.scatter_(0, index, source)
        return x.scatter_reduce_(0, index, source, how, include_self=own)

    name = f"{kernel}-{how}-{dtype}-{own}-{width}-{order}-{deterministic}{config or ''}"
    case(name, kernel, function, make, deterministic, threads=2**20 if order == "one" else 64, **config)


def add_short_axis(kernel, dtype, how, own, shape, extent, swapped=False, **config):
    """Along the middle one of three axes, with one index for all. Some updates are an extreme's identity."""

    def make(t):
        before, count, after = t.many(shape[0]), *shape[1:]
        source = t.index(
            3, *((after, count, before) if swapped else (before, count, after)), low=-2, dtype=dtype
        )
        if how in ("amax", "amin"):
            limits = (-math.inf, math.inf) if dtype.is_floating_point else (-(2**31), 2**31 - 1)
            source.masked_fill_(source < 1, limits[how == "amin"])
        source = source.transpose(0, 2) if swapped else source
        index = t.index(extent, 1, count, 1).expand(before, count, after)
        return t.index(9, before, extent, after, low=-9, dtype=dtype), index, source

    def function(x, index, source):
        return x.scatter_reduce_(1, index, source, how, include_self=own)

    case(
        f"{kernel}-short-{how}-{dtype}-{own}-{shape}-{swapped}{config or ''}",
        kernel,
        function,
        make,
        **config,
    )


def add_products(dtype, count, extent, swapped, special):
    def make(t):
        groups = t.many(3)
        source = t.index(3, 70, *((count, groups) if swapped else (groups, count)), low=-2, dtype=dtype)
        source = source.transpose(1, 2) if swapped else source
        source[5, 1, 7] = special
        index = t.index(extent, groups, count)
        index[0] = index[0].sort().values
        return t.index(9, 70, groups, extent, dtype=dtype), 2, index.expand(70, -1, -1), source

    case(
        f"product-{dtype}-{count}-{swapped}-{special}",
        "cuda.scatter_product",
        torch.Tensor.scatter_add_,
        make,
    )


def add_lines(dtype, how, own, extent, count, shared_index=False):
    def make(t):
        lines = t.many(2)
        if how == "assign":
            index = t.placed(torch.rand(lines, extent, generator=t.generator).argsort(1)[:, :count], 1)
        else:
            index = t.index(extent, 1 if shared_index else lines, count, dtype=i32 if own else i64)
            index[:, count // 2 :] //= 64
        source = t.index(3, lines, count, low=-2, dtype=dtype, offset=1)
        if dtype.is_floating_point:
            source[1, 5], source[0, 7] = -math.nan, -math.inf
        return t.index(9, lines, extent, low=-9, dtype=dtype), index.expand(lines, count), source

    def function(x, index, source):
        if how == "assign":
            return x.scatter_(1, index, source)
        return x.scatter_reduce_(1, index, source, how, include_self=own)

    case(f"cuda.scatter_lines-{how}-{dtype}-{own}-{extent}-{count}", "cuda.scatter_lines", function, make)


for dtype, offset in ((i8, 0), (i8, 4), (f16, 0), (bf16, 1), (f32, 0), (f32, 2), (f64, 0)):
    add_copies(dtype, offset)
for dtype, offset in ((i8, 0), (f16, 0), (bf16, 1), (f32, 0), (f64, 0)):
    add_gathers(dtype, offset)
for dtype, offset in ((torch.bool, 0), (i8, 1), (f16, 0), (f32, 0), (f64, 0)):
    add_truths(dtype, offset)
for number, how in enumerate(("sum", "mean", "amax", "amin", "prod")):
    for dtype, width, order in (
        (f32, 64, "skewed"),
        (bf16, 40, "sorted"),
        (f16, 13, "one"),
        (i32, 264, "skewed"),
    ):
        own = (number + width // 8) % 2 == 0
        add_rows("cuda.scatter_segments", dtype, how, own, width, order)
        if how != "prod":
            add_rows("cuda.scatter_atomic", dtype, how, not own, width, order)
add_rows("cuda.scatter_atomic", f32, "mean", False, 3, "skewed")
add_rows("cuda.scatter_atomic", bf16, "mean", True, 2, "skewed")
add_rows("cuda.scatter_atomic", f32, "sum", True, 1, "skewed")
add_rows("cuda.scatter_atomic", f32, "mean", True, 1, "skewed")
add_rows("cuda.scatter_segments", f64, "sum", True, 16, "skewed", deterministic=True)
add_rows("cuda.scatter_segments", i16, "assign", True, 48, "skewed", deterministic=True)
add_rows("cuda.scatter_segments", f32, "mean", False, 3, "skewed", passes=3)
add_rows("cuda.scatter_segments", f32, "sum", True, 4, "sorted", passes=2)
for kernel in ("cuda.scatter_slabs", "cuda.scatter_atomic", "cuda.scatter_segments"):
    add_short_axis(kernel, bf16, "mean", True, (400, 24, 1), 48)
    add_short_axis(kernel, f32, "amax", False, (40, 61, 5), 37)
    add_short_axis(kernel, i32, "amin", False, (2, 17, 301), 9)
    add_short_axis(kernel, f32, "sum", True, (3, 50, 64), 20, swapped=True)
add_short_axis("cuda.scatter_segments", f16, "mean", False, (2, 43, 128), 2, threads=512)
for dtype, extent, count in ((f32, 1531, 5003), (bf16, 300, 700), (i16, 9001, 3000), (i32, 70_011, 8000)):
    for how in ("sum", "amax", "amin"):
        add_lines(dtype, how, how == "sum" or not dtype.is_floating_point, extent, count, how == "amin")
    add_lines(dtype, "assign", True, extent, extent - 7)
add_lines(f16, "amax", True, 4096, 2048)
add_lines(i8, "sum", True, 100, 3000)
add_lines(i8, "assign", True, 128_256, 128_256)
case(
    "a_product_starts_from_the_outputs_own_value",
    "cuda.scatter_segments",
    lambda x, index, source: x.index_reduce_(0, index, source, "prod"),
    lambda t: (
        t.values(f32, t.many(200), 33) * 0,
        t.placed(torch.arange(t.many(400)) // 2, 0),
        t.values(f32, t.many(400), 33) * 1e30,
    ),
)
case(
    "gather_in_slices_of_columns",
    "cuda.gather",
    torch.gather,
    lambda t: (t.values(f32, t.many(2000), 200), 0, t.index(t.many(2000), t.many(50), 200)),
)
for dtype, how in ((f32, "sum"), (f16, "mean"), (i32, "amax")):
    case(
        f"scatter_in_slices_of_columns-{how}",
        "cuda.scatter_atomic",
        lambda x, index, source, how=how: x.scatter_reduce_(0, index, source, how, include_self=how == "sum"),
        lambda t, dtype=dtype: (
            t.values(dtype, t.many(1400), 51),
            t.index(t.many(1400), t.many(170), 51),
            t.values(dtype, t.many(170), 51),
        ),
    )
add_products(bf16, 136, 200, swapped=False, special=1.0)
add_products(f16, 75, 141, swapped=True, special=1.0)
add_products(bf16, 64, 64, swapped=False, special=math.inf)


@contextlib.contextmanager
def determinism(enabled):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def on_cpu_exactly(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.to("cpu", f64 if value.is_floating_point() else value.dtype, copy=True)


def check(name, device, scale, **settings):
    kernel, function, make, deterministic, config = CASES[name]
    args = make(Inputs(device, scale, zlib.crc32(name.encode())))
    expected = function(*map(on_cpu_exactly, args))
    with determinism(deterministic), gems.use("cuda", ops="indexing", **settings), gems.record() as log:
        # These are asked for by name, as the sizes that suit them would take minutes to simulate.
        config = {**config, "kernel": kernel} if "scatter" in kernel or "staged" in kernel else config
        actual = gems.prepare(function, *args, config=config)(*args)
    assert [call.kernel for call in log.calls] == [kernel]
    rounding = {bf16: 2**-7, f16: 2**-10, f32: 2**-22}.get(actual.dtype, 0) if "mean" in name else 0
    torch.testing.assert_close(actual.cpu(), expected.to(actual.dtype), rtol=rounding, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_simulated(name):
    check(name, "cpu", 1, simulate=True, profile="one-sm")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    check(name, "cuda", torch.cuda.get_device_properties(0).multi_processor_count + 1)


INDEXED = [name for name in CASES if name.startswith(("gather", "product", "cuda.scatter"))]


def check_bad_indices(name, device, scale, monkeypatch, **settings):
    """With the asserts off the kernel runs to its end, and the simulator or memcheck sees every access."""
    monkeypatch.setattr(Hardware, "assert_options", lambda self: {})
    monkeypatch.setattr(router, "first_fault", lambda *args: None)
    kernel, function, make, deterministic, config = CASES[name]
    args = make(Inputs(device, scale, 0))
    index = next(arg for arg in args[1:] if isinstance(arg, torch.Tensor))
    stored = index.as_strided((index.untyped_storage().nbytes() // index.element_size(),), (1,), 0)
    stored[1::5], stored[2::7] = 2**30, -(2**30)
    with determinism(deterministic), gems.use("cuda", ops="indexing", **settings), gems.record() as log:
        gems.prepare(function, *args, config={**config, "kernel": kernel})(*args).cpu()
    assert [call.kernel for call in log.calls] == [kernel]


@pytest.mark.parametrize("name", INDEXED[::4])
def test_a_bad_index_is_not_followed(name, monkeypatch):
    check_bad_indices(name, "cpu", 1, monkeypatch, simulate=True, profile="one-sm")


@pytest.mark.gpu
@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_is_not_followed_on_the_gpu(name, monkeypatch):
    check_bad_indices(
        name, "cuda", torch.cuda.get_device_properties(0).multi_processor_count + 1, monkeypatch
    )
