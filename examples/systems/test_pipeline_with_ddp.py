"""Two replicas of a two-stage pipeline, each stage in DDP."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp


def replicate_stage(stage, ctx):
    return DistributedDataParallel(stage, process_group=ctx.mesh.get_group("dp"))


def check(schedule):
    return gp.check_parity(
        lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))),
        gp.pipelined(replicate_stage, F.mse_loss, micro_batches=4, schedule=schedule),
        torch.optim.AdamW,
        (torch.randn(16, 16), torch.randn(16, 16)),
        loss_fn=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        mesh={"dp": 2, "pp": 2},
    )


def test_one_forward_one_backward():
    check("1F1B")


def test_ddp_does_not_reduce_under_a_zero_bubble_schedule():
    with pytest.raises(gp.ParityError, match="not_reduced"):
        check("InterleavedZeroBubble")
