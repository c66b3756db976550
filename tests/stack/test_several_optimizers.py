"""Several optimizers and schedulers, a scaler, and a scheduler that follows a metric."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, Adam, AdamW, Muon, SparseAdam
from torch.optim.lr_scheduler import LinearLR, ReduceLROnPlateau

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.layers import summed
from kit.checks import check_lm, check_mlp, compared, exempted, failure, verdict


def muon_beside_adamw(params, scheduled=2):
    optimizers = [Muon(params[::2], lr=1e-2), AdamW(params[1::2], lr=1e-2)]
    return optimizers, [LinearLR(optimizer, 0.5) for optimizer in optimizers][:scheduled]


def test_muon_beside_adamw():
    check = partial(check_mlp, optim=muon_beside_adamw, steps=2)
    assert check(DDP).worst.error == 0
    one_schedule = partial(muon_beside_adamw, scheduled=1)
    report = failure(check, lambda model: gp.Setup(DDP(model), optimizer=one_schedule))
    assert verdict(report) == ("update", "0.bias", "scaled") and report.findings[0].step == 1


def average_as_dense(name, grad):
    dense = grad.to_dense()
    p.average(name, dense)
    grad.copy_(dense.to_sparse(1) if grad.is_sparse else dense)


def test_sparse_beside_dense(device):
    def wrap(model, **own):
        if device == "cuda":  # NCCL has no sparse all-reduce
            return p.by_hand(models.squared, average_as_dense)(model, **own)
        return gp.Setup(DDP(model), **own)

    check = partial(
        check_lm,
        builder=lambda: nn.Sequential(nn.Embedding(models.WORDS, 8, sparse=True), nn.Linear(8, 4)),
        loss_fn=models.squared,
        optim=lambda params: [SparseAdam(params[:1]), Adam(params[1:])],
    )
    assert not check(wrap).caveats
    report = failure(check, partial(wrap, step=lambda _, both: both[1].step()))
    assert verdict(report) == ("update", "0.weight", "missing")


def test_a_parameter_in_two_optimizers():
    both = lambda params: [Adam(params), SGD(params[:1], 0.1)]  # noqa: E731
    assert check_mlp(DDP, optim=both).worst.error == 0
    report = failure(check_mlp, lambda model: gp.Setup(DDP(model), optimizer=both), optim=Adam)
    assert verdict(report)[:2] == ("update", "0.weight")


def test_a_scaler_unscales_before_the_shared_hook():
    def wrap(model, ctx, **own):
        return gp.Setup(DDP(model), scaler=torch.amp.GradScaler(ctx.device.type, 1024), **own)

    loss_fn = models.under_autocast(models.squared, torch.float16)
    check = partial(check_mlp, loss_fn=loss_fn, after_backward=p.clip)
    assert compared(check(wrap), "after_backward")
    report = failure(check, partial(wrap, after_backward=p.clip))
    assert verdict(report)[::2] == ("after_backward", "scaled") and "unscale_" in str(report)


class HalfOnTheWayBack(nn.Module):
    def forward(self, x):
        return x.half().float()


def test_a_scaler_skips_only_the_optimizer_that_overflowed():
    def wrap(model, ctx, first_rate=0.1):
        def step(model, optimizers):
            is_first = scaler.get_scale() > 2**20
            optimizers[1].param_groups[0]["lr"] = first_rate if is_first else 0.1
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()

        scaler = torch.amp.GradScaler(ctx.device.type, 2.0**30, backoff_factor=2**-20)
        return gp.Setup(DDP(model), scaler=scaler, step=step)

    check = partial(
        check_mlp,
        builder=partial(models.mlp, activation=HalfOnTheWayBack),
        optim=lambda params: [Adam(params[:2]), SGD(params[2:], 0.1)],
    )
    assert exempted(check(wrap), "overflow")
    first = failure(check, partial(wrap, first_rate=0.2)).findings[0]
    assert (first.step, first.name, first.cause) == (0, "2.weight", "scaled"), first


def test_a_plateau_scheduler_is_stepped_by_the_hook():
    def optim(params):
        return (optimizer := Adam(params)), ReduceLROnPlateau(optimizer, patience=1)

    def after_step(model, ctx, pool=summed):
        errors = torch.tensor(10.0 + (2 * ctx.rank - ctx.world_size + 1) * ctx.step).to(ctx.device)
        ctx.scheduler.step(pool(errors) / ctx.world_size)
        model[1].running_var *= 0.9  # has the reference repeat this hook for each rank

    check = partial(check_mlp, fully_shard, models.normed_mlp, optim=optim, steps=4)
    rest = {"reference": gp.Reference(batch="per_rank")}
    assert check(after_step=after_step, **rest).worst.error < 1e-5
    report = failure(check, after_step=partial(after_step, pool=lambda own: own), **rest)
    assert report.findings[0].step == 3 and "lr is 0.001 on the ranks" in report.findings[0].detail


def test_an_optimizer_that_needs_a_closure_is_refused():
    class Sharpness(SGD):
        def step(self, closure):
            super().step(closure)

    with pytest.raises(TypeError, match="Sharpness cannot be checked: it takes a closure"):
        check_mlp(DDP, optim=lambda params: (o := Sharpness(params), LinearLR(o)))
