"""torch's ZeroRedundancyOptimizer: each rank updates some of the parameters and broadcasts them."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp

ADAMW = partial(torch.optim.AdamW, lr=1e-2)


def build_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


def check(wrapper):
    return gp.check_parity(build_model, wrapper, ADAMW, lambda step, rank: torch.randn(8, 16))


def shard_optimizer(model):
    ddp = DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.AdamW, lr=1e-2)
    return gp.Setup(ddp, optimizer=optimizer)


def test_sharding_the_optimizer_changes_no_bit():
    gp.assert_same_run(check(shard_optimizer), check(DistributedDataParallel))


def test_stepping_only_the_inner_optimizer_is_caught():
    def skip_the_broadcast(model):
        setup = shard_optimizer(model)
        return gp.Setup(setup.model, optimizer=setup.optimizer, step=lambda _, o: o.optim.step())

    with pytest.raises(gp.ParityError) as caught:
        check(skip_the_broadcast)
    first = caught.value.report.findings[0]
    assert (first.stage, first.cause) == ("update", "replicas_differ")
