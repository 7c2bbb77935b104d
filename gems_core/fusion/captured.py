"""Where running one of Dynamo's graphs through AOTAutograd would differ from eager mode, and what to do."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves

from gems_core._compat.aot_autograd import storage_address, version_of
from gems_core.fusion.nodes import gives_a_tuple, is_dense, is_item

_MOST_ITERATIONS = 32
_REASONS_BY_CALL = {
    "flex_attention|triton_kernel_wrapper_mutation": "it calls kernels that only another compiler builds",
    # A graph has no ``try``.
    "(linalg_)?(cholesky|inv|inverse|solve|lstsq|lu_factor|eigh?|eigvalsh?|svd)": (
        "it factors a matrix, and may mean to catch the error of a singular one"
    ),
}
_SWITCHES_A_MODE = re.compile("_enter_|_exit_|_set_")
_UPDATES_UNSEEN = re.compile(".*batch_norm.*|_get_data_attr")


def why_not_to_trace(module: GraphModule) -> str | None:
    """Why the function that gave this graph is better left in Python."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    calls = Counter((_name(node), node.stack_trace) for graph in graphs for node in _calls(graph.nodes))
    for pattern, reason in _REASONS_BY_CALL.items():
        if any(re.fullmatch(pattern, name) for name, _ in calls):
            return reason
    if returns_a_custom_view(module):
        return "it returns a view that has passed through a custom autograd Function"
    is_unrolled = any(
        count > _MOST_ITERATIONS for (name, line), count in calls.items() if line and name != "getitem"
    )
    return "it has a long loop, which would be traced again for each length" if is_unrolled else None


def returns_a_custom_view(module: GraphModule) -> bool:
    """AOTAutograd may make such a result again from its base, and so skip the Function's ``backward``."""
    results = list(filter(_has_gradient, _results(module)))
    functions = (node for node in _calls(module.graph.nodes) if _name(node) == "autograd_function_apply")
    return any(_memory(results) & _memory([node]) & _memory(node.all_input_nodes) for node in functions)


def _memory(nodes: Iterable[Node]) -> set[int]:
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    return {storage_address(x) for x in values if isinstance(x, Tensor) and x.layout == torch.strided}


def has_dense_results(module: GraphModule) -> bool:
    """Only then may a gradient be given its result's strides: where those overlap, it would lose terms."""
    results = (x for x in map(_tensor, _results(module)) if x is not None and x.requires_grad)
    return all(x.layout == torch.strided and not x.is_nested and is_dense(x) for x in results)


def inputs_that_keep_their_version(module: GraphModule) -> Iterator[int]:
    """The positions of running statistics, and of what is changed through ``data``, if it is changed."""
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        value = _tensor(node)
        is_unseen = any(_UPDATES_UNSEEN.fullmatch(_name(user)) for user in node.users)
        if is_unseen and value is not None and (value.is_inference() or not version_of(value)):
            yield position


def keep_unused_values(module: GraphModule) -> int:
    """Add them to the results, and say how many. Dropping one could lose an error, or shift later draws."""
    graph, output = module.graph, module.graph.output_node()
    unused = [node for node in _calls(graph.nodes) if _is_unused(node)]
    with graph.inserting_before(output):
        output.args = ((*_results(module), *(graph.call_method("detach", (node,)) for node in unused)),)
    module.recompile()
    return len(unused)


def _is_unused(node: Node) -> bool:
    value = _tensor(node)
    if node.users or value is None or any(value is _tensor(each) for each in node.all_input_nodes):
        return False
    # One of an operator's results stands for them all.
    siblings = list(node.all_input_nodes[0].users) if is_item(node) else [node]
    return node is siblings[0] and not any(each.users for each in siblings)


def returns_what_it_uses(module: GraphModule) -> bool:
    return bool(_reused_results(module))


def in_stages(module: GraphModule) -> GraphModule | None:
    """Cut after each result that another one is computed from, so that autograd passes through it.

    In one node of autograd, a hook or ``retain_grad`` on that result would miss a part of its gradient.
    """
    if any(_SWITCHES_A_MODE.match(_name(node)) for node in _calls(module.graph.nodes)):
        return None
    reused, stages, stage = _reused_results(module), dict[Node, int](), 0
    for node in module.graph.nodes:
        # An operator's results stay in its stage, since no tuple can pass between two.
        stages[node] = stages[node.all_input_nodes[0]] if is_item(node) else stage
        stage += node in reused
    return split_module(module, module, stages.__getitem__, keep_original_order=True)


def _reused_results(module: GraphModule) -> set[Node]:
    """The results that the gradient of another result passes through."""
    results = {node for node in _results(module) if _has_gradient(node)}
    before, pending = set[Node](), list(results)
    while pending:
        new = [
            each for each in pending.pop().all_input_nodes if each not in before and _may_pass_gradient(each)
        ]
        before.update(new)
        pending += new
    return results & before


def _has_gradient(node: Any) -> bool:
    value = _tensor(node)
    return value is not None and value.requires_grad


def _may_pass_gradient(node: Node) -> bool:
    return _has_gradient(node) or gives_a_tuple(node)


def _results(module: GraphModule) -> Any:
    return module.graph.output_node().args[0]


def _tensor(node: Any) -> Tensor | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) else None


def _calls(nodes: Any) -> Iterator[Node]:
    return (node for node in nodes if node.op.startswith("call_"))


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))
