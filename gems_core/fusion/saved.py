"""What a forward pass keeps for the backward pass: little, and nothing that the program may yet change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from gems_core._compat.aot_autograd import example_of, is_backward
from gems_core.fusion.nodes import base_of, fake_results, is_dense, writes

aten = torch.ops.aten
_STAYS = "gems_stays_as_it_is"


def choose_recomputed(joint: GraphModule) -> None:
    """PyTorch's partitioner knows the cheap operators, but expects a log-softmax to come in parts.

    A loss reads one element of each row, so the rest of that, or of autocast's copy, would be stored in vain.
    """
    for loss in joint.graph.find_nodes(op="call_function", target=aten.nll_loss_forward.default):
        scores = loss.all_input_nodes[0]
        if scores.target in (aten._log_softmax.default, aten._to_copy.default):
            scores.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def drop_running_statistics(joint: GraphModule) -> None:
    """In training, batch norm's gradient reads only their dtype, which its weight gives too."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        grad, x, weight, _, _, mean, rstd, training, *others = node.args
        if training and weight is not None:
            node.args = (grad, x, weight, None, None, mean, rstd, training, *others)


def mark_what_stays(joint: GraphModule, examples: Sequence[Any]) -> None:
    """Parameters, and what eager mode would save: a program that changed that would fail there too."""
    for node in joint.graph.nodes:
        if isinstance(example_of(node, examples), nn.Parameter):
            node.meta[_STAYS] = True
        elif is_backward(node) and fake_results(node):
            for operand in node.all_input_nodes:
                base_of(operand).meta[_STAYS] = True


def fingerprints(forward: GraphModule, result_count: int, captured: GraphModule) -> list[int]:
    """Of each tensor that it saves. Another trace gives the same ones if it computes them in the same way."""
    names = [node.name for node in captured.graph.find_nodes(op="placeholder")]
    found: dict[Node, int] = {}
    for node in forward.graph.nodes:
        origin = (example_of(node, names) if node.op == "placeholder" else None) or node.target
        found[node] = hash((origin, str(map_arg((node.args, node.kwargs), found.__getitem__))))
    returned: Any = forward.graph.output_node().args[0]
    return [found[node] for node in returned[result_count:] if fake_results(node)]


def save_copies(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
    """Of each other input or result that it saves, so that ``x += part(x)`` works as in eager mode."""
    graph, output = forward.graph, forward.graph.output_node()
    returned: Any = output.args[0]
    results, saved = returned[:result_count], list(returned[result_count:])
    exposed = {base_of(x) for x in results if isinstance(x, Node)}.union(graph.find_nodes(op="placeholder"))
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    updated = {node.args[0] for node in updates}
    # A custom Function may update a buffer in its backward pass, and must not be given a copy.
    written = {node.all_input_nodes[0].name for node in backward.graph.nodes if writes(node)}
    for position, node in enumerate(saved):
        base = base_of(node)
        may_change = base in updated or (base in exposed and not base.meta.get(_STAYS))
        if may_change and fake_results(node) and node.name not in written:
            (value,) = fake_results(node)
            with graph.inserting_before(next(x for x in graph.nodes if x > node and x.op != "placeholder")):
                copy = graph.call_function(aten.clone.default if is_dense(value) else _with_its_gaps, (node,))
            copy.meta["val"], saved[position] = value, copy
    output.args = ((*results, *saved),)
    forward.recompile()


def _with_its_gaps(x: Tensor) -> Tensor:
    """A copy with the strides for which the backward pass was traced."""
    span = x.numel() and 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())
