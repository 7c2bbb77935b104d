"""The backends that take Dynamo's graphs, for ``torch.compile(model, backend="gems")`` and ``gems.fuse``."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import SymInt
from torch.fx import GraphModule, Node

from gems_core._compat import dynamo
from gems_core._compat.aot_autograd import Passes, with_autograd
from gems_core._compat.checkpoint import checked_in_both_runs
from gems_core._compat.dynamo_patches import patch_dynamo
from gems_core.backends.discovery import describe
from gems_core.dispatch.session import active
from gems_core.errors import ConfigError
from gems_core.fusion import saved
from gems_core.fusion.captured import (
    has_dense_results,
    keep_unused_values,
    trains_a_subclass,
    why_not_to_trace,
    why_updates_would_differ,
)
from gems_core.fusion.example_values import has_gradient, results_of
from gems_core.fusion.graphs import fuse_graph, has_a_run, separate_gradients
from gems_core.fusion.modes import in_eager_mode
from gems_core.fusion.result_views import take_out_views, why_views_cannot_wait
from gems_core.fusion.stages import cuts_of, has_a_transform, in_stages
from gems_core.fusion.updates import with_eager_updates
from gems_core.planning.recording import CallRecord, announce, listeners
from gems_core.planning.stock import unobserved

Function = Callable[..., Any]
Operators = frozenset[str] | None
"""Those that may be fused, or None for all."""
Decline = Callable[[GraphModule, str], Function]
"""What becomes of a graph that is not fused, given the reason."""

patch_dynamo()


class _WouldDiffer(Exception):
    """Fused, the graph would not behave as in eager mode."""


def compile_graph(module: GraphModule, examples: Sequence[Any], **options: Any) -> Function:
    """Dynamo's graph, with its forward and backward passes fused."""
    if options:
        raise ConfigError(f"the gems backend takes no {' or '.join(options)}")
    operators = session.policy.operators if (session := active()) else None
    with_tangents = _for_tangents(module, "torch.compile")
    try:
        fused = _compiled(module, examples, operators, _backend(operators, _run_unfused, may_cut=False))
    except _WouldDiffer as error:
        return _run_unfused(module, str(error))
    return lambda *args: (with_tangents if dynamo.under_forward_ad() else fused)(*args)


def backend_for_parts(operators: Operators) -> Function:
    """It leaves in Python what it cannot fuse."""
    return _backend(operators, _skip_frame, may_cut=True)


def _skip_frame(module: GraphModule, reason: str) -> Function:
    dynamo.skip_frame(reason)


def _for_tangents(module: GraphModule, place: str) -> Function:
    """Fused kernels carry no tangents. This takes a copy, since fusing changes the graph."""
    return _run_unfused(GraphModule(module, copy.deepcopy(module.graph)), "forward-mode AD is on", place)


def _run_unfused(module: GraphModule, reason: str, place: str = "torch.compile") -> Function:
    """Outside a part's own call, nothing else would report the reason."""
    record = CallRecord("fuse", place, "cannot", reason=f"{place}: {reason}")
    eager = in_eager_mode(module)

    def unfused(*args: Any) -> Any:
        if listeners:
            announce(record)
        return eager(*args)

    return unfused


@functools.cache
def _backend(operators: Operators, decline: Decline, *, may_cut: bool) -> Function:
    """Dynamo keeps traces by backend, so each setting has one."""
    for_stages = _backend(operators, decline, may_cut=False) if may_cut else None

    def gems(module: GraphModule, examples: Sequence[Any]) -> Function:
        dynamo.count_branch_break(module)
        if reason := why_not_to_trace(module):
            return decline(module, reason)
        try:
            return _compiled(module, examples, operators, for_stages)
        except _WouldDiffer as error:
            return decline(module, str(error))
        except Exception as error:
            if dynamo.is_dynamo_signal(error):
                raise
            first_line = describe(error).partition("\n")[0]
            return decline(module, f"its graph could not be fused: {first_line:.200}")

    return gems


def _compiled(
    module: GraphModule, examples: Sequence[Any], operators: Operators, for_stages: Function | None
) -> Function:
    """`for_stages` is the backend for the stages that it may be cut into. A stage has none."""
    if trains_a_subclass(module):
        raise _WouldDiffer("it needs gradients through a tensor subclass, such as DTensor")
    if reason := why_updates_would_differ(module) or why_views_cannot_wait(module):
        raise _WouldDiffer(reason)
    if for_stages and (cuts := cuts_of(module)):
        return _staged(module, cuts, for_stages, any_size=any(isinstance(x, SymInt) for x in examples))
    make_views = take_out_views(module)
    unused = keep_unused_values(module)
    fused = _fused(module, examples, operators)
    if make_views:
        return lambda *args: make_views(args, fused(*args))
    return (lambda *args: fused(*args)[:-unused]) if unused else fused


def _staged(module: GraphModule, cuts: set[Node], backend: Function, any_size: bool) -> Function:
    """Dynamo takes each stage as a function of its own, at its first call."""
    if has_a_transform(module):
        raise _WouldDiffer("it returns a value that it also uses, and calls a transform of torch.func")

    def traced(stage: GraphModule) -> Function:
        return dynamo.optimized(dynamo.with_own_frame(stage.forward), backend, any_size, ())

    return in_eager_mode(in_stages(module, cuts, traced))


def _fused(module: GraphModule, examples: Sequence[Any], operators: Operators) -> Function:
    """A graph with nothing to fuse is left as it is, which spares each call AOTAutograd's wrappers."""
    gains, with_gradient = False, {n for n, node in enumerate(results_of(module)) if has_gradient(node)}
    saved_values = list[int]()

    def look_for_a_run(graph: GraphModule) -> None:
        nonlocal gains
        gains = gains or has_a_run(graph, operators)

    def before_partition(joint: GraphModule) -> None:
        saved.choose_recomputed(joint)
        saved.drop_running_statistics(joint)
        saved.mark_what_stays(joint, examples)
        look_for_a_run(joint)

    def after_partition(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
        saved_values[:] = saved.fingerprints(forward, result_count, module)
        saved.save_copies(forward, backward, result_count)
        separate_gradients(backward)

    def fuse(graph: GraphModule) -> Function:
        look_for_a_run(graph)
        return fuse_graph(graph, operators).forward

    def fuse_backward(graph: GraphModule) -> Function:
        """A gradient may have a tangent, though no input of the forward pass had."""
        with_tangents, run = _for_tangents(graph, "backward pass"), fuse(graph)
        return lambda arguments: with_tangents(*arguments) if dynamo.under_forward_ad() else run(arguments)

    with unobserved():
        passes = Passes(before_partition, after_partition, fuse, fuse_backward)
        fused, updated, differentiable = with_autograd(module, examples, passes, has_dense_results(module))
    positions = {position for position in updated if position is not None}
    # What is computed from a view made without gradients has one in eager mode, though it leads nowhere.
    if not (gains and positions == updated and with_gradient <= differentiable):
        return in_eager_mode(module)
    if differentiable or saved_values:
        unfused = _run_unfused(
            module, "saved-tensor hooks from outside torch may recompute it", "forward pass"
        )
        fused = checked_in_both_runs(fused, hash(tuple(saved_values)), unfused)
    return with_eager_updates(fused, module, positions)
