"""torchao's optimizers: state in 8 or 4 bits, and bfloat16 weights that are rounded at random."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torchao import optim

import gradparity as gp
from catalogue import parallel as p
from kit.checks import check_mlp, exempted, failure, verdict
from kit.eager import eager

ROUNDING = partial(eager(optim._AdamW), lr=1e-4, bf16_stochastic_round=True)


def check(wrapper, optimizer, width=512, dtype=torch.float32, **rest):
    def inputs(step, rank):
        return torch.randn(8, 16).to(dtype)

    def builder():
        return nn.Sequential(nn.Linear(16, width, bias=False, dtype=dtype))

    return check_mlp(wrapper, builder, inputs, optim=optimizer, **rest)


def sharded_with(optimizer):
    return lambda model: gp.Setup(fully_shard(model), optimizer=optimizer)


@pytest.mark.parametrize("kind", [optim.AdamW8bit, optim.AdamW4bit, optim.AdamWFp8])
def test_quantized_state(kind):
    report = check(fully_shard, eager(kind), steps=2)
    assert report.worst.error == 0 and not report.exemptions and not report.caveats, report


def test_quantized_state_that_is_lost_is_caught():
    def forget(model, ctx):
        for state in ctx.optimizer.state.values():
            state["exp_avg_sq"].to_local().scale.zero_()

    def wrap(model):
        return gp.Setup(fully_shard(model), after_step=forget)

    first = failure(check, wrap, eager(optim.AdamW4bit)).findings[0]
    assert (first.stage, first.step) == ("update", 1) and first.cause != "precision", first


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (optim.AdamWFp8, torch.float32),
        (partial(optim._AdamW, lr=1e-4, bf16_stochastic_round=True), torch.bfloat16),
    ],
    ids=["fp8", "stochastic"],
)
def test_with_torchaos_own_compiled_step(optimizer, dtype):
    report = check(fully_shard, optimizer, dtype=dtype, options=gp.Options(timeout=240))
    assert not report.caveats, report


def test_a_shard_too_small_to_be_quantized_is_explained():
    small = partial(check, fully_shard, eager(optim.AdamW8bit), width=256)
    first = failure(small).findings[0]
    assert first.cause == "precision" and "in the reference only" in first.detail
    assert small(precision=gp.Precision(optimizer=torch.float8_e4m3fn)).passed


def test_shards_that_cut_the_blocks_are_explained():
    def builder():
        return nn.Sequential(nn.Linear(16, 768, False), nn.GELU(), nn.Linear(768, 16, False))

    optimizer = eager(optim.AdamW8bit)
    (only,) = failure(check_mlp, p.tensor_parallel, builder, optim=optimizer, mesh=p.TP).findings
    assert (only.name, only.cause) == ("2.weight", "precision") and "other blocks" in only.detail


def test_stochastic_rounding_under_fsdp2():
    report = check(fully_shard, ROUNDING, dtype=torch.bfloat16)
    assert exempted(report, "other_rounding") == {"0.weight"} and not report.caveats, report
    switched_off = sharded_with(partial(ROUNDING, bf16_stochastic_round=False))
    report = failure(check, switched_off, ROUNDING, dtype=torch.bfloat16)
    assert verdict(report)[::2] == ("update", "hyperparameter"), report
    assert "bf16_stochastic_round is False on the ranks" in report.findings[0].detail


def test_replicas_must_round_with_the_same_numbers():
    def seeded_alike(model):
        torch.manual_seed(0)
        return DDP(model)

    assert check(seeded_alike, ROUNDING, dtype=torch.bfloat16).worst.error == 0
    report = failure(check, DDP, ROUNDING, dtype=torch.bfloat16)
    assert verdict(report)[::2] == ("update", "replicas_differ"), report


def test_updates_that_both_sides_round_away_do_not_pass_silently():
    with pytest.warns(gp.ParityWarning, match="lost their whole update") as caught:
        check(DDP, partial(torch.optim.AdamW, lr=1e-5), dtype=torch.bfloat16)
    assert caught[0].message.name == "blunt_update"
    assert not check(DDP, torch.optim.AdamW, dtype=torch.bfloat16).caveats


def test_missing_master_weights_do_not_pass_silently():
    def in_bfloat16(model):
        return gp.Setup(DDP(model.bfloat16()), loss_fn=lambda m, x: m(x.bfloat16()).square().mean())

    slow = partial(check, in_bfloat16, partial(torch.optim.AdamW, lr=1e-5))
    assert verdict(failure(slow))[::2] == ("setup", "precision")
    with pytest.warns(gp.ParityWarning, match="master weights"):
        slow(precision=gp.Precision(*[torch.bfloat16] * 3))
