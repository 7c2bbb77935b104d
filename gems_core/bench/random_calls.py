"""The `random` set: calls of seeded shapes, layouts and dtypes, to find what the other sets miss."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from random import Random

import torch

from gems_core.backends.discovery import plugins
from gems_core.bench.calls import BenchCall
from gems_core.bench.drawn import bench_call, typical_call
from gems_core.checking.reference import lowering_of
from gems_core.planning.calls import Call
from gems_core.plugin import Draw, Operator
from gems_core.plugin.operators import INDEXING

CALLS_PER_OPERATOR = 12
# A family's operators share their loops, so the more there are, the fewer calls each needs. The work of a
# product or of attention does not follow its element count, and those have the set `matmul`.
_FEWER_CALLS = {"pointwise": 1, "layout": 6, "creation": 1, "random": 2, "reduction": 4, "normalization": 4}
_FEWER_CALLS |= {"order": 4, "selection": 4, "foreach": 0, "matmul": 0, "attention": 0}
ELEMENTS = (2**23, 2**26)
_SIZES = (2, 3, 5, 8, 12, 17, 24, 33, 48, 64, 96, 100, 128, 197, 256, 384, 768, 1000, 1024, 1531, 4096, 32000)
_FLOATS = (torch.float32, torch.float32, torch.bfloat16, torch.float16)
_DTYPES = (*_FLOATS, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
# Stock's 16-bit updates retry under contention, and would take seconds past 64 for one target.
_FAN_INS = (1, 1, 2, 8, 64)

Make = Callable[[], BenchCall]


class RandomCalls(Mapping[str, Make]):
    """It is filled on use, so that importing it loads no plugin."""

    def __getitem__(self, name: str) -> Make:
        return _workloads(plugins().drawn().get(name.partition("/")[0], ()))[name]

    def __iter__(self) -> Iterator[str]:
        return (name for declarations in plugins().drawn().values() for name in _workloads(declarations))

    def __len__(self) -> int:
        return sum(map(_count, plugins().drawn().values()))


def _count(declarations: tuple[Operator, ...]) -> int:
    return _FEWER_CALLS.get(declarations[0].family, CALLS_PER_OPERATOR) if declarations else 0


@functools.cache
def _workloads(declarations: tuple[Operator, ...]) -> dict[str, Make]:
    return dict(workload(declarations, n, ELEMENTS) for n in range(_count(declarations)))


def workload(declarations: tuple[Operator, ...], number: int, elements: tuple[int, int]) -> tuple[str, Make]:
    """A name and a builder. The seed is the operator's name, so a new operator changes no other's."""
    seed = f"{declarations[0].name}/random{number}"
    random = Random(seed)
    operator, shape = random.choice(declarations), _shape(random, elements)
    only_moves = not operator.tolerance and set(operator.reductions) <= {"assign"}
    dtype, fan_in = random.choice(_DTYPES if only_moves else _FLOATS), random.choice(_FAN_INS)
    # With no axis given, an operator may take several.
    axis = random.randrange(len(shape)) if random.random() < 0.7 else None

    def call(dtype: torch.dtype, shape: tuple[int, ...]) -> Call:
        return typical_call(
            operator, Draw(Random(f"{seed}/form"), None, dtype, shape, axis=axis, fan_in=fan_in)
        )

    def is_taken(dtype: torch.dtype) -> bool:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            return lowering_of(call(dtype, (8,) * len(shape))) is not None

    if operator.family != INDEXING:
        dtype = next(filter(is_taken, (dtype, torch.float32, torch.int32)), dtype)

    def make() -> BenchCall:
        return bench_call(call(dtype, shape))

    along = "" if axis is None else f"_dim{axis}"
    return f"{seed}_{'x'.join(map(str, shape))}{along}_{str(dtype).removeprefix('torch.')}", make


def _shape(random: Random, between: tuple[int, int]) -> tuple[int, ...]:
    """Sizes from `_SIZES`, and one more that makes up the elements."""
    elements = int(2 ** random.uniform(*map(math.log2, between)))
    sizes = random.choices(_SIZES, k=random.choice([0, 1, 1, 1, 2, 2, 3]))
    while math.prod(sizes) * 16 > elements:
        sizes.pop()
    rest = elements // math.prod(sizes)
    sizes.insert(random.choice([0, 0, random.randint(0, len(sizes))]), rest - rest % random.choice([1, 16]))
    return tuple(sizes)
