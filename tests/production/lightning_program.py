"""One step of Lightning's DDP, which starts the second rank by running this file again."""

import sys

import lightning
import torch


class Shifted(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))

    def training_step(self, batch):
        return self.weight.roll(1).gather(0, torch.tensor([self.global_rank, 3])).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


model = Shifted()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=1, barebones=True, default_root_dir=sys.argv[1]
)
trainer.fit(model, torch.utils.data.DataLoader(range(2)))
assert model.weight.tolist() == [-0.5, 0, -1, -0.5]
