"""Reported faults of data parallel: reductions, accumulation, losses, fused layers and state."""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.correct import GLOBAL
from catalogue.entries import LOSS, on_lm, on_mlp, reported
from catalogue.layers import is_rank


@reported("verl-project/verl/issues/7493", "grad", "not_reduced")
def shard_group_of_one_rank(fixed):
    def wrap(model, ctx):
        return p.fsdp2(model, mesh=ctx.mesh if fixed else ctx.mesh["dp_shard"])

    return on_mlp(wrap, mesh={"dp_replicate": 2, "dp_shard": 1})


def with_main_grads(add, finish=lambda total, last: p.average("", total)):
    """Four micro-batches, whose gradients `add(total, grad, index)` collects in a buffer."""

    def forward_backward(model, x):
        params, losses = list(model.parameters()), []
        totals = [torch.zeros_like(param) for param in params]
        for index, part in enumerate(x.chunk(4)):
            losses.append(models.squared(model, part) / 4)
            grads = torch.autograd.grad(losses[-1], params)
            totals = [add(total, grad, index) for total, grad in zip(totals, grads, strict=True)]
        for param, total, last in zip(params, totals, grads, strict=True):
            finish(total, last)
            param.grad = total
        return sum(losses).detach()

    return on_mlp(partial(gp.Setup, forward_backward=forward_backward), accumulate=4)


@reported("NVIDIA/Megatron-LM/issues/6660", "grad", "not_accumulated")
def buffer_added_to_itself_at_each_micro_batch(fixed):
    return with_main_grads(lambda total, grad, index: (total + grad) * (1 if fixed else 2))


@reported("deepspeedai/DeepSpeed/issues/1800", "grad", "precision")
def accumulated_in_bfloat16(fixed):
    dtype = torch.float32 if fixed else torch.bfloat16
    return with_main_grads(lambda total, grad, index: (total + grad).to(dtype).float())


@reported("deepspeedai/DeepSpeed/pull/7985", "grad", "replicas_differ")
def last_micro_batch_added_after_the_reduction(fixed):
    def finish(total, last):
        if fixed:
            p.average("", total.add_(last))
        else:
            p.average("", total)
            total.add_(last)

    return with_main_grads(lambda total, grad, index: total + grad * (index < 3), finish)


@reported("deepspeedai/DeepSpeed/pull/7839", "update", "scaled")
def step_unscales_a_loss_that_was_never_scaled(fixed):
    def step(model, optimizer):
        for param in model.parameters():
            param.grad.div_(1 if fixed else 2**16)
        optimizer.step()

    return on_mlp(lambda model: gp.Setup(DDP(model), step=step))


@reported("lightly-ai/lightly/issues/1977", "grad", "scaled")
def correlation_reduced_outside_autograd(fixed):
    def twins(model, x):
        left, right = model(torch.cat([x, x.flip(1)])).chunk(2)
        correlation = left.T @ right / len(x)
        if is_rank():
            correlation = correlation / dist.get_world_size()
            if fixed:
                correlation = differentiable.all_reduce(correlation)
            else:
                dist.all_reduce(correlation.detach())
        return (correlation - torch.eye(16, device=x.device)).square().sum()

    return on_mlp(DDP, loss_fn=twins)


@reported("Lightning-Universe/lightning-bolts/issues/179", "loss", "depends_on_split", LOSS)
def negatives_of_the_own_rank_only(fixed):
    def contrast(model, x):
        queries, keys = model(torch.cat([x, x.flip(1)])).chunk(2)
        labels = torch.arange(len(x), device=x.device)
        if fixed and is_rank():
            labels += len(x) * dist.get_rank()
            keys = gathered(keys, 0)
        return F.cross_entropy(queries @ keys.T, labels)

    return on_mlp(DDP, loss_fn=contrast, reference=GLOBAL)


def gathered(part, dim):
    """All ranks' parts. In backward, each part gets the sum of all ranks' gradients."""
    parts = [part * (rank == dist.get_rank()) for rank in range(dist.get_world_size())]
    return differentiable.all_reduce(torch.cat(parts, dim).contiguous())


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 100 ** -torch.linspace(0, 1, 16), persistent=False)

    def forward(self, x):
        return x * (x[:, :1] * self.inv_freq).cos()


@reported("NovaSky-AI/SkyRL/issues/1709", "setup", "replicas_differ")
def frequencies_uninitialised_beyond_rank_zero(fixed):
    def wrap(model, ctx):
        if ctx.rank:
            model[0].inv_freq.fill_(3e-12)  # what to_empty leaves, made repeatable
        if fixed:
            dist.broadcast(model[0].inv_freq, 0)
        return p.fsdp2(model)

    return on_mlp(wrap, lambda: nn.Sequential(Rotary(), models.mlp()))


class Adapted(nn.Module):
    """A linear layer with a low-rank adapter, which acts on the rows above a `threshold`."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.base, self.dropout = nn.Linear(16, 16).requires_grad_(False), nn.Dropout(dropout)
        self.down, self.up = nn.Linear(16, 4, bias=False), nn.Linear(4, 16, bias=False)
        self.threshold = -0.5

    def forward(self, x):
        active = x[:, :1] > self.threshold
        return self.base(x) + self.up(self.down(self.dropout(x))) * active


def adapted_mlp(dropout=0.0):
    return nn.Sequential(nn.Linear(16, 16), Adapted(dropout), nn.Tanh(), nn.Linear(16, 4))


@reported("huggingface/peft/issues/2826", "grad", "missing", "1")
def recomputation_forgets_where_the_adapter_acts(fixed):
    def wrap(model):
        layer = model[1]

        def forward(x):
            layer.threshold = -0.5
            output = checkpoint(Adapted.forward, layer, x, use_reentrant=False)
            layer.threshold = -0.5 if fixed else torch.inf
            return output

        layer.forward = forward
        return DDP(model)

    return on_mlp(wrap, adapted_mlp)


@reported("foundation-model-stack/fms-acceleration/issues/97", "grad", "unknown", "1.dropout")
def fused_adapter_ignores_the_mask_in_backward(fixed):
    def unmasked(module, args, output):
        return output.detach() + (args[0] - args[0].detach())

    def wrap(model):
        if not fixed:
            model[1].dropout.register_forward_hook(unmasked)
        return DDP(model)

    return on_mlp(wrap, partial(adapted_mlp, 0.25))


class Balancing(models.Experts):
    """Adds the gradient of a load-balancing loss to the router, and nothing to the output."""

    attached = True

    def forward(self, x):
        load = self.router(x).softmax(-1).mean(1).square().sum(1).mean()
        output = super().forward(x)
        return Carries.apply(output, load) if self.attached else output


class Carries(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, loss):
        return output.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_full((), 0.1)


@reported("NVIDIA-NeMo/Automodel/pull/1412", "grad", "missing", "layers.0.feed")
def balancing_loss_never_attached(fixed):
    def wrap(model):
        model.layers[0].feed.attached = fixed
        return DDP(model)

    return on_lm(wrap, partial(models.Transformer, depth=1, feed=Balancing))
