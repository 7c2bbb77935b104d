"""Shared memory through inline PTX, and kernels that misuse it."""

import pytest
import triton
import triton.language as tl

from gems_core.errors import SimulationError
from gems_cuda.kernels.shared_memory import fetch, put, reserve, update

CHIP = {"local_memory_bytes": 64, "options": frozenset({"shared_bytes"})}


@triton.jit
def doubled_and_reversed(out, source, place=0, WAITS: tl.constexpr = True, STARTS: tl.constexpr = True):
    block, lane = reserve(32), tl.arange(0, 8)
    value = tl.load(source + lane)
    if STARTS:
        put(block + place + lane * 4, value.to(tl.int32, bitcast=True), lane >= 0, 32)
    tl.debug_barrier()
    update(block + lane * 4, value, lane > 0, "add.f32")
    if WAITS:
        tl.debug_barrier()
    tl.store(out + lane, fetch(block + 28 - lane * 4, 32).to(tl.float32, bitcast=True))


@triton.jit
def clocked(out, source):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, False, 1))


def test_a_sound_kernel_runs(simulate):
    result = simulate(doubled_and_reversed, chip=CHIP, options={"shared_bytes": 32})
    assert result.tolist() == [16, 14, 12, 10, 8, 6, 4, 1]


def test_it_starts_as_garbage(simulate):
    assert simulate(doubled_and_reversed, chip=CHIP, options={"shared_bytes": 32}, STARTS=False).min() > 1e9


@pytest.mark.parametrize(
    ("size", "args", "cause"),
    [
        (32, {"place": 4}, "a store of 4 bytes at byte 32 of a block of 32"),
        (32, {"place": -4}, "a store of 4 bytes at byte -4"),
        (32, {"place": 2}, "a store of 4 bytes at byte 2"),
        (32, {"WAITS": False}, "a load follows an atomic with no barrier"),
        (0, {}, "a block of 32 bytes, and the launch has 0"),
        (128, {}, "128 bytes, and the limit is 64"),
    ],
)
def test_misuse_is_named(simulate, size, args, cause):
    with pytest.raises(SimulationError, match=f"breaks the (shared|assembly) rule: .*{cause}"):
        simulate(doubled_and_reversed, chip=CHIP, options={"shared_bytes": size}, **args)


def test_other_assembly_is_refused(simulate):
    with pytest.raises(SimulationError, match=r"breaks the assembly rule: .*%clock"):
        simulate(clocked)
