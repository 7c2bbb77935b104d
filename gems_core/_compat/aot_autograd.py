"""Every private name of AOTAutograd. Importing this loads the compiler, which takes seconds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from gems_core._compat.unused_gradients import GradientSources, gradient_sources, without_unused_gradients

_SETTINGS = {
    # Nothing here reuses a saved tensor's memory, and to promise that would forbid ``retain_graph``.
    "donated_buffer": False,
    # As PyTorch's docs tell programs to run it.
    "backward_pass_autocast": "off",
}


class Passes(NamedTuple):
    before_partition: Callable[[GraphModule], None]
    """Takes the graph that holds both passes."""
    after_partition: Callable[[GraphModule, int], None]
    """Takes the forward pass, and the number of results that come before the values that it saves."""
    rewrite: Callable[[GraphModule], GraphModule]
    """Takes each pass. The new graph takes its arguments as one list, which it may empty."""


def with_autograd(
    module: GraphModule, examples: Sequence[Any], passes: Passes, keeps_strides: bool
) -> Callable[..., Any]:
    """Trace Dynamo's graph to ATen operators.

    With `keeps_strides`, a gradient is expected to lie as its value does. Otherwise it is made contiguous.
    """
    sources: GradientSources = []

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        passes.before_partition(joint)
        sources[:] = gradient_sources(joint)
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        passes.after_partition(forward, kwargs["num_fwd_outputs"])
        return forward, backward

    def compiler(graph: GraphModule, _: Any) -> Callable[[list[Any]], Any]:
        # The backward pass reads the process's own setting, and takes None for a list of donated buffers.
        if (context := TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []
        return _boxed(passes.rewrite(graph).forward)

    backend = aot_autograd(fw_compiler=compiler, partition_fn=partition, keep_inference_input_mutations=True)
    with config.patch({**_SETTINGS, "guess_tangent_strides_as_outputs": keeps_strides}):
        return without_unused_gradients(backend(module, examples), sources)


def is_backward(node: Node) -> bool:
    """Whether autograd made this node of the graph that holds both passes."""
    return node.meta.get("partitioner_tag") == "is_backward"


def example_of(node: Node, examples: Sequence[Any]) -> Any:
    """The argument that a node of that graph stands for, or is a part of. None if there is none."""
    source = node.meta.get("desc")
    while isinstance(source, SubclassGetAttrAOTInput):
        source = source.base
    return examples[source.idx] if isinstance(source, PlainAOTInput) else None


def _boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    def call(arguments: list[Any]) -> Any:
        return function(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
