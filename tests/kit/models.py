"""Small models and wrappers that the catalogue does not have."""

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(x * self.gain).tanh()


class Net(nn.Module):
    def __init__(self, width=8, depth=2):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.blocks(x))


def seeded_net(ctx, **sizes):
    torch.manual_seed(0)
    return Net(**sizes).to(ctx.device)


def fsdp1(model, ctx, *, manual=False, **options):
    options["device_id"] = ctx.device
    if not manual:
        policy = ModuleWrapPolicy([Block])
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)
    for index, block in enumerate(model.blocks):
        model.blocks[index] = FullyShardedDataParallel(block, **options)
    return FullyShardedDataParallel(model, **options)


def fsdp2(model, ctx, **options):
    options.setdefault("mesh", ctx.mesh)
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def fp8_ddp(model, state=None, **options):
    ddp = DistributedDataParallel(model, **options)
    ddp.register_comm_hook(state, gp.fp8_compress_hook)
    return ddp


def ddp_stage(stage, ctx, **options):
    return DistributedDataParallel(stage, process_group=ctx.mesh.get_group("dp"), **options)


def fsdp2_stage(stage, ctx):
    return fully_shard(stage, mesh=ctx.mesh["dp"])


def train(model, ctx, *, width=8, steps=1, optimizer=None, input_grad=True):
    for _ in range(steps):
        batch = torch.full((4, width), ctx.rank + 0.5, device=ctx.device, requires_grad=input_grad)
        model(batch).sum().backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
