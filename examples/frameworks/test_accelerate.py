"""Accelerate's own training loop, with gradient accumulation and clipping."""

from functools import partial

import pytest
import torch
from torch import nn

import gradparity as gp

accelerate = pytest.importorskip("accelerate", reason="accelerate is not installed")

ADAMW = partial(torch.optim.AdamW, lr=1e-2)
MICRO_BATCHES = 2
MAX_NORM = 0.05


def build_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


def loss_fn(model, batch):
    return model(batch).square().mean()


def prepare(model, ctx, divide_by=1):
    accelerator = accelerate.Accelerator(
        cpu=ctx.device.type == "cpu", gradient_accumulation_steps=MICRO_BATCHES
    )
    model, optimizer = accelerator.prepare(model, ADAMW(model.parameters()))

    def forward_backward(model, batch):
        losses = []
        for micro_batch in batch.chunk(MICRO_BATCHES):
            with accelerator.accumulate(model):
                losses.append(loss_fn(model, micro_batch))
                accelerator.backward(losses[-1] / divide_by)
        return torch.stack(losses).mean()

    return gp.Setup(
        model,
        optimizer=optimizer,
        forward_backward=forward_backward,
        after_backward=lambda model: accelerator.clip_grad_norm_(model.parameters(), MAX_NORM),
    )


def check(wrapper):
    return gp.check_parity(
        build_model,
        wrapper,
        ADAMW,
        lambda step, rank: torch.randn(8, 16),
        loss_fn=loss_fn,
        after_backward=lambda model: nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM),
        accumulate=MICRO_BATCHES,
    )


def test_accelerate_trains_like_the_plain_model():
    report = check(prepare)
    assert any(comparison.stage == "after_backward" for comparison in report.comparisons)
    assert not any("never clipped" in note for note in report.notes)


def test_dividing_the_loss_as_well_is_caught():
    """`accelerator.backward` already divides by the number of micro-batches."""
    with pytest.raises(gp.ParityError) as caught:
        check(partial(prepare, divide_by=MICRO_BATCHES))
    first = caught.value.report.findings[0]
    assert (first.stage, first.cause) == ("grad", "scaled")
    assert first.factor == pytest.approx(1 / MICRO_BATCHES)
