"""Calls of every operator at any size: the rungs of a ladder, and workloads that a simulator can finish."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from gems_core.bench import calls
from gems_core.bench.calls import BenchCall, rare, unary, uniform, values

ROW = 128
_SIMULATED_ROWS = 12


def _graph(how: str, rows: int) -> BenchCall:
    return calls.graph(how, torch.float32, ROW, "uniform", nodes=rows // 4, edges=rows)


def _assigning(fn: Callable[..., torch.Tensor], rows: int) -> BenchCall:
    x, index, source = values(2 * rows, ROW), torch.randperm(2 * rows)[:rows], values(rows, ROW)
    return BenchCall(fn, (x, index, source), calls.size(index, source, source), x.clone())


# Each takes a number of rows, and moves `ROW` times as many elements.
LADDERS: dict[str, Callable[[int], BenchCall]] = {
    "expand_copy": lambda n: calls.expand_copy(values(n // 4, 1, ROW), n // 4, 4, ROW),
    "roll": lambda n: unary(lambda x: x.roll(3, 1), values(n, ROW)),
    "flip": lambda n: unary(lambda x: x.flip(1), values(n, ROW)),
    "repeat": lambda n: unary(lambda x: x.repeat(4, 1), values(n // 4, ROW)),
    "masked_fill": lambda n: calls.masked_fill(values(n, ROW), rare(n, ROW, rate=0.5)),
    "gather": lambda n: calls.gather(values(n, ROW), 1, uniform(ROW, n, ROW)),
    "index_select": lambda n: calls.index_select(values(n, ROW), 0, uniform(n, n)),
    "index": lambda n: calls.rows(values(n, ROW), uniform(n, n)),
    "any": lambda n: unary(lambda x: x.any(-1), rare(n, ROW, rate=0.005)),
    "all": lambda n: unary(lambda x: x.all(-1), ~rare(n, ROW, rate=0.005)),
    "index_reduce": partial(_graph, "amax"),
    "index_add": partial(_graph, "add"),
    "index_copy": partial(_assigning, lambda x, i, s: x.index_copy_(0, i, s)),
    "index_fill": partial(_assigning, lambda x, i, s: x.index_fill_(0, i, 2.0)),
    "scatter": lambda n: calls.unsort(values(n, ROW)),
    "scatter_add": partial(_graph, "scatter_add"),
    "scatter_reduce": partial(_graph, "scatter_amax"),
    "index_put": partial(_assigning, lambda x, i, s: x.index_put_((i,), s)),
}

SMALL: dict[str, Callable[[], BenchCall]] = {
    **{f"{name}/small": partial(make, _SIMULATED_ROWS) for name, make in LADDERS.items()},
    "expand_copy/transposed_f16": lambda: calls.expand_copy(
        values(70, 37, dtype=torch.float16).t(), 2, 37, 70
    ),
    "gather/middle_dim_f16": lambda: calls.gather(
        values(2, 9, 40, dtype=torch.float16), 1, uniform(9, 2, 11, 40)
    ),
    "any/columns_f32": lambda: unary(lambda x: x.any(0), rare(45, 67, dtype=torch.float32, rate=0.01)),
    "index_reduce/mean_bf16": lambda: calls.graph("mean", torch.bfloat16, 5, nodes=7, edges=50),
    "scatter_add/last_dim_f16": lambda: calls.scatter_add(
        values(20, 9, dtype=torch.float16),
        1,
        uniform(9, 21).expand(20, 21),
        values(20, 21, dtype=torch.float16),
    ),
}
