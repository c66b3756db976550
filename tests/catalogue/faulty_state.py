"""Faults in the set-up, in the hooks and in the optimizer."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.correct import FP16_LOSS, on_tp, with_own_optimizer, with_schedule
from catalogue.entries import ADAM, SGD, faulty, on_lm, on_mlp

OPTIMIZER, STATE = "clipping and the optimizer", "buffers, initialisation, random state"
TYING = "tying and freezing"
TIED = partial(models.Transformer, tied=True)


@faulty(OPTIMIZER, "after_backward", "scaled")
def clips_by_the_norm_of_its_own_shard():
    def wrap(model, ctx):
        return p.fsdp1(model, ctx, use_orig_params=False)

    return on_lm(wrap, after_backward=p.clip)


@faulty(OPTIMIZER, "after_backward", "scaled")
def clipping_forgotten_on_the_ranks():
    def wrap(model):
        return gp.Setup(p.fsdp2(model), after_backward=lambda model: None)

    return on_lm(wrap, after_backward=p.clip)


@faulty(OPTIMIZER, "after_backward", "scaled")
def clips_before_unscaling():
    wrap = p.with_scaler(FP16_LOSS, after_backward=lambda model, scaler, optimizer: p.clip(model))
    return on_lm(wrap, loss_fn=FP16_LOSS, after_backward=p.clip)


@faulty(OPTIMIZER, "after_backward", "replicas_differ")
def gradient_noise_drawn_on_each_rank():
    def add_noise(model):
        for param in model.parameters():
            param.grad.add_(torch.randn_like(param), alpha=1e-4)

    return on_mlp(DDP, after_backward=add_noise)


@faulty(OPTIMIZER, "setup", "not_in_optimizer")
def optimizer_made_before_sharding():
    def wrap(model):
        optimizer = ADAM(model.parameters())
        return gp.Setup(p.fsdp2(model), optimizer=optimizer)

    return on_lm(wrap)


@faulty(OPTIMIZER, "update", "scaled")
def learning_rate_scaled_by_the_world_size():
    return on_lm(with_own_optimizer(partial(ADAM, lr=2e-2)))


@faulty(OPTIMIZER, "update", "scaled")
def scheduler_stepped_once_for_each_rank():
    def wrap(model):
        optimizer, scheduler = with_schedule(model.parameters())
        return gp.Setup(
            DDP(model), optimizer=(optimizer, scheduler), after_step=lambda model: scheduler.step()
        )

    return on_mlp(wrap, optim=with_schedule)


@faulty(OPTIMIZER, "update", "hyperparameter")
def another_beta_on_the_ranks():
    return on_mlp(with_own_optimizer(partial(ADAM, betas=(0.9, 0.95))))


@faulty(OPTIMIZER, "update", "optimizer_state")
def optimizer_built_anew_at_each_step():
    def step(model, optimizer):
        optimizer.state.clear()
        optimizer.step()

    return on_lm(lambda model: gp.Setup(p.fsdp2(model), step=step))


@faulty(OPTIMIZER, "update", "weight_decay")
def flat_parameters_lose_the_groups_without_decay():
    def groups(model):
        params = list(model.parameters())
        matrices = {"params": [p for p in params if p.dim() > 1], "weight_decay": 0.1}
        vectors = {"params": [p for p in params if p.dim() < 2], "weight_decay": 0.0}
        return torch.optim.AdamW([matrices, vectors], lr=1e-3)

    return on_lm(p.fsdp1, optim=groups)


@faulty(OPTIMIZER, "update", "unexpected")
def fsdp1_decays_an_unused_weight():
    return on_mlp(p.fsdp1, models.Branches, optim=partial(torch.optim.AdamW, weight_decay=0.1))


@faulty(OPTIMIZER, "update", "replicas_differ")
def only_rank_zero_steps():
    def wrap(model, ctx):
        return gp.Setup(
            DDP(model), step=lambda m, optimizer: None if ctx.rank else optimizer.step()
        )

    return on_mlp(wrap, optim=SGD)


@faulty(OPTIMIZER, "update", "missing")
def gradients_cleared_before_the_step():
    def step(model, optimizer):
        optimizer.zero_grad()
        optimizer.step()

    return on_lm(lambda model: gp.Setup(p.fsdp2(model), step=step))


@faulty(OPTIMIZER, "update", "precision")
def sharded_muon_not_declared():
    muon = partial(torch.optim.Muon, lr=1e-2)
    return on_tp(on=on_mlp, builder=partial(models.mlp, bias=False), optim=muon)


@faulty(OPTIMIZER, "after_step", "unexpected")
def weights_clamped_on_the_ranks_only():
    def clamp(model):
        for param in model.parameters():
            param.detach().clamp_(-0.2, 0.2)

    return on_mlp(lambda model: gp.Setup(DDP(model), after_step=clamp))


@faulty(STATE, "setup", "replicas_differ")
def ranks_seeded_apart_and_never_synchronised():
    return on_mlp(partial(DDP, init_sync=False), options=gp.Options(init="per_rank"))


@faulty(STATE, "setup", "localized")
def fsdp2_over_ranks_seeded_apart():
    return on_lm(p.fsdp2, options=gp.Options(init="per_rank"))


@faulty(STATE, "setup", "missing")
def meta_initialisation_loses_a_constant_buffer():
    def wrap(model, ctx):
        model.to("meta").to_empty(device=ctx.device)
        for buffer in model.buffers():
            buffer.zero_()  # what to_empty leaves, made repeatable
        model.linear.reset_parameters()
        return gp.Setup(DDP(model), own_init=True)

    return on_mlp(wrap, models.Centred)


@faulty(STATE, "setup", "precision")
def master_weights_cast_to_bfloat16():
    return on_lm(lambda model: DDP(model.bfloat16()), precision=torch.bfloat16)


@faulty(STATE, "buffer", "replicas_differ")
def running_mean_never_pooled():
    return on_mlp(p.fsdp2, models.Centred, options=gp.Options(replicated_buffers=["mean"]))


@faulty(STATE, "buffer", "scaled")
def running_variance_summed_over_the_ranks():
    def pool(model):
        variance = model.module[1].running_var
        dist.broadcast(variance, 0)
        dist.all_reduce(variance)

    return on_mlp(lambda model: gp.Setup(DDP(model), after_step=pool), models.normed_mlp)


@faulty(STATE, "loss", "training_mode")
def left_in_eval_mode():
    return on_mlp(lambda model: DDP(model.eval()), models.normed_mlp)


@faulty(STATE, "loss", "replicas_differ")
def tensor_parallel_ranks_drop_different_units():
    def wrap(model, ctx):
        torch.manual_seed(ctx.rank)
        p.tensor_parallel(model[1], ctx)

    return on_tp(
        wrap,
        on=on_mlp,
        builder=lambda: nn.Sequential(models.Centred(), models.mlp(), nn.Dropout(0.5)),
    )


@faulty(STATE, "grad", "unknown", "layers.1.dropout")
def recomputation_draws_another_mask():
    def wrap(model):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        model.layers[1] = checkpoint_wrapper(model.layers[1], preserve_rng_state=False)
        return DDP(model)

    return on_lm(wrap, partial(models.Transformer, dropout=0.2))


@faulty(TYING, "setup", "untied")
def tensor_parallel_unties_the_head():
    def wrap(model, ctx):
        parallelize_module(model.head, ctx.mesh, ColwiseParallel(output_layouts=Replicate()))

    return on_tp(wrap, builder=TIED)


@faulty(TYING, "setup", "untied")
def reload_with_assign_unties_the_head():
    def wrap(model):
        model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
        return DDP(model)

    return on_lm(wrap, TIED)


@faulty(TYING, "setup", "requires_grad")
def new_parameter_unfreezes_the_embedding():
    def wrap(model):
        model.embed.weight = nn.Parameter(model.embed.weight.detach())
        return p.fsdp2(model)

    return on_lm(wrap, lambda: models.frozen(models.Transformer(), "embed"))


@faulty(TYING, "grad", "not_reduced")
def unfrozen_after_ddp_was_built():
    def wrap(model):
        ddp = DDP(models.frozen(model, "layers.1"))
        return ddp.requires_grad_(True)

    return on_lm(wrap)
