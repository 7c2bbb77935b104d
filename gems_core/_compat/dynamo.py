"""Every private name of Dynamo. Importing this loads the compiler, which takes seconds."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import config as dynamo_config
from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._dynamo.utils import counters
from torch.fx import _symbolic_trace
from torch.fx.experimental import _config as shapes_config
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from gems_core._compat.torch_private import under_dispatch_mode, under_function_transform

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_TRACES = 32
"""Of one function. Past that, calls that fit none of them run in eager mode."""

UNTRACED = "gems runs this outside the trace"
_SKIPPED = "gems"
_frames = itertools.count()

_DYNAMO_SETTINGS = {
    "recompile_limit": MOST_TRACES,
    # Eager mode then runs the code, and raises the program's own error if there is one.
    "suppress_errors": True,
    # Otherwise a float such as a norm's epsilon becomes a tensor on the host, which no run can hold.
    "specialize_float": True,
    # A block is smaller than a bucket of gradients, so there is nothing to split.
    "optimize_ddp": False,
    # It would raise another error, and on a GPU leave the device unusable.
    "rewrite_assert_with_torch_assert": False,
    # Its marks for the profiler would add two Python calls to each run of a graph.
    "record_runtime_overhead": False,
}
# Sizes that are equal by chance in the first batch must not be taken to be equal always.
_SHAPE_SETTINGS = {"use_duck_shape": False}


def optimized(
    function: Function, backend: Callable[..., Any], any_size: bool, dynamic_attributes: Sequence[str]
) -> Function:
    """``torch.compile``, with settings that hold only while it compiles.

    Unless `any_size`, a size is a constant until it changes. A module's integers are constants, but for its
    `dynamic_attributes`.
    """
    settings: dict[Any, dict[str, Any]] = {
        dynamo_config: {**_DYNAMO_SETTINGS, "assume_static_by_default": not any_size},
        shapes_config: _SHAPE_SETTINGS,
        torch.compiler.config: {"dynamic_sources": ",".join(map(_source_pattern, dynamic_attributes))},
    }

    class WithSettings(CatchErrorsWrapper):
        def __call__(self, *args: Any) -> Any:
            # Before torch 2.13 the settings are the whole process's, and only this lock keeps threads apart.
            with compile_lock, contextlib.ExitStack() as stack:
                for config, values in settings.items():
                    stack.enter_context(config.patch(values))
                return super().__call__(*args)

    context: Any = torch._dynamo.optimize(backend)
    if type(getattr(context, "callback", None)) is CatchErrorsWrapper:  # Dynamo can be turned off.
        context.callback.__class__ = WithSettings
    return context(function)


def _source_pattern(attribute: str) -> str:
    return rf".*\.{attribute}$"


def is_dynamic_attribute(name: str | None) -> bool:
    """Whether the function that is being traced was given it by `optimized`."""
    return name is not None and _source_pattern(name) in torch.compiler.config.dynamic_sources.split(",")


def shares_a_frame(function: Callable[..., Any]) -> bool:
    """Dynamo starts all of torch's functions in one frame, and before torch 2.13 all that have no file."""
    return str(function.__module__).startswith("torch.") or function.__code__.co_filename.startswith("<")


def with_own_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps traces, sizes and failures by the code at which it starts."""

    def frame(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    frame.__code__ = frame.__code__.replace(co_name=f"frame_{next(_frames)}")
    return frame


frame_callback = eval_frame.get_eval_frame_callback
"""True while some ``torch.compile`` is watching this thread's frames."""


def without_own_frame(function: Function) -> Function:
    """Dynamo may trace it as part of its caller, and traces what it calls, but never starts at it."""
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def untraced(function: Function) -> Function:
    """A graph ends at a call of it, and `TraceFailures` does not report that break."""
    return torch.compiler.disable(function, reason=UNTRACED)


def without_mode(kind: type) -> contextlib.AbstractContextManager[Any]:
    """Set the innermost ``TorchFunctionMode`` aside, if it is of this class."""
    return _pop_mode_temporarily() if type(_get_current_function_mode()) is kind else contextlib.nullcontext()


def under_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_being_transformed() -> bool:
    """Whether a tracer, a transform or a mode must see each of this thread's operators."""
    return (
        (under_dispatch_mode() and any(map(_sees_each_operator, _get_current_dispatch_mode_stack())))
        or under_function_transform()
        or under_forward_ad()
        or torch.compiler.is_exporting()
        or torch._C._is_tracing()
        or _symbolic_trace.is_fx_symbolic_tracing()
    )


def _sees_each_operator(mode: Any) -> bool:
    return mode.is_infra_mode() or not mode.ignore_compile_internals()


def skip_frame(reason: str) -> NoReturn:
    """From a backend: leave the function in eager mode, and note why. Those that it calls are traced."""
    counters[_SKIPPED][reason] += 1
    raise SkipFrame(reason)


def count_branch_break(graph: Any) -> None:
    """Count a graph break at a branch on a tensor, the one kind of break that torch 2.9 does not count."""
    if graph.compile_subgraph_reason.reason.startswith("generic_jump"):
        counters["graph_break"]["Data-dependent branching"] += 1


def is_dynamo_signal(error: Exception) -> bool:
    """Whether it only tells Dynamo to start again or to skip the frame, and so must reach it."""
    return isinstance(error, RestartAnalysis | SkipFrame)


class TraceFailures:
    """What Dynamo could not trace, read from its counters: a backend hears only of the graphs."""

    def __init__(self) -> None:
        self._frames, self._failed, self._met = 0, 0, Counter[str]()

    def new_reasons(self) -> list[str]:
        """Those that have come up since the last call."""
        frames = counters["frames"]
        if frames["total"] == self._frames:
            return []
        stops = counters["graph_break"] + counters["unimplemented"]
        met, failed = stops + counters[_SKIPPED], frames["total"] - frames["ok"]
        new, has_failed = met - self._met, failed > self._failed
        self._frames, self._failed, self._met = frames["total"], failed, met
        if has_failed and not new:
            return ["Dynamo could not trace it, and has logged why"]
        lines = {text: text.strip().partition("\n")[0][:200] for text in new if UNTRACED not in text}
        return [f"Dynamo stopped at: {line}" if text in stops else text for text, line in lines.items()]
