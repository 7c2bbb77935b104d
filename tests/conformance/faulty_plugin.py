"""A backend with one planted fault in each profile. Most spoil a portable plan."""

import os
import time
from dataclasses import replace

import triton
import triton.language as tl

from gems_core.backends.interpreter import BACKEND
from gems_core.plugin import Copy, Decline, Gather, Kernel, Launch, Plan, Pointer, Scatter, Truth, hookimpl
from gems_core.plugin import word_dtype as word
from gems_core.portable import moves, scatters

GEMS_API = ">=1,<2"


@triton.jit
def positive_maximum(out, source, length, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    values = tl.load(source + tl.program_id(0) * length + column, mask=column < length, other=0)
    tl.store(out + tl.program_id(0), (tl.max(values.to(tl.int64), axis=0) > 0).to(tl.int8))


@triton.jit
def greater_wins(out, source, index, count):
    for update in range(count):
        target = out + tl.load(index + update)
        own, value = tl.load(target), tl.load(source + update)
        tl.store(target, tl.where(value > own, value, own))


def max_as_any(problem, hardware):
    if problem.every or problem.reduced_strides != (1,) or problem.kept_strides != (problem.length,):
        return Decline("only dense rows")
    args = {
        "out": Pointer("out", word(1)),
        "source": Pointer("source", word(problem.width)),
        "length": problem.length,
        "BLOCK": triton.next_power_of_2(problem.length),
    }
    return Plan([Launch(positive_maximum, (problem.rows,), args)])


def dropped_nan(problem, hardware):
    if problem.reduce != "amax" or not problem.include_self or problem.elements != problem.count:
        return Decline("only the maximum of vectors")
    args = {
        "out": Pointer("out", problem.dtype),
        "source": Pointer("source", problem.dtype),
        "index": Pointer("index", problem.index_dtype),
        "count": problem.count,
    }
    return Plan([Launch(greater_wins, (1,), args)])


def with_arguments(plan, **changes):
    (launch,) = plan.steps
    return Plan([replace(launch, args={**launch.args, **changes})])


def narrow_offsets(problem, hardware):
    return with_arguments(moves.plan_gather(problem, hardware, {}), WIDE=False)


def ignored_strides(problem, hardware):
    return moves.plan_copy(
        replace(problem, source=replace(problem.source, strides=problem.out.strides)), hardware, {}
    )


def lost_update(problem, hardware):
    return scatters.plan_plain(replace(problem, unique=True), hardware, {})


def unwritten_tail(problem, hardware):
    plan = moves.plan_gather(problem, hardware, {})
    total, block = (plan.steps[0].args[name] for name in ("total", "BLOCK"))
    return with_arguments(plan, total=total - total % block if total > block else total)


def crash(problem, hardware):
    if problem.every:
        os.abort()
    return Decline("only all")


def hang(problem, hardware):
    time.sleep(3600)


FAULTS = {
    max_as_any: Truth,
    narrow_offsets: Gather,
    ignored_strides: Copy,
    lost_update: Scatter,
    dropped_nan: Scatter,
    unwritten_tail: Gather,
    crash: Truth,
    hang: Truth,
}


@hookimpl
def gems_backend():
    sound = BACKEND.profiles["atomics"]
    profiles = {fault.__name__: replace(sound, name=fault.__name__) for fault in FAULTS}
    profiles["no_words"] = replace(sound, name="no_words", dtypes=frozenset({word(1)}))
    return replace(
        BACKEND,
        name="faulty",
        profiles={"sound": sound, **profiles},
        expected_failures={"gather/far/out": "offsets have 32 bits"},
    )


@hookimpl
def gems_kernels(backend):
    def kernel(fault):
        def plan(problem, hardware, config):
            return fault(problem, hardware) if hardware.name == fault.__name__ else Decline("another profile")

        return Kernel(f"faulty.{fault.__name__}", FAULTS[fault], plan)

    return [kernel(fault) for fault in FAULTS] if backend == "faulty" else []
