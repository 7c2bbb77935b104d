"""What fusion needs to know of one node in a graph of ATen operators."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from gems_core._compat.torch_private import is_overload
from gems_core.fusion.fusible import overload_of, step_lowering
from gems_core.fusion.programs import can_write
from gems_core.fusion.views import VIEWS
from gems_core.plugin import Reduce
from gems_core.plugin.map_builder import REAL_DTYPES
from gems_core.plugin.schemas import schema_of

_NUMBERS = (torch.SymInt, torch.SymFloat, int, float)
# A fused call has one device, and only dense tensors.
_PLACEMENT = ("device", "layout", "pin_memory")
_MOST_IN_A_SMALL_CAST = 2**22


def fake_results(node: Node) -> list[Tensor]:
    """The fake tensors that tracing noted as its results."""
    value = node.meta.get("val")
    return [x for x in (value if isinstance(value, tuple | list) else [value]) if isinstance(x, Tensor)]


def have_one_shape(first: Node, second: Node) -> bool:
    """By the sizes' text, since comparing them would add guards."""
    shapes = [[str(x.shape) for x in fake_results(node)[:1]] for node in (first, second)]
    return bool(shapes[0]) and shapes[0] == shapes[1]


def layout_of(node: Node) -> str:
    """As text, for the same reason."""
    return str([(x.shape, x.stride()) for x in fake_results(node)])


def is_dense(tensor: Tensor) -> bool:
    """Whether it is known, with no new guard, to have neither gaps nor overlaps."""
    axes = [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if str(axis[0]) != "1"]
    step: Any = 1
    while known := [n for n, (_, stride) in enumerate(axes) if statically_known_true(stride == step)]:
        step = step * axes.pop(known[0])[0]
    return not axes


def base_of(node: Node) -> Node:
    """The node that made the memory of which this may be a view."""
    whole: Any = node.args[0] if is_item(node) else node
    is_alias = is_overload(whole.target) and (whole.target.is_view or is_view(whole))
    return base_of(whole.args[0]) if is_alias else node


def writes(node: Node) -> bool:
    return bool(is_overload(node.target) and schema_of(node.target).written)


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _NUMBERS)


def is_size_arithmetic(node: Node) -> bool:
    inputs = node.all_input_nodes
    is_plain_call = node.op == "call_function" and not is_overload(node.target)
    return bool(is_plain_call and is_number(node) and inputs and all(map(is_number, inputs)))


def is_item(node: Node) -> bool:
    """One of an operator's results. In Dynamo's graphs, ``getitem`` also indexes tensors."""
    return node.target is operator.getitem and gives_a_tuple(node.all_input_nodes[0])


def gives_a_tuple(node: Node) -> bool:
    return isinstance(node.meta.get("val", node.meta.get("example_value")), tuple | list)


def is_view(node: Node) -> bool:
    return node.target in VIEWS


def keywords(node: Node) -> dict[str, Any]:
    """Those that a step keeps. A new tensor's dtype is stated, since the default one may change."""
    kept = {name: value for name, value in node.kwargs.items() if name not in _PLACEMENT}
    is_factory = not any(map(fake_results, node.all_input_nodes))
    takes_dtype = any(p.name == "dtype" and p.keyword_only for p in schema_of(node.target).inputs)
    return kept | {"dtype": fake_results(node)[0].dtype} if is_factory and takes_dtype else kept


def is_fusible(node: Node, device: torch.device, operators: Collection[str] | None) -> bool:
    """`operators` are those that the settings allow, or None for all."""
    if node.op != "call_function" or not is_overload(node.target) or not step_lowering(node.target):
        return False
    # With gaps, it fills its result and then writes over it.
    if node.target is torch.ops.aten.slice_backward.default and node.args[-1] != 1:
        return False
    overload = overload_of(node.target)
    if overload and operators is not None and overload.operator.name not in operators:
        return False
    tensors = [x for each in (node, *node.all_input_nodes) for x in fake_results(each)]
    are_plain = all(
        (x.device, x.layout) == (device, torch.strided) and x.dtype in REAL_DTYPES for x in tensors
    )
    if not (fake_results(node) and are_plain):
        return False
    leaves: list[Any] = []
    map_aggregate((node.args, keywords(node)), leaves.append)
    return all(fake_results(x) or is_number(x) if isinstance(x, Node) else can_write(x) for x in leaves)


def may_be_an_index(operand: Node, user: Node) -> bool:
    """Whether the host may have to check its values, for which it must be a tensor of the call's own."""
    overload = overload_of(user.target) if is_overload(user.target) else None
    is_integer = any(x.dtype in (torch.int32, torch.int64) for x in fake_results(operand))
    return bool(is_integer and overload and overload.operator.family == "normalization")


def must_be_stored(operand: Node, user: Node) -> bool:
    """Whether `user` may not be fused with what computes `operand`.

    Where a float decides an integer, one rounding may change it, and no judge could tell that from a fault.
    """
    is_float = any(x.is_floating_point() for x in fake_results(operand))
    decides = is_float and not all(x.is_floating_point() for x in fake_results(user))
    return decides or may_be_an_index(operand, user)


def is_cheaper_to_repeat(node: Node) -> bool:
    """Whether its operands take fewer bytes than its result, as those of a cast to a wider dtype do."""
    overload = overload_of(node.target)
    if (overload and overload.operator.problem is Reduce) or not isinstance(node.meta["val"], Tensor):
        return False
    read = sum(_bytes(x) for each in node.all_input_nodes for x in fake_results(each))
    return read < _bytes(node.meta["val"])


def is_small_cast(node: Node) -> bool:
    """Of a fixed size, and so small that the device needs less time for it than the host."""
    if node.target is not torch.ops.aten._to_copy.default:
        return False
    (x,) = fake_results(node)
    return all(isinstance(size, int) for size in x.shape) and x.numel() <= _MOST_IN_A_SMALL_CAST


def _bytes(tensor: Tensor) -> int:
    # Any large number will do for a size that is not yet known. Asking for it would add a guard.
    sizes = [size if isinstance(size, int) else 1024 for size in tensor.shape]
    return torch.Size(sizes).numel() * tensor.element_size()
