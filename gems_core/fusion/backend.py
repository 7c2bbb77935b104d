"""The backend of ``torch.compile(model, backend="gems")``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import GraphModule

from gems_core._compat.aot_autograd import Passes, with_autograd
from gems_core._compat.dynamo import keep_unused_indexing
from gems_core.dispatch.session import active
from gems_core.errors import ConfigError
from gems_core.fusion import saved
from gems_core.fusion.captured import has_dense_results, keep_unused_values, returns_a_custom_view
from gems_core.fusion.graphs import fuse_graph, has_a_run, separate_gradients
from gems_core.fusion.updates import with_eager_updates
from gems_core.planning.stock import unobserved

keep_unused_indexing()


def compile_graph(module: GraphModule, examples: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Dynamo's graph, with its forward and backward passes fused."""
    if options:
        raise ConfigError(f"the gems backend takes no {' or '.join(options)}")
    session = active()
    return compiled(module, examples, session.policy.operators if session else None)


def compiled(
    module: GraphModule, examples: Sequence[Any], operators: Collection[str] | None
) -> Callable[..., Any]:
    """A graph with nothing to fuse is left as it is, which spares each call AOTAutograd's wrappers."""
    if returns_a_custom_view(module):
        return module.forward
    gains, unused = False, keep_unused_values(module)

    def look_for_a_run(graph: GraphModule) -> None:
        nonlocal gains
        gains = gains or has_a_run(graph, operators)

    def before_partition(joint: GraphModule) -> None:
        saved.choose_recomputed(joint)
        saved.mark_what_stays(joint, examples)
        look_for_a_run(joint)

    def after_partition(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
        saved.save_copies(forward, backward, result_count)
        separate_gradients(backward)

    def fuse(graph: GraphModule) -> GraphModule:
        look_for_a_run(graph)
        return fuse_graph(graph, operators)

    with unobserved():
        passes = Passes(before_partition, after_partition, fuse)
        fused, updated = with_autograd(module, examples, passes, has_dense_results(module))
    positions = {position for position in updated if position is not None}
    chosen = (
        with_eager_updates(fused, module, positions) if gains and positions == updated else module.forward
    )
    return (lambda *args: chosen(*args)[:-unused]) if unused else chosen
