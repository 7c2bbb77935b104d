"""Sparing the host work in a graph, most of whose calls are views. The host often bounds a fused step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from gems_core.fusion.nodes import base_of, fake_results, is_number, layout_of, writes

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
# Python's own bindings take half as long as ``torch.ops``, which boxes each argument.
_METHODS = {
    aten.view.default: "view",
    aten.t.default: "t",
    aten.transpose.int: "transpose",
    aten.permute.default: "permute",
    aten.unsqueeze.default: "unsqueeze",
    aten.mm.default: "mm",
    aten.bmm.default: "bmm",
    aten.addmm.default: "addmm",
    aten.expand.default: "expand",
    aten.detach.default: "detach",
    aten.clone.default: "clone",
    aten.sym_size.int: "size",
    aten.add.Tensor: "add",
    aten.mul.Tensor: "mul",
    aten.relu.default: "relu",
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: torch.convolution,
    aten.native_layer_norm.default: torch.native_layer_norm,
    aten.native_dropout.default: torch.native_dropout,
    aten.gelu.default: torch.nn.functional.gelu,
}
# A chain of these that ends in the layout with which it began has moved nothing.
_KEEP_THE_OFFSET = (
    *_RESHAPES,
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default),
    *(aten.detach.default, aten.alias.default),
)


def drop_idle_views(graph: Graph) -> None:
    """Such as a transpose of a transpose, or a reshape that is only reshaped again."""
    for node in [node for node in graph.nodes if node.target in _KEEP_THE_OFFSET]:
        chain: list[Any] = [node.args[0]]
        while chain[-1].target in _KEEP_THE_OFFSET:
            chain.append(chain[-1].args[0])
        same = next((x for x in reversed(chain) if layout_of(x) == layout_of(node)), None)
        if same and _may_replace(node, chain):
            node.replace_all_uses_with(same)
        elif node.target in _RESHAPES and chain[0].target in _RESHAPES:
            node.update_arg(0, chain[1])
        for each in (node, *chain[:-1]):
            if not each.users:
                graph.erase_node(each)


def _may_replace(view: Node, chain: list[Node]) -> bool:
    """Autograd tells results apart by identity, so one may only become a new tensor that has no other use."""
    is_new = chain[-1].op != "placeholder" and base_of(view) is chain[-1]
    return all(user.op != "output" for user in view.users) or (
        is_new and all(len(x.users) == 1 for x in chain)
    )


def call_bindings(graph: Graph) -> None:
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        first = node.args[0] if node.args else None
        if node.target in _FUNCTIONS:
            node.target = _FUNCTIONS[node.target]
        elif isinstance(first, Node) and not is_number(first):
            if node.target in _METHODS:
                node.op, node.target = "call_method", _METHODS[node.target]
            elif node.target is aten._to_copy.default and _only_casts(node, first):
                node.op, node.target, node.kwargs = "call_method", "to", {"dtype": node.kwargs["dtype"]}


def _only_casts(copy: Node, source: Node) -> bool:
    """To another dtype. ``to`` would not copy a tensor that has it already."""
    if not fake_results(source):
        return False
    (x,) = fake_results(source)
    same = {"layout": x.layout, "device": x.device}
    changed = {name for name, value in copy.kwargs.items() if value != same.get(name)}
    return changed == {"dtype"} and copy.kwargs["dtype"] != x.dtype


def take_updates(graph: Graph) -> dict[Node, Node]:
    """Take out the copies into inputs, if they can all wait for its end. Each input maps to its new value.

    AOTAutograd leaves no other update in a graph, except for tensors that are resized or replaced.
    """
    copies: list[Any] = [node for node in graph.nodes if writes(node)]
    if any(x.target is not aten.copy_.default or x.args[0].op != "placeholder" for x in copies):
        return {}
    updates = {x.args[0]: x.args[1] for x in copies}
    is_read_again = any(user.op != "output" for x in copies for user in x.users)
    if is_read_again or len(updates) < len(copies) or any(base_of(x) in updates for x in updates.values()):
        return {}
    for node in copies:
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    return updates


def take_counters(updates: dict[Node, Node]) -> list[Node]:
    """Take out the updates that only add one, as batch norm's do. They then need no sum and no copy."""
    counters = [
        x
        for x, new in updates.items()
        if (new.target, new.args, new.kwargs) == (aten.add.Tensor, (x, 1), {})
        and all(fake_results(each)[0].dtype == torch.int64 for each in (x, new))
    ]
    for counter in counters:
        del updates[counter]
    return counters


def add_updates(
    graph: Graph, updates: Mapping[Node, Node], counters: Sequence[Node], value: Callable[[Node], Node]
) -> None:
    """One call for each kind of tensor, such as running statistics. `value` gives `graph`'s own nodes."""
    kinds = defaultdict(list)
    for pair in updates.items():
        kinds[tuple((x.device, x.dtype) for node in pair for x in fake_results(node))].append(pair)
    with graph.inserting_before(graph.output_node()):
        for pairs in kinds.values():
            targets, sources = (list(map(value, nodes)) for nodes in zip(*pairs, strict=True))
            graph.call_function(torch._foreach_copy_, (targets, sources))
        if counters:
            graph.call_function(torch._foreach_add_, (list(map(value, counters)), 1))
