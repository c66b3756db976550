"""Reported faults of tensor, sequence, context, expert and pipeline parallel, all by hand."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import by_hand, models
from catalogue import parallel as p
from catalogue.entries import LOSS, on_lm, on_mlp, reported
from catalogue.reported_data_parallel import gathered

CP, PP = {"cp": 2}, {"pp": 2}


def own_part(tensor, dim):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def summed(tensor):
    """The sum over the ranks. Backward leaves the gradient as it is."""
    return by_hand.summed_output(None, None, tensor)


def joined(part, dim):
    """All ranks' parts. Backward keeps the own part of the gradient."""
    parts = [part * (rank == dist.get_rank()) for rank in range(dist.get_world_size())]
    return summed(torch.cat(parts, dim).contiguous())


def shared(tensor):
    """The tensor as it is. Backward sums its gradient over the ranks."""
    copy = tensor.clone()
    copy.register_hook(lambda grad: summed(grad.contiguous()))
    return copy


def cut(layer, dim):
    layer.weight = nn.Parameter(own_part(layer.weight.detach(), dim).clone())


class Decoder(models.Transformer):
    def __init__(self, tied=False):
        super().__init__(width=16, depth=2, tied=tied)
        self.positions, self.norm = nn.Embedding(16, 16), nn.LayerNorm(16)

    def forward(self, ids, first=0):
        x = self.embed(ids) + self.positions(first + torch.arange(ids.size(1), device=ids.device))
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


@reported("NVIDIA/Megatron-LM/issues/1446", "grad", "replicas_differ", "norm")
def last_norm_left_out_of_the_sequence_parallel_sum(fixed):
    def wrap(model):
        model.norm.register_forward_pre_hook(lambda norm, args: own_part(shared(args[0]), 1))
        model.head.register_forward_pre_hook(lambda head, args: joined(args[0], 1))
        for param in model.norm.parameters():
            param.register_hook(summed if fixed else torch.clone)

    return on_lm(wrap, Decoder, mesh=p.TP)


class Latent(nn.Module):
    """Attention whose heads share one part of their keys."""

    def __init__(self):
        super().__init__()
        self.query, self.value, self.out = (nn.Linear(16, 16, bias=False) for _ in range(3))
        self.key = nn.Linear(16, 4, bias=False)

    def forward(self, x):
        query, value = (
            f(x).unflatten(-1, (-1, 4)).transpose(0, 1) for f in (self.query, self.value)
        )
        weights = (query @ self.key(x).T).softmax(-1)
        return self.out((weights @ value).transpose(0, 1).flatten(1))


@reported("pytorch/torchtitan/pull/1373", "grad", "replicas_differ", "key")
def key_shared_by_the_heads_gets_one_ranks_gradient(fixed):
    def wrap(model):
        dims = {"query": 0, "value": 0, "out": 1}
        for name, dim in dims.items():
            cut(model.get_submodule(name), dim)
        model.out.register_forward_hook(by_hand.summed_output)
        if fixed:
            model.key.register_forward_hook(lambda layer, args, output: shared(output))
        return gp.Setup(model, layouts={f"{n}.weight": gp.Split("tp", d) for n, d in dims.items()})

    return on_mlp(wrap, Latent, mesh=p.TP)


def with_split_vocabulary(loss_fn, share=shared):
    def wrap(model):
        cut(model.head, 0)
        model.head.register_forward_pre_hook(lambda head, args: share(args[0]))
        return gp.Setup(model, loss_fn=loss_fn, layouts={"head.weight": gp.Split("tp", 0)})

    return wrap


def split_log_softmax(logits):
    total = shared(summed(logits.exp().sum(-1, keepdim=True)))
    return logits - total.log()


def chosen(scores, ids):
    """The mean of the labels' scores, each of which one rank has."""
    labels = own_part(F.one_hot(ids.roll(-1, 1), models.WORDS), -1)
    return summed((scores * labels).sum(-1).mean())


def split_next_token(model, ids):
    return -chosen(split_log_softmax(model(ids)), ids)


@reported("NovaSky-AI/SkyRL/pull/1886", "grad", "replicas_differ", "head")
def gradient_summed_in_a_contiguous_copy(fixed):
    def reduce(grad):
        transposed = (
            grad.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1)
        )
        dist.all_reduce(copy := transposed.contiguous())
        return copy if fixed else transposed

    def share(x):
        (copy := x.clone()).register_hook(reduce)
        return copy

    return on_lm(with_split_vocabulary(split_next_token, share), Decoder, mesh=p.TP)


@reported("NVIDIA/Megatron-LM/issues/737", "grad", "replicas_differ", LOSS)
def labels_smoothed_over_the_local_vocabulary(fixed):
    def plain(model, ids):
        labels = ids.roll(-1, 1).flatten()
        return F.cross_entropy(model(ids).flatten(0, 1), labels, label_smoothing=0.1)

    def split(model, ids):
        scores = split_log_softmax(model(ids))
        uniform = summed(scores.mean()) / 2 if fixed else scores.mean()
        return -0.9 * chosen(scores, ids) - 0.1 * uniform

    return on_lm(with_split_vocabulary(split), Decoder, mesh=p.TP, loss_fn=plain)


@reported("NVIDIA/Megatron-LM/issues/7452", "loss", "offset", LOSS)
def gathered_logits_taken_for_a_shard(fixed):
    def loss_fn(model, ids):
        logits = joined(model(ids), -1)
        total = logits.exp().sum(-1)
        picked = logits.gather(-1, ids.roll(-1, 1)[..., None]).mean()
        return (total if fixed else summed(total)).log().mean() - picked

    return on_lm(with_split_vocabulary(loss_fn), Decoder, mesh=p.TP)


@reported("pytorch/pytorch/issues/170862", "after_backward", "local_norm")
def norm_of_the_local_shards_clips(fixed):
    def clip(model):
        square = sum(param.grad.square().sum() for param in model.parameters())
        norm = (summed(square) if fixed else square).sqrt()
        for param in model.parameters():
            param.grad.mul_((1e-3 / (norm + 1e-6)).clamp(max=1))

    def wrap(model, ctx):
        layouts = by_hand.gated_in_parallel(model, ctx).layouts
        return gp.Setup(model, layouts=layouts, after_backward=clip)

    return on_mlp(wrap, by_hand.Gated, mesh=p.TP, after_backward=partial(p.clip, limit=1e-3))


@reported("pytorch/pytorch/issues/160285", "grad", "scaled")
def experts_gradients_not_divided(fixed):
    wrap = partial(by_hand.experts_in_parallel, divides=fixed)
    return on_mlp(wrap, by_hand.Stacked, mesh={"ep": 2})


def context_parallel(gather=gathered, offsets=True, shifts_first=True):
    """Each rank has half of each sequence, and attends to the keys and values of both halves."""

    def attend(attention, x):
        query, key, value = attention.query(x), attention.key(x), attention.value(x)
        key, value = gather(key, 1), gather(value, 1)
        heads = [t.unflatten(-1, (-1, 8)).transpose(1, 2) for t in (query, key, value)]
        mask = own_part(torch.ones(16, 16, dtype=torch.bool, device=x.device).tril(), 0)
        return attention.out(
            F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
        )

    def loss_fn(model, ids):
        own = own_part(ids, 1)
        labels = own_part(ids.roll(-1, 1), 1) if shifts_first else own.roll(-1, 1)
        logits = model(own, first=own.size(1) * dist.get_rank() * offsets)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return loss + (summed(loss) / 2 - loss).detach()

    def wrap(model):
        for layer in model.layers:
            layer.attention.forward = partial(attend, layer.attention)
        return gp.Setup(DDP(model), loss_fn=loss_fn)

    return on_lm(wrap, Decoder, mesh=CP)


@reported("NVIDIA/Megatron-LM/issues/1464", "grad", "unknown", "layers.1.attention")
def keys_and_values_get_the_own_queries_gradient_only(fixed):
    return context_parallel(gather=gathered if fixed else joined)


@reported("vllm-project/speculators/pull/871", "loss", "localized", "positions")
def positions_start_at_zero_on_every_rank(fixed):
    return context_parallel(offsets=fixed)


@reported("alibaba/ChatLearn/pull/343", "loss", "unknown", LOSS)
def labels_shifted_after_the_sequence_is_cut(fixed):
    return context_parallel(shifts_first=fixed)


def two_stages(model, ids, weight=1.0):
    """One micro-batch through a `Decoder`, of which each rank runs a half. Rank 1 has the loss."""
    if dist.get_rank() == 0:
        positions = model.positions(torch.arange(ids.size(1), device=ids.device))
        x = model.layers[0](model.embed(ids) + positions)
        dist.broadcast(x.detach(), 0)
        dist.broadcast(grad := torch.empty_like(x), 1)
        x.backward(grad)
        return 0
    dist.broadcast(x := torch.empty(*ids.shape, 16, device=ids.device), 0)
    logits = model.head(model.norm(model.layers[1](x.requires_grad_())))
    loss = F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())
    (loss * weight).backward()
    dist.broadcast(x.grad, 1)
    return loss.detach()


def staged(forward_backward):
    def wrap(model, ctx):
        for name in ("embed", "positions") if ctx.rank else ("norm", "head"):
            setattr(model, name, None)
        model.layers[1 - ctx.rank] = nn.Identity()
        return gp.Setup(model, forward_backward=forward_backward)

    return wrap


@reported("pytorch/torchtitan/pull/1732", "grad", "not_accumulated")
def schedule_rescales_what_was_accumulated_before(fixed):
    def forward_backward(model, ids):
        loss = 0
        for batch in ids.chunk(2):
            for part in batch.chunk(2):
                loss += two_stages(model, part, 1 / 4 if fixed else 1 / 2) / 4
            for param in model.parameters():
                param.grad.div_(1 if fixed else 2)
        return loss if dist.get_rank() else None

    return on_lm(staged(forward_backward), Decoder, mesh=PP, accumulate=4)


@reported("uw-syfi/piper/issues/13", "grad", "replicas_differ", "embed")
def tied_weight_not_summed_over_its_stages(fixed):
    def forward_backward(model, ids):
        loss = two_stages(model, ids)
        if fixed:
            dist.all_reduce((model.embed or model.head).weight.grad)
        return loss if dist.get_rank() else None

    return on_lm(staged(forward_backward), partial(Decoder, tied=True), mesh=PP)
