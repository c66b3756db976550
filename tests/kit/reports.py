"""Real checks whose reports the tests read. Those that several tests share run once."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from gradparity._findings import Exemption
from kit.checks import failure

FORMAT_1 = Path(__file__).parents[1] / "report" / "format-1.json"
FORMAT_1_PASSED = FORMAT_1.with_name("format-1-passed.json")
PROBES = ("sharding", "collectives", "memory")
ADAMW = partial(torch.optim.AdamW, lr=1e-2)


def build_model():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def check(wrapper=DistributedDataParallel, builder=build_model, optim=ADAMW, **rest):
    return gp.check_parity(builder, wrapper, optim, lambda step, rank: torch.randn(4, 8), **rest)


def shard(model):
    fully_shard(model[0])
    fully_shard(model[2])
    return fully_shard(model)


def scaling_at_step_1(factor, wrapper=shard):
    def scale(model, ctx):
        if ctx.step == 1:
            *_, weight, bias = model.parameters()
            weight.grad *= factor
            bias.grad *= factor

    return lambda model: gp.Setup(wrapper(model), after_backward=scale)


@cache
def passing():
    return check(shard, probes=PROBES)


@cache
def failing():
    return failure(check, scaling_at_step_1(2), probes=PROBES)


@cache
def not_finite():
    def loss_fn(model, batch):
        return model(batch).sum() * float("nan")

    return failure(check, lambda model: gp.Setup(shard(model), loss_fn=loss_fn))


def qualified(text="one process would get another loss."):
    """A pass with a caveat, exemptions, and a tensor that is all noise."""
    resolutions = {"0.weight": 1e-6, "0.bias": 2e-6, "2.weight": 0.03, "2.bias": 4.0}
    comparisons = [
        replace(c, resolution=resolutions[c.name] * (10 if c.stage == "update" else 1))
        if c.stage in ("grad", "update") and c.name in resolutions
        else c
        for c in passing().comparisons
    ]
    return replace(
        passing(),
        comparisons=comparisons,
        caveats={"depends_on_split": text},
        exemptions=[Exemption(f"kind{n}", "grad", (0, 1), ("2.bias",), text) for n in range(5)],
        checked={"wrapper": "FSDP2", "loss": text},
    )
