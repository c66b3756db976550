"""Reported faults of whole programs: samplers, schedules, scalers, metrics and resuming."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.correct import with_schedule
from catalogue.entries import ADAM, on_mlp, reported

ROWS = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))


def begin(ctx):
    dist.init_process_group("nccl" if ctx.device.type == "cuda" else "gloo")
    model = DDP(models.mlp().to(ctx.device))
    return model, ADAM(model.parameters())


def own_batches(ctx):
    return ROWS[ctx.rank :: ctx.world_size].to(ctx.device).chunk(2)


def update(model, optimizer, x):
    models.squared(model, x).backward()
    optimizer.step()
    optimizer.zero_grad()


@reported("huggingface/datasets/issues/5360", "data", "duplicated_data")
def stream_not_split_between_the_ranks(fixed):
    def train(ctx):
        model, optimizer = begin(ctx)
        stream = ROWS[ctx.rank :: ctx.world_size] if fixed else ROWS
        for x in stream.split(8 // ctx.world_size)[:2]:
            update(model, optimizer, x.to(ctx.device))

    return {"train": train}


@reported("huggingface/accelerate/issues/2926", "update", "scaled")
def prepared_scheduler_steps_once_for_each_rank(fixed):
    def train(ctx):
        model, optimizer = begin(ctx)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        for x in own_batches(ctx):
            update(model, optimizer, x)
            for _ in range(1 if fixed else ctx.world_size):
                scheduler.step()

    return {"train": train}


@reported("Lightning-AI/pytorch-lightning/issues/9330", "after_backward", "scaled")
def trainer_clips_before_it_unscales(fixed):
    def train(ctx, scales=True):
        model, optimizer = begin(ctx)
        scaler = torch.amp.GradScaler(ctx.device.type, init_scale=1024, enabled=scales)
        for x in own_batches(ctx):
            scaler.scale(models.squared(model, x)).backward()
            if fixed:
                scaler.unscale_(optimizer)
            p.clip(model)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return {"train": train, "against": lambda ctx: train(ctx, scales=False)}


@reported("pytorch/pytorch/issues/25162", "result", "unknown")
def validation_counts_the_samplers_padding(fixed):
    def train(ctx):
        model, optimizer = begin(ctx)
        update(model, optimizer, own_batches(ctx)[0])
        held_out = ROWS[:7].flip(1)
        own = range(ctx.rank, 7, ctx.world_size) if fixed else DistributedSampler(held_out)
        with torch.no_grad():
            errors = model.module(held_out[list(own)].to(ctx.device)).square().mean(1)
        dist.all_reduce(totals := torch.stack([errors.sum(), torch.ones_like(errors).sum()]))
        return {"validation": totals[0] / totals[1]}

    return {"train": train}


@reported("huggingface/accelerate/pull/4071", "data", "other_data")
def resumed_loader_falls_back_to_the_first_epoch(fixed):
    def train(ctx):
        model, optimizer = begin(ctx)
        path, done = ctx.folder / "last.pt", 0
        if ctx.restarted:
            done, weights, state = torch.load(path)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        sampler = DistributedSampler(ROWS)
        for epoch in range(done // 2, 2):
            sampler.set_epoch(epoch if fixed or done % 2 == 0 else 0)
            for x in list(DataLoader(ROWS, 8 // ctx.world_size, sampler=sampler))[done % 2 :]:
                update(model, optimizer, x.to(ctx.device))
                done += 1
                if ctx.rank == 0:
                    torch.save((done, model.state_dict(), optimizer.state_dict()), path)
                dist.barrier()

    return {"train": train, "restart": gp.Restart(after=3)}


def with_checkpoint(state_of, restore, **rest):
    def save(model, ctx):
        dcp.save(state_of(model, ctx), checkpoint_id=ctx.folder)

    def load(model, ctx):
        dcp.load(state := state_of(model, ctx), checkpoint_id=ctx.folder)
        restore(model, ctx, state)

    return on_mlp(p.fsdp2, restart=gp.Restart(after=2, save=save, load=load), **rest)


def full_state(model, ctx):
    return dict(zip(("model", "optimizer"), get_state_dict(model, ctx.optimizer), strict=True))


def restore_full_state(model, ctx, state):
    weights, moments = state["model"], state["optimizer"]
    set_state_dict(model, ctx.optimizer, model_state_dict=weights, optim_state_dict=moments)


@reported("KempnerInstitute/KempnerForge/pull/115", "update", "optimizer_state")
def fresh_optimizer_has_no_moments_to_load_into(fixed):
    def raw_state(model, ctx):
        return {"model": model.state_dict(), "optimizer": ctx.optimizer.state_dict()}

    def restore(model, ctx, state):
        model.load_state_dict(state["model"])
        ctx.optimizer.load_state_dict(state["optimizer"])

    return with_checkpoint(*(full_state, restore_full_state) if fixed else (raw_state, restore))


@reported("NVIDIA-NeMo/Automodel/issues/763", "update", "scaled")
def schedule_starts_again_after_resuming(fixed):
    def state_of(model, ctx):
        return full_state(model, ctx) | {"scheduler": ctx.scheduler.state_dict()}

    def restore(model, ctx, state):
        first = ctx.scheduler.get_last_lr()[0]
        restore_full_state(model, ctx, state)
        if fixed:
            ctx.scheduler.load_state_dict(state["scheduler"])
        else:
            ctx.optimizer.param_groups[0]["lr"] = first

    return with_checkpoint(state_of, restore, optim=with_schedule)
