"""Moving from FSDP1 to FSDP2: the same training, and the same order of gathers."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import gradparity as gp


def build():
    return nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))


def fsdp1(model, ctx):
    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=ctx.device)


def fsdp2(model, ctx, **options):
    for unit in (model[1], model[3], model):
        fully_shard(unit, mesh=ctx.mesh, **options)


def gathers(wrapper):
    ids = torch.randint(32, (8, 8))
    return gp.check_parity(build, wrapper, torch.optim.AdamW, ids, probes=["sharding"]).sharding[0]


def test_both_train_like_the_plain_model_and_gather_alike():
    gp.assert_same_order(gathers(fsdp2), gathers(fsdp1))


def test_a_setting_that_holds_more_memory_is_caught():
    with pytest.raises(AssertionError, match="reshard"):
        gp.assert_same_order(gathers(partial(fsdp2, reshard_after_forward=False)), gathers(fsdp1))
