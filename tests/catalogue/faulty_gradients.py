"""Faults in forward, backward and the reduction."""

import itertools
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import gradparity as gp
from catalogue import by_hand, models
from catalogue import parallel as p
from catalogue.correct import FSDP2_BF16, GLOBAL, LIKE_BF16, RELU, ROUTED, on_tp
from catalogue.entries import SGD, faulty, on_images, on_lm, on_mlp

REDUCTION, PLACEMENT, FACTOR = "missing reduction", "placement or shard", "wrong factor"
ACCUMULATION, COLLECTIVES = "accumulation and tokens", "mismatched collectives"
FLOAT8, PRECISION = "float8 scales", "undeclared precision"


@faulty(REDUCTION, "grad", "not_reduced")
def forward_goes_around_ddp():
    def around(ddp, batch):
        return models.classify(ddp.module, batch)

    return on_images(lambda model: gp.Setup(DDP(model), loss_fn=around))


@faulty(REDUCTION, "grad", "not_reduced")
def no_wrapper_at_all():
    return on_lm(lambda model: model, ROUTED, world_size=3)


@faulty(REDUCTION, "grad", "not_reduced")
def root_left_out_of_fsdp2():
    def wrap(model):
        for layer in model.layers:
            p.fsdp2(layer)

    return on_lm(wrap, optim=partial(SGD, foreach=False))


@faulty(REDUCTION, "grad", "not_reduced")
def fsdp1_ignores_a_module_that_trains():
    return on_lm(lambda model, ctx: p.fsdp1(model, ctx, ignored_modules=[model.head]))


@faulty(REDUCTION, "grad", "not_reduced")
def sync_never_turned_back_on():
    def wrap(model):
        replicate(model).set_requires_gradient_sync(False)

    return on_lm(wrap, models.Recurrent)


@faulty(REDUCTION, "grad", "not_reduced")
def hook_divides_but_never_sums():
    return on_mlp(p.reducing(lambda flat: flat.div_(2)))


@faulty(REDUCTION, "grad", "not_reduced")
def biases_left_out_in_bfloat16():
    def reduce(name, grad):
        if name.endswith("weight"):
            p.average(name, grad)

    return on_lm(p.by_hand(models.next_token, reduce), lambda: models.Transformer().bfloat16())


@faulty(REDUCTION, "grad", "replicas_differ")
def hsdp_on_the_shard_axis_only():
    return on_lm(lambda model, ctx: p.fsdp2(model, mesh=ctx.mesh["dp_shard"]), mesh=p.HSDP)


@faulty(REDUCTION, "grad", "missing")
def reentrant_checkpoint_on_an_input_without_gradient():
    def loss_fn(model, x):
        return model[2](checkpoint(model[:2], x, use_reentrant=True)).square().mean()

    def reduce(name, grad):
        if grad is not None:
            p.average(name, grad)

    return on_mlp(p.by_hand(loss_fn, reduce))


@faulty(PLACEMENT, "grad", "replicas_differ")
def partial_gradient_labelled_replicate():
    def forward_backward(model, ids):
        loss = models.next_token(model, ids)
        loss.backward()
        for param in model.parameters():
            if isinstance(grad := param.grad, DTensor):
                param.grad = DTensor.from_local(grad.to_local(), grad.device_mesh, [Replicate()])
        return loss.detach()

    return on_tp(
        lambda model, ctx: gp.Setup(
            p.sequence_parallel_norms(model, ctx), forward_backward=forward_backward
        )
    )


@faulty(PLACEMENT, "setup", "localized")
def every_rank_loads_the_first_shard():
    def wrap(model):
        whole = model[0].weight.detach().clone()
        local = p.fsdp2(model)[0].weight.detach().to_local()
        local.copy_(whole[: len(local)])

    return on_mlp(wrap)


@faulty(PLACEMENT, "grad", "localized")
def last_row_of_an_embedding_is_lost():
    def reduce(name, grad):
        p.average(name, grad)
        if name == "embed.weight":
            grad[grad.abs().sum(1).nonzero()[-1]] = 0

    return on_lm(p.by_hand(models.next_token, reduce), world_size=3)


@faulty(PLACEMENT, "grad", "localized")
def one_rank_scales_its_shard():
    def wrap(model, ctx):
        def forward_backward(model, ids):
            loss = models.next_token(model, ids)
            loss.backward()
            model.head.weight.grad.to_local().mul_(1.25 if ctx.rank == 2 else 1)
            return loss.detach()

        return gp.Setup(FSDP2_BF16(model), forward_backward=forward_backward)

    return on_lm(wrap, precision=torch.bfloat16, world_size=4)


@faulty(PLACEMENT, "loss", "unknown", "2")
def row_parallel_bias_added_on_every_rank():
    def wrap(model, ctx):
        p.tensor_parallel(model, ctx)
        model[2].register_forward_hook(lambda layer, args, out: out + layer.bias.to_local())

    return on_tp(wrap, on=on_mlp)


@faulty(PLACEMENT, "grad", "unknown", "embed")
def small_error_beside_relu_jumps():
    def wrap(model, ctx):
        p.tensor_parallel(model, ctx)
        model.embed.weight.register_hook(lambda grad: grad + 1e-4 * grad.roll(1, 1))

    return on_tp(wrap, builder=RELU)


@faulty(PLACEMENT, "grad", "non_finite")
def hook_divides_by_an_empty_count():
    def reduce(flat):
        users = (flat != 0).float()
        dist.all_reduce(users)
        dist.all_reduce(flat)
        flat.div_(2).mul_(users).div_(users)

    return on_lm(p.reducing(reduce))


@faulty(FACTOR, "grad", "scaled")
def sum_instead_of_mean():
    return on_lm(p.mean_times(4), world_size=4)


@faulty(FACTOR, "grad", "scaled")
def divided_twice():
    return on_images(p.mean_times(0.5))


@faulty(FACTOR, "grad", "scaled")
def off_by_a_ten_thousandth():
    return on_lm(p.mean_times(1.0001), RELU, world_size=3)


def divided_by(divisor, wrapper):
    def wrap(model, ctx):
        model = wrapper(model, ctx)
        model.layers[1].set_gradient_divide_factor(divisor)
        model.layers[1].set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum

    return wrap


@faulty(FACTOR, "grad", "scaled")
def divided_by_the_world_size_under_tensor_parallel():
    return on_tp(divided_by(4.0, p.fsdp2_over_tensor_parallel), mesh=p.DP_TP)


@faulty(FACTOR, "grad", "scaled")
def a_tenth_off_in_declared_bfloat16():
    return on_lm(divided_by(2.2, lambda model, ctx: FSDP2_BF16(model)), precision=torch.bfloat16)


@faulty(FACTOR, "grad", "scaled")
def a_thousandth_off_in_like_for_like_bfloat16():
    return on_lm(divided_by(2.002, lambda model, ctx: FSDP2_BF16(model)), reference=LIKE_BF16)


@faulty(FACTOR, "loss", "scaled")
def loss_divided_by_the_world_size_as_well():
    def halved(model, ids):
        return models.next_token(model, ids) / dist.get_world_size()

    return on_lm(lambda model: gp.Setup(p.fsdp2(model), loss_fn=halved))


def accumulating(micro_step):
    """`micro_step(ddp, micro-batch, is last)` does the backward and returns the loss."""

    def forward_backward(ddp, x):
        first, last = x.chunk(2)
        return (micro_step(ddp, first, False) + micro_step(ddp, last, True)).detach() / 2

    return on_mlp(lambda m: gp.Setup(DDP(m), forward_backward=forward_backward), accumulate=2)


@faulty(ACCUMULATION, "grad", "scaled")
def micro_batch_losses_not_divided():
    def micro_step(ddp, x, last):
        (loss := models.squared(ddp, x)).backward()
        return loss

    return accumulating(micro_step)


@faulty(ACCUMULATION, "grad", "replicas_differ")
def sync_on_the_first_micro_batch_only():
    def micro_step(ddp, x, last):
        ddp.require_backward_grad_sync = not last
        ((loss := models.squared(ddp, x)) / 2).backward()
        return loss

    return accumulating(micro_step)


@faulty(ACCUMULATION, "grad", "not_accumulated")
def zero_grad_between_micro_batches():
    def micro_step(ddp, x, last):
        ddp.zero_grad()
        ((loss := models.squared(ddp, x)) / 2).backward()
        return loss

    return accumulating(micro_step)


@faulty(ACCUMULATION, "loss", "depends_on_split")
def mean_of_the_ranks_means():
    return on_lm(DDP, inputs=models.padded_tokens, loss_fn=models.labelled_tokens, reference=GLOBAL)


@faulty(ACCUMULATION, "loss", "scaled")
def global_token_count_and_ddp_mean_too():
    def loss_fn(model, batch):
        count = (batch[1] != -100).sum()
        dist.all_reduce(count)
        return models.labelled_tokens(model, batch, "sum") / count

    return on_lm(
        lambda model: gp.Setup(DDP(model), loss_fn=loss_fn),
        inputs=models.padded_tokens,
        loss_fn=models.labelled_tokens,
        reference=GLOBAL,
    )


@faulty(COLLECTIVES, "collectives", "collective_mismatch")
def sum_meets_max():
    def reduce(flat):
        dist.all_reduce(flat.div_(2), dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM)

    return on_mlp(p.reducing(reduce))


@faulty(COLLECTIVES, "collectives", "collective_mismatch")
def float_meets_integer_in_a_logged_metric():
    def log(model, ctx):
        dtype = torch.int32 if ctx.rank else torch.float32
        dist.all_reduce(torch.ones(4, dtype=dtype, device=ctx.device))

    return on_mlp(lambda model: gp.Setup(DDP(model), after_step=log))


@faulty(COLLECTIVES, "grad", "replicas_differ")
def ranks_reduce_equal_shapes_in_another_order():
    def forward_backward(model, x):
        (loss := models.squared(model, x)).backward()
        layers = [model[0], model[2]][:: -1 if dist.get_rank() else 1]
        for param in (param for layer in layers for param in layer.parameters()):
            p.average("", param.grad)
        return loss.detach()

    return on_mlp(partial(gp.Setup, forward_backward=forward_backward), partial(models.mlp, 16))


@faulty(FLOAT8, "loss", "unknown", "layers.0.attention.query")
def float8_scales_go_stale():
    def wrap(model):
        p.precompute_scales(p.fsdp2(p.float8(model, all_gather=True)))

    return on_lm(wrap, reference=gp.Reference(p.float8))


@faulty(FLOAT8, "grad", "scaled")
def float8_gradient_off_by_a_hundredth():
    def float8_fsdp2(model, ctx):
        return p.fsdp2(p.float8(model, all_gather=True))

    return on_lm(divided_by(2.02, float8_fsdp2), reference=gp.Reference(p.float8))


@faulty(FLOAT8, "grad", "missing")
def one_float8_scale_for_a_whole_bucket():
    def builder():
        quiet = nn.Linear(16, 16)
        nn.init.normal_(quiet.weight, std=1e-7)
        return nn.Sequential(nn.Linear(16, 16), quiet)

    def reduce(flat):
        p.average("", flat)
        step = flat.abs().max() / 448
        flat.copy_((flat / step).clamp(-448, 448).to(torch.float8_e4m3fn).float() * step)

    return on_mlp(p.reducing(reduce), builder, precision=torch.float8_e4m3fn)


@faulty(PRECISION, "loss", "precision")
def bfloat16_policy_by_accident():
    return on_lm(FSDP2_BF16)


@faulty(PRECISION, "loss", "precision")
def autocast_on_the_ranks_only():
    loss_fn = models.under_autocast(models.classify, torch.bfloat16)
    return on_images(lambda model: gp.Setup(DDP(model), loss_fn=loss_fn))


@faulty(PRECISION, "grad", "precision")
def float16_on_the_wire_by_accident():
    return on_lm(p.on_wire(torch.float16), world_size=3)


@faulty(PRECISION, "grad", "precision")
def reduced_in_bfloat16_where_fp32_was_meant():
    policy = p.MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    return on_lm(partial(p.fsdp2, mp_policy=policy), reference=LIKE_BF16)


@faulty("placement or shard", "setup", "permuted")
def fused_weight_cut_evenly():
    return on_mlp(partial(by_hand.gated_in_parallel, fused=1), by_hand.Gated, mesh=p.TP)


@faulty("accumulation and tokens", "grad", "not_accumulated")
def first_of_four_micro_batches_lost():
    def wrap(model):
        calls = itertools.count()
        return gp.Setup(DDP(model), backward=lambda loss: (loss * bool(next(calls) % 4)).backward())

    return on_mlp(wrap, accumulate=4)


@faulty("placement or shard", "loss", "offset")
def sum_of_the_softmax_reduced_twice():
    def loss_fn(model, ids):
        logits = model(ids).flatten(0, 1)
        total = logits.exp().sum(1)
        copies = total.detach().clone()
        dist.all_reduce(copies)
        chosen = logits.gather(1, ids.roll(-1, 1).flatten()[:, None])
        return (total * (copies / total.detach())).log().mean() - chosen.mean()

    return on_lm(lambda model: gp.Setup(model, loss_fn=loss_fn), mesh=p.TP)


@faulty("clipping and the optimizer", "after_backward", "local_norm")
def each_rank_clips_by_its_own_dtensor_shards():
    def clip_shards(model):
        shards = [param.grad.to_local() for param in model.parameters()]
        torch._foreach_mul_(shards, 0.05 / torch.nn.utils.get_total_norm(shards))

    return on_mlp(lambda m: gp.Setup(p.fsdp2(m), after_backward=clip_shards), after_backward=p.clip)


@faulty("accumulation and tokens", "grad", "not_zeroed")
def gradients_of_the_step_before_are_kept():
    def wrap(model):
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        optimizer.zero_grad = lambda: None
        return gp.Setup(DDP(model), optimizer=optimizer)

    return on_mlp(wrap)
