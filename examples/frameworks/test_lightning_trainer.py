"""Lightning's Trainer, unchanged."""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gradparity as gp

lightning = pytest.importorskip("lightning", reason="lightning is not installed")


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(16, 4), nn.Linear(4, 16)

    def training_step(self, batch):
        return F.mse_loss(self.decoder(self.encoder(batch).tanh()), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def train(ctx, **changes):
    devices = int(os.environ["LOCAL_WORLD_SIZE"])  # Ranks that share a GPU pose as machines.
    trainer = lightning.Trainer(
        accelerator=ctx.device.type,
        devices=devices,
        num_nodes=ctx.world_size // devices,
        max_steps=3,
        gradient_clip_val=0.1,
        default_root_dir=ctx.folder,
        logger=False,
        enable_progress_bar=False,
        **changes,
    )
    rows = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
    trainer.fit(Autoencoder(), DataLoader(rows, 8 // ctx.world_size))


def test_two_ranks_train_like_one():
    assert gp.check_training(train).steps == 3


def test_ranks_without_a_distributed_sampler_are_caught():
    with pytest.raises(gp.ParityError) as caught:
        gp.check_training(partial(train, use_distributed_sampler=False))
    first = caught.value.report.findings[0]
    assert (first.stage, first.cause) == ("data", "duplicated_data")
