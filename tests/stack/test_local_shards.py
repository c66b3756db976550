"""Tensor parallel on plain local tensors, as Megatron keeps them."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradparity as gp
from catalogue import parallel as p
from catalogue.models import WORDS
from kit.checks import check_lm, check_mlp, failure, verdict

PADDED, HEAD = 64, 4


class Decoder(nn.Module):
    """Has four heads of queries, and `groups` of keys and values."""

    def __init__(self, groups=4):
        super().__init__()
        self.sizes = [4 * HEAD, groups * HEAD, groups * HEAD]
        self.embed, self.qkv = nn.Embedding(WORDS, 16), nn.Linear(16, sum(self.sizes))
        self.out, self.head = nn.Linear(16, 16, bias=False), nn.Linear(16, WORDS, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def attend(self, x):
        heads = (
            t.unflatten(-1, (-1, HEAD)).transpose(1, 2) for t in self.qkv(x).split(self.sizes, -1)
        )
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, ids):
        x = self.embed(ids)
        logits = self.head(x + self.attend(x))
        return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


def total(tensor, group):
    dist.all_reduce(tensor := tensor.detach().clone(), group=group)
    return tensor


def megatron(model, ctx, fused=3, cuts_each_part=True, masks_padding=True):
    group = ctx.mesh.get_group("tp")
    words = torch.arange(PADDED, device=ctx.device).chunk(2)[group.rank()]

    def own(tensor, sizes=None, dim=0):
        parts = tensor.detach().split(sizes or tensor.shape[dim], dim)
        return nn.Parameter(torch.cat([part.chunk(2, dim)[group.rank()] for part in parts], dim))

    def enter(x):
        (x := x.clone()).register_hook(partial(total, group=group))
        return x

    def leave(x):
        return x + (total(x, group) - x.detach())

    def forward(ids):
        x = leave(model.embed(ids % len(words)) * torch.isin(ids, words)[..., None])
        logits = model.head(enter(x + leave(model.attend(enter(x)))))
        odds = logits.exp() * (words < WORDS) if masks_padding else logits.exp()
        right = (logits * (ids.roll(-1, 1)[..., None] == words)).sum(-1)
        return (leave(odds.sum(-1)).log() - leave(right)).mean()

    sizes = model.sizes if cuts_each_part else None
    model.qkv.weight, model.qkv.bias = own(model.qkv.weight, sizes), own(model.qkv.bias, sizes)
    model.out.weight = own(model.out.weight, dim=1)
    model.head.weight = model.embed.weight = own(
        F.pad(model.embed.weight, (0, 0, 0, PADDED - WORDS))
    )
    model.sizes, model.forward = [size // 2 for size in model.sizes], forward
    if ctx.dp_size > 1:
        fully_shard(model, mesh=ctx.mesh["dp"])
    layouts = {
        "qkv.*": gp.Split("tp", 0, fused=fused),
        "out.weight": gp.Split(group, -1),
        "head.weight": gp.Split("tp", 0),  # the second name of a tied weight
    }
    return gp.Setup(model, layouts=layouts)


check = partial(check_lm, builder=Decoder, loss_fn=None, mesh=p.TP, steps=2)


def test_fused_qkv_and_a_padded_vocabulary():
    report = check(megatron)
    assert report.checked["parameters"].startswith("4 of 4 sharded") and not report.caveats, report


def test_unequal_parts_that_fsdp2_shards_further():
    wrap = partial(megatron, fused=(16, 8, 8))
    assert not check(wrap, builder=partial(Decoder, groups=2), mesh=p.DP_TP).caveats


def test_a_fused_weight_that_is_cut_as_one_is_caught():
    report = failure(check, partial(megatron, cuts_each_part=False))
    assert verdict(report) == ("setup", "qkv.weight", "permuted")


def test_padding_that_enters_the_softmax_is_caught():
    assert verdict(failure(check, partial(megatron, masks_padding=False)))[0] == "loss"


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        ({"0.weight": gp.Split("tp", 0)}, "names no axis"),
        ({"0.bias": gp.Split("dp", 1)}, "does not fit 0.bias"),
        ({"0.bias": gp.Split("dp", 0, fused=(8, 8))}, "does not fit 0.bias"),
        ({"nothing": gp.Split("dp", 0)}, "matches nothing"),
        ({"0.weight": ("dp", 0)}, "must map name patterns"),
    ],
)
def test_a_wrong_layout_is_named(layouts, message):
    with pytest.raises(gp.WorkerError, match=message):
        check_mlp(lambda model: gp.Setup(model, layouts=layouts))


def test_a_replica_cannot_pass_for_padding():
    def wrap(model):
        return gp.Setup(model, layouts={"0.bias": gp.Split("tp", 0)})

    with pytest.raises(ValueError, match=r"0\.bias is cut, but rank 1 holds all of it"):
        check_mlp(wrap, mesh=p.TP)
