"""The wrappers that the set-ups are made of."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue.models import Layer

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
HSDP = {"dp_replicate": 2, "dp_shard": 2}
TP = {"tp": 2}
DP_TP = {"dp": 2, "tp": 2}


def clip(model, limit=0.05):
    nn.utils.clip_grad_norm_(model.parameters(), limit)


def fsdp2(model, **options):
    for layer in getattr(model, "layers", ()):
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def hsdp(model, ctx):
    return fsdp2(model, mesh=ctx.mesh)


def fsdp1(model, ctx, **options):
    options = {"auto_wrap_policy": ModuleWrapPolicy([Layer]), "use_orig_params": True} | options
    return FullyShardedDataParallel(model, device_id=ctx.device, **options)


def tensor_parallel(model, ctx):
    """For a transformer, or for an MLP of two linear layers."""
    columns, rows = ("query", "key", "value", "up", "0"), ("out", "down", "2")
    for name, module in list(model.named_modules()):
        leaf = name.rpartition(".")[2]
        if isinstance(module, nn.Linear) and leaf in columns + rows:
            style = ColwiseParallel() if leaf in columns else RowwiseParallel()
            parallelize_module(module, ctx.mesh["tp"], style)
    return model


def fsdp2_over_tensor_parallel(model, ctx, **options):
    return fsdp2(tensor_parallel(model, ctx), mesh=ctx.mesh["dp"], **options)


def sequence_parallel_norms(model, ctx):
    from torch.distributed.tensor import Replicate

    whole, cut = Replicate(), Shard(1)
    for layer in model.layers:
        for style in (
            PrepareModuleInput(input_layouts=whole, desired_input_layouts=cut),
            SequenceParallel(),
            PrepareModuleOutput(output_layouts=cut, desired_output_layouts=whole),
        ):
            parallelize_module(layer.before_feed, ctx.mesh["tp"], style)
    return model


def with_hook(hook, **options):
    def wrap(model):
        ddp = DDP(model, **options)
        ddp.register_comm_hook(None, hook)
        return ddp

    return wrap


def reducing(reduce):
    """DDP, with `reduce(flat gradients)` working in place of its all-reduce."""

    def hook(state, bucket):
        reduce(bucket.buffer())
        devices = [bucket.buffer().device] if bucket.buffer().is_cuda else None
        done = torch.futures.Future(devices=devices)
        done.set_result(bucket.buffer())
        return done

    return with_hook(hook)


def mean_times(factor):
    def reduce(flat):
        dist.all_reduce(flat)
        flat.mul_(factor / dist.get_world_size())

    return reducing(reduce)


def on_wire(dtype):
    def reduce(flat):
        wire = flat.to(dtype).div_(dist.get_world_size())
        dist.all_reduce(wire)
        flat.copy_(wire)

    return reducing(reduce)


def by_hand(loss_fn, reduce):
    """No wrapper: `reduce(name, grad)` runs on each gradient after backward."""

    def forward_backward(model, batch):
        loss = loss_fn(model, batch)
        loss.backward()
        for name, param in model.named_parameters():
            reduce(name, param.grad)
        return loss.detach()

    return partial(gp.Setup, forward_backward=forward_backward)


def average(name, grad, group=None):
    dist.all_reduce(grad, group=group)
    grad.div_(dist.get_world_size(group))


def with_scaler(loss_fn, wrapper=DDP, init_scale=2.0**10, after_backward=None):
    """`after_backward(model, scaler, optimizer)` is the ranks' own."""

    def wrap(model, ctx):
        scaler = torch.amp.GradScaler(ctx.device.type, init_scale=init_scale)

        def forward_backward(model, batch):
            loss = loss_fn(model, batch)
            scaler.scale(loss).backward()
            return loss.detach()

        def step(model, optimizer):
            scaler.step(optimizer)
            scaler.update()

        def hook(model, ctx):
            after_backward(model, scaler, ctx.optimizer)

        return gp.Setup(
            wrapper(model),
            forward_backward=forward_backward,
            step=step,
            grad_scale=scaler.get_scale,
            after_backward=hook if after_backward else None,
        )

    return wrap


def float8(model, all_gather=False, device=None):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    emulate = (device or next(model.parameters()).device).type != "cuda"
    config = Float8LinearConfig(emulate=emulate, enable_fsdp_float8_all_gather=all_gather)
    return convert_to_float8_training(model, config=config)


def precompute_scales(model):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(model)
