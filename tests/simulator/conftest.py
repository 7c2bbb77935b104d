import pytest
import torch

from gems_core.plugin import Copy, Hardware, Launch, Layout, Operand, Plan, Pointer
from gems_core.simulator.execute import SimulatedPlan
from gems_cuda.driver import DRIVER


@pytest.fixture
def simulate():
    """Runs ``kernel(out, source, **args)`` as the plan of ``acme.faulty``, and returns ``out``."""

    def run(
        kernel, *, out=None, source=None, grid=(1,), options=None, racy=False, launches=1, problem=None,
        view=None, chip=None, **args,
    ):  # fmt: skip
        source = torch.arange(1.0, 9.0) if source is None else source
        out = torch.zeros(8, dtype=source.dtype) if out is None else out
        tensors = [out] if out is source else [out, source]
        operands = {
            role: Operand(tuple(tensors[slot].shape), tensors[slot].stride(), tensors[slot].dtype, slot=slot)
            for role, slot in (("out", 0), ("source", len(tensors) - 1))
        }
        pointers = {role: Pointer(role, view or operand.dtype) for role, operand in operands.items()}
        launch = Launch(kernel, grid, {**pointers, **args}, options or {}, racy)
        problem = problem or Copy((out.numel(),), out.element_size(), Layout((1,)), Layout((1,)), (0,))
        hardware = Hardware(name="acme", compute_units=2, **(chip or {}))
        writable = getattr(problem, "writes", tuple(operands))
        step = SimulatedPlan(
            "acme.faulty", problem, Plan([launch] * launches), operands, writable, hardware, DRIVER
        )
        step.run(tensors, [tensor.data_ptr() for tensor in tensors])
        return out

    return run
