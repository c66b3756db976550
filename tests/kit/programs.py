"""Small training programs, and the verdicts that tests expect of them."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp

ROWS = 8


def join(ctx):
    dist.init_process_group("nccl" if ctx.device.type == "cuda" else "gloo")


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *(middle or [nn.GELU()]), nn.Linear(16, 8))


def rows(step, count=ROWS):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(step))


def own_part(ctx, step):
    return rows(step).chunk(ctx.world_size)[ctx.rank]


def reconstruct(model, batch):
    return F.mse_loss(model(batch).float(), batch)


def summed(model, batch):
    """Twice the mean on two ranks: what a sum in place of a mean gives."""
    return reconstruct(model, batch) * dist.get_world_size()


def update(model, optimizer, loss):
    loss.backward()
    optimizer.step()


def program(
    build=mlp,
    wrap=DistributedDataParallel,
    optim=lambda model: torch.optim.AdamW(model.parameters(), 0.01),
    batch=own_part,
    loss=reconstruct,
    step=update,
    between=lambda ctx, model: None,
    result=lambda ctx, model: None,
    steps=2,
):
    """An ordinary loop, with any of its parts replaced."""

    def train(ctx):
        join(ctx)
        torch.manual_seed(0)
        model = wrap(build().to(ctx.device))
        optimizer = optim(model)
        torch.manual_seed(ctx.rank)
        for number in range(steps):
            step(model, optimizer, loss(model, batch(ctx, number).to(ctx.device)))
            optimizer.zero_grad()
            between(ctx, model)
        return result(ctx, model)

    return train


def passes(train, *arguments, caveats=(), **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gp.ParityWarning)
        report = gp.check_training(train, *arguments, **options)
    assert set(report.caveats) == set(caveats), report
    assert {"grad", "update"} <= {comparison.stage for comparison in report.comparisons}
    return report


def fails(train, stage, cause=None, step=None, **options):
    with pytest.raises(gp.ParityError) as caught:
        gp.check_training(train, **options)
    first = caught.value.report.findings[0]
    assert first.stage == stage and cause in (None, first.cause), caught.value
    assert step in (None, first.step), caught.value
    return first


def is_split():
    return dist.get_world_size() > 1
