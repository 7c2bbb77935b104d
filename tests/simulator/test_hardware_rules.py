"""The limits and quirks that `Hardware` declares, each with a kernel that ignores it."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import gems_core as gems
from gems_core.backends import interpreter
from gems_core.errors import SimulationError


def breaks(rule, detail=""):
    return pytest.raises(SimulationError, match=rf"^acme\.faulty \(\w+\) breaks the {rule} rule: .*{detail}")


@triton.jit
def copy(out, source):
    tl.store(out + tl.arange(0, 8), tl.load(source + tl.arange(0, 8)))


@pytest.mark.parametrize("grid", [(5,), (2, 3), (0,), (), (1, 1, 1, 1), [1], (1.0,)], ids=repr)
def test_a_grid_that_cannot_be_launched(simulate, grid):
    with breaks("grid"):
        simulate(copy, grid=grid, racy=True, chip={"max_programs": 4})


def test_a_grid_at_the_limit(simulate):
    assert simulate(copy, grid=(2, 2), racy=True, chip={"max_programs": 4}).all()


def test_an_unknown_launch_option(simulate):
    chip = {"options": frozenset({"num_warps"})}
    assert simulate(copy, options={"num_warps": 4}, chip=chip).all()
    with breaks("option", "num_wraps"):
        simulate(copy, options={"num_wraps": 4}, chip=chip)


@triton.jit
def summed(out, source, AXIS: tl.constexpr):
    """Sums a tile of 8 by 8 that never touches memory."""
    lane = tl.arange(0, 8)
    tl.store(out + lane, tl.sum(lane[:, None] + lane[None, :], axis=AXIS))


@pytest.mark.parametrize(
    ("rule", "axis", "allowing", "refusing"),
    [
        ("tile", 1, {"max_tile_elements": 64}, {"max_tile_elements": 32}),
        ("tile", 1, {"max_tile_rank": 2}, {"max_tile_rank": 1}),
        ("reduction", 1, {"max_reduce_elements": 8}, {"max_reduce_elements": 4}),
        ("reduction", None, {"max_reduce_elements": 64}, {"max_reduce_elements": 32}),
        ("reduction", 0, {}, {"reduce_last_axis_only": True}),
        ("reduction", None, {}, {"reduce_last_axis_only": True}),
    ],
)
def test_tiles_and_reductions(simulate, rule, axis, allowing, refusing):
    assert simulate(summed, AXIS=axis, chip=allowing).all()
    with breaks(rule):
        simulate(summed, AXIS=axis, chip=refusing)


@pytest.mark.parametrize("axis", [1, -1])
def test_the_last_axis_by_either_name(simulate, axis):
    assert simulate(summed, AXIS=axis, chip={"reduce_last_axis_only": True})[0] == 28


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int64], ids=str)
def test_a_dtype_that_the_chip_lacks(simulate, dtype):
    source = torch.ones(8, dtype=dtype)
    assert simulate(copy, source=source, chip={"dtypes": frozenset({dtype})}).all()
    with breaks("dtype", str(dtype)):
        simulate(copy, source=source, chip={"dtypes": frozenset({torch.float32})})


def test_an_unsigned_integer_goes_with_the_signed_one(simulate):
    assert simulate(copy, view=torch.uint32, chip={"dtypes": frozenset({torch.int32})}).all()


@triton.jit
def atomic(out, source, OPERATION: tl.constexpr):
    pointers, value = out + tl.arange(0, 8), tl.load(source + tl.arange(0, 8))
    if OPERATION == "add":
        tl.atomic_add(pointers, value)
    elif OPERATION == "max":
        tl.atomic_max(pointers, value)
    elif OPERATION == "or":
        tl.atomic_or(pointers, value)
    else:
        tl.atomic_cas(pointers, value * 0, value)


@pytest.mark.parametrize(
    ("operation", "dtype"),
    [("add", torch.float32), ("max", torch.float32), ("or", torch.int32), ("cas", torch.int32)],
)
def test_an_atomic_that_the_chip_lacks(simulate, operation, dtype):
    declared = frozenset({(operation, dtype)})
    assert simulate(atomic, OPERATION=operation, view=dtype, chip={"atomics": declared}).all()
    others = frozenset({(operation, torch.int64), ("min", dtype)})
    with breaks("atomic", f"{operation} on {dtype}"):
        simulate(atomic, OPERATION=operation, view=dtype, chip={"atomics": others})


@triton.jit
def half_loaded(out, source, OTHER: tl.constexpr, ADDRESSES: tl.constexpr = "run"):
    lane = tl.arange(0, 8)
    if ADDRESSES == "run":
        offsets = lane + 4
    elif ADDRESSES == "clamped":
        offsets = tl.minimum(lane * lane // 2, 7)
    else:
        offsets = lane * lane // 2
    tl.store(out + lane, tl.load(source + offsets, mask=lane < 4, other=OTHER))


def test_masked_lanes_of_an_indirect_load_must_be_in_bounds_where_the_chip_reads_them(simulate):
    chip = {"masks_guard_indirect_loads": False}
    assert simulate(half_loaded, OTHER=9, ADDRESSES="indirect").tolist() == [1, 1, 3, 5, 9, 9, 9, 9]
    assert simulate(half_loaded, OTHER=9, ADDRESSES="clamped", chip=chip).all()
    assert simulate(half_loaded, OTHER=9, chip=chip).all()
    with breaks("bounds", "a masked lane"):
        simulate(half_loaded, OTHER=9, ADDRESSES="indirect", chip=chip)


@pytest.mark.parametrize(("other", "chip"), [(None, {}), (0, {"masked_load_fills_other": False})])
def test_masked_lanes_hold_garbage_that_spoils_any_reduction(simulate, other, chip):
    out = simulate(half_loaded, OTHER=other, chip=chip)
    assert out[:4].tolist() == [5, 6, 7, 8]
    garbage = out[4:]
    assert all(kind.any() for kind in (garbage > 1e9, garbage < -1e9, garbage.isnan(), garbage == 0))


@triton.jit
def masked_tile(out, source, first):
    row, column = tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :]
    tl.store(out + row * 8 + column, 1.0, mask=(row < 2) & ((column >= first) & (column < 5)))


def test_a_mask_that_is_not_a_tail(simulate):
    arguments = {"out": torch.zeros(32), "problem": "tile", "chip": {"tail_masks_only": True}}
    assert simulate(masked_tile, first=5, **arguments).sum() == 0
    assert simulate(masked_tile, first=0, **arguments).sum() == 10
    with breaks("mask"):
        simulate(masked_tile, first=1, **arguments)


def test_a_broken_rule_reaches_the_caller_of_an_operator(monkeypatch):
    cramped = replace(interpreter.BACKEND.profiles["atomics"], max_tile_elements=16)
    monkeypatch.setitem(interpreter.BACKEND.profiles, "cramped", cramped)
    x = torch.arange(4)
    with gems.use("interpreter", profile="cramped"), pytest.raises(SimulationError) as raised:
        x.roll(1)
    assert str(raised.value).startswith("portable.copy (copy) breaks the tile rule")
    with gems.use("interpreter"), gems.record() as log:
        assert x.roll(1).tolist() == [3, 0, 1, 2]
    assert [call.kernel for call in log.calls] == ["portable.copy"]
