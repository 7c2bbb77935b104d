"""One backward pass under accelerate, on the CPU."""

import torch
from accelerate import Accelerator


class Shifted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))

    def forward(self, index):
        return self.weight.roll(1).gather(0, index).sum()


accelerator = Accelerator(cpu=True)
model = accelerator.prepare(Shifted())
accelerator.backward(model(torch.tensor([accelerator.process_index, 3])))
assert model.module.weight.grad.tolist() == [0.5, 0, 1, 0.5]
accelerator.wait_for_everyone()
accelerator.end_training()
