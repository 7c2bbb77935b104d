import pytest
import torch

from gems_core.plugin import Operand, Plan, Pointer
from gems_core.runtime.memory import Memory


@pytest.mark.parametrize(("length", "offset", "is_near"), [(64, 0, True), (2**29, 0, False), (64, 63, False)])
def test_only_a_pointer_to_the_start_of_a_small_tensor_may_take_unsigned_offsets(length, offset, is_near):
    memory = Memory(Plan([]), {"source": Operand((length,), (1,), torch.float32)})
    assert memory.place(Pointer("source", torch.float32, offset)).is_within_2_gib == is_near
