"""What all the fused attentions share: checking the operands, and posing the problems."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import torch

from gems_core import expression as ex
from gems_core.expression import philox
from gems_core.expression.body import Body, Primitives
from gems_core.expression.nodes import parameter
from gems_core.plugin import Attention, AttentionBackward, Layout, Operand, View, require, solve, specialize
from gems_core.plugin.lowering import current
from gems_core.plugin.map_builder import declining_missing_primitives
from gems_core.plugin.promotion import FLOATS
from gems_core.problems.attention import Dropout

# Kernels add a query's position to a number of keys in 32 bits.
_LONGEST = 2**29


@dataclass(frozen=True)
class AttentionCall:
    """The arguments that a forward pass and its backward have in common. Making one checks them."""

    query: Operand
    key: Operand
    value: Operand
    bias: Operand | None
    dropout: float
    is_causal: bool
    scale: float | None
    ends_align: bool = False
    """The causal mask is aligned to the lower right, so the last query sees the last key."""
    seed: Operand | None = None
    """Of gems' own dropout."""

    def __post_init__(self) -> None:
        query, key, value = operands = self.query, self.key, self.value
        # A forward pass and its backward may each go to stock, and would then drop different weights.
        require(self.seed or self.dropout == 0, "the kernels cannot repeat stock's dropout")
        require(all(x.rank == 4 for x in operands), "an operand does not have four axes")
        require(query.dtype == key.dtype == value.dtype in FLOATS, "the operands are not floats of one dtype")
        require(query.dtype in current.get().hardware.dtypes, f"the hardware has no {query.dtype}")
        require(all(x.elements for x in operands), "an operand is empty")
        matches = key.shape[:3] == value.shape[:3] and query.shape[::3] == key.shape[::3]
        require(matches and query.shape[1] % key.shape[1] == 0, "the sizes do not match")
        require(all(x.strides[3] == 1 or x.shape[3] == 1 for x in operands), "a head is not dense")
        require(query.shape[2] + key.shape[2] < _LONGEST, "the sequences are too long")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        return (*self.query.shape[:3], self.value.shape[3])

    @property
    def scores(self) -> tuple[int, ...]:
        return (*self.query.shape[:3], self.key.shape[2])

    def forward(self, out: Operand, logsumexp: Operand | None) -> None:
        """`logsumexp` has the result's first three axes, and may have a fourth of size one."""
        operands: dict[str, Operand] = {}
        problem = self._problem(out, logsumexp, operands)
        is_decoding = problem.queries == 1 and problem.group > 1 and not self.is_causal
        # Dropout's counters hold the head and the query, so folding them would drop other weights.
        solve(_heads_as_queries(problem) if is_decoding and not self.seed else problem, **operands)

    def backward(self, grad_out: Operand, out: Operand, logsumexp: Operand, *grads: Operand | None) -> None:
        """`grads` are of the query, the key, the value and, if it is wanted, each score's bias."""
        for x in (grad_out, out):
            require(x.shape == self.shape and x.dtype == self.query.dtype, "the result does not fit the call")
        require(logsumexp, "the forward pass kept no log-sum-exp")
        fits = logsumexp.shape in (self.shape[:3], (*self.shape[:3], 1))
        require(fits and logsumexp.dtype == ex.opmath(out.dtype), "the log-sum-exp does not fit the call")
        operands: dict[str, Operand] = {}
        names = ("grad_out", "grad_query", "grad_key", "grad_value", "grad_bias")
        views = {
            name: x and _view(name, x, operands) for name, x in zip(names, (grad_out, *grads), strict=True)
        }
        solve(AttentionBackward(self._problem(out, logsumexp, operands), **views), **operands)  # type: ignore[arg-type]

    def _problem(self, out: Operand, logsumexp: Operand | None, operands: dict[str, Operand]) -> Attention:
        batch, heads, queries, keys = self.scores
        lookahead = keys if not self.is_causal else keys - queries if self.ends_align else 0
        require(lookahead >= 0, "the mask hides every key from the first queries")
        depth, bias, sums = self.query.shape[3], None, None
        if self.bias:
            bias = _view("bias", self.bias.broadcast_to(self.scores), operands)
        if logsumexp:
            column = logsumexp.viewed((batch, heads, queries, 1), (*logsumexp.strides[:3], 0))
            sums = _view("logsumexp", column, operands)
        return Attention(
            batch=batch,
            heads=heads,
            group=heads // self.key.shape[1],
            queries=queries,
            keys=keys,
            depth=depth,
            value_depth=self.value.shape[3],
            query=_view("query", self.query, operands),
            key=_view("key", self.key, operands),
            value=_view("value", self.value, operands),
            bias=bias,
            out=_view("out", out, operands),
            logsumexp=sums,
            scale=1 / math.sqrt(specialize(depth)) if self.scale is None else self.scale,
            lookahead=lookahead,
            dropout=_dropout(self.seed, self.dropout, operands) if self.seed else None,
        )


def drop_threshold(rate: float) -> int:
    """The int32 below which a share `rate` of all int32 values lie."""
    return math.floor(rate * 2.0**32) - 2**31


def _dropout(seed: Operand, rate: float, operands: dict[str, Operand]) -> Dropout:
    require(0 <= rate < 1, "the rate is not at least 0 and less than 1")
    is_key = (seed.dtype, seed.shape, seed.strides) == (torch.int32, (2,), (1,))
    require(is_key, "the seed is not two adjacent int32 values")
    body = _philox(tuple(current.get().hardware.primitives.items()))
    return Dropout(_view("seed", seed, operands), body, drop_threshold(rate), 1 / (1 - rate))


@functools.cache
def _philox(primitives: Primitives) -> Body:
    words = [parameter(("word", n), torch.int32) for n in range(6)]
    with declining_missing_primitives():
        return Body(words, philox.philox(words[:4], words[4:]), primitives)


def _view(name: str, operand: Operand, operands: dict[str, Operand]) -> View:
    operands[name] = operand
    return View(name, operand.dtype, Layout(operand.strides, operand.alignment))


def _heads_as_queries(problem: Attention) -> Attention:
    """With one query for each head, those that share their keys fill one tile, and read them once."""

    def folded(view: View) -> View:
        batch, head, _, column = view.layout.strides
        return replace(
            view, layout=Layout((batch, head * problem.group, head, column), view.layout.alignment)
        )

    return replace(
        problem,
        heads=problem.heads // problem.group,
        group=1,
        queries=problem.group,
        query=folded(problem.query),
        bias=problem.bias and folded(problem.bias),
        out=folded(problem.out),
        logsumexp=problem.logsumexp and folded(problem.logsumexp),
    )
