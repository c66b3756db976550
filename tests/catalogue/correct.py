"""Set-ups that must pass, with no tolerance given."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, ShardingStrategy
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.entries import SGD, correct, on_images, on_lm, on_mlp
from catalogue.models import Transformer

RELU = partial(Transformer, activation=F.relu)
ROUTED = partial(Transformer, depth=1, feed=models.Experts)
WIDE_RELU = partial(models.mlp, 4096, nn.ReLU)
GLOBAL = gp.Reference(batch="global")
LIKE_BF16 = gp.Reference(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
FSDP2_BF16 = partial(p.fsdp2, mp_policy=p.BF16)
FUSED = partial(torch.optim.AdamW, lr=1e-2, fused=True)
MUON = partial(torch.optim.Muon, lr=1e-2)
# foreach, the default on CUDA, cannot mix DTensors with plain tensors in older versions of torch.
PLAIN_ADAM = partial(torch.optim.Adam, lr=1e-2, foreach=False)


def many_vectors(step, rank):
    return torch.randn(256, 16)


def on_tp(wrapper=p.tensor_parallel, on=on_lm, **rest):
    return on(wrapper, **{"mesh": p.TP, "optim": PLAIN_ADAM} | rest)


def counts_tokens_globally(model):
    def loss_fn(model, batch):
        count = (batch[1] != -100).sum()
        dist.all_reduce(count)
        return models.labelled_tokens(model, batch, "sum") * dist.get_world_size() / count

    return gp.Setup(DDP(model), loss_fn=loss_fn)


def unscale_and_clip(model, scaler, optimizer):
    scaler.unscale_(optimizer)
    p.clip(model)


def with_schedule(params):
    optimizer = torch.optim.AdamW(params, lr=1e-2)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2)


def with_own_optimizer(optim):
    return lambda model: gp.Setup(DDP(model), optimizer=optim(model.parameters()))


def float8_with_fresh_scales(model):
    return gp.Setup(p.fsdp2(p.float8(model, all_gather=True)), after_step=p.precompute_scales)


FP16_LOSS = models.under_autocast(models.next_token, torch.float16)
BF16_LOSS = models.under_autocast(models.next_token, torch.bfloat16)
BF16_MODEL = {"builder": lambda: Transformer().bfloat16()}
SETUPS = {
    "ddp": lambda: on_lm(DDP),
    "ddp_on_three_ranks": lambda: on_lm(DDP, world_size=3, optim=SGD),
    "ddp_convolutions": lambda: on_images(DDP, world_size=4),
    "ddp_batch_norm": lambda: on_images(DDP, partial(models.conv_net, nn.BatchNorm2d)),
    "ddp_dropout": lambda: on_lm(DDP, partial(Transformer, dropout=0.2), accumulate=2),
    "ddp_lstm": lambda: on_lm(DDP, models.Recurrent, world_size=3),
    "ddp_routing": lambda: on_lm(DDP, ROUTED, world_size=3),
    "ddp_broadcast_buffers": lambda: on_mlp(DDP, models.Centred, accumulate=2),
    "ddp_unused": lambda: on_mlp(partial(DDP, find_unused_parameters=True), models.Branches),
    "ddp_own_seeds": lambda: on_mlp(DDP, options=gp.Options(init="per_rank")),
    "ddp_float64": lambda: on_lm(DDP, lambda: Transformer().double(), world_size=3),
    "ddp_fused_against_plain": lambda: on_lm(
        with_own_optimizer(FUSED), optim=partial(torch.optim.AdamW, lr=1e-2)
    ),
    "ddp_fused_with_coupled_decay": lambda: on_lm(
        with_own_optimizer(partial(torch.optim.Adam, lr=1e-2, weight_decay=0.01, fused=True)),
        optim=partial(torch.optim.Adam, lr=1e-2, weight_decay=0.01),
    ),
    "ddp_muon": lambda: on_mlp(DDP, partial(models.mlp, bias=False), optim=MUON),
    "replicate_accumulating": lambda: on_lm(replicate, accumulate=4, optim=with_schedule),
    "by_hand": lambda: on_mlp(p.by_hand(models.squared, p.average), world_size=3),
    "fsdp1": lambda: on_lm(p.fsdp1, RELU, world_size=3),
    "fsdp1_flat": lambda: on_lm(partial(p.fsdp1, use_orig_params=False), optim=SGD),
    "fsdp1_grad_op": lambda: on_images(
        partial(p.fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP), accumulate=2
    ),
    "fsdp2_clipped": lambda: on_lm(p.fsdp2, partial(Transformer, tied=True), after_backward=p.clip),
    "fsdp2_on_four_ranks": lambda: on_lm(p.fsdp2, ROUTED, world_size=4, optim=FUSED),
    "fsdp2_uneven": lambda: on_images(p.fsdp2, world_size=3, optim=torch.optim.RMSprop),
    "fsdp2_frozen": lambda: on_lm(p.fsdp2, lambda: models.frozen(Transformer(), "layers.0")),
    "fsdp2_muon": lambda: on_mlp(
        p.fsdp2,
        partial(models.mlp, bias=False),
        optim=MUON,
        precision=gp.Precision(optimizer=torch.bfloat16),
    ),
    "hsdp": lambda: on_lm(p.hsdp, mesh=p.HSDP, after_backward=p.clip),
    "tp": on_tp,
    "tp_relu": lambda: on_tp(builder=RELU),
    "tp_wide_relu": lambda: on_tp(builder=partial(RELU, width=128, depth=3)),
    "tp_routing": lambda: on_tp(builder=ROUTED),
    "tp_sequence_parallel": lambda: on_tp(p.sequence_parallel_norms),
    "tp_muon": lambda: on_tp(
        on=on_mlp,
        builder=partial(models.mlp, bias=False),
        optim=MUON,
        precision=gp.Precision(optimizer=torch.bfloat16),
    ),
    "fsdp2_over_tp": lambda: on_tp(p.fsdp2_over_tensor_parallel, builder=RELU, mesh=p.DP_TP),
    "global_relu": lambda: on_mlp(DDP, WIDE_RELU, many_vectors, reference=GLOBAL, accumulate=2),
    "global_max_pooling": lambda: on_images(p.fsdp2, reference=GLOBAL, accumulate=2),
    "global_routing": lambda: on_lm(DDP, ROUTED, reference=GLOBAL, world_size=3),
    "global_token_count": lambda: on_lm(
        counts_tokens_globally,
        inputs=models.padded_tokens,
        loss_fn=models.labelled_tokens,
        reference=GLOBAL,
    ),
    "bf16_declared": lambda: on_lm(FSDP2_BF16, precision=torch.bfloat16),
    "bf16_declared_relu": lambda: on_lm(FSDP2_BF16, RELU, precision=torch.bfloat16, accumulate=2),
    "bf16_declared_max_pooling": lambda: on_images(FSDP2_BF16, precision=torch.bfloat16),
    "bf16_declared_routing": lambda: on_lm(FSDP2_BF16, ROUTED, precision=torch.bfloat16),
    "bf16_declared_fsdp1": lambda: on_lm(
        partial(p.fsdp1, mixed_precision=MixedPrecision(torch.bfloat16)), precision=torch.bfloat16
    ),
    "bf16_declared_autocast": lambda: on_lm(
        lambda model: gp.Setup(DDP(model), loss_fn=BF16_LOSS), precision=torch.bfloat16
    ),
    "bf16_like_for_like": lambda: on_lm(FSDP2_BF16, ROUTED, reference=LIKE_BF16, accumulate=2),
    "bf16_like_for_like_reduced_in_bf16": lambda: on_lm(
        partial(p.fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)),
        reference=gp.Reference(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16),
        world_size=3,
    ),
    "bf16_weights": lambda: on_lm(DDP, **BF16_MODEL, world_size=3),
    "bf16_weights_clipped": lambda: on_lm(p.fsdp2, **BF16_MODEL, after_backward=p.clip),
    "bf16_weights_tp": lambda: on_tp(**BF16_MODEL),
    "bf16_autocast_tp_routing": lambda: on_tp(builder=ROUTED, loss_fn=BF16_LOSS),
    "bf16_on_the_wire": lambda: on_lm(
        p.on_wire(torch.bfloat16), precision=gp.Precision(reduce=torch.bfloat16), world_size=4
    ),
    "fp16_on_the_wire": lambda: on_lm(p.on_wire(torch.float16), precision=torch.float16),
    "fp16_scaler": lambda: on_lm(
        p.with_scaler(FP16_LOSS, after_backward=unscale_and_clip),
        loss_fn=FP16_LOSS,
        after_backward=p.clip,
    ),
    "fp16_scaler_declared": lambda: on_lm(p.with_scaler(FP16_LOSS), precision=torch.float16),
    "float8": lambda: on_lm(
        lambda model: p.fsdp2(p.float8(model)), reference=gp.Reference(p.float8), world_size=3
    ),
    "float8_precomputed_scales": lambda: on_lm(
        float8_with_fresh_scales, reference=gp.Reference(p.float8)
    ),
}

for name, describe in SETUPS.items():
    correct(name, describe)
