"""Dividing a graph into runs of fusible operators. Every other operator keeps its place in the order."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from gems_core.fusion.nodes import (
    have_one_shape,
    is_cheaper_to_repeat,
    is_item,
    is_size_arithmetic,
    is_small_cast,
    is_view,
    must_be_stored,
)

MOST_STEPS = 96
# In nodes. Moving a run further to share a read would keep its tensors alive for long.
_FURTHEST_MOVE = 48
# In one call, which keeps all their tensors alive at once.
_MOST_CASTS = 16


@dataclass(eq=False)
class Run:
    """Nodes that become one call. A node that is not fusible is a run by itself, and `is_fixed`."""

    nodes: list[Node]
    is_fixed: bool
    needs: set[Run] = field(default_factory=set)
    apart_from: set[Run] = field(default_factory=set)


class Runs:
    def __init__(self, graph: Graph, is_fusible: Callable[[Node], bool]) -> None:
        self._position = {node: n for n, node in enumerate(graph.nodes)}
        self.free: set[Node] = set()
        """Views, items and sizes. They belong to no run, and are repeated wherever they are needed."""
        self._run_of: dict[Node, Run] = {}
        self._sources: dict[Node, list[Node]] = {}
        last_fixed: list[Run] = []
        for node in graph.nodes:
            sources = [source for each in node.all_input_nodes for source in self._sources[each]]
            fusible = is_fusible(node)
            if (fusible and is_view(node)) or is_size_arithmetic(node) or self._is_free_item(node):
                self.free.add(node)
                self._sources[node] = list(dict.fromkeys(sources))
                continue
            self._sources[node] = [node]
            run = self._run_of[node] = Run([node], not fusible, {self._run_of[each] for each in sources})
            if run.is_fixed:
                run.needs.update(last_fixed)
                last_fixed = [run]
        self._merge_all()

    def _is_free_item(self, node: Node) -> bool:
        whole: Any = node.args[0] if is_item(node) else None
        return whole in self.free or (whole in self._run_of and not self._run_of[whole].is_fixed)

    def producer(self, node: Node) -> Node:
        """The node that computes a tensor, behind any views and items."""
        while node in self.free:
            node = node.all_input_nodes[0]
        return node

    def _fusible_operands(self, node: Node) -> Iterable[tuple[Node, Node]]:
        pairs = ((each, self.producer(each)) for each in node.all_input_nodes)
        return [(each, producer) for each, producer in pairs if not self._run_of[producer].is_fixed]

    def _merge_all(self) -> None:
        fusible = [node for node, run in self._run_of.items() if not run.is_fixed]
        edges = [(node, *pair) for node in fusible for pair in self._fusible_operands(node)]
        for node, operand, producer in edges:
            if must_be_stored(operand, node):
                self._run_of[node].apart_from.add(self._run_of[producer])
                self._run_of[producer].apart_from.add(self._run_of[node])
        self._users: dict[Run, set[Run]] = defaultdict(set)
        for run in self._run_of.values():
            for needed in run.needs:
                self._users[needed].add(run)
        for node, _, producer in edges:
            self._try_to_merge(self._run_of[producer], self._run_of[node])
        # Runs that read the same elements need read them only once, as a gated activation's two gradients do.
        readers: dict[Node, Node] = {}
        for node in fusible:
            for operand in filter(lambda each: have_one_shape(each, node), node.all_input_nodes):
                first, second = self._run_of[readers.setdefault(operand, node)], self._run_of[node]
                if abs(self._last(second) - self._last(first)) <= _FURTHEST_MOVE:
                    self._try_to_merge(first, second)

    def merge_casts(self) -> None:
        """Autocast's copies of a block's weights cost the host less as one call, as do their gradients."""
        lone = (node for node, run in self._run_of.items() if not run.is_fixed and len(run.nodes) == 1)
        casts = list(filter(is_small_cast, lone))
        of_inputs = [node for node in casts if node.all_input_nodes[0].op == "placeholder"]
        of_results = [node for node in casts if node not in of_inputs and self._is_only_returned(node)]
        for group in (of_inputs, of_results):
            for index, node in enumerate(group):
                self._try_to_merge(self._run_of[group[index - index % _MOST_CASTS]], self._run_of[node])

    def _is_only_returned(self, node: Node) -> bool:
        return all(x.op == "output" or (x in self.free and self._is_only_returned(x)) for x in node.users)

    def _try_to_merge(self, first: Run, second: Run) -> None:
        fits = first is not second and len(first.nodes) + len(second.nodes) <= MOST_STEPS
        may_merge = fits and second not in first.apart_from
        if may_merge and not (self._has_detour(first, second) or self._has_detour(second, first)):
            self._merge(first, second)

    def _has_detour(self, first: Run, second: Run) -> bool:
        """Whether `second` also needs `first` through a third run, which would make merging them a cycle."""
        after = _reach(self._users[first] - {second}, self._users.__getitem__)
        before = _reach(second.needs - {first}, lambda run: run.needs)
        # The fixed runs are one chain, so it is enough to compare their places.
        fixed_after, fixed_before = ([self._last(x) for x in side if x.is_fixed] for side in (after, before))
        is_crossed = fixed_after and fixed_before and min(fixed_after) <= max(fixed_before)
        return second in after or bool(is_crossed)

    def _merge(self, kept: Run, gone: Run) -> None:
        kept.nodes += gone.nodes
        self._run_of.update(dict.fromkeys(gone.nodes, kept))
        for ties, their_ties in (
            (lambda run: run.needs, self._users.__getitem__),
            (self._users.__getitem__, lambda run: run.needs),
            (lambda run: run.apart_from, lambda run: run.apart_from),
        ):
            for other in ties(gone) - {kept}:
                their_ties(other).remove(gone)
                their_ties(other).add(kept)
                ties(kept).add(other)
            ties(kept).discard(gone)

    def _last(self, run: Run) -> int:
        return max(map(self._position.__getitem__, run.nodes))

    def in_order(self) -> list[Run]:
        """Each run where its last node was, or as near as what it needs allows."""
        waiting = {run: len(run.needs) for run in self._run_of.values()}
        ready = sorted((self._last(run), run) for run, count in waiting.items() if not count)
        ordered = []
        while ready:
            ordered.append(heapq.heappop(ready)[1])
            for user in self._users[ordered[-1]]:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, (self._last(user), user))
        # A graph's output must be its last node.
        return sorted(ordered, key=lambda run: run.nodes[0].op == "output")

    def steps_of(self, run: Run) -> set[Node]:
        """Its nodes, and those of other runs that are cheaper to compute again than to read."""
        steps, pending = set(run.nodes), list(run.nodes)
        while pending and len(steps) < MOST_STEPS:
            user = pending.pop()
            for operand, producer in self._fusible_operands(user):
                if (
                    producer not in steps
                    and not must_be_stored(operand, user)
                    and is_cheaper_to_repeat(producer)
                ):
                    steps.add(producer)
                    pending.append(producer)
        return steps


def _reach(first: Iterable[Run], following: Callable[[Run], set[Run]]) -> set[Run]:
    """The runs that follow from these, without passing a fixed one."""
    seen, pending = set(first), list(first)
    while pending:
        run = pending.pop()
        new = set() if run.is_fixed else following(run) - seen
        seen |= new
        pending += new
    return seen
