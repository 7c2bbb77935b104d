"""Rewriting a graph of ATen operators, so that each run of fusible ones is one fused call."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from gems_core.fusion import shortcuts
from gems_core.fusion.fusible import overload_of
from gems_core.fusion.nodes import (
    base_of,
    fake_results,
    gives_a_tuple,
    is_fusible,
    is_item,
    is_number,
    keywords,
    must_be_stored,
    writes,
)
from gems_core.fusion.plugin import AS_WRITTEN, fused
from gems_core.fusion.programs import MAX_LENGTH, Name, Program, Step
from gems_core.fusion.runs import Run, Runs


def runs_of(graph: Graph, operators: Collection[str] | None) -> Runs:
    """On the graph's accelerator, if it has one. `operators` are those that may be fused, or None for all."""
    devices = [x.device for node in graph.nodes for x in fake_results(node) if not x.is_meta]
    device = max(devices, key=lambda each: each.type != "cpu", default=torch.device("cpu"))
    # Runs move past one another, which only a graph without updates allows.
    has_updates = any(map(writes, graph.nodes))
    return Runs(graph, lambda node: not has_updates and is_fusible(node, device, operators))


def has_a_run(module: GraphModule, operators: Collection[str] | None) -> bool:
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    shortcuts.take_updates(graph)
    return any(len(run.nodes) > 1 for run in runs_of(graph, operators).in_order())


def fuse_graph(module: GraphModule, operators: Collection[str] | None = None) -> GraphModule:
    """The new graph takes its arguments as one list, which it empties so that each is freed after its use."""
    _reuse_sizes(module.graph)
    shortcuts.drop_idle_views(module.graph)
    updates = shortcuts.take_updates(module.graph)
    counters = shortcuts.take_counters(updates)
    runs = runs_of(module.graph, operators)
    runs.merge_casts()
    ordered, needed = runs.in_order(), set[Node]()
    for source in updates.values():
        _mark_needed(source, runs, needed)
    calls: dict[Run, _FusedCall | None] = {}
    for run in reversed(ordered):
        candidate = None if run.is_fixed else _FusedCall(runs, run, needed)
        call = calls[run] = candidate if candidate and candidate.is_worth_it else None
        if run.is_fixed or call or not needed.isdisjoint(run.nodes):
            for operand in call.operands if call else (x for node in run.nodes for x in node.all_input_nodes):
                _mark_needed(operand, runs, needed)

    graph, values = Graph(), dict[Node, Node]()
    arguments = graph.placeholder("arguments")
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        values[node] = graph.call_function(operator.getitem, (arguments, position))
        values[node].meta["val"] = node.meta.get("val")
    graph.call_method("clear", (arguments,))

    def value(node: Node) -> Node:
        if node not in values:
            values[node] = graph.node_copy(node, value)
        return values[node]

    for run in ordered:
        if call := calls[run]:
            tensors, numbers = (list(map(value, nodes)) for nodes in (call.tensors, call.numbers))
            results = graph.call_function(fused, (tensors, numbers, call.program, AS_WRITTEN))
            for node, position in call.results.items():
                values[node] = graph.call_function(operator.getitem, (results, position))
                values[node].meta["val"] = node.meta["val"]
        else:
            for node in run.nodes:
                if run.is_fixed or node in needed:
                    value(node)
    shortcuts.add_updates(graph, updates, counters, value)
    shortcuts.call_bindings(graph)
    return GraphModule(module, graph)


def separate_gradients(backward: GraphModule) -> None:
    """Copy a gradient of whose memory another is a view. Two weights would each keep it as their ``grad``."""
    graph, output = backward.graph, backward.graph.output_node()
    for grad in output.all_input_nodes:
        base = base_of(grad)
        is_shared = any(x is not grad and base_of(x) is base for x in output.all_input_nodes)
        # The parts into which the gradient of ``cat`` is cut do not overlap.
        if is_shared and len({str(x.numel()) for node in (grad, base) for x in fake_results(node)}) == 1:
            with graph.inserting_before(output):
                copy = graph.call_function(torch.ops.aten.clone.default, (grad,))
            copy.meta["val"] = grad.meta["val"]
            output.replace_input_with(grad, copy)
    backward.recompile()


def _reuse_sizes(graph: Graph) -> None:
    """Take a size from a node that has it already. Asking a tensor would force that tensor to be stored."""
    known: dict[str, Node] = {}
    for node in list(graph.nodes):
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            first = known.setdefault(str(size), node)
            if first is not node and node.target is torch.ops.aten.sym_size.int:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _mark_needed(node: Node, runs: Runs, needed: set[Node]) -> None:
    needed.add(node)
    for operand in node.all_input_nodes if node in runs.free else ():
        _mark_needed(operand, runs, needed)


class _FusedCall:
    """The fused call that gives those of a run's values that are `needed` after it."""

    def __init__(self, runs: Runs, run: Run, needed: set[Node]) -> None:
        self._runs, self._own = runs, runs.steps_of(run)
        self.tensors: dict[Node, Name] = {}
        self.numbers: dict[Node, Name] = {}
        self._made: dict[Node, list[Name]] = {}
        self._steps: list[Step] = []
        values = [x for node in run.nodes for x in (node.users if gives_a_tuple(node) else [node])]
        wanted = {x: self._name(x) for x in values if x in needed}
        # A graph may take the same result of an operator twice.
        names = tuple(dict.fromkeys(wanted.values()))
        self.results = {x: names.index(name) for x, name in wanted.items()}
        self.program = str(Program(tuple(self._steps), names))

    @property
    def operands(self) -> list[Node]:
        return [*self.tensors, *self.numbers]

    @property
    def is_worth_it(self) -> bool:
        computed = [node for node in self._made if node in self._own]
        # Stock may leave a graph's own form of batch norm a slower kernel than eager mode's.
        gains = len(computed) > 1 or any(gives_a_tuple(x) and not overload_of(x.target) for x in computed)
        return gains and bool(self.tensors) and len(self.program) <= MAX_LENGTH

    def _name(self, node: Node, user: Node | None = None) -> Name:
        if is_number(node):
            return self.numbers.setdefault(node, Name(f"n{len(self.numbers)}"))
        whole: Any = node.args[0] if is_item(node) else node
        is_computed = whole in self._own or (whole in self._runs.free and not is_item(whole))
        is_given = user is not None and must_be_stored(node, user)
        if is_given or not is_computed:
            return self.tensors.setdefault(node, Name(f"x{len(self.tensors)}"))
        if whole not in self._made:
            inner_user = whole if whole in self._own else None
            args, kwargs = map_arg(
                (whole.args, keywords(whole)), lambda operand: self._name(operand, inner_user)
            )
            first = sum(map(len, self._made.values()))
            count = len(whole.meta["val"]) if gives_a_tuple(whole) else 1
            self._made[whole] = [Name(f"y{n}") for n in range(first, first + count)]
            self._steps.append(Step(tuple(self._made[whole]), whole.target, args, kwargs))
        return self._made[whole][node.args[1] if is_item(node) else 0]  # type: ignore[index]
