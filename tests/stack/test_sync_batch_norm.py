"""torch's SyncBatchNorm, against BatchNorm on the joined batch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue.entries import on_images
from kit.checks import compared, failure, verdict

pytestmark = pytest.mark.usefixtures("gpu")
NORMED = partial(models.conv_net, nn.BatchNorm2d)


def check(wrapper, builder=NORMED, **rest):
    return gp.check_parity(**on_images(wrapper, builder) | rest)


def converted(model, wrap=DDP, group=None):
    return wrap(nn.SyncBatchNorm.convert_sync_batchnorm(model, group))


@pytest.mark.parametrize(
    ("wrapper", "rest"),
    [
        (converted, {}),
        (partial(converted, wrap=fully_shard), {"reference": gp.Reference(batch="global")}),
        (DDP, {"builder": partial(models.conv_net, nn.SyncBatchNorm)}),
        (converted, {"loss_fn": models.under_autocast(models.classify, torch.bfloat16)}),
    ],
    ids=["ddp", "fsdp2", "in_the_builder", "autocast"],
)
def test_it_matches_the_joined_batch(wrapper, rest):
    report = check(wrapper, **rest)
    assert "joined" in report.checked["reference"] and report.caveats == {}, report
    assert "1.running_var" in compared(report, "buffer"), report


def test_it_joins_the_ranks_but_not_the_micro_batches():
    report = check(converted, accumulate=2)
    assert "across the ranks" in report.checked["reference"], report


def test_groups_of_one_rank_are_caught():
    def wrap(model):
        return converted(model, group=dist.new_subgroups(1)[0])

    report = failure(check, wrap, reference=gp.Reference(batch="global"))
    assert verdict(report)[::2] == ("loss", "depends_on_split"), report


def test_another_momentum_is_caught():
    def wrap(model):
        model[1].momentum = 0.01
        return converted(model)

    report = failure(check, wrap)
    assert verdict(report)[:2] == ("buffer", "1.running_mean"), report
