"""Lightning Fabric's DDP strategy, on the ranks that gradparity has started."""

from functools import partial

import pytest
import torch
from torch import nn

import gradparity as gp

lightning = pytest.importorskip("lightning.fabric", reason="lightning is not installed")

ADAMW = partial(torch.optim.AdamW, lr=1e-2)
MICRO_BATCHES = 2


def build_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


def loss_fn(model, batch):
    return model(batch).square().mean()


def join_ranks(ctx):
    """Under torchrun's environment, Fabric joins the existing ranks rather than start its own."""
    strategy = lightning.strategies.DDPStrategy(
        parallel_devices=[ctx.device] * ctx.world_size,
        cluster_environment=lightning.plugins.environments.TorchElasticEnvironment(),
    )
    fabric = lightning.Fabric(accelerator=ctx.device.type, strategy=strategy)
    fabric.launch()
    return fabric


def set_up(model, ctx, sync_at=MICRO_BATCHES - 1):
    fabric = join_ranks(ctx)
    model, optimizer = fabric.setup(model, ADAMW(model.parameters()))

    def forward_backward(model, batch):
        losses = []
        for index, micro_batch in enumerate(batch.chunk(MICRO_BATCHES)):
            with fabric.no_backward_sync(model, enabled=index != sync_at):
                losses.append(loss_fn(model, micro_batch))
                fabric.backward(losses[-1] / MICRO_BATCHES)
        return torch.stack(losses).mean()

    return gp.Setup(model, optimizer=optimizer, forward_backward=forward_backward)


def check(wrapper):
    return gp.check_parity(
        build_model,
        wrapper,
        ADAMW,
        lambda step, rank: torch.randn(8, 16),
        loss_fn=loss_fn,
        accumulate=MICRO_BATCHES,
    )


def test_fabric_trains_like_the_plain_model():
    check(set_up)


def test_syncing_the_first_micro_batch_instead_of_the_last_is_caught():
    with pytest.raises(gp.ParityError) as caught:
        check(partial(set_up, sync_at=0))
    first = caught.value.report.findings[0]
    assert (first.stage, first.cause) == ("grad", "replicas_differ")
