"""Changes to how Dynamo traces for gems' backend, and picks a trace. It has no hook that runs this early."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import specialize_symnode
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.misc import AutogradFunctionContextVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable

from gems_core._compat.dynamo import UNTRACED, is_dynamic_attribute

_remove_unused = OutputGraph.remove_unused_graphargs
_register_hook = TensorVariable._method_register_hook


def patch_dynamo() -> None:
    OutputGraph.remove_unused_graphargs = _keeping_indexing  # type: ignore[assignment, method-assign]
    TensorVariable._method_register_hook = _stopping_at_a_hook  # type: ignore[assignment, method-assign]
    # torch 2.13 moved a dictionary's keys into a module of their own.
    keys: Any = getattr(variables, "hashable", variables.dicts)
    keys.specialize_symnode = _stopping_at_a_numbered_key
    # The oldest trace that fits then always wins, and not the last used, which may save other values than a
    # checkpoint's first run did. Dynamo has this setting from torch 2.10, and only for all backends at once.
    if set_lru_cache := getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None):
        set_lru_cache(False)
    if torch.__version__ < "2.13":
        context: Any = AutogradFunctionContextVariable
        context.var_getattr = partialmethod(_stopping_at_mark_dirty, context.var_getattr)


def on_refused_checkpoint(notify: Callable[[], None]) -> None:
    """Such a checkpoint runs with Dynamo off. `notify` is called before that, while its caller is traced."""
    trace = CheckpointHigherOrderVariable.call_function

    def call_function(*args: Any, **kwargs: Any) -> Any:
        try:
            return trace(*args, **kwargs)
        except Unsupported:
            notify()
            raise

    CheckpointHigherOrderVariable.call_function = call_function  # type: ignore[method-assign]


def _is_ours(output: OutputGraph) -> bool:
    return getattr(output.compiler_fn, "__name__", None) == "gems"


def _keeping_indexing(output: OutputGraph) -> None:
    """Dynamo would drop an unused ``x[index]``, and with it the error of an index that is out of range."""
    subscripts = output.graph.find_nodes(op="call_function", target=operator.getitem)
    for node in subscripts if _is_ours(output) else ():
        indices = [each.meta.get("example_value") for each in node.all_input_nodes[1:]]
        if not node.users and any(isinstance(index, Tensor) for index in indices):
            with output.graph.inserting_before(node):
                kept = output.graph.call_method("__getitem__", node.args)
            kept.meta = dict(node.meta)
    _remove_unused(output)


def _stopping_at_a_hook(tensor: TensorVariable, *args: Any, **kwargs: Any) -> Any:
    """A traced hook sees only some of its tensor's gradient, or that of a later value of the tensor."""
    if _is_ours(InstructionTranslator.current_tx().output):
        raise Unsupported("a tensor's hook, which gems registers outside the trace")
    return _register_hook(tensor, *args, **kwargs)


def _stopping_at_a_numbered_key(key: Any) -> Any:
    """Dynamo would make a constant of the number in ``table[self.layer_idx]``, and trace each layer."""
    if isinstance(key, SymNodeVariable) and is_dynamic_attribute(getattr(key.source, "member", None)):
        raise Unsupported(UNTRACED)
    return specialize_symnode(key)


def _stopping_at_mark_dirty(context: Any, attribute: Any, translator: Any, name: str) -> Any:
    """A trace would ignore it, and the updated tensor's gradient would then skip the Function."""
    if name == "mark_dirty" and _is_ours(translator.output):
        raise Unsupported("an autograd Function's mark_dirty, which gems calls outside the trace")
    return attribute(context, translator, name)
