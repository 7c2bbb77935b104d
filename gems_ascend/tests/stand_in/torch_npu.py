"""A Python-only ``npu`` device on host memory. Importing it cannot be undone, so use a subprocess.

Like the real torch_npu it has kernels for a few operators, whose results are contiguous, and sends all
others to the CPU. Of the internal formats it has NC1HWC0, for 16 channels.
"""

import contextlib
import functools
import os

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
served = []
"""The operators that this device ran itself, as ``(how, name)``."""
_memory = []
NCHW, ND, NC1HWC0, NCDHW = 0, 2, 3, 30
_in_blocks = set()
"""The addresses of the storages that are in NC1HWC0."""


class _Module(backend_registration._DummyBackendModule):
    def is_available(self):
        return os.environ.get("ASCEND_RT_VISIBLE_DEVICES") != ""

    def device_count(self):
        return 1

    def device(self, index):
        return contextlib.nullcontext()


backend_registration._setup_privateuseone_for_python_backend("npu", _Module())
_DEVICE = torch.device("npu", 0)
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _alias(tensor, device):
    """The memory of `tensor`, as a tensor on `device`."""
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    if device.type == "cpu":
        alias = torch.empty(0, dtype=tensor.dtype)
    else:
        _memory.append(tensor)
        alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, alias, storage, *layout)


def _on_host(tensor):
    if tensor.device.type != "npu":
        return tensor
    alias = _alias(tensor, torch.device("cpu"))
    if get_npu_format(tensor) != NC1HWC0:
        return alias
    batch, channels, height, width = tensor.shape
    return alias.view(batch, height, width, channels).permute(0, 3, 1, 2)


def get_npu_format(tensor):
    assert tensor.device.type == "npu"
    if tensor.untyped_storage().data_ptr() in _in_blocks:
        return NC1HWC0
    return {4: NCHW, 5: NCDHW}.get(tensor.dim(), ND)


def npu_format_cast(tensor, acl_format):
    """The channels move innermost in memory, and the strides do not show it."""
    assert (acl_format, tensor.shape[1]) == (NC1HWC0, 16)
    cast = _alias(_on_host(tensor).permute(0, 2, 3, 1).contiguous().view(tensor.shape), _DEVICE)
    _in_blocks.add(cast.untyped_storage().data_ptr())
    return cast


def _run_on_host(how, op, *args, **kwargs):
    served.append((how, op.overloadpacket.__name__))
    originals = {}

    def to_host(tensor):
        alias = _on_host(tensor)
        originals[id(alias)] = tensor
        return alias

    def to_device(result):
        if id(result) in originals:
            return originals[id(result)]
        return _alias(result.contiguous() if how == "kernel" else result, _DEVICE)

    host_args, host_kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
    return tree_map_only(torch.Tensor, to_device, op(*host_args, **host_kwargs))


def _empty(size, dtype=None, memory_format=None, **_):
    return _alias(torch.empty(size, dtype=dtype, memory_format=memory_format), _DEVICE)


def _empty_strided(size, stride, dtype=None, **_):
    return _alias(torch.empty_strided(size, stride, dtype=dtype), _DEVICE)


def _copy_from(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


_kernels, _operators, _fallback = (torch.library.Library(name, "IMPL") for name in ("aten", "aten", "_"))
for _op, _kernel in (
    (aten.empty.memory_format, _empty),
    (aten.empty_strided.default, _empty_strided),
    (aten._copy_from.default, _copy_from),
):
    _kernels.impl(_op, _kernel, "PrivateUse1")
for _op in (
    aten.roll.default,
    aten.flip.default,
    aten.index.Tensor,
    aten.index_fill.int_Scalar,
    aten.index_put.default,
):
    _operators.impl(_op, functools.partial(_run_on_host, "kernel", _op), "PrivateUse1")
for _op in (aten.set_.source_Storage_storage_offset, aten.view.default, aten.as_strided.default):
    _kernels.impl(_op, lambda *args, op=_op: op.redispatch(_CPU, *args), "PrivateUse1")
_fallback.fallback(lambda op, *args, **kwargs: _run_on_host("fallback", op, *args, **kwargs), "PrivateUse1")


def lose_operators():
    """From now on the device can only allocate, view and copy, as a new chip can."""
    _operators._destroy()
    _fallback._destroy()
