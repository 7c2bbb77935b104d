"""A device on host memory that only allocates, makes views and copies to and from the host; and its plugin.

Triton's interpreter is its compiler. Importing this cannot be undone, so use a subprocess.
"""

import contextlib

import torch
from torch.utils import backend_registration

from gems_core._compat import triton_compile, triton_interpreter
from gems_core.plugin import Backend, Hardware, hookimpl

GEMS_API = ">=1,<2"
aten = torch.ops.aten


class _Module(backend_registration._DummyBackendModule):
    def device(self, index):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("bare", _Module())
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_memory = []


def _alias(tensor, device):
    """The memory of `tensor`, as a tensor on `device`."""
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype)
    if device.type == "bare":
        alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, alias, storage, *layout)


def _on_host(tensor):
    return _alias(tensor, torch.device("cpu")) if tensor.device.type == "bare" else tensor


def _on_device(tensor):
    _memory.append(tensor)  # A storage that is made from an address owns nothing.
    return _alias(tensor, torch.device("bare", 0))


def _empty(size, dtype=None, memory_format=None, **_):
    return _on_device(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return _on_device(torch.empty_strided(size, stride, dtype=dtype))


def _resize(tensor, size, memory_format=None):
    assert not tensor.numel()
    new = _empty(size, tensor.dtype, memory_format)
    return tensor.set_(new.untyped_storage(), 0, new.shape, new.stride())


def _copy_from(source, target, non_blocking=False):
    if source.device == target.device:
        raise NotImplementedError("a copy on the device needs a kernel")
    _on_host(target).copy_(_on_host(source))
    return target


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _empty, "PrivateUse1")
_library.impl("empty_strided", _empty_strided, "PrivateUse1")
_library.impl("resize_", _resize, "PrivateUse1")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
_library.impl("_local_scalar_dense", lambda tensor: _on_host(tensor).item(), "PrivateUse1")
for _view in (
    aten.set_.source_Storage_storage_offset,
    aten.view.default,
    aten.as_strided.default,
    aten._reshape_alias.default,
):
    _library.impl(_view, lambda *args, view=_view: view.redispatch(_CPU, *args), "PrivateUse1")


def _interpreted(kernel, grid, args, options):
    def launch(grid, values):
        pointed = [triton_compile.Address(v.dtype, v.data_ptr()) if torch.is_tensor(v) else v for v in values]
        triton_interpreter.interpret(kernel, grid, pointed, {})

    return launch


triton_compile.compile_on_device = _interpreted
CHIP = Hardware(name="bare", compute_units=1, dot_dtypes=frozenset({torch.bfloat16, torch.float32}))


@hookimpl
def gems_backend():
    return Backend(
        name="bare",
        device_type="bare",
        dispatch_key="PrivateUse1",
        probe=lambda: None,
        hardware=lambda index: CHIP,
        profiles={"default": CHIP},
    )
