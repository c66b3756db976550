"""Prints what two faults of Lightning's Trainer do on two ranks.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 lightning_trainer.py
"""

import os
import sys
import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch.utils.data import DataLoader

ROWS = torch.arange(16.0)[:, None]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Linear(1, 4)
        self.head = torch.nn.Linear(4, 1)
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch.flatten().tolist())
        return self.head(self.backbone(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 1e-3)


def fit(epochs, resume=None, workers=0, callbacks=()):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=epochs, callbacks=list(callbacks), **quiet
    )
    model = Model()
    trainer.fit(model, DataLoader(ROWS, 8, shuffle=True, num_workers=workers), ckpt_path=resume)
    return trainer, model


with tempfile.TemporaryDirectory() as own:
    trainer, first = fit(epochs=1, workers=1)
    path = trainer.strategy.broadcast(f"{own}/last.ckpt")
    trainer.save_checkpoint(path)
    _, resumed = fit(epochs=2, resume=path, workers=1)
    trainer.print("The resumed epoch has the order of epoch 0:", resumed.seen == first.seen)

trainer, model = fit(epochs=3, callbacks=[BackboneFinetuning(unfreeze_backbone_at_epoch=1)])
weights = trainer.strategy.all_gather(model.backbone.weight.detach())
trainer.print("The thawed backbone differs between the ranks:", not torch.equal(*weights))

# Now and then, gloo aborts a rank whose Python shuts down straight after a collective.
torch.distributed.barrier()
sys.stdout.flush()
os._exit(0)
