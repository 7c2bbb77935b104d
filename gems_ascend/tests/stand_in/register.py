"""Enable the backend on the Python-only device, and print what each call did.

Triton's interpreter takes the place of the vendor's compiler and driver. Nothing of the simulator is used.
"""

import json
import warnings
from unittest import mock

import torch
import torch_npu

import gems_core as gems
from gems_ascend import chips, stack
from gems_core._compat import triton_compile, triton_interpreter

VALUES, INDEX = torch.arange(12.0).reshape(4, 3), torch.tensor([2, 0, 2, 3])
CALLS = {
    "roll": lambda x, i: x.roll(1, 0),
    "gather": lambda x, i: x.gather(0, i[:, None].expand(4, 3)),
    "any": lambda x, i: x.any((0, 1)),
    "expand_copy": lambda x, i: torch.expand_copy(x, (2, 4, 3)),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x, "prod"),
}
# On other devices each of these results follows the strides of `x`.
FOLLOWING_STRIDES = {
    "flip": lambda x, i: x.flip(0),
    "index": lambda x, i: x[i],
    "index_fill": lambda x, i: x.index_fill(0, i, 7),
    "index_put": lambda x, i: x.index_put((i,), x[0], accumulate=True),
}
OUTSIDE = -1.0


def observe(name, values=VALUES):
    """Who ran the call: gems' kernel or its reason, and the device's own part."""
    operands = values.to("npu"), INDEX.to("npu")
    torch_npu.served.clear()
    with gems.record() as log:
        result = CALLS[name](*operands)
    own = [how for how, op in torch_npu.served if op == name]
    assert result.device.type == "npu"
    assert torch.equal(result.cpu(), CALLS[name](values, INDEX))
    return {"gems": [call.kernel or call.reason for call in log.calls if call.op == name], "device": own}


def layouts():
    x, index = torch.arange(24.0).view(2, 3, 4).to("npu").permute(2, 1, 0), INDEX.to("npu")
    with gems.record() as log:
        strides = {name: function(x, index).stride() for name, function in FOLLOWING_STRIDES.items()}
    return {"strides": strides, "served": [call.op for call in log.calls if call.outcome == "served"]}


def formats():
    """The tensor in the internal format comes between two that have the same sizes and strides."""
    plain = torch.arange(384.0).view(4, 16, 2, 3).to("npu")
    internal = torch_npu.npu_format_cast(plain, torch_npu.NC1HWC0)
    with gems.record() as log:
        results = [x.flip(1).cpu() for x in (plain, internal, plain, plain[None].clone())]
    return {
        "right": [torch.equal(result.squeeze(), plain.cpu().flip(1)) for result in results[:3]],
        "gems": [call.kernel or call.reason for call in log.calls if call.op == "flip"],
    }


def bad_index(function):
    """What the call gives, and then the memory of four values with the four on either side."""
    memory = torch.tensor([OUTSIDE] * 4 + [10.0, 20, 30, 40] + [OUTSIDE] * 4).to("npu")
    with gems.record() as log:
        try:
            result = function(memory[4:8]).cpu().tolist()
        except gems.IndexRangeError as error:
            result = str(error).splitlines()[0]
    return {"result": result, "memory": memory.cpu().tolist(), "gems": [call.outcome for call in log.calls]}


def bad_indices():
    far, just_past, ones = (x.to("npu") for x in (torch.tensor([1, 7]), torch.tensor([1, 4]), torch.ones(2)))
    return {
        "index": bad_index(lambda x: x[far]),
        "index_add": bad_index(lambda x: x.index_add_(0, just_past, ones)),
    }


def compile_on_device(kernel, grid, args, options):
    def launch(grid, values):
        pointed = [triton_compile.Address(v.dtype, v.data_ptr()) if torch.is_tensor(v) else v for v in values]
        triton_interpreter.interpret(kernel, grid, pointed, {})

    return launch


warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")
with (
    mock.patch.multiple(stack, _triton_fault=lambda: None, hardware=lambda index: chips.PROFILES["a2"]),
    mock.patch.object(triton_compile, "compile_on_device", compile_on_device),
):
    report = {
        "before": {name: observe(name) for name in ("roll", "index_reduce")},
        "stock layouts": layouts(),
    }
    gems.enable()
    report["enabled"] = {name: observe(name) for name in CALLS}
    report["float64"] = observe("index_reduce", VALUES.double())
    report |= {"layouts": layouts(), "formats": formats(), "bad indices": bad_indices()}
    with gems.use(check_indices=False):
        report["unchecked"] = bad_indices()
    with gems.record() as on_cpu:
        VALUES.roll(1, 0)
    report["cpu"] = len(on_cpu.calls)
    gems.disable()
    report["after"] = {name: observe(name) for name in ("roll", "index_reduce")}
    torch_npu.lose_operators()
    with gems.use():
        report["bare"] = observe("roll")
print(json.dumps(report))
