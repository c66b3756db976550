"""Accelerate's own training loop, with its data loader, gradient accumulation and clipping."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradparity as gp

accelerate = pytest.importorskip("accelerate", reason="accelerate is not installed")

ROWS_IN_AN_UPDATE = 16


def train(ctx, divides_too=False):
    micro_batches = 2 if ctx.world_size > 1 else 1
    accelerator = accelerate.Accelerator(
        cpu=ctx.device.type == "cpu", gradient_accumulation_steps=micro_batches
    )
    accelerate.utils.set_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    loader = DataLoader(torch.randn(48, 16), ROWS_IN_AN_UPDATE // ctx.world_size // micro_batches)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(batch).square().mean()
            accelerator.backward(loss / micro_batches if divides_too else loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()


def test_two_ranks_train_like_one():
    assert gp.check_training(train).steps == 3


def test_dividing_the_loss_as_well_is_caught():
    """`accelerator.backward` already divides by the number of micro-batches."""
    with pytest.raises(gp.ParityError) as caught:
        gp.check_training(partial(train, divides_too=True))
    first = caught.value.report.findings[0]
    assert (first.stage, first.cause) == ("grad", "scaled")
    assert first.factor == pytest.approx(1 / 2, rel=1e-4)
