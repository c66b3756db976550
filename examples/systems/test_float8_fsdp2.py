"""torchao's float8 training under FSDP2: emulated on the CPU, with real float8 on a GPU."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradparity as gp

float8 = pytest.importorskip("torchao.float8")


def build():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


def to_float8(model, ctx, all_gather=False):
    settings = {"emulate": ctx.device.type == "cpu", "enable_fsdp_float8_all_gather": all_gather}
    return float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(**settings))


def shard(model, ctx):
    return fully_shard(to_float8(model, ctx, all_gather=True), mesh=ctx.mesh)


def check(wrapper):
    """The reference has the same float8 layers, so no precision is declared."""
    reference = gp.Reference(wrapper=to_float8)
    gp.check_parity(build, wrapper, torch.optim.AdamW, torch.randn(32, 32), reference=reference)


def test_scales_that_are_refreshed_after_each_step():
    refresh = float8.precompute_float8_dynamic_scale_for_fsdp
    check(lambda model, ctx: gp.Setup(shard(model, ctx), after_step=refresh))


def test_scales_that_are_computed_only_once_are_caught():
    with pytest.raises(gp.ParityError, match="step 1"):
        check(lambda model, ctx: float8.precompute_float8_dynamic_scale_for_fsdp(shard(model, ctx)))
