"""Every rank's buffers are judged, and pooled ones must be pooled rightly."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import layers, models
from kit.checks import check_mlp, exempted, failure, verdict

PER_RANK = gp.Reference(batch="per_rank")


@pytest.mark.parametrize(("builder", "name"), [(models.Centred, "gain"), (models.Centred, "mean")])
def test_a_buffer_that_one_rank_loses_at_the_last_step(builder, name):
    def after_step(model, ctx):
        model.get_buffer(name).mul_((ctx.rank, ctx.step) != (1, 2))

    wrapper = lambda model: gp.Setup(fully_shard(model), after_step=after_step)  # noqa: E731
    first = failure(check_mlp, wrapper, builder).findings[0]
    assert (first.stage, first.step, first.name, first.ranks) == ("buffer", 2, name, (1,))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(16, 4)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh()


def test_a_count_that_recomputation_doubles_is_no_sum_over_two_ranks():
    report = failure(check_mlp, lambda model: DDP(checkpoint_wrapper(model)), Counting)
    assert verdict(report)[:2] == ("buffer", "calls")


def test_a_mean_over_the_ranks_is_named_in_the_report():
    def pool(model):
        for buffer in (model[1].running_mean, model[1].running_var):
            dist.all_reduce(buffer)
            buffer /= 2

    report = check_mlp(
        lambda m: gp.Setup(fully_shard(m), after_step=pool), lambda: models.normed_mlp()[:2]
    )
    said = {name: entry.evidence for entry in report.exemptions for name in entry.names}
    assert "mean of the ranks'" in said["1.running_var"]


def test_buffers_that_the_first_rank_broadcasts():
    def share(model):
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)

    report = check_mlp(lambda m: gp.Setup(fully_shard(m), after_step=share), models.normed_mlp)
    assert "1.running_mean" in exempted(report, "pooled_buffer")


def synchronised():
    return nn.Sequential(nn.Linear(16, 8), layers.SyncNorm(8), nn.Linear(8, 4))


@pytest.mark.filterwarnings("error::gradparity.ParityWarning")
def test_a_synchronised_norm_passes_and_its_statistics_must_be_synchronised_too():
    assert exempted(check_mlp(DDP, synchronised), "joined_batch")

    def local(model):
        model[1].local = True
        return DDP(model)

    assert verdict(failure(check_mlp, local, synchronised))[:2] == ("buffer", "1.running_mean")


@pytest.mark.parametrize("op", ["MAX", "MIN"])
def test_a_pooled_buffer_behind_dropout(op):
    def builder():
        return nn.Sequential(nn.Dropout(0.1), layers.Peak())

    def wrap(model):
        model[1].op = op
        return DDP(model)

    if op == "MAX":
        assert exempted(check_mlp(wrap, builder), "pooled_buffer") == {"1.peak"}
    else:
        assert verdict(failure(check_mlp, wrap, builder))[:2] == ("buffer", "1.peak")


@pytest.mark.filterwarnings("error::gradparity.ParityWarning")
@pytest.mark.parametrize("bias_is_parameter", [False, True])
def test_load_balancing_must_pool_its_counts(bias_is_parameter):
    builder, wrapper = (
        partial(layers.Balanced, bias_is_parameter),
        partial(DDP, broadcast_buffers=False),
    )
    assert check_mlp(wrapper, builder, after_step=layers.balance).passed
    unpooled = partial(layers.balance, pool=lambda counts: counts)
    report = failure(check_mlp, wrapper, builder, after_step=unpooled)
    assert verdict(report)[1:] == ("bias", "replicas_differ")


def test_a_buffer_that_ddp_ignores():
    def wrap(model):
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["mean"])
        return DDP(model)

    assert check_mlp(wrap, models.Centred, reference=PER_RANK).worst.error == 0


def test_two_ddps_of_which_one_broadcasts():
    def builder():
        return nn.Sequential(models.Centred(), models.Centred())

    def wrap(model):
        return nn.Sequential(DDP(model[0], broadcast_buffers=False), DDP(model[1]))

    assert check_mlp(wrap, builder, reference=PER_RANK).worst.error == 0


def test_a_constant_is_equal_everywhere_whatever_precision_is_declared():
    def wrap(model, ctx):
        return gp.Setup(fully_shard(model), after_step=lambda m: m.gain.mul_(1 + 1e-4 * ctx.rank))

    report = failure(check_mlp, wrap, models.Centred, steps=1, precision=torch.bfloat16)
    assert verdict(report) == ("buffer", "gain", "replicas_differ")
